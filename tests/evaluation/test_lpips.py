import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from common.errors import UserError
from console.new import files_of
from evaluation.lpips import LPIPS
from tests.support.media import drifting, save_frames
from tests.support.running import ROOT, call, metrics


def test_it_gives_the_official_values(real_data):
    folder = os.environ.get("VISIONLOOPS_TEST_VGG16")
    if not folder:
        pytest.skip("no VGG-16: set VISIONLOOPS_TEST_VGG16 to a copy of timm/vgg16.tv_in1k")
    files = (real_data / f"lpips/ex_{name}.png" for name in ("ref", "p0", "p1"))
    images = (
        torch.tensor(np.stack([Image.open(x).convert("RGB") for x in files])).movedim(-1, 1) / 255
    )
    assert LPIPS(folder)(images[1:], images[:1]).tolist() == pytest.approx(
        [0.5686, 0.4217], abs=2e-4
    )


def test_the_heads_are_the_authors_own(real_data):
    theirs = torch.load(real_data / "lpips/vgg.pth", "cpu", weights_only=True).values()
    ours = json.loads((ROOT / "evaluation/lpips_heads.json").read_text()).values()
    assert [x.flatten().tolist() for x in theirs] == [torch.tensor(x).tolist() for x in ours]


def test_it_is_a_distance_between_colour_or_grey_images(random_vgg):
    lpips, image, noise = LPIPS(str(random_vgg)), torch.rand(1, 1, 16, 20), torch.rand(1, 1, 16, 20)
    others = torch.cat([image.lerp(noise, amount) for amount in (0, 0.2, 1)])
    same, near, far = found = lpips(others, image)
    assert same < 1e-8 < near < far
    torch.testing.assert_close(lpips(image.expand(-1, 3, -1, -1), others), found)
    with pytest.raises(UserError, match="at least 16 pixels"):
        lpips(image[..., :15], image[..., :15])


@pytest.mark.parametrize("protocol", ["windows", "paper"])
def test_a_run_reports_it_beside_the_baselines(protocol, random_vgg, tmp_path):
    flags = "--lpips", "--lpips-weights", random_vgg, "--protocol", protocol, "--val-samples", 1
    clip = save_frames(tmp_path / "clip", drifting(3, (48, 48)))
    call(
        "train_superres",
        *flags,
        "--data",
        clip,
        "--val-data",
        clip,
        "--steps",
        1,
        "--out",
        tmp_path / "run",
    )
    last = metrics(tmp_path / "run")[-1]
    assert 0 < last["val/lpips"] < 0.01 and 0 < last["baseline/lpips"] < 0.01


def test_missing_weights_get_a_message_before_training(tmp_path):
    with pytest.raises(UserError, match="--lpips-weights"):
        call("train_superres", "--lpips", "--out", tmp_path / "run")
    save_file({"other": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="does not hold VGG-16"):
        LPIPS(str(tmp_path))
    assert not (tmp_path / "run").exists()


def test_the_wheel_and_a_copy_carry_the_heads_with_their_licence(wheel_files):
    for name in ("evaluation/lpips_heads.json", "evaluation/lpips_heads.license"):
        assert (wheel_files / "visionloops" / name).is_file() and name in files_of("superres")
