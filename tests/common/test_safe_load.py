"""`common.safe_load` imports torch only when it reads a PyTorch file."""

import subprocess
import sys

from tests.support.running import ROOT


def test_predict_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "predict.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "common.safe_load" in imported
    assert "torch" not in imported
