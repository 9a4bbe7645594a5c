"""The recurrent model, its flow, and streaming."""

import pytest
import torch
from torch.nn import functional as F

from common.errors import UserError
from models import RecurrentVSR, RecurrentVSRConfig, VSRNet, VSRNetConfig
from models.superres import crop_border, downsample, resampling, streaming, upscale, warp
from models.superres.lucas_kanade import lucas_kanade
from models.superres.streaming import upscale_frames


def texture(side, seed=0):
    noise = torch.rand(1, 3, side // 6, side // 6, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(noise, (side, side), mode="bicubic")[0].clamp(0, 1)


def clip(frames, side=24):
    return torch.stack([texture(96)[:, 9 : 9 + side, t : t + side] for t in range(frames)])


def as_bytes(images):
    return (255 * images).round().clamp(0, 255).byte()


def perturbed(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def network(**options):
    torch.manual_seed(0)
    return perturbed(RecurrentVSR(RecurrentVSRConfig(**{"width": 4, "blocks": 1} | options)))


@pytest.mark.parametrize("shift", [(0, 0), (1, -2), (22, 9)])
def test_the_flow_finds_a_shift_to_a_fraction_of_an_lr_pixel(shift):
    scene, (right, down) = upscale(texture(180)[None], "bicubic", 2), shift
    first, second = scene[..., 30:286, 30:286], scene[..., 30 - down :, 30 - right :]
    flow = lucas_kanade(*(downsample(x[..., :256, :256], "bicubic") for x in (first, second)))
    error = crop_border(flow - torch.tensor(shift)[:, None, None] / 4, 10).norm(dim=1)
    assert error.mean() < 0.05


def test_flat_frames_have_no_flow():
    assert lucas_kanade(torch.zeros(2, 3, 20, 9), torch.ones(2, 3, 20, 9)).abs().max() < 0.01


def test_the_bicubic_warp_by_gather_is_grid_samples():
    x, flow = torch.rand(2, 3, 7, 9), 3 * torch.randn(2, 2, 7, 9)
    rows, columns = flow[:, 1] + torch.arange(7)[:, None], flow[:, 0] + torch.arange(9)
    found = resampling._sample_cubic_by_gather(x, rows, columns)
    torch.testing.assert_close(found, warp(x, flow, "bicubic"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (9, 6)])
def test_bicubic_subpixels_are_the_plain_upscaling(scale, size):
    x = torch.rand(2, 3, *size)
    found = F.pixel_shuffle(resampling.bicubic_subpixels(x, scale), scale)
    torch.testing.assert_close(found, upscale(x, "bicubic", scale))


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_an_untrained_model_is_bicubic(scale):
    model = RecurrentVSR(RecurrentVSRConfig(width=4, blocks=1, scale=scale))
    torch.testing.assert_close(model(clip(3)[None]), upscale(clip(3)[None], "bicubic", scale))


@pytest.mark.parametrize(("frames", "reached"), [(5, [True] * 5), (1, [0, 0, True, 0, 0])])
def test_a_frame_depends_on_both_sides_unless_the_model_is_the_single_frame_twin(frames, reached):
    clips = clip(5)[None].requires_grad_()
    network(frames=frames)(clips)[:, 2].sum().backward()
    assert clips.grad[0].flatten(1).any(dim=1).tolist() == reached


def test_the_state_stays_bounded_whatever_the_weights():
    model = network()
    with torch.no_grad():
        for cell in (model.forward_cell, model.backward_cell):
            cell.merge.weight *= 5
        assert model(clip(1, 8).expand(1, 200, -1, -1, -1)).abs().max() < 100


def test_burn_in_is_a_still_shot_before_the_clip():
    model, frames = network(flow="none"), clip(1)[None]
    states = []
    model.backward_cell.register_forward_hook(lambda *x: states.append(x[2]))
    model(frames, burn_in=3)
    model(frames.expand(-1, 4, -1, -1, -1))
    torch.testing.assert_close(states[3], states[7])
    assert [x.requires_grad for x in states[:4]] == [False, False, False, True]


@pytest.mark.parametrize("count", [1, 2, 7, 8, 9, 20])
def test_parts_give_the_whole_clips_result_once_the_backward_state_has_no_memory(
    count, monkeypatch
):
    monkeypatch.setattr(streaming, "_PART", 3)
    model, frames = network(), as_bytes(clip(count))
    model.backward_cell.merge.weight.data[:, :4] = 0
    found = torch.stack([*upscale_frames(model, frames)])
    assert (found.int() - as_bytes(model(frames[None] / 255)[0])).abs().max() <= 1


def test_parts_and_tiles_come_close_to_the_whole_clip():
    model, frames = network(), as_bytes(clip(40, 50))
    whole = as_bytes(model(frames[None] / 255)[0]).float()
    assert (whole - upscale(frames.float(), "bicubic")).abs().mean() > 2
    for tile in (256, 20):
        assert (torch.stack([*upscale_frames(model, frames, tile)]) - whole).abs().mean() < 0.1


def test_a_stream_reads_a_bounded_way_ahead():
    read = []
    frames = (read.append(1) or frame for frame in as_bytes(clip(60, 8)))
    ahead = [len(read) - done for done, _ in enumerate(upscale_frames(network(), frames))]
    assert len(ahead) == 60 and max(ahead) == 16


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (3, 40)])
def test_the_smallest_frames_are_upscaled(size):
    frames = torch.full((3, 3, *size), 90, dtype=torch.uint8)
    model = RecurrentVSR(RecurrentVSRConfig(width=4, blocks=1))
    found = torch.stack([*upscale_frames(model, frames)])
    assert found.shape[2:] == (4 * size[0], 4 * size[1]) and (found == 90).all()


@pytest.mark.parametrize("scale", [2, 3])
def test_vsrnets_tiles_are_exact_at_any_scale(scale):
    model, windows = perturbed(VSRNet(VSRNetConfig(widths=(3, 3), scale=scale))), clip(3, 30)[None]
    whole = model.upscale(windows)
    assert whole.shape == (1, 3, 30 * scale, 30 * scale)
    torch.testing.assert_close(model.upscale(windows, tile=11), whole)


def test_vsrnet_aligns_frames_with_lucas_kanade():
    model, windows = VSRNet(VSRNetConfig(widths=(1, 1), flow="lucas-kanade")), clip(3, 32)[None]
    aligned = crop_border(model.align(windows), 16)
    assert (aligned[:, ::2] - aligned[:, 1:2]).abs().mean() < 0.003


def test_the_default_config_has_basicvsrs_sizes_and_bad_ones_are_refused():
    with torch.device("meta"):
        assert 4.5e6 < RecurrentVSR(RecurrentVSRConfig()).parameter_count < 5e6
    with pytest.raises(UserError, match="multiple of 4"):
        RecurrentVSRConfig(width=6)
