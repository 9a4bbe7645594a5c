"""Imports FlowNet2-SD's published checkpoint, and state dicts of NVVL's VSRNet."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from common.errors import UserError
from common.logging import log
from models.pretrained import (
    check_state_dict,
    checkpoint_importer,
    read_state_dict,
    rename_keys,
    stored_model_name,
)
from models.superres.flow import PretrainedFlow
from models.superres.recurrent import RecurrentVSR
from models.superres.vsrnet import VSRNet, VSRNetConfig

_FLOW_PREFIX = "FlowNetSD_network."
# (pattern, replacement) rules, applied in order to each of the original's keys.
_FLOWNET_RENAMES = [
    (r"^conv0", "stem"),
    (r"^conv(\d)\.0", lambda m: f"encoder.{int(m[1]) - 1}.0"),
    (r"^conv(\d)_1\.0", lambda m: f"encoder.{int(m[1]) - 1}.2"),
    (r"^predict_flow6", "predict"),
    (r"^deconv(\d)", lambda m: f"decoder.{5 - int(m[1])}.features"),
    (r"^upsampled_flow\d_to_(\d)", lambda m: f"decoder.{5 - int(m[1])}.flow"),
    (r"^inter_conv(\d)\.0", lambda m: f"decoder.{5 - int(m[1])}.mix"),
    (r"^predict_flow(\d)", lambda m: f"decoder.{5 - int(m[1])}.predict"),
]
_FUSION_RENAMES = [
    (r"^conv1\.0", "extract"),
    (r"^conv1\.1", "extract_norm"),
    (r"^conv2\.0", "fuse"),
    (r"^conv2\.1", "fuse_norm"),
    (r"^conv3", "to_luma"),
]
_TEST_SHIFT = 2  # pixels


def load_upscaler(path: Path) -> VSRNet | RecurrentVSR:
    """Load a recurrent model's folder or run folder, or else whatever `load_vsrnet` takes."""
    is_recurrent = not path.is_file() and stored_model_name(path) == RecurrentVSR.__name__
    return RecurrentVSR.from_pretrained(path) if is_recurrent else load_vsrnet(path)


def load_vsrnet(path: Path) -> VSRNet:
    """Load a model folder, a run folder, or a state dict file of the original VSRNet."""
    return import_vsrnet(path) if path.is_file() else VSRNet.from_pretrained(path)


@checkpoint_importer("the original VSRNet")
def import_vsrnet(path: str | Path) -> VSRNet:
    """Import a saved `state_dict()` of the original VSRNet.

    The original writes no checkpoints, so such a file comes from a user who added saving to it.
    """
    path = Path(path).expanduser()
    stored = read_state_dict(path)
    flow = {
        k.removeprefix(_FLOW_PREFIX): v for k, v in stored.items() if k.startswith(_FLOW_PREFIX)
    }
    fusion = {k: v for k, v in stored.items() if not k.startswith(_FLOW_PREFIX)}
    weights = rename_keys(fusion, _FUSION_RENAMES) | _flow_weights(flow, "flow.network.")
    if not ({"extract.weight", "fuse.weight"} <= weights.keys() and flow):
        hint = " It looks like FlowNet2-SD: give it as --flow." if "conv0.0.bias" in stored else ""
        raise UserError(f"{path} is not a state dict of the original VSRNet.{hint}")
    for norm in ("extract_norm", "fuse_norm"):  # the original's PyTorch predates this counter
        weights.setdefault(f"{norm}.num_batches_tracked", torch.tensor(0))

    # The fusion layer takes the features of all frames, so its shape gives the window's length.
    first = len(weights["extract.weight"])
    second, concatenated = weights["fuse.weight"].shape[:2]
    config = VSRNetConfig(concatenated // first, (first, second), head="sigmoid", flow="flownet")
    with torch.device("meta"):
        check_state_dict(path, weights, VSRNet(config), "the original VSRNet")
    return VSRNet.from_weights(config, weights)


@checkpoint_importer("FlowNet2-SD")
def import_flownet(path: str | Path, divisor: float = 20.0) -> PretrainedFlow:
    """Import `FlowNet2-SD_checkpoint.pth.tar`. `check_flow_unit` verifies the `divisor`."""
    path = Path(path).expanduser()
    weights = _flow_weights(read_state_dict(path), "network.")
    with torch.device("meta"):
        flow = PretrainedFlow(64, divisor)
    check_state_dict(path, weights, flow, "FlowNet2-SD without batch norm")
    flow.to_empty(device="cpu").load_state_dict(weights)
    return flow


def check_flow_unit(flow: PretrainedFlow, insist: bool = False) -> None:
    """Check that `flow`, with its divisor, measures a known 2-pixel shift as 2 pixels.

    Sources disagree on the unit of the published weights' output. A mismatch raises a `UserError`,
    or only logs a warning if `insist` is true.
    """
    noise = torch.rand(1, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    texture = F.interpolate(noise, size=(192, 192), mode="bicubic")[0].clamp(0, 1)
    window = torch.stack([texture.roll(step * _TEST_SHIFT, dims=-1) for step in (-1, 0, 1)])
    with torch.no_grad():
        backward, forward = (
            flow(window[None])[0, :, 0].flatten(1).cpu().median(dim=1).values.tolist()
        )

    found = f"the flow network reads shifts of -2 and 2 pixels as {backward:.3g} and {forward:.3g}"
    if max(abs(backward + _TEST_SHIFT), abs(forward - _TEST_SHIFT)) < 0.3 * _TEST_SHIFT:
        log.info(f"{found}, with the divisor {flow.divisor:g}")
        return
    if insist:
        log.warning(f"{found}; continuing with --flow-divisor {flow.divisor:g} as requested")
    elif backward < 0 < forward and 0.5 < -backward / forward < 2:  # right direction, wrong scale
        divisor = flow.divisor * (forward - backward) / (2 * _TEST_SHIFT)
        raise UserError(f"{found}, so its unit is different. Add --flow-divisor {divisor:.3g}.")
    else:
        raise UserError(
            f"{found}, so it does not seem to be trained. Use --flow dis or self-supervised, "
            f"or use it anyway with --flow-divisor {flow.divisor:g}."
        )


def _flow_weights(stored: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Rename FlowNet2-SD's keys to ours, and put `prefix` before each."""
    return {prefix + name: tensor for name, tensor in rename_keys(stored, _FLOWNET_RENAMES).items()}
