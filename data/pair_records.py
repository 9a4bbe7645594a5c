"""A pair under OANet's names, as its HDF5 files and `hf:` data sets hold one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from common.errors import UserError
from common.limits import MATCHES
from data.pairs import Pair, labelled

REQUIRED = ("xs", "Rs", "ts")
_INTRINSICS = ("f1s", "cx1s", "cy1s", "f2s", "cx2s", "cy2s")
NAMES = (*REQUIRED, "ys", "ratios", "mutuals", *_INTRINSICS)
_FOR_NO_NUMBER = {"ys": 1, "ratios": 1, "mutuals": 0}  # 0 over 0 says nothing for a match


def from_record(record: Mapping[str, Any], name: str) -> Pair:
    """Without `ys`, the distances come from the pose. Matches that are not finite go."""

    def field(key: str, *shape: int) -> np.ndarray:
        try:
            values = np.array(record[key], np.float32)
            if values.size and shape[0] == -1 and values.shape[-1] != shape[-1]:
                raise ValueError(f"its shape is {values.shape}")
            return values.reshape(shape if values.size else (0, *shape[1:]))
        except (ValueError, TypeError, IndexError) as error:
            wanted = "x".join(map(str, shape)).replace("-1", "N")
            raise UserError(f"{name}: {key} should hold {wanted} numbers: {error}.") from error

    matches, rotation, translation = field("xs", -1, 4), field("Rs", 3, 3), field("ts", 3)
    with np.errstate(all="ignore"):
        if not (len(rotation) and np.abs(rotation @ rotation.T - np.eye(3)).max() < 1e-2):
            raise UserError(f"{name}: Rs is not a rotation: {rotation.tolist()}.")
        if not 0 < np.linalg.norm(translation) < np.inf:
            raise UserError(f"{name}: ts is {translation.tolist()}, which has no direction.")
    MATCHES.check(len(matches), name)
    sizes = np.abs(matches)
    usable = sizes < 1e4  # unlike NaN, or the largest float
    if 2 * np.count_nonzero(sizes[usable] > 5) > np.count_nonzero(usable):
        reach = np.median(sizes[usable])
        raise UserError(f"{name}: xs are about {reach:.0f}. They should be normalised, not pixels.")

    given = {key for key in NAMES if record.get(key) is not None}
    columns = {"xs": matches}
    for key in given & _FOR_NO_NUMBER.keys():
        values = field(key, len(matches))
        if len(values) != len(matches):
            raise UserError(f"{name}: ys, ratios and mutuals need a number for each match.")
        columns[key] = np.where(np.isfinite(values), values, _FOR_NO_NUMBER[key])
    rows = slice(None) if usable.all() else usable.all(axis=1)
    found = {key: torch.from_numpy(values[rows]) for key, values in columns.items()}
    rest: dict[str, Any] = {key: found.get(key) for key in ("ratios", "mutuals")}
    if given.issuperset(_INTRINSICS):
        intrinsics = np.concatenate([field(k, 2 if k[0] == "f" else 1) for k in _INTRINSICS])
        rest["intrinsics"] = torch.from_numpy(intrinsics.reshape(2, 4))

    pose = torch.from_numpy(rotation), torch.from_numpy(translation)
    if "ys" in found:
        return Pair(found["xs"], found["ys"], *pose, **rest)
    return labelled(found["xs"], *pose, **rest)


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
