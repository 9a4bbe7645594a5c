"""VSRNet with motion compensation (Makansi, Ilg and Brox, GCPR 2017): video at 4 times the size."""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError
from models.layers import SyncedBatchNorm
from models.pretrained import Pretrained
from models.superres.flow import DISFlow, PretrainedFlow, SelfSupervisedFlow, centre_and_neighbours
from models.superres.resampling import (
    SCALE,
    Downsampling,
    crop_border,
    luma,
    pad_edges,
    upscale,
    warp,
)

Head = Literal["residual", "sigmoid"]
Flow = Literal["none", "dis", "self-supervised", "flownet"]

_REACH = 2  # low-resolution pixels that the three convolutions see to each side


@dataclass(frozen=True)
class VSRNetConfig:
    """The network, and how its inputs were made. The default widths are the original's."""

    frames: int = 3
    """The window: an odd number of frames, whose centre is enlarged."""
    widths: tuple[int, int] = (64, 32)
    head: Head = "residual"
    """A correction to the bicubic enlargement, or the original's luma through a sigmoid."""
    flow: Flow = "none"
    flow_width: int = 64
    flow_divisor: float = 20.0
    """Turns the output of a pretrained `flownet` into pixels."""
    shrink: Downsampling = "block"
    """With `rounded`, how training made small frames of sharp ones. The network uses neither."""
    rounded: bool = False

    def __post_init__(self) -> None:
        if self.frames < 1 or self.frames % 2 == 0:
            raise UserError(f"frames is {self.frames}, but a window needs a centre: make it odd.")


class VSRNetOutput(NamedTuple):
    """What a pass gives."""

    luma: Tensor
    """Of the centre frame, (batch, 1, height, width), not clamped."""
    flow_loss: Tensor | None


