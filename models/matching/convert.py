"""Imports checkpoints of the original SGA-Net, sugar-fly/SGA-Net."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor

from models.matching.sganet import SGANet, SGANetConfig
from models.pretrained import check_state_dict, checkpoint_importer, read_state_dict, rename_keys

# From the original's state-dict keys to ours. The rules are applied in order.
_RENAMES = [
    (r"^ds_0", "first"),
    (r"^ds_1", "second"),
    (r"^res\.", "refine."),
    (r"^linear\.", "head."),
    (r"^conv5\.conv", "fusion.last"),
    (r"^(first|second)\.conv\.", r"\1.stem."),
    (r"res_module1", "before"),
    (r"res_module2", "after"),
    (r"embed", "merge"),
    (r"left\.(\d)", lambda m: ["first.0", "first.1", "second.0", "second.1"][int(m[1]) // 2]),
    (r"right\.0", "skip"),
    (r"sga_module\.MDB1\.0", "attention.edge"),
    (r"sga_module\.MDB1\.2", "attention.edge_norm"),
    (r"sga_module\.MDB2\.(\d)", lambda m: f"attention.summary.{int(m[1]) // 2}"),
    (r"sga_module\.MDB3\.(\d)", lambda m: f"attention.widen.{int(m[1]) // 2}"),
    (r"sga_module\.se", "attention.gate"),
    (r"annular\.conv\.([01])", r"annular.within.\1"),
    (r"annular\.conv\.([34])", lambda m: f"annular.across.{int(m[1]) - 3}"),
    (r"sg_transformer\.conv_group1\.(\d)", lambda m: f"context.pool.{int(m[1]) - 1}"),
    (r"sg_transformer\.conv_group2\.(\d)", lambda m: f"context.unpool.{int(m[1]) - 1}"),
    (r"sg_transformer\.transformer", "context.layer"),
    (r"layer\.attention\.linear", "layer.self_attn.out_proj"),
    (r"layer\.attention\.norm", "layer.norm1"),
    (r"output\.expand", "linear1"),
    (r"output\.squeeze", "linear2"),
    (r"output\.norm", "norm2"),
    (r"linear_0", "local_head"),
    (r"linear_1", "global_head"),
]
# Skip projections that the original stores but never applies.
_UNUSED = r"(?<!merge)\.skip\."
# Biases that the next context norm or softmax cancels.
_CANCELLED_BIAS = r"(\.(first|second|summary|widen)\.0|\.edge|\.pool\.2)\.bias$"
# Biases directly before a batch norm, which are folded into its running mean.
_FOLDED_BIAS = r"\.(stem|within|across|mixers|last)\.0\.bias$"
_BATCH_NORM_KEYS = ("weight", "bias", "running_mean", "running_var")


def load_sganet(path: Path) -> SGANet:
    """Load SGA-Net from one of our model or run folders, or from the original's checkpoint file."""
    return import_sganet(path) if path.is_file() else SGANet.from_pretrained(path)


@checkpoint_importer("the original SGA-Net")
def import_sganet(path: str | Path) -> SGANet:
    """Import a checkpoint such as `model_best.pth`, inferring the sizes from its weights."""
    path = Path(path).expanduser()
    weights = _convert_weights(read_state_dict(path))
    config = replace(_infer_config(weights), original_fusion=True)
    with torch.device("meta"):
        check_state_dict(path, weights, SGANet(config), "the original SGA-Net")
    return SGANet.from_weights(config, weights)


def _convert_weights(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert the original's state dict to ours."""
    # The original's 1 x k convolutions are our linear layers.
    weights = {
        name: rearrange(tensor, "o i 1 k -> o (k i)") if tensor.ndim == 4 else tensor
        for name, tensor in rename_keys(stored, _RENAMES).items()
        if not re.search(f"{_UNUSED}|{_CANCELLED_BIAS}", name)
    }

    def join(ours: str, theirs: list[str]) -> None:
        weights[ours] = torch.cat([weights.pop(name) for name in theirs])

    # We store the query, key and value projections as one layer, and likewise the four mixers.
    for kind in ("weight", "bias"):
        for layer in ("first.context.layer", "second.context.layer"):
            parts = [f"{layer}.attention.attention.proj_{part}.{kind}" for part in "qkv"]
            join(f"{layer}.self_attn.in_proj_{kind}", parts)
        join(f"fusion.mixers.0.{kind}", [f"conv{i}.conv.0.{kind}" for i in "1234"])
        join(f"fusion.{kind}", [f"conv{i}.conv.2.{kind}" for i in "1234"])
    for kind in _BATCH_NORM_KEYS:
        join(f"fusion.mixers.1.{kind}", [f"conv{i}.conv.1.{kind}" for i in "1234"])
    counts = [weights.pop(f"conv{i}.conv.1.num_batches_tracked") for i in "1234"]
    weights["fusion.mixers.1.num_batches_tracked"] = counts[0]

    for name in [name for name in weights if re.search(_FOLDED_BIAS, name)]:
        mean = name.replace("0.bias", "1.running_mean")
        weights[mean] = weights[mean] - weights.pop(name)
    return weights


def _infer_config(weights: dict[str, Tensor]) -> SGANetConfig:
    first, second = (len(weights[f"{s}.attention.gate.2.bias"]) for s in ("first", "second"))
    return SGANetConfig(
        width=len(weights["first.stem.0.weight"]),
        depth=sum(bool(re.fullmatch(r"first\.before\.\d+\.first\.1\.bias", k)) for k in weights),
        clusters=len(weights["first.context.pool.2.weight"]),
        neighbours=(first, second),
    )
