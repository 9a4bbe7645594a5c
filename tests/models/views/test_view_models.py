"""GQN, JUMP and their layers, with random weights."""

import pytest
import torch
from torch.nn import functional as F

from common.errors import UserError
from common.sampling import Noise
from common.viewpoints import Views
from models import GQN, JUMP, GQNConfig, JUMPConfig
from models.grid_layers import Conv, Upsample
from models.views.gqn import Canvas
from models.views.initialisation import init_view_weights

SIZES = {"size": (16, 32), "width": 6, "inference_width": 5, "canvas_width": 4, "kernel": 3}
SIZES |= {"layers": 3, "encoder_widths": (4, 4, 6, 8)}


def views(count, channels=3, entries=5):
    return Views(torch.rand(2, count, channels, 16, 32), torch.randn(2, count, entries))


def noise():
    return Noise([(0,), (1,)], torch.device("cpu"))


@pytest.mark.parametrize("shape", [{"kernel": 1}, {"kernel": 5}, {"stride": 2}, {"stride": (2, 3)}])
def test_the_fast_convolutions_equal_the_plain_one(shape):
    layer, x = Conv(3, 4, **shape), torch.randn(2, 4, 6, 3)

    def plain(x):
        parts = (layer.weight, layer.bias, layer.stride, layer.padding)
        return F.conv2d(x.movedim(-1, 1), *parts).movedim(1, -1)

    torch.testing.assert_close(layer(x), plain(x))
    expected = plain(x[:, :1, :1].expand_as(x))
    torch.testing.assert_close(layer.tiled(x[:, 0, 0], (4, 6)).expand_as(expected), expected)


def test_the_implicit_canvas_equals_an_explicit_one():
    first, second = Upsample(5, 4, 2, bias=False), Upsample(5, 4, 2, bias=False)
    reader, head, canvas, plain = Conv(4, 4, stride=2, bias=False), Conv(4, 3), Canvas(), 0
    for paint in (first, first, second):
        hidden = torch.randn(2, 3, 3, 5)
        canvas.add(paint, hidden)
        plain += F.conv_transpose2d(hidden.movedim(-1, 1), paint.weight, stride=2).movedim(1, -1)
        torch.testing.assert_close(canvas.reading(reader)(), reader(plain))
    torch.testing.assert_close(canvas.image(head), head(plain))


CONFIGS = [
    GQNConfig(**SIZES, encoder=encoder, shared_core=shared, tile=tile)
    for encoder in ("pyramid", "tower", "pool")
    for shared, tile in [(False, False), (True, True)]
]
CONFIGS += [
    GQNConfig(**SIZES | {"layers": 1}, encoder="tower", shared_core=True, stride=8),
    GQNConfig(**SIZES, channels=4, context_channels=1, camera_entries=6),
    JUMPConfig(**SIZES),
    JUMPConfig(**SIZES, channels=2, context_channels=5, camera_entries=1, stride=4),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_every_weight_is_used_and_a_saved_model_samples_the_same(config, tmp_path):
    model = (GQN if isinstance(config, GQNConfig) else JUMP)(config)
    context = views(3, config.context_channels, config.camera_entries)
    targets = views(2, config.channels, config.camera_entries)
    init_view_weights(model, 0.4, 0.4, context.cameras[0])
    out = model(context, targets, noise())
    assert out.kl().tolist() == pytest.approx([0, 0], abs=1e-4)
    (out.kl() + out.squared_error(targets)).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []  # or DDP fails

    model.save_pretrained(tmp_path)
    sampled = [
        m.sample(context, targets.cameras, noise=noise())
        for m in (model, type(model).from_pretrained(tmp_path))
    ]
    assert sampled[0].shape == targets.images.shape
    assert torch.equal(*sampled)


def test_jump_samples_one_scene_for_all_cameras_and_gqn_one_for_each():
    context, twice = views(3), torch.randn(2, 1, 5).expand(2, 2, 5)
    jump, gqn = JUMP(JUMPConfig(**SIZES)), GQN(GQNConfig(**SIZES))
    for model in (jump, gqn):
        model.to_image.bias.data.fill_(0.5)  # clear of the clamp
    torch.testing.assert_close(*jump.sample(context, twice).unbind(dim=1), atol=1e-6, rtol=0)
    assert not torch.equal(jump.sample(context, twice), jump.sample(context, twice))
    assert not torch.allclose(*gqn.sample(context, twice).unbind(dim=1), atol=1e-6, rtol=0)
    assert torch.equal(*(gqn.sample(context, twice, temperature=0) for _ in range(2)))


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (GQNConfig, {"kernel": 4}, "--kernel is 4, but must be odd"),
        (GQNConfig, {"size": (30, 32)}, "--size is 30 by 32, but must be a multiple of 4"),
        (GQNConfig, {"camera_entries": 3}, "Use --viewpoint raw"),
        (JUMPConfig, {"stride": 2}, "JUMP needs a multiple of 4"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_by_flag(config, changes, message):
    with pytest.raises(UserError, match=message):
        config(**changes)
