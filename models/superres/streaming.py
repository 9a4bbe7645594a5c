"""Applies either model to a video of any length, in bounded memory.

Frames come and go one at a time, as uint8 tensors (3, height, width) on the CPU.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product

import torch
from torch import Tensor

from models.superres.recurrent import Past, RecurrentVSR
from models.superres.tiling import crop_tile, split_axis, to_hr
from models.superres.vsrnet import VSRNet

TILE = 256
"""The default side of a tile, in LR pixels."""

_PART, _LOOK_AHEAD = 12, 4  # frames that a recurrent model upscales at a time, and sees beyond
_OVERLAP = 16  # LR pixels by which a recurrent model's tiles overlap

Upscaler = VSRNet | RecurrentVSR


def upscale_frames(
    model: Upscaler, frames: Iterable[Tensor], tile: int = TILE, batch: int = 1
) -> Iterator[Tensor]:
    """Yield an HR frame for each LR frame. `tile` is the side of a tile, in LR pixels.

    VSRNet takes `batch` tiles or small frames at once.
    """
    if isinstance(model, RecurrentVSR):
        return _in_parts(model, iter(frames), tile)
    return _in_windows(model, iter(frames), tile, batch)


def _in_parts(model: RecurrentVSR, frames: Iterator[Tensor], tile: int) -> Iterator[Tensor]:
    """The forward state runs through the whole video. The backward one starts anew in each part."""
    device, scale = next(model.parameters()).device, model.config.scale
    length, ahead = (_PART, _LOOK_AHEAD) if model.config.frames > 1 else (1, 0)
    pasts: dict[int, Past] = {}  # of each tile
    waiting = [*islice(frames, length + ahead)]
    while waiting:
        clip = torch.stack(waiting).to(device)[None]  # (1, T, 3, h, w)
        count = length if len(waiting) == length + ahead else len(waiting)
        tiles = [*product(*(split_axis(side, tile, _OVERLAP) for side in clip.shape[-2:]))]
        shape = scale * clip.shape[-2], scale * clip.shape[-1], 3  # laid out as images are
        results: dict[int, Tensor] = {}  # by frame, until its last tile is done
        for number, ((rows, in_rows), (columns, in_columns)) in enumerate(tiles):
            part = model.upscale_part(
                crop_tile(clip, in_rows, in_columns), count, pasts.get(number)
            )
            for time, (hr, pasts[number]) in enumerate(part):
                if number == 0:
                    results[time] = clip.new_empty(shape, device="cpu").movedim(-1, 0)
                kept = hr[0, :, to_hr(rows, scale, in_rows.start)]
                kept = kept[..., to_hr(columns, scale, in_columns.start)].mul_(255).round_()
                results[time][:, to_hr(rows, scale), to_hr(columns, scale)] = kept.byte().cpu()
                if number == len(tiles) - 1:
                    yield results.pop(time)
        waiting = [*waiting[count:], *islice(frames, length + ahead - len(waiting[count:]))]


def _in_windows(model: VSRNet, frames: Iterator[Tensor], tile: int, batch: int) -> Iterator[Tensor]:
    windows, device = _sliding(frames, model.config.frames), next(model.parameters()).device
    methods = ("upscale", "upscale_luma", "in_colour")  # which a user's subclass may replace
    is_ours = all(
        getattr(getattr(model, x, None), "__func__", 0) is vars(VSRNet)[x] for x in methods
    )
    for first in windows:
        tiles = math.prod(math.ceil(side / tile) for side in first.shape[-2:])
        lr = torch.stack([first, *islice(windows, max(1, batch // tiles) - 1)]).to(device)
        at_once = min(batch, tiles)
        if is_ours:
            yield from model.upscale_bytes(lr, tile, at_once).movedim(-1, 1).cpu()
        else:
            hr = model.upscale(lr / 255, tile, *[at_once] * (at_once > 1))
            yield from _to_bytes(hr.float().clamp(0, 1)).cpu()


def _sliding(frames: Iterator[Tensor], length: int) -> Iterator[Tensor]:
    """Yield the window around each frame. The first and last frames are repeated to fill them."""
    window: deque[Tensor] = deque(maxlen=length)
    for frame in chain(frames, (window[-1] for _ in range(length // 2) if window)):
        window.extend([frame] * (1 if window else 1 + length // 2))
        if len(window) == length:
            yield torch.stack([*window])


def _to_bytes(images: Tensor) -> Tensor:
    return (255 * images).round_().byte()
