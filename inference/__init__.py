"""Applies trained models to a user's files, with a module for each task.

Each module has one Python call from files or arrays to a result in memory, and a `predict` that
writes that result for `predict.py`. This file has what they all do first: check the options and
the inputs, and get the model ready.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common import _compat  # noqa: F401 (old names)
from common.errors import UserError, reason
from common.files import require_unused
from common.flags import check_bounds
from common.logging import PREDICT
from common.model_folder import locate_model
from data.images import channels_last, to_uint8
from models.pretrained import Pretrained, stored_model_name

T = TypeVar("T")
Model = TypeVar("Model", bound=Pretrained)

Array = np.ndarray | Tensor
Input = str | Path | Array
"""An input of a Python call: a path, or an array in memory."""

# Options that are not passed on as keywords: they name inputs, or say only what is written.
_FILE_OPTIONS = {
    *("inputs", "input", "dem", "image", "sar", "colmap", "poses"),
    *("out", "overwrite", "fps", "crf"),
}


def best_device() -> torch.device:
    """Return the machine's accelerator if it has one, and otherwise the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def check_paths(
    inputs: Sequence[Path], out: Path, suffixes: Collection[str], overwrite: bool
) -> None:
    """Raise a `UserError` if an input is missing or `out` cannot be used.

    `out` must end in one of `suffixes`, or have no suffix to name a folder. An existing file is
    accepted only with `overwrite`, and never if it is also an input.
    """
    if not inputs:
        raise UserError(f"name an input after the model: {PREDICT} MODEL INPUT --out PATH")
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if out.exists() and out.samefile(path):
            raise UserError(f"--out {out} is also an input. Choose another name.")
    if out.suffix and out.suffix.lower() not in suffixes:
        raise UserError(
            f"--out {out} should end in {', '.join(suffixes)}, or have no suffix for a folder."
        )
    if not (out.suffix and out.is_file()):
        require_unused(out, "--out")
    elif not overwrite:
        raise UserError(f"--out {out} already exists. Choose another name, or add --overwrite.")


def as_model(model: Model | str | Path, *kinds: type[Model]) -> Model:
    """Return a model of one of `kinds`. One that is only named is loaded onto the best device."""
    if isinstance(model, str | Path):
        folder = locate_model(model)
        name = stored_model_name(folder)
        kind = next((kind for kind in kinds if kind.__name__ == name), kinds[0])
        return kind.from_pretrained(folder).to(best_device())
    if getattr(model, "task", None) != kinds[0].task:  # a user's own class for the task will do
        raise UserError(
            f"the first argument is a {type(model).__name__}. It should be a "
            f"{' or '.join(kind.__name__ for kind in kinds)}, or its folder or name on the Hub."
        )
    return model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[torch.device]:
    """Yield the model's device, in evaluation mode and without gradients. Modes are restored."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            yield next(model.eval().parameters()).device
    finally:
        for module, training in modes.items():
            module.training = training


def as_keywords(options: Any, without: Collection[str] = ()) -> dict[str, Any]:
    """Return those of a task's `Options` that its Python call takes as `**options`."""
    left_out = {*_FILE_OPTIONS, *without}
    return {name: value for name, value in vars(options).items() if name not in left_out}


def as_options(kind: type[T], keywords: Mapping[str, Any], without: Collection[str] = ()) -> T:
    """Check a Python call's `**options` as flags are checked, and return the task's `Options`."""
    hints = get_type_hints(kind)
    known = [name for name in hints if name not in {*_FILE_OPTIONS, *without}]
    declared = fields(kind)  # type: ignore[arg-type]
    values: dict[str, Any] = {field.name: None for field in declared if field.default is MISSING}
    for name, value in keywords.items():
        if name not in known:
            raise UserError(f"this call has no option {name}. It has {', '.join(known)}.")
        hint = hints[name]
        if get_origin(hint) is tuple:  # one number, or any sequence of them
            value = tuple(as_array(value, name).ravel().tolist())
        values[name] = value.item() if isinstance(value, np.generic) else value
        if not _has_type(values[name], hint):
            expected = hint.__name__ if isinstance(hint, type) else str(hint)
            raise UserError(f"{name} is {value!r}, but must be {expected.replace('typing.', '')}.")
    options = kind(**values)
    try:
        check_bounds(options)
    except UserError as error:  # name the keyword, not the flag
        flag, _, problem = str(error).partition(" ")
        raise UserError(f"{flag[2:].replace('-', '_')} {problem}") from None
    return options


def _has_type(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin is tuple:
        return all(_has_type(item, arguments[0]) for item in value)
    if origin:  # a union
        return any(_has_type(value, argument) for argument in arguments)
    return isinstance(value, int | float if hint is float else hint)


def as_path(path: str | Path) -> Path:
    """Return the path of an input, which must exist."""
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    return path


def as_array(array: Any, name: str) -> np.ndarray:
    """Convert a tensor on any device, or anything else that holds numbers, to NumPy."""
    if isinstance(array, Image.Image):  # its numbers may be palette indices, or inks
        raise UserError(f'{name} is a PIL image. Give its path, or np.array(x.convert("RGB")).')
    if isinstance(array, Tensor):
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    try:
        numbers = np.asanyarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} is not an array of numbers: {reason(error)}.") from error
    if numbers.dtype.kind not in "buif":
        raise UserError(f"{name} is a {type(array).__name__}, and not an array of real numbers.")
    return numbers


def as_frames(source: Input, name: str) -> Path | np.ndarray:
    """Return an input's path, or else its images as uint8 (frames, height, width, 1 or 3).

    An array is one image or several, with channels last, first or absent. Alpha is dropped.
    """
    if isinstance(source, str | Path):
        return as_path(source)
    array = as_array(source, name)
    if array.ndim == 3 and (array.shape[2] <= 4 or len(array) in (1, 3)):
        frames = channels_last(array[None])
    elif array.ndim in (2, 3):
        frames = (array[None] if array.ndim == 2 else array)[..., None]
    else:
        frames = channels_last(array)
    if frames.ndim != 4 or frames.shape[3] not in (1, 3, 4) or not frames.size:
        raise UserError(
            f"{name} has the shape {array.shape}. An image is (height, width, channels) or "
            "(channels, height, width), with 1, 3 or 4 channels; a video has time in front."
        )
    try:
        return to_uint8(frames[..., :3])
    except ValueError as error:
        raise UserError(f"{name} has {error}.") from error


def as_image(source: Input, name: str) -> Path | np.ndarray:
    """Return an input's path, or else its only image as uint8 (height, width, 1 or 3)."""
    frames = as_frames(source, name)
    if isinstance(frames, Path):
        return frames
    if len(frames) > 1:
        raise UserError(f"{name} holds {len(frames)} images. Give one at a time.")
    return np.ascontiguousarray(frames[0])


def from_pixels(pixels: np.ndarray) -> Tensor:
    """Convert channels-last uint8 to (..., channels, height, width) floats in 0..1."""
    return torch.from_numpy(pixels).movedim(-1, -3) / 255
