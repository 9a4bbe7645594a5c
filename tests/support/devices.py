"""Helpers for tests on CUDA, whether it is real or simulated."""

import os
import shlex
import shutil
import sys
import warnings
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

import predict
from tests.support.running import ROOT

IS_SIMULATED = "simulated_cuda" in sys.modules
needs_simulator = pytest.mark.skipif(
    sys.platform != "linux" or bool(torch.version.cuda) or not shutil.which("g++"),
    reason="the simulated CUDA device needs Linux, g++ and a torch that is built for CPUs",
)


def simulating(**variables):
    """The environment of a process that has the simulated device."""
    path = os.pathsep.join(map(str, [ROOT / "tests" / "simulator", ROOT]))
    return {"PYTHONPATH": path, "ACCELERATE_USE_CPU": "0", **variables}


@contextmanager
def counting_waits():
    """Yields a counter that, after the block, has each place where the host waited for the GPU."""
    waits = Counter()
    if IS_SIMULATED:
        simulated = sys.modules["cuda_rules"].waits
        before = simulated.copy()
        yield waits
        waits.update(simulated - before)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits.update(
        f"sync {x.filename}:{x.lineno}" for x in caught if "called a synchron" in str(x.message)
    )


def suggested_prediction(run):
    """The arguments of the `predict.py` command that a run printed, up to its `--out`."""
    line = (run / "train.log").read_text().rpartition("try next: ")[2].splitlines()[0]
    return shlex.split(line)[2:]


def predict_as_suggested(run, folder, *flags, suffix=None):
    *words, name = suggested_prediction(run)
    out = folder / name
    out = out if suffix is None else out.with_suffix(suffix)
    if name.endswith(".tif") or out.suffix == ".mp4":  # a GPU machine may lack their libraries
        pytest.importorskip("av" if out.suffix == ".mp4" else "rasterio")
    predict.main([*words, str(out), *map(str, flags)])
    return out