class VSRNet(Pretrained):
    """Aligns a window's frames with its centre, and fuses their luma with three convolutions.

    It takes only low-resolution RGB windows, (batch, time, 3, height, width) in 0..1. Calling the
    model is the training pass; `upscale` gives colour frames of any size.
    """

    task = "superres"
    config_class = VSRNetConfig
    config: VSRNetConfig

    def __init__(self, config: VSRNetConfig) -> None:
        super().__init__()
        self.config = config
        first, second = config.widths
        self.extract = nn.Conv2d(1, first, 9, padding=4, bias=False)
        self.extract_norm = SyncedBatchNorm(first)
        self.fuse = nn.Conv2d(config.frames * first, second, 5, padding=2, bias=False)
        self.fuse_norm = SyncedBatchNorm(second)
        self.to_luma = nn.Conv2d(second, 1, 5, padding=2)
        if config.head == "residual":  # start at the bicubic baseline
            for parameter in self.to_luma.parameters():
                nn.init.zeros_(parameter)
        else:
            nn.init.normal_(self.to_luma.weight, std=0.1)

        self.flow: nn.Module | None = None
        if config.frames > 1 and config.flow == "dis":
            self.flow = DISFlow()
        elif config.frames > 1 and config.flow == "self-supervised":
            self.flow = SelfSupervisedFlow(config.flow_width)
        elif config.frames > 1 and config.flow == "flownet":
            self.flow = PretrainedFlow(config.flow_width, config.flow_divisor)

    def forward(self, windows: Tensor, flow_pairs: Tensor | None = None) -> VSRNetOutput:
        """With `flow_pairs`, small frames in twos, also the loss of a self-supervised flow."""
        self._check(windows)
        # Half precision would misplace a warp's samples by up to a pixel.
        with torch.autocast(windows.device.type, enabled=False):
            aligned = self.align(windows)
            flow_loss = None
            if flow_pairs is not None and isinstance(self.flow, SelfSupervisedFlow):
                flow_loss = self.flow.loss(upscale(flow_pairs))

        # A convolution of the frames' joined features is the sum of one for each frame.
        shares = self.fuse.weight.chunk(self.config.frames, dim=1)
        x = reduce(Tensor.add_, map(self._fuse_frame, aligned.unbind(1), shares))
        x = F.leaky_relu(self.fuse_norm(x), 0.1, inplace=True)
        x = self.to_luma(x).float()
        if self.config.head == "sigmoid":
            return VSRNetOutput(x.sigmoid(), flow_loss)
        return VSRNetOutput(upscale(luma(_centre(windows)), "bicubic") + 0.1 * x, flow_loss)

    @torch.no_grad()
    def align(self, windows: Tensor) -> Tensor:
        """Each frame's luma, enlarged bilinearly and warped onto the centre frame."""
        blurred = upscale(luma(windows))
        if self.flow is None:
            return blurred
        warped = warp(centre_and_neighbours(blurred)[1], self.flow(upscale(windows)))
        before, after = warped.chunk(2, dim=1)
        return torch.cat([before, _centre(blurred)[:, None], after], dim=1)

    @torch.no_grad()
    def upscale(self, windows: Tensor, tile: int = 256) -> Tensor:
        """The centre frames in RGB, (batch, 3, 4 * height, 4 * width). Call `eval()` first."""
        return self.in_colour(windows, self.upscale_luma(windows, tile))

    @torch.no_grad()
    def upscale_luma(self, windows: Tensor, tile: int = 256) -> Tensor:
        """The luma alone, worked out `tile` small pixels square at a time, to bound the memory."""
        self._check(windows)
        # The outer pixels are repeated, since the convolutions' zeros would leave a rim.
        padded = pad_edges(windows, *[_REACH] * 4)
        height, width = padded.shape[-2:]
        # Without flow this overlap makes tiling exact. Flow wants to see further, but has no limit.
        overlap = _REACH + 2 if self.flow is None else 16
        result = padded.new_empty(len(padded), 1, SCALE * height, SCALE * width)
        for (rows, row_view), (columns, column_view) in product(
            _tiles(height, tile, overlap), _tiles(width, tile, overlap)
        ):
            large = self(padded[..., row_view, column_view]).luma
            kept = large[..., _scaled(rows, row_view.start), _scaled(columns, column_view.start)]
            result[..., _scaled(rows), _scaled(columns)] = kept
        return crop_border(result, SCALE * _REACH)

    def in_colour(self, windows: Tensor, brightness: Tensor) -> Tensor:
        """An enlarged luma with the chroma of the centre frames, as RGB clamped to 0..1."""
        mode = "bicubic" if self.config.head == "residual" else "bilinear"
        rgb = upscale(_centre(windows), mode)
        # Adding one value to R, G and B changes Y alone: this equals a trip through YCbCr.
        return (rgb + (brightness - luma(rgb))).clamp(0, 1)

    def _fuse_frame(self, plane: Tensor, weight: Tensor) -> Tensor:
        """As in the original, each frame has batch statistics of its own."""
        features = self.extract_norm(self.extract(_channels_last(plane)))
        return F.conv2d(F.leaky_relu(features, 0.1, inplace=True), weight, padding=2)

    def _check(self, windows: Tensor) -> None:
        frames = self.config.frames
        if (
            windows.ndim != 5
            or windows.shape[1:3] != (frames, 3)
            or not windows.is_floating_point()
        ):
            raise UserError(
                f"this VSRNet takes floats in 0..1 of shape (batch, {frames}, 3, height, width), "
                f"but got {windows.dtype} of {tuple(windows.shape)}."
            )


def _centre(windows: Tensor) -> Tensor:
    return windows[:, windows.shape[1] // 2]


def _channels_last(plane: Tensor) -> Tensor:
    """With one channel both layouts are the same bytes; the strides decide what the output gets."""
    return plane[:, 0].contiguous()[..., None].movedim(-1, 1)


def _tiles(length: int, tile: int, overlap: int) -> list[tuple[slice, slice]]:
    """Nearly equal parts of an axis, each with the wider view that it is worked out from."""
    count = -(-length // tile)
    edges = [(i * length // count, (i + 1) * length // count) for i in range(count)]
    return [(slice(a, b), slice(max(0, a - overlap), b + overlap)) for a, b in edges]


def _scaled(part: slice, origin: int = 0) -> slice:
    return slice(SCALE * (part.start - origin), SCALE * (part.stop - origin))
