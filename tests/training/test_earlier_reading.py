"""A run that an earlier release started keeps the samples and the split that it had."""

import numpy as np
import pytest
import yaml

from tests.support.media import drifting, save_frames
from tests.support.rasters import classes, looks, write, write_palette
from tests.support.running import call, weights
from training import start


def indexed_masks(root):
    for i in range(3):
        write(root / f"images/{i}.tif", looks(classes(i, 64)))
        write_palette(root / f"masks/{i}.png", classes(i, 64))
    return "train_segment", "--classes", "unlabelled=9B9B9B"


def twelve_bits(root):
    root.mkdir()
    np.save(root / "clips.npy", np.stack([drifting(8, seed=i) for i in range(4)]) * np.uint16(16))
    return ("train_vae",)


def reds(root):
    for seed, name in enumerate(["train_sharp/0", "val_sharp/0", "val_sharp/1"]):
        save_frames(root / name, drifting(6, (64, 64), seed))
    return ("train_superres",)


@pytest.mark.parametrize("make", [indexed_masks, twelve_bits, reds])
def test_a_stopped_run_goes_on_by_its_own_rules_and_a_new_one_by_todays(
    make, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    words = *make(tmp_path / "data"), *["--data", "data", "--steps", "4", "--log-with", "none"]
    with monkeypatch.context() as earlier:
        earlier.setattr(start, "continues_legacy_run", lambda cfg: True)
        earlier.setattr(start, "check_reading", lambda folder, cfg: None)
        call(*words, "--out", "whole")
        call(*words, "--stop-at", 2)
    [stopped] = (tmp_path / "runs").iterdir()
    call(*words)
    call(*words, "--out", "new")
    assert weights(stopped) == weights(tmp_path / "whole") != weights(tmp_path / "new")
    configs = [yaml.safe_load((x / "config.yaml").read_text()) for x in (stopped, tmp_path / "new")]
    assert [config.get("reading_version") for config in configs] == [None, 2]
