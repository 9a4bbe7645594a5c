"""A two-way recurrent network for video super-resolution, in the manner of BasicVSR.

See Chan et al., "BasicVSR: The Search for Essential Components in Video Super-Resolution and
Beyond", CVPR 2021. A hidden state runs backward through the clip and another forward, each warped
by optical flow from frame to frame. All convolutions work at low resolution (LR), and a pixel
shuffle makes the high-resolution (HR) frame.

In the shape comments, B is the batch size, T the number of frames, C the state's width, (h, w) the
LR size, and (H, W) the HR size.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError
from common.flags import NonNegativeInt, PositiveInt
from models.fast_paths import Conv2d, weights_copied_once
from models.layers import Input, check_inputs
from models.pretrained import Pretrained
from models.superres.lucas_kanade import lucas_kanade
from models.superres.resampling import Downsampling, Scale, bicubic_subpixels, luma, upscale, warp

_MEAN, _STD = 0.45, 0.25  # of natural images in 0..1
_Flows = list[Tensor | None]


@dataclass(frozen=True)
class RecurrentVSRConfig:
    """The architecture and the degradation that it was trained on, with BasicVSR's sizes."""

    frames: PositiveInt = 15
    """Number of frames in a training clip. With 1, no state passes between frames."""
    width: PositiveInt = 64
    """Number of channels of each hidden state, a multiple of 4."""
    blocks: NonNegativeInt = 30
    """Number of residual blocks in each direction."""
    flow: Literal["none", "lucas-kanade"] = "lucas-kanade"
    """The optical flow by which the states are warped."""
    scale: Scale = 4
    """The super-resolution factor."""
    shrink: Downsampling = "bicubic"
    """How the HR frames were downsampled in training. The network itself does not use this."""
    rounded: bool = True
    """Whether the LR frames were rounded to 8 bits in training. The network does not use this."""

    def __post_init__(self) -> None:
        if self.width % 4:
            raise UserError(f"width is {self.width}, but must be a multiple of 4.")
        if self.flow not in ("none", "lucas-kanade"):
            raise UserError(f"a recurrent model's flow is lucas-kanade or none, not {self.flow}.")


