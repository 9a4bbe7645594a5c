"""Writes `tests/stored/vN/`: a stopped run of each model, and what this code makes of it.

    python -m tests.stored_runs

Run it when a format version is raised, or a model added. A run that is there is never rewritten.
"""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import torch

import models
from common import model_folder
from common.files import atomic_write, remove_path
from models.pretrained import stored_model_name
from tests.support.running import ROOT, call, series
from training import run_folder

STORED = ROOT / "tests" / "stored"
STOPPED = "--steps 4 --stop-at 2 --eval-every 2 --val-samples 2 --batch-size 4 --log-with none"
RUNS = {
    "vae": "train_vae --size 16 --width 2 --width-factors 1 1 1 1 1 16 --top-latent 2",
    "superres": "train_superres --widths 2 2 --flow none",
    "matching": "train_matching",
    "gan": "train_gan --width 2 --label-width 2 --d-width 2 --body-blocks 1 --inputs labels dem",
    "segment": "train_segment --width 2",
    "views-gqn": "train_views",
    "views-jump": "train_views --arch jump --scene-width 8 --read-width 8",
    "objects-mulmon": "train_objects --lstm-width 8 --projector-width 8",
    "objects-iodine": "train_objects --arch iodine --lstm-width 8",
}


def figures(stored, scratch):
    """The losses as the run goes on and as another starts from its model, and that model's size."""
    run, script = shutil.copytree(stored, scratch / "run"), f"train_{stored.name.split('-')[0]}"
    model = getattr(models, stored_model_name(run / "best")).from_pretrained(run / "best")
    flags = ("--config", stored / "config.yaml")
    call(script, *flags, "--init-from", run / "best", "--out", scratch / "other", "--stop-at", 1)
    call(script, *flags, "--out", run)
    return {
        "resumed": series(run, "train/loss"),
        "started": series(scratch / "other", "train/loss"),
        "weights": [sum(float(x.double().abs().sum()) for x in model.state_dict().values())],
        "updates": [
            int(state["step"])
            for file in sorted(run.glob("checkpoints/step-00000004/optimizer*.bin"))
            for state in [*torch.load(file)["state"].values()][:1]
        ],
    }


def main(scratch):
    folder = STORED / f"v{max(run_folder.FORMAT_VERSION, model_folder.FORMAT_VERSION)}"
    for name in (name for name in RUNS if not (folder / name).exists()):
        call(*RUNS[name].split(), *STOPPED.split(), "--out", run := scratch / name)
        for part in ("train.log", "samples", ".lock"):
            remove_path(run / part)
        config = run / "config.yaml"
        config.write_text(re.sub(r"(?m)^out: .*", f"out: runs/{name}", config.read_text()))
        expected = figures(run, scratch / f"{name} again")
        (run / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        with atomic_write(folder / name) as staged:
            shutil.copytree(run, staged)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(ACCELERATE_USE_CPU="1", VISIONLOOPS_CACHE=temporary)
        main(Path(temporary))
