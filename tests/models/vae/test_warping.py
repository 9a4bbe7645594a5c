"""The VRNN's outputs that shift pixels: patches, and sprites."""

import pytest
import torch

from common.errors import UserError
from models import VRNN, VRNNConfig
from models.vae.sprites import SpriteWarp
from models.vae.warping import shift_grid, window_mean


def model(**changes):
    torch.manual_seed(0)
    return VRNN(VRNNConfig(**{"size": (32, 64), "width": 4, "patch": 2, "warp": 3} | changes))


def sprites_along(*paths):
    """Textured squares on black, each alone in its frame: (time, sprites, 1, 32, 64)."""
    layers = torch.zeros(len(paths[0]), len(paths), 1, 32, 64)
    generator = torch.Generator().manual_seed(0)
    for number, path in enumerate(paths):
        texture = 0.2 + 0.8 * torch.rand(7, 7, generator=generator)
        for time, (y, x) in enumerate(path):
            layers[time, number, 0, y : y + 7, x : x + 7] = texture
    return layers


def test_a_new_patch_warp_continues_a_pan():
    texture = torch.rand(3, 32, 64, generator=torch.Generator().manual_seed(0))
    clip = torch.stack([texture.roll((t, -2 * t), (1, 2)) for t in range(4)])[None]
    inside = (..., slice(10, -10), slice(14, -14))
    futures = model().sample(clip[:, :2], 2)[:, 0]
    torch.testing.assert_close(futures[inside], clip[:, 2:][inside], atol=0.01, rtol=0)


def test_a_new_patch_warp_keeps_a_still_frame_exact():
    frame = torch.rand(1, 1, 3, 32, 64, generator=torch.Generator().manual_seed(0))
    futures = model().sample(frame.expand(-1, 2, -1, -1, -1), 3)[:, 0]
    assert torch.equal(futures, frame.expand_as(futures))


def test_a_new_sprite_warp_carries_sprites_through_each_other():
    paths = [(10, 8 + 3 * t) for t in range(12)], [(6 + t, 44 - 3 * t) for t in range(12)]
    clip = sprites_along(*paths).sum(dim=1).clamp(max=1)[None]
    futures = model(channels=1, sprites=2).sample(clip[:, :2], 10)[:, 0]
    torch.testing.assert_close(futures, clip[:, 2:], atol=0.02, rtol=0)


def test_three_sprites_are_found_and_tracked_through_a_bounce():
    paths = [
        [(3, 4), (4, 6), (5, 8), (2, 7)],
        [(20, 26), (17, 26), (14, 26), (11, 26)],
        [(9, 50), (9, 47), (11, 50), (13, 53)],
    ]
    layers = sprites_along(*paths)
    state, _ = SpriteWarp(4, [2], 2, 3, 3).observe(layers.sum(dim=1, keepdim=True))
    steps = torch.tensor(paths).diff(dim=1).transpose(0, 1)  # (time, sprites, 2)
    found = (3 * state.shift @ shift_grid(3, "cpu")).round().long()
    order = [found[0].tolist().index(step) for step in steps[0].tolist()]
    assert torch.equal(found[:, order], steps)
    torch.testing.assert_close(state.images[:, order], layers[1:], atol=0.02, rtol=0)


@pytest.mark.parametrize("sprites", [0, 2])
def test_the_prior_does_not_see_the_frame_that_it_predicts(sprites):
    vrnn = model(channels=1, sprites=sprites, skips=True, conditioned_prior=False)
    for parameter in vrnn.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    clips = torch.rand(2, 4, 1, 32, 64)
    clips[1, :3] = clips[0, :3]
    out = vrnn(clips)
    for prior, posterior in zip(out.priors, out.posteriors, strict=True):
        torch.testing.assert_close(prior.mean[0], prior.mean[1], atol=1e-4, rtol=0)
        assert (posterior.mean[0, -1] - posterior.mean[1, -1]).abs().max() > 1e-3


def test_the_window_mean_is_average_pooling():
    maps = torch.rand(2, 3, 8, 11)
    torch.testing.assert_close(window_mean(maps, 7), torch.nn.AvgPool2d(7, 1, 3)(maps))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"patch": 4}, "multiples of 64. That is 16 times --patch 4"),
        ({"predict_change": True}, "two kinds of output"),
        ({"sprites": 2, "warp": 0}, "--sprites needs a --warp"),
        ({"sprites": 2, "context": 1}, "--context of at least 2"),
    ],
)
def test_impossible_combinations_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        model(**changes)