class ResidualBlock(nn.Module):
    """Two convolutions with a skip connection and no normalisation. It starts near the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.second.weight.data *= 0.1

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.relu(self.first(x), inplace=True))


class PropagationCell(nn.Module):
    """One step of one direction: it aligns the state with a frame, and then updates it."""

    def __init__(self, inputs: int, width: int, blocks: int) -> None:
        super().__init__()
        self.merge = Conv2d(width + inputs, width, 3, padding=1)
        self.blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(blocks)))
        # From the start, half of the state is carried over.
        self.merge.weight.data[:, :width, 1, 1] += 0.5 * torch.eye(width)

    def forward(self, state: Tensor, inputs: Tensor, flow: Tensor | None = None) -> Tensor:
        if flow is not None:
            # Warped at LR, the state would lose the subpixel offsets that make neighbours useful.
            # So it is taken for an image of twice the size. Half precision would misplace samples.
            with torch.autocast(state.device.type, enabled=False):
                fine = F.pixel_shuffle(state.to(flow.dtype), 2)  # (B, C/4, 2h, 2w)
                state = F.pixel_unshuffle(warp(fine, 2 * upscale(flow, factor=2)), 2)
        # A soft RMS normalisation: however long the video, the state cannot blow up.
        state = state * (4 * state.square().mean(dim=1, keepdim=True) + 1).rsqrt()
        return self.blocks(
            self.merge(torch.cat([_channels_last(state), inputs], dim=1))
        )  # (B, C, h, w)


class Past(NamedTuple):
    """All that the rest of a video needs of its earlier part."""

    frame: Tensor
    """The latest LR frame, (B, 3, h, w)."""
    state: Tensor
    """The forward state at that frame, (B, C, h, w)."""


class RecurrentVSR(Pretrained):
    """Upscales every frame of a clip of any length, with what all the other frames show.

    The input is always LR: RGB clips of shape (B, T, 3, h, w) in 0..1. `forward` holds the whole
    clip, and `upscale_part` takes a long video a part at a time.
    """

    task = "superres"
    config_class = RecurrentVSRConfig
    config: RecurrentVSRConfig

    def __init__(self, config: RecurrentVSRConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.backward_cell = PropagationCell(3, width, config.blocks)
        # Coupled propagation, as in the paper's IconVSR: the forward cell reads the backward state.
        self.forward_cell = PropagationCell(3 + width, width, config.blocks)
        self.fuse = Conv2d(2 * width, width, 3, padding=1)
        self.to_pixels = Conv2d(width, 3 * config.scale**2, 3, padding=1)
        for parameter in self.to_pixels.parameters():  # start at the bicubic baseline
            nn.init.zeros_(parameter)

    def forward(self, clips: Tensor, burn_in: int = 0) -> Tensor:
        """Predict the HR clips, (B, T, 3, H, W), which are not clamped.

        With `burn_in`, each direction first sees its first frame that many times, without
        gradients. Training on such states keeps the model from drifting in a long, still shot.
        """
        check_inputs(
            self, Input("clips", clips, ("batch", "frames", 3, "height", "width"), "images")
        )
        with weights_copied_once(self):
            _, features = zip(*self._propagate(clips, None, burn_in), strict=True)
        frames = self._reconstruct(clips.flatten(0, 1), torch.stack(features, dim=1).flatten(0, 1))
        return frames.unflatten(0, clips.shape[:2])

    @torch.no_grad()
    def upscale_part(
        self, clips: Tensor, count: int, past: Past | None = None
    ) -> Iterator[tuple[Tensor, Past]]:
        """Yield the first `count` HR frames, (B, 3, H, W) in 0..1. The others are a look-ahead.

        Each comes with the `past` to pass along with a part that starts at the next frame.
        """
        check_inputs(
            self, Input("clips", clips, ("batch", "frames", 3, "height", "width"), "images")
        )
        for now, features in islice(self._propagate(clips, past), count):
            yield self._reconstruct(now.frame, features).clamp_(0, 1), now

    def upscale(self, windows: Tensor) -> Tensor:
        """Super-resolve only the centre frames, (B, 3, H, W), as `VSRNet.upscale` does."""
        *_, (centre, _) = self.upscale_part(windows, windows.shape[1] // 2 + 1)
        return centre

    def upscale_luma(self, windows: Tensor) -> Tensor:
        """The luma of `upscale`, (B, 1, H, W)."""
        return luma(self.upscale(windows))

    def _propagate(
        self, clips: Tensor, past: Past | None, burn_in: int = 0
    ) -> Iterator[tuple[Past, Tensor]]:
        """Yield each frame's `Past`, and its states of both directions, (B, 2C, h, w)."""
        inputs = [_channels_last((frame - _MEAN) / _STD) for frame in clips.unbind(1)]
        to_previous, to_next = self._flows(clips, past)
        from_future = [*self._scan(self.backward_cell, inputs[::-1], to_next[::-1], None, burn_in)]
        from_future.reverse()
        coupled = (torch.cat(pair, dim=1) for pair in zip(inputs, from_future, strict=True))
        from_past = self._scan(self.forward_cell, coupled, to_previous, past, burn_in)
        for frame, state, other in zip(clips.unbind(1), from_past, from_future, strict=True):
            yield Past(frame, state), torch.cat([state, other], dim=1)

    def _scan(
        self,
        cell: nn.Module,
        inputs: Iterable[Tensor],
        flows: _Flows,
        past: Past | None,
        burn_in: int,
    ) -> Iterator[Tensor]:
        """Run a cell along its inputs, and yield its state at each."""
        state = past.state if past else None
        for x, flow in zip(inputs, flows, strict=True):
            if state is None or self.config.frames == 1:
                state = x.new_zeros(len(x), self.config.width, *x.shape[2:])
                with torch.no_grad():
                    for _ in range(burn_in if self.config.frames > 1 else 0):
                        state = cell(state, x)
            state = cell(state, x, flow)
            yield state

    def _flows(self, clips: Tensor, past: Past | None) -> tuple[_Flows, _Flows]:
        """The (B, 2, h, w) flow from each frame to the previous one, and to the next one."""
        count = clips.shape[1]
        frames = torch.cat([past.frame[:, None], clips], dim=1) if past else clips
        if self.config.flow == "none" or 1 in (self.config.frames, frames.shape[1]):
            return [None] * count, [None] * count
        back = lucas_kanade(frames[:, 1:], frames[:, :-1])
        with torch.autocast(clips.device.type, enabled=False):
            onward = warp(-back, -back)  # its inverse, to first order, which saves a second search
        return [None, *back.unbind(1)][-count:], [*onward.unbind(1), None][-count:]

    def _reconstruct(self, frames: Tensor, features: Tensor) -> Tensor:
        """Add the detail that (N, 2C, h, w) `features` hold to the frames' bicubic upscaling."""
        fused = F.relu(self.fuse(_channels_last(features)), inplace=True)
        detail = self.to_pixels(fused)  # (N, 3 scale², h, w)
        scale = self.config.scale
        subpixels = bicubic_subpixels(frames, scale).add_(detail, alpha=_STD)
        # The pixel shuffle. On a CPU, this copy is three times as fast as `F.pixel_shuffle`.
        return rearrange(subpixels, "n (c i j) h w -> n c (h i) (w j)", i=scale, j=scale)


def _channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)
