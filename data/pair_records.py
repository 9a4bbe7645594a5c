"""A pair under OANet's names, as its HDF5 files and `hf:` data sets hold one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from data.pairs import Pair, labelled

REQUIRED = ("xs", "Rs", "ts")
_INTRINSICS = ("f1s", "cx1s", "cy1s", "f2s", "cx2s", "cy2s")
NAMES = (*REQUIRED, "ys", "ratios", "mutuals", *_INTRINSICS)


def from_record(record: Mapping[str, Any], name: str) -> Pair:
    """Without `ys`, the distances come from the pose. Matches that are not finite go."""

    def field(key: str, *shape: int) -> Tensor:
        try:
            values = np.array(record[key], np.float32)
            if values.size and shape[0] == -1 and values.shape[-1] != shape[-1]:
                raise ValueError(f"its shape is {values.shape}")
            return torch.from_numpy(values.reshape(shape if values.size else (0, *shape[1:])))
        except (ValueError, TypeError, IndexError) as error:
            wanted = "x".join(map(str, shape)).replace("-1", "N")
            raise UserError(f"{name}: {key} should hold {wanted} numbers: {error}.") from error

    matches, rotation, translation = field("xs", -1, 4), field("Rs", 3, 3), field("ts", 3)
    if not (len(rotation) and (rotation @ rotation.T - torch.eye(3)).abs().max() < 1e-2):
        raise UserError(f"{name}: Rs is not a rotation: {rotation.tolist()}.")
    if not 0 < translation.norm() < torch.inf:
        raise UserError(f"{name}: ts is {translation.tolist()}, which has no direction.")
    matches = matches.where(matches.abs() < 1e4, torch.nan)  # such as the largest float
    if len(matches) and (reach := float(matches.abs().nanmedian())) > 5:
        raise UserError(f"{name}: xs are about {reach:.0f}. They should be normalised, not pixels.")
    given = {key for key in NAMES if record.get(key) is not None}
    ys, ratios, mutuals = (
        field(key, len(matches)) if key in given else None for key in ("ys", "ratios", "mutuals")
    )
    if any(x is not None and len(x) != len(matches) for x in (ys, ratios, mutuals)):
        raise UserError(f"{name}: ys, ratios and mutuals need a number for each match.")
    intrinsics = None
    if given.issuperset(_INTRINSICS):
        intrinsics = torch.cat([field(k, 2 if k[0] == "f" else 1) for k in _INTRINSICS]).view(2, 4)

    # A ratio that is 0 over 0 says nothing for the match.
    ratios, mutuals = (
        x if x is None else x.nan_to_num(y, y, y) for x, y in [(ratios, 1), (mutuals, 0)]
    )
    if ys is None:
        return labelled(
            matches, rotation, translation, ratios=ratios, mutuals=mutuals, intrinsics=intrinsics
        )
    pair = Pair(matches, ys.nan_to_num(1.0), rotation, translation, ratios, mutuals, intrinsics)
    return pair.select(matches.isfinite().all(dim=1))


def to_record(pair: Pair) -> dict[str, np.ndarray]:
    """With OANet's shapes. What the pair lacks is left out."""
    record = {
        "xs": pair.matches[None],
        "ys": pair.distances[:, None],
        "Rs": pair.rotation,
        "ts": pair.translation[:, None],
        "ratios": pair.ratios,
        "mutuals": pair.mutuals,
    }
    for view, camera in enumerate([] if pair.intrinsics is None else pair.intrinsics, 1):
        record |= {
            f"f{view}s": camera[None, :2],
            f"cx{view}s": camera[2:3],
            f"cy{view}s": camera[3:],
        }
    return {key: values.numpy() for key, values in record.items() if values is not None}
