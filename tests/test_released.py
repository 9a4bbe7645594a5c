"""Programs that were written against a release keep working. Never edit `released/`."""

import ast
import importlib.util
import json
import shlex
import subprocess
import sys
import time

import pytest

from common._compat import MOVED
from tests.support.running import ROOT, call, weights

RELEASES = sorted((ROOT / "tests/released").glob("*/names.json"))
SCRIPTS = sorted((ROOT / "tests/released").glob("*/train_*.py"))


def python(*words, cwd=ROOT):
    result = subprocess.run([sys.executable, *words], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("where", ["clone", "wheel"])
@pytest.mark.parametrize("names", RELEASES, ids=lambda path: path.parent.name)
def test_every_released_name_works(names, where, request):
    check, count = ROOT / "tests/support/released_names.py", len(json.loads(names.read_text()))
    if where == "clone":
        printed = python(check, names)
    else:
        printed = python(check, names, "visionloops.", cwd=request.getfixturevalue("wheel_files"))
    assert printed == f"{count} of {count} work\n"


def load(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(f"released_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_script_trains_as_todays_does_and_predicts(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = load(path, monkeypatch)
    flags = "--preset tiny --steps 3 --threads 1 --val-samples 2 --log-with none --out old"
    script.main(script.parse(script.PRESETS, flags.split()))
    call(path.stem, "--config", "old/config.yaml", "--out", "new")
    assert weights(tmp_path / "old") == weights(tmp_path / "new")
    if path.stem == "train_vae":
        words = shlex.split((tmp_path / "old/train.log").read_text().rpartition("try next: ")[2])
        load(path.with_name("predict.py"), monkeypatch).main(words[2:])
        assert (tmp_path / "future.gif").exists()


OLD_WAYS = """
import pickle
from training.together import *
import data.clips, models, training.distributed
from data.video import *
from data.scenes import Scene
from training import stopping
from train_objects import later_weigh_more

assert agree is training.distributed.any_across_ranks
assert VideoFile.__module__ == "data.video.codec"
assert data.footage.Footage.__name__ == "VideoCollection"
assert models.vrnn.VRNN is models.VRNN is pickle.loads(b"cmodels.vrnn\\nVRNN\\n.")
assert stopping.CutShort is training.preemption.Preempted
assert Scene.__name__ == "PosedScene"
assert "agree" in dir(training.together)
assert not hasattr(data.clips, "nothing") and not hasattr(data.video, "nothing")
"""


def test_old_names_work_through_star_imports_attributes_and_pickles():
    assert python("-c", OLD_WAYS + "print('ok')") == "ok\n"


def test_helpers_that_were_replaced_still_work(tmp_path):
    from tests.support.media import drifting, save_frames
    from tests.support.running import options

    for split in ("train", "val"):
        save_frames(tmp_path / split / "clip", drifting(3, (16, 16), 0))
    places = importlib.import_module("data.clip_places").Places(str(tmp_path), None, 16)
    assert places.is_split
    assert [part.origin for part in (places.training, places.held_out())] == [
        str(tmp_path / split) for split in ("train", "val")
    ]

    layouts = importlib.import_module("data.land_layouts")
    files = [{"image": [tmp_path / f"{n}"], "labels": [tmp_path / f"m{n}"]} for n in range(3)]
    tiles = [layouts.Scene(str(n), "", both) for n, both in enumerate(files)]
    hold_out = importlib.import_module("data.land_splits").hold_out
    assert hold_out(layouts.Collection("", tiles), (), None) == (tiles[:2], tiles[2:])
    given = layouts.Collection("", tiles[:1])
    assert hold_out(layouts.Collection("", tiles), (), given) == (tiles[1:], tiles[:1])

    stops, before = importlib.import_module("training.stopping").Stops, time.monotonic()
    stops.start_clock(options("train_vae"))
    after = time.monotonic()
    assert before + 60 <= stops(1, 0)._deadline <= after + 60


def test_our_own_code_uses_no_old_name():
    folders = ["benchmarks", "common", "console", "data", "evaluation", "inference", "models"]
    files = [
        path for name in [*folders, "training", "tests"] for path in ROOT.glob(f"{name}/**/*.py")
    ]
    old = []
    for path in [*ROOT.glob("*.py"), *(path for path in files if "released" not in path.parts)]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                keys = [node.module]
                keys += [f"{node.module}:{alias.name}" for alias in node.names]
                keys += [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                keys = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            old += [(path.name, key) for key in keys if key in MOVED]
    assert len(files) > 200 and old == []
