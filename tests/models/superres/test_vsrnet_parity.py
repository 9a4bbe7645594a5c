"""VSRNet and FlowNet2-SD reproduce the originals' outputs from the originals' weights."""

import pytest
import torch
from torch.nn.utils import get_total_norm

from evaluation import psnr
from models.superres.convert import import_flownet, load_vsrnet
from models.superres.resampling import crop_border, downsample, luma, upscale, warp
from tests.support.parity_cases import Case

FUSION = {
    "conv1": ["extract", "extract_norm"],
    "conv2": ["fuse", "fuse_norm"],
    "conv3": ["to_luma"],
}
FLOWNET = {"conv0": "stem", "predict_flow6": "predict"}
for k in range(1, 7):
    FLOWNET |= {f"conv{k}": f"encoder.{k - 1}.0", f"conv{k}_1": f"encoder.{k - 1}.2"}
for k in range(2, 6):
    FLOWNET[f"deconv{k}"] = f"decoder.{5 - k}.features"
    FLOWNET[f"upsampled_flow{k + 1}_to_{k}"] = f"decoder.{5 - k}.flow"
    FLOWNET[f"inter_conv{k}"] = f"decoder.{5 - k}.mix"
    FLOWNET[f"predict_flow{k}"] = f"decoder.{5 - k}.predict"


def frames_of(case):
    return case.tensors["input/frames"].transpose(1, 2) / 255


def check_scalars(case, ours):
    assert ours.keys() == case.scalars.keys()
    for key, expected in case.scalars.items():
        tolerance = case.tolerance["grad_norms" if "grad" in key else "scalars"]
        assert ours[key].item() == pytest.approx(expected, rel=tolerance), key


def gradient_norm(loss, model, parts):
    parameters = [p for part in parts for p in model.get_submodule(part).parameters()]
    return get_total_norm(torch.autograd.grad(loss, parameters, retain_graph=True))


def test_flownet_matches_the_original(tmp_path):
    case, path = Case("flownetsd"), tmp_path / "FlowNet2-SD_checkpoint.pth.tar"
    torch.save({"epoch": 0, "state_dict": case.state_dict()}, path)
    network = import_flownet(path).network.requires_grad_()
    assert sum(p.numel() for p in network.parameters()) == 45_371_666

    frames = frames_of(case)
    flows = network((frames - frames.mean(dim=(1, 3, 4), keepdim=True)).flatten(1, 2))
    for k, flow in enumerate(flows, start=2):
        case.check(f"flow{k}", flow)
    pixels = upscale(flows[0]) / 20
    case.check("flow_pixels", pixels[..., ::3, ::3])
    case.check("warped_second", warp(frames[:, 1], pixels)[..., ::3, ::3])

    squares = [flow.square().mean() for flow in flows]
    ours = {f"mean_square_flow{k}": square for k, square in enumerate(squares, start=2)}
    ours["probe"] = squares[0] / 1600 + sum(squares[1:])
    ours["probe"].backward()
    for name, part in FLOWNET.items():
        gradients = [p.grad for p in network.get_submodule(part).parameters()]
        ours[f"grad_norm/{name}"] = get_total_norm(gradients)
    check_scalars(case, ours)


@pytest.mark.parametrize(("name", "prefix"), [("vsrnet", "module."), ("vsrnet-lowres", "")])
def test_vsrnet_matches_the_original(name, prefix, tmp_path):
    case = Case(name)
    model = load_vsrnet(case.checkpoint(tmp_path, prefix))
    hr, middle = frames_of(case), case.config["frames"] // 2
    lr, target = downsample(hr), luma(hr[:, middle])
    if name == "vsrnet":  # the original computes flow from the HR frames, and divides by 16
        model.flow.register_forward_pre_hook(lambda *_: (hr,))
        model.flow.divisor = 16

    aligned, prediction = model.align(lr), model(lr).luma
    case.check("flow_pixels", model.flow(upscale(lr))[..., ::5, ::5])
    case.check("aligned", aligned[:, :, 0, ::5, ::5])
    case.check("eval_prediction", prediction[..., ::3, ::3])
    case.check("eval_rgb", model.in_colour(lr, prediction)[..., ::5, ::5])
    trained = model.train()(lr).luma
    case.check("train_prediction", trained[..., ::3, ::3])
    for original in ("conv1", "conv2"):
        for buffer in ("running_mean", "running_var"):
            case.check(
                f"{original}.1.{buffer}", model.get_buffer(f"{FUSION[original][1]}.{buffer}")
            )

    ours = {"eval/psnr": psnr(crop_border(prediction, 12), crop_border(target, 12)).mean()}
    targets = {"": target}
    if name == "vsrnet":
        targets["_as_original"] = blurred = aligned[:, middle]
        two_sides_off = (prediction - blurred)[..., 12:, :-12]
        ours["eval/psnr_as_original"] = -10 * two_sides_off.square().mean().log10()
    for suffix, truth in targets.items():
        ours[f"eval/loss{suffix}"] = (prediction - truth).square().mean()
        ours[f"train/loss{suffix}"] = loss = (trained - truth).square().mean()
        for original, parts in FUSION.items():
            ours[f"train/grad_norm{suffix}/{original}"] = gradient_norm(loss, model, parts)
    check_scalars(case, ours)
