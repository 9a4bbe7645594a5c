"""VSRNet, its flow estimators and its resampling, with random weights."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from common.errors import UserError
from models import VSRNet, VSRNetConfig
from models.superres import dis_flow
from models.superres.convert import check_flow_unit, import_flownet, load_vsrnet
from models.superres.flow import DISFlow, SelfSupervisedFlow
from models.superres.resampling import crop_border, downsample, luma, upscale, warp

TINY = VSRNetConfig(widths=(4, 4), flow_width=2)
FLOWS = ["none", "dis", "self-supervised", "flownet"]


def perturbed(**changes):
    """A tiny VSRNet with noise on its weights, so that zero-initialised layers take part."""
    torch.manual_seed(0)
    model = VSRNet(replace(TINY, **changes))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def moving(step, batch=1, side=96):
    """Three frames of a texture that moves `step` pixels to the right a frame."""
    noise = torch.rand(batch, 3, side // 8, side // 8)
    texture = F.interpolate(noise, size=(side, side), mode="bicubic").clamp(0, 1)
    return torch.stack([texture.roll(t * step, dims=-1) for t in (-1, 0, 1)], dim=1)


def test_the_original_has_as_many_parameters():
    assert sum(p.numel() for p in VSRNet(VSRNetConfig()).parameters()) == 159_777


def test_a_new_residual_model_is_bicubic():
    lr = torch.rand(2, 3, 3, 9, 11)
    bicubic = upscale(lr[:, 1], "bicubic").clamp(0, 1)
    torch.testing.assert_close(VSRNet(TINY).eval().upscale(lr), bicubic, atol=1e-5, rtol=0)


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("size", [(1, 1), (5, 70), (23, 17)])
def test_any_size_comes_out_four_times_as_large(flow, size):
    upscaled = perturbed(flow=flow, frames=5).upscale(torch.rand(2, 5, 3, *size), tile=40)
    assert upscaled.shape == (2, 3, 4 * size[0], 4 * size[1])
    assert upscaled.isfinite().all()


@pytest.mark.parametrize("head", ["residual", "sigmoid"])
def test_tiles_leave_no_seams_and_change_nothing_inside(head):
    model, lr = perturbed(head=head), torch.rand(1, 3, 3, 30, 41)
    whole = model.upscale_luma(lr)
    torch.testing.assert_close(model.upscale_luma(lr, tile=7), whole)
    torch.testing.assert_close(crop_border(whole, 12), crop_border(model(lr).luma, 12))


def test_a_flat_frame_gets_no_rim():
    upscaled = perturbed().upscale(torch.full((1, 3, 3, 12, 12), 0.5))
    assert upscaled.max() - upscaled.min() < 1e-5


def test_dis_finds_the_motion_and_aligns_the_frames():
    torch.manual_seed(0)
    hr = moving(3)
    flow = crop_border(DISFlow()(hr), 16).mean(dim=(-2, -1))
    torch.testing.assert_close(flow, torch.tensor([[[-3.0, 0], [3, 0]]]), atol=0.2, rtol=0)
    with_flow, without = (
        crop_border(perturbed(flow=f).align(downsample(hr)), 16) for f in ("dis", "none")
    )
    assert with_flow.std(dim=1).mean() < 0.3 * without.std(dim=1).mean()


def test_the_self_supervised_loss_trains_a_flow():
    torch.manual_seed(0)
    flow = SelfSupervisedFlow(width=4)
    optimizer = torch.optim.Adam(flow.parameters(), 2e-3)
    for _ in range(150):
        windows = moving(2, batch=2, side=64)
        flow.loss(torch.cat([windows[:, 1:], windows[:, :2].flip(1)])).backward()
        optimizer.step()
        optimizer.zero_grad()
    backward, forward = flow(moving(2))[0, :, 0].mean(dim=(1, 2)).tolist()
    assert backward < -1 < 1 < forward


def test_the_warp_and_the_flow_stay_in_float32_under_autocast():
    model, lr, seen = perturbed(flow="self-supervised"), torch.rand(1, 3, 3, 8, 240), []
    model.extract.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(lr)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(lr).luma.dtype == torch.float32
    assert torch.equal(torch.cat(seen[:3]), torch.cat(seen[3:]))


def test_the_warp_follows_each_batchs_shape_and_clamps_at_the_edge():
    for width in (5, 9):
        x = torch.arange(float(width)).expand(1, 1, 3, width)
        flow = torch.tensor([1.5, 0]).view(1, 2, 1, 1).expand(1, 2, 3, width)
        torch.testing.assert_close(warp(x, flow), (x + 1.5).clamp(max=width - 1))


def test_downsampling_by_blocks_by_bicubic_and_with_rounding():
    hr = torch.rand(2, 3, 3, 16, 24)
    torch.testing.assert_close(downsample(hr)[..., 1, 2], hr[..., 4:8, 8:12].mean(dim=(-2, -1)))
    assert downsample(hr, "bicubic").std() < downsample(hr).std()  # its kernel is wider
    levels = 255 * downsample(hr, "bicubic", rounded=True)
    torch.testing.assert_close(levels, levels.round())
    assert luma(torch.ones(3, 1, 1)).item() == pytest.approx(1)


@pytest.mark.parametrize("flow", FLOWS)
def test_a_model_folder_gives_the_model_back(flow, tmp_path):
    model, lr = perturbed(flow=flow, shrink="bicubic", rounded=True), torch.rand(1, 3, 3, 8, 8)
    model.save_pretrained(tmp_path)
    loaded = VSRNet.from_pretrained(tmp_path)
    assert loaded.config == model.config
    assert torch.equal(loaded.upscale(lr), model.upscale(lr))


class ScaledFlow(DISFlow):
    """Stands in for a trained network whose output is `unit` times the flow."""

    divisor = 20.0

    def __init__(self, unit):
        super().__init__()
        self.unit = unit

    def forward(self, windows):
        return super().forward(windows) * self.unit / self.divisor


def test_the_unit_of_an_imported_flow_is_checked(caplog):
    check_flow_unit(ScaledFlow(20))
    assert "with the divisor 20" in caplog.text
    with pytest.raises(UserError, match=r"Add --flow-divisor 0\.0(49|5)"):
        check_flow_unit(ScaledFlow(0.05))
    with pytest.raises(UserError, match="does not seem to be trained"):
        check_flow_unit(ScaledFlow(0))
    check_flow_unit(ScaledFlow(0), insist=True)
    assert "as requested" in caplog.text


def test_the_importers_refuse_other_networks(tmp_path):
    torch.save({"state_dict": {"conv0.0.bias": torch.zeros(64)}}, tmp_path / "a.pth.tar")
    with pytest.raises(UserError, match="does not fit FlowNet2-SD"):
        import_flownet(tmp_path / "a.pth.tar")
    with pytest.raises(UserError, match="give it as --flow"):
        load_vsrnet(tmp_path / "a.pth.tar")


def test_a_flow_that_is_passed_in_takes_the_place_of_the_models_own():
    model = VSRNet(VSRNetConfig(widths=(4, 4), head="sigmoid", flow="dis"))
    windows = torch.rand(2, 3, 3, 16, 16)
    flow = dis_flow(windows)
    assert torch.equal(model(windows, flow=flow).luma, model(windows).luma)
    assert not torch.equal(model(windows, flow=flow + 1).luma, model(windows).luma)
    with pytest.raises(UserError, match=r"for flow.*\(2, 2, 2, 64, 64\)"):
        model(windows, flow=flow[..., :16, :16])


@pytest.mark.parametrize("head", ["residual", "sigmoid"])
@pytest.mark.parametrize(("tile", "at_once"), [(1, 1), (7, 3), (256, 1)])
def test_upscaling_bytes_tile_by_tile_gives_the_whole_frames_colours(head, tile, at_once):
    torch.manual_seed(0)
    model = VSRNet(VSRNetConfig(widths=(2, 2), head=head)).eval()
    windows = torch.randint(256, (2, 3, 3, 9, 17), dtype=torch.uint8)
    expected = (255 * model.upscale(windows / 255)).movedim(1, -1)
    found = model.upscale_bytes(windows, tile, at_once)
    assert found.dtype == torch.uint8 and (found - expected).abs().max() < 0.501
