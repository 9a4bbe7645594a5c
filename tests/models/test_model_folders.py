"""Model cards, format versions, and loading from a mock Hub on localhost."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import ModelCard

import predict
from common.errors import UserError
from common.land import LandClass, LandEncoding, Scaling
from models import VRNN, UNet, UNetConfig, VRNNConfig
from tests.support.running import ROOT, snapshot

COMMIT = "a1" * 20


def vrnn(width=4):
    return VRNN(VRNNConfig(size=(16, 16), width=width))


def test_a_card_is_valid_and_escapes_class_names(tmp_path):
    name = "x\n```\n---\n<script>{0}</script>"
    classes = LandClass(name, ("0",), "#000000"), LandClass("b", ("1",), "#FFFFFF")
    encoding = LandEncoding(classes, (Scaling("image", (0,), (255,)),))
    UNet(UNetConfig(encoding, ("image",), 2, 1)).save_pretrained(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.tags) == ("visionloops", ["visionloops", "segment"])
    assert "Ronneberger" in card.text
    block = card.text.partition("```json\n")[2].partition("\n```\n")[0]
    assert json.loads(block)["encoding"]["classes"][0]["name"] == name
    assert card.text.count("<script>") == 1


def test_a_card_follows_the_model_until_someone_edits_it(tmp_path):
    card = tmp_path / "README.md"
    for width in (4, 8):
        vrnn(width).save_pretrained(tmp_path)
        assert f'"width": {width}' in card.read_text()
    for mine in (card.read_text() + "Mine.", card.read_text().replace("# VRNN", "# Mine"), "Mine."):
        card.write_text(mine)
        vrnn().save_pretrained(tmp_path)
        assert card.read_text() == mine


@pytest.mark.parametrize(
    ("stored", "message"),
    [({"format_version": 2, "task": "new"}, "version 2.*Upgrade"), ({}, "not written by vision")],
)
def test_a_newer_or_a_foreign_model_is_refused_with_the_reason(stored, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(stored))
    for use in (VRNN.from_pretrained, lambda folder: predict.main([str(folder), "a.mp4"])):
        with pytest.raises(UserError, match=message):
            use(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "metrics.jsonl"])
def test_saving_touches_neither_a_run_nor_files_that_are_not_ours(name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match="Save to"):
        vrnn().save_pretrained(tmp_path)
    assert snapshot(tmp_path) == {tmp_path / name: b'{"mine": 1}'}


def test_all_files_of_a_model_folder_have_the_same_permissions(tmp_path):
    vrnn().save_pretrained(tmp_path / "model")
    assert len({path.stat().st_mode for path in (tmp_path / "model").iterdir()}) == 1


@pytest.fixture
def hub(tmp_path):
    """Serve `tmp_path/hub/OWNER/NAME` like the Hub. Yields its URL and the paths requested."""
    requested = []

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested.append(self.path)
            repository, _, rest = self.path.lstrip("/").partition("/resolve/")
            file = tmp_path / "hub" / repository / rest.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header(
                "X-Repo-Commit" if content else "X-Error-Code",
                COMMIT if content else "RepoNotFound",
            )
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requested
        server.shutdown()


USE_THE_HUB = """
import pytest, torch, predict
from common.errors import UserError
from models import VRNN
from tests.support.running import call, options

stored = VRNN.from_pretrained("hub/lab/tiny").state_dict()
for name in ("lab/tiny", "hf:lab/tiny", "lab/tiny@v1"):
    torch.testing.assert_close(VRNN.from_pretrained(name).state_dict(), stored, atol=0, rtol=0)
VRNN.from_pretrained("lab/tiny", revision="v2")
predict.main(["lab/tiny", "clip.npy", "--out", "future.gif"])
call("train_vae", "--init-from", "hf:lab/tiny", "--steps", 1, "--out", "run")
assert VRNN.from_pretrained("run").config.size == (16, 16)
call("train_vae", "--init-from", "hf:lab/tiny", "--eval-only", "--val-samples", 2, "--out", "score")
for name, message in [("lab/none", "cannot be downloaded from"), ("lab/other", "not written by"),
                      ("hub/typo", "does not exist. Name a run")]:
    with pytest.raises(UserError, match=message):
        VRNN.from_pretrained(name)
"""


def test_a_model_on_the_hub_loads_predicts_and_fine_tunes(hub, tmp_path):
    address, requested = hub
    vrnn().save_pretrained(tmp_path / "hub/lab/tiny")
    vrnn().save_pretrained(tmp_path / "hub/lab/other")
    (tmp_path / "hub/lab/other/config.json").write_text('{"model_type": "vit"}')
    np.save(tmp_path / "clip.npy", np.zeros((5, 16, 16), "uint8"))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
    environment = inherited | settings | {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", USE_THE_HUB], check=True, cwd=tmp_path, env=environment)
    assert (tmp_path / "future.gif").exists() and (tmp_path / "score/eval/001.json").exists()
    assert {f"/lab/tiny/resolve/{tag}/config.json" for tag in ("v1", "v2")} <= set(requested)
    weights = {path for path in requested if "safetensors" in path or "typo" in path}
    assert weights == {f"/lab/tiny/resolve/{COMMIT}/model.safetensors"}
