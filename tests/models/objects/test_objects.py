"""MulMON and IODINE with random weights, and the data that they train on."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UserError
from common.sampling import Noise, keyed_rng
from common.viewpoints import Views
from data.scenes.base import ReadConfig
from data.scenes.dataset import BuiltInOptions, SceneData
from data.scenes.sampling import ViewFormat, held_out_objects, training_views
from data.scenes.synthetic import KINDS, RenderedScenes, render
from models import IODINE, IODINEConfig, MulMON, MulMONConfig
from models.objects.mixture import Mixture, Slots
from tests.data.scenes.test_scenes import everything
from tests.support import posed

SIZES = {"size": (16, 20), "slots": 3, "iterations": 3, "latent": 4, "decoder_width": 6}
SIZES |= {"refiner_widths": (4, 4), "lstm_width": 8, "decoder_layers": 2}


def noise(*keys):
    return Noise([(key,) for key in keys], torch.device("cpu"))


def val_samples(path, *columns):
    reading = ReadConfig((8, 8), 3, 3, columns, posed=False)
    data = SceneData(str(path), str(path), reading, BuiltInOptions())
    val = held_out_objects(data, ViewFormat((8, 8), 3, 3, 0), 0)
    return [val.sample(index, keyed_rng(0)) for index in range(len(val))]


@pytest.mark.parametrize("joint", [False, True])
def test_the_closed_forms_are_the_gradients_of_the_likelihood(joint):
    slots = Slots(
        *(torch.randn(2, 4, n, 5, 6, dtype=torch.double).requires_grad_() for n in (3, 1))
    )
    sigma = torch.tensor([0.3, 0.5, 0.5, 0.5]).view(4, 1, 1, 1)
    mixture = Mixture(slots, torch.rand(2, 3, 5, 6), sigma, 1e-6, joint)
    expected = torch.autograd.grad(0.7 * mixture.nll.sum(), [*slots, mixture.masks])
    to_slots, to_masks = mixture.gradients(0.7)
    torch.testing.assert_close((*to_slots, to_masks), expected)


def test_with_joint_channels_black_and_white_slots_cannot_make_red():
    slots = Slots(
        torch.tensor([0.0, 1]).view(2, 1, 1, 1).expand(2, 3, 1, 1), torch.zeros(2, 1, 1, 1)
    )
    red, sigma = torch.tensor([1.0, 0, 0]).view(3, 1, 1), torch.full((2, 1, 1, 1), 0.1)
    apart, joint = (Mixture(slots, red, sigma, 0, joint).nll.item() for joint in (False, True))
    assert joint - apart == pytest.approx(0.5 / 0.1**2 - 2 * np.log(2), abs=1e-3)


@pytest.mark.parametrize("background", [None, 0.08])
def test_scenes_are_independent_and_the_inner_pass_writes_no_gradient(background):
    views = Views(torch.rand(3, 2, 3, 16, 20), torch.randn(3, 2, 5))
    mulmon = MulMON(MulMONConfig(**SIZES, background_sigma=background))
    iodine = IODINE(IODINEConfig(**SIZES, background_sigma=background))
    passes = {
        mulmon: lambda v, n: mulmon(v, v, n, jitter=0.1),
        iodine: lambda v, n: iodine(v.images[:, 0], n),
    }
    for model, run in passes.items():
        out, alone = run(views, noise(0, 1, 2)), run(Views(*(x[2:] for x in views)), noise(2))
        torch.testing.assert_close(out.nll[2:], alone.nll, rtol=1e-4, atol=0)
        assert all(p.grad is None for p in model.parameters())
        (out.nll + out.kl).sum().backward()
        assert all(p.grad is not None for p in model.parameters())  # or DDP fails


def test_a_trained_model_takes_any_number_of_slots_and_iterations(tmp_path):
    IODINE(IODINEConfig(**SIZES)).save_pretrained(tmp_path)
    out = IODINE.from_pretrained(tmp_path).infer(torch.rand(2, 3, 16, 20), slots=6, iterations=9)
    assert (out.slots.masks.shape, out.nll.shape) == ((2, 6, 1, 16, 20), (2, 9))


def test_each_image_keeps_its_restart_with_the_lowest_loss():
    once, thrice = (IODINE(IODINEConfig(**SIZES, beta=0.5, restarts=n)) for n in (1, 3))
    thrice.load_state_dict(once.state_dict())
    images, stream = torch.rand(8, 3, 16, 20), noise(*range(8))
    tries = [once.infer(images, noise=stream) for _ in range(3)]
    best = torch.stack([(x.nll + 0.5 * x.kl)[:, -1] for x in tries]).argmin(dim=0)
    assert len(best.unique()) > 1
    kept = thrice.infer(images, noise=noise(*range(8)))
    for row, number in enumerate(best):
        assert torch.equal(kept.slots.image[row], tries[number].slots.image[row])
        assert torch.equal(kept.posterior.mean[row], tries[number].posterior.mean[row])


def test_a_pixel_that_no_slot_explains_leaves_the_evidence_finite():
    slots = Slots(torch.full((1, 2, 3, 4, 4), 50.0), torch.zeros(1, 2, 1, 4, 4))
    mixture = Mixture(slots, torch.zeros(1, 3, 4, 4), torch.full((2, 1, 1, 1), 0.1), 1e-12)
    to_slots, to_masks = mixture.gradients(1)
    assert mixture.evidence(to_slots.colours, to_masks).isfinite().all()


def test_the_clevr_stand_in_has_the_real_scenes_camera(real_data):
    [real] = everything(real_data / "mulmon")
    listed = json.loads((real_data / "mulmon/clevr_aug/clevr_aug_test.json").read_text())
    objects, layout = listed["scenes"][0]["objects"], KINDS["clevr"].lay_out(keyed_rng(0))
    np.testing.assert_allclose(layout.cameras, real.cameras, atol=2e-3)
    number, sphere = next((n, o) for n, o in enumerate(objects, 1) if o["shape"] == "sphere")
    layout.solids.shape[:] = [1, 0, 0, 0, 0, 0]
    layout.solids.centre[0], layout.solids.size[0] = sphere["3d_coords"], sphere["3d_coords"][2]
    _, [ours] = render(KINDS["clevr"], [layout], (64, 64))
    theirs = real.masks == number  # other objects hide some of it
    assert (theirs & (ours > 0)).sum() > 0.93 * theirs.sum() > 0.7 * (ours > 0).sum()


def test_the_built_in_tabletops_follow_their_rules():
    blocks, clevr = (
        RenderedScenes("blocks", "val", 100, (24, 24)),
        RenderedScenes("clevr", "val", 12, (64, 64)),
    )
    scenes = [*map(blocks.scene, range(100))]
    assert {len(scene.factors) for scene in scenes} == {2, 3}
    assert np.mean([scene.masks == 0 for scene in scenes]) == pytest.approx(0.75, abs=0.02)
    assert all((scene.images[scene.masks == 0] == 102).all() for scene in scenes)
    for scene in map(clevr.scene, range(12)):
        assert 3 <= len(scene.factors) == scene.masks.max() <= 6
        assert np.bincount(scene.masks[0].ravel()).min() >= 48
        assert scene.images[scene.masks == 0].mean() == pytest.approx(154, abs=8)


def test_clevr_labels_follow_their_objects_even_if_the_farthest_is_hidden(tmp_path):
    pool = RenderedScenes("blocks", "val", 3, posed.SIZE)
    scenes = [*map(pool.scene, range(3))]
    hidden = scenes[0].masks * (scenes[0].masks < len(scenes[0].factors))
    scenes[0] = type(scenes[0])(**vars(scenes[0]) | {"masks": hidden})
    posed.clevr_lists(tmp_path, scenes, "train")
    for ours, theirs in zip(everything(tmp_path), scenes, strict=True):
        np.testing.assert_array_equal(ours.masks, theirs.masks)
        np.testing.assert_array_equal(ours.images, theirs.images)
        np.testing.assert_array_equal(ours.factors[:, :2], theirs.factors[:, :2])


@pytest.mark.parametrize(
    "names",
    [("images/{}.jpg", "masks/{}.png"), ("{}.png", "{}_mask.png"), ("img_{}.png", "labels/{}.png")],
)
def test_images_are_paired_with_their_masks(names, tmp_path, caplog):
    mask = np.zeros((16, 24, 3), np.uint8)
    mask[:8, :12], mask[8:] = (200, 0, 0), (0, 0, 9)
    for number in range(3):
        posed.write(tmp_path / names[0].format(number), posed.encoded(mask[..., 0]))
        if number:
            posed.write(tmp_path / names[1].format(number), posed.encoded(mask))
    samples = val_samples(tmp_path)
    assert [sample["objects"] for sample in samples] == [-1, 2, 2]
    assert samples[1]["masks"][0, ::4, ::4].tolist() == [[2, 0], [1, 1]]
    assert samples[0]["targets"].images.shape == (1, 8, 8, 3)
    assert "1 image without a mask" in caplog.text


def test_hub_images_have_masks_only_if_the_label_is_an_image(tmp_path):
    import datasets

    image = [Image.new("L", (28, 28), 200)] * 2
    datasets.Dataset.from_dict({"image": image, "label": [3, 4]}).save_to_disk(tmp_path / "mnist")
    mask = [Image.new("L", (12, 12), 200).crop((-8, -8, 20, 20))] * 2  # one object, on black
    datasets.Dataset.from_dict({"photo": image, "seg": mask}).save_to_disk(tmp_path / "own")
    assert val_samples(f"hf:{tmp_path}/mnist")[0]["objects"] == -1
    with pytest.raises(UserError, match="--columns image=NAME"):
        val_samples(f"hf:{tmp_path}/own")
    assert val_samples(f"hf:{tmp_path}/own", "image=photo", "mask=seg")[1]["objects"] == 1


def test_the_cameras_widen_from_a_quarter_circle_to_the_ring():
    data = SceneData(None, None, ReadConfig(posed.SIZE), BuiltInOptions("blocks-ring", 4))
    samples = training_views(data, ViewFormat(posed.SIZE, 3, 3, 5), (2,), 1, widen=(10, 20))

    def azimuths(step):
        batch = [samples.for_step(step, keyed_rng(0)).sample(0, keyed_rng(n)) for n in range(60)]
        x, y = np.concatenate([s["targets"].cameras[:, :2] for s in batch]).T
        return np.unique(np.degrees(np.arctan2(y, x)).round(1))

    assert azimuths(10).tolist() == [-45, -22.5, 0, 22.5, 45]
    assert (len(azimuths(15)), len(azimuths(20))) == (11, 16)


def test_images_are_split_by_name_whatever_lies_beside_them(tmp_path):
    for split, number in [("train", 0), ("train", 1), ("test", 0), ("test", 1), ("test", 2)]:
        posed.write(tmp_path / f"CLEVR_{split}_{number}.png", posed.encoded(np.zeros((8, 8), "u1")))
    np.savez(tmp_path / "stats.npz", mean=0)
    (tmp_path / "CLEVR_train_scenes.json").write_text('{"scenes": [{"objects": []}]}')
    data = SceneData(str(tmp_path), None, ReadConfig((8, 8), posed=False), BuiltInOptions())
    assert (len(data.train.scenes), len(data.val.scenes)) == (2, 3)


def test_a_background_slot_has_one_colour():
    model = IODINE(IODINEConfig(**SIZES, background_sigma=0.08))
    spread = model.infer(torch.rand(2, 3, 16, 20)).slots.colours.std(dim=(-2, -1))
    assert spread[:, 0].max() < 1e-6 < spread[:, 1:].min()
