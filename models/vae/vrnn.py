"""The hierarchical conditional VRNN of Castrejon, Ballas and Courville (ICCV 2019)."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError
from common.sampling import NoiseSource
from models.layers import Gaussian, kl, kl_at_sample
from models.pretrained import Pretrained
from models.vae.blocks import (
    ChangeHead,
    DecoderBlock,
    InitialState,
    LatentBranch,
    LSTMState,
    Pointwise,
    ResBlock,
    conv3x3,
)

PixelLoss = Literal["l1", "l2", "bce"]

_TOP = 5  # the encoder's last stage, whose map is 1x1
_LATENT_STAGES = (_TOP, 3, 1)  # the stage that each level reads and feeds, coarsest first


@dataclass(frozen=True)
class VRNNConfig:
    """The network, and the clips it is for. The default sizes are the original's."""

    channels: int = 3
    size: tuple[int, int] = (64, 64)
    """Height and width of a frame, each a multiple of 16."""
    context: int = 2
    """Frames that the model is given."""
    levels: int = 3
    width: int = 64
    width_factors: tuple[int, ...] = (1, 2, 4, 8, 8, 8)
    """Channels of the six stages, finest first, in units of `width`."""
    top_latent: int = 10
    """Channels of the coarsest latent."""
    fine_latents: tuple[int, int] | None = None
    """Channels of the two finer latents; by default those of their stages."""
    conditioned_prior: bool = True
    """Whether the prior of a level sees the coarser latents, as its posterior does."""
    predict_change: bool = False
    """Whether the decoder gives the change from the previous frame, not the frame."""
    frame_stride: int = 1
    """Video frames from one of the model's frames to the next. The network does not use it."""

    def __post_init__(self) -> None:
        if any(side < 16 or side % 16 for side in self.size):
            raise UserError(f"size is {self.size}, but both sides must be multiples of 16.")
        if self.levels not in (1, 3):
            raise UserError(f"levels is {self.levels}, but the VRNN has 1 or 3.")
        if len(self.width_factors) != 6 or min(*self.widths, *self.latents, self.context) < 1:
            raise UserError("the VRNN needs six widths, and every width and count above 0.")
        if self.widths[_TOP] < 32:
            raise UserError(
                f"the top stage would have {self.widths[_TOP]} channels, too few to normalise a "
                "1x1 map in groups. Raise the width or the last width factor to give it 32."
            )

    @property
    def widths(self) -> list[int]:
        """Channels of each stage."""
        return [self.width * factor for factor in self.width_factors]

    @property
    def latents(self) -> list[int]:
        """Channels of each latent level."""
        fine = self.fine_latents or [self.widths[stage] for stage in _LATENT_STAGES[1:]]
        return [self.top_latent, *fine][: self.levels]


class Reconstruction(NamedTuple):
    """The training pass. Tensors are (batch, time, channels, height, width); lists are by level."""

    frames: Tensor
    logits: Tensor | None
    """`frames` before the sigmoid, if the model has one."""
    priors: list[Gaussian]
    posteriors: list[Gaussian]
    latents: list[Tensor]

    def error(self, target: Tensor, loss: PixelLoss) -> Tensor:
        """The reconstruction loss of each clip, summed over steps, channels and pixels."""
        if loss == "bce":
            logits = self.logits
            if logits is None:  # clamp, but let the gradient pull back what left the range
                excess = (self.frames - self.frames.clamp(1e-3, 1 - 1e-3)).detach()
                logits = (self.frames - excess).logit()
            errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        else:
            difference = self.frames - target
            errors = difference.abs() if loss == "l1" else difference.square()
        return errors.sum(dim=(1, 2, 3, 4))

    def kl(self, closed_form: bool = True) -> Tensor:
        """The KL as (batch, levels), summed over the rest; the original estimates it at a draw."""
        levels = zip(self.latents, self.posteriors, self.priors, strict=True)
        terms = (kl(q, p) if closed_form else kl_at_sample(z, q, p) for z, q, p in levels)
        return torch.stack([term.sum(dim=(1, 2, 3, 4)) for term in terms], dim=1)


class VRNN(Pretrained):
    """Predicts video a frame at a time: a frame encoder, recurrent latents, an LSTM decoder.

    Clips are (batch, time, channels, height, width), in 0..1. Calling the model is the training
    pass; `sample` continues a clip. Latent levels and decoder blocks run coarse to fine.
    """

    task = "vae"
    config_class = VRNNConfig
    config: VRNNConfig

    def __init__(self, config: VRNNConfig) -> None:
        super().__init__()
        self.config = config
        widths, latents = config.widths, config.latents
        self._latent_stages = _LATENT_STAGES[: config.levels]
        below_top = (config.size[0] // 16, config.size[1] // 16)

        stem = nn.Sequential(Pointwise(config.channels, widths[0]), ResBlock(widths[0], widths[0]))
        self.encoder = nn.ModuleList([stem])
        for stage, (a, b) in enumerate(pairwise(widths), start=1):
            top = stage == _TOP
            pool = nn.MaxPool2d(below_top if top else 2)
            self.encoder.append(nn.Sequential(pool, ResBlock(a, b, top), ResBlock(b, b, top)))

        self.priors, self.prior_starts = nn.ModuleList(), nn.ModuleList()
        self.posteriors, self.posterior_starts = nn.ModuleList(), nn.ModuleList()
        for level, stage in enumerate(self._latent_stages):
            width, coarser, top = widths[stage], latents[:level], stage == _TOP
            seen_by_prior = coarser if config.conditioned_prior else []
            self.priors.append(LatentBranch(width, latents[level], seen_by_prior, top))
            self.posteriors.append(LatentBranch(width, latents[level], coarser, top))
            self.prior_starts.append(InitialState(width, config.context))
            self.posterior_starts.append(InitialState(width, config.context))

        self.decoder, self.decoder_starts = nn.ModuleList(), nn.ModuleList()
        latent_at = dict(zip(self._latent_stages, latents, strict=True))
        for stage in range(_TOP, -1, -1):
            width = widths[stage]
            layer: nn.Conv2d | nn.ConvTranspose2d
            if stage == _TOP:
                layer = nn.ConvTranspose2d(width, widths[stage - 1], below_top)
            elif stage > 0:
                layer = nn.ConvTranspose2d(width, widths[stage - 1], 4, stride=2, padding=1)
            else:
                layer = conv3x3(width, width)
            self.decoder.append(DecoderBlock(width, latent_at.get(stage, 0), layer, stage == _TOP))
            self.decoder_starts.append(InitialState(width, config.context))

        head = ChangeHead if config.predict_change else conv3x3
        self.to_frame = head(widths[0], config.channels)

    def forward(self, clips: Tensor, noise: NoiseSource | None = None) -> Reconstruction:
        """Rebuild each frame after the context from its true predecessor and a posterior draw."""
        self._check(clips, self.config.context + 1)
        batch = len(clips)
        split = self.config.context * batch
        context, previous, target = slice(split), slice(split - batch, -batch), slice(split, None)
        frames = _to_sequence(clips)
        features = self._encode(frames)

        priors, posteriors, latents = [], [], list[Tensor]()
        for level, stage in enumerate(self._latent_stages):
            x = features[stage]
            p, _ = self.priors[level](x[previous], latents, self.prior_starts[level](x[context]))
            q, _ = self.posteriors[level](
                x[target], latents, self.posterior_starts[level](x[context])
            )
            priors.append(p)
            posteriors.append(q)
            latents.append(q.draw(_draw(noise, q, batch)))

        states = self._first_decoder_states([x[context] for x in features])
        decoded, _ = self._decode(features[_TOP][previous], latents, states)
        if self.config.predict_change:
            logits = None
            rebuilt = frames[previous] + self.to_frame(decoded, _changes(frames, batch)[previous])
        else:
            logits = self.to_frame(decoded).float()
            rebuilt = logits.sigmoid()

        def to_clips(x: Tensor) -> Tensor:
            return rearrange(x, "(t b) c h w -> b t c h w", b=batch)

        return Reconstruction(
            frames=to_clips(rebuilt),
            logits=None if logits is None else to_clips(logits),
            priors=[Gaussian(*map(to_clips, p)) for p in priors],
            posteriors=[Gaussian(*map(to_clips, q)) for q in posteriors],
            latents=[to_clips(z) for z in latents],
        )

    @torch.no_grad()
    def sample(
        self,
        clips: Tensor,
        horizon: int,
        *,
        samples: int = 1,
        temperature: float = 1.0,
        noise: NoiseSource | None = None,
    ) -> Tensor:
        """Continue each clip from its last frames: (batch, samples, horizon, channels, h, w).

        `temperature` scales the prior's standard deviation, so 0 follows its means. Each latent is
        drawn once and the states are carried, which makes the cost linear in the horizon.
        """
        self._check(clips, self.config.context)
        batch = len(clips)
        frames = _to_sequence(clips[:, -self.config.context :])
        features = self._encode(frames)

        def copies(x: Tensor) -> Tensor:  # the context is encoded once for all of its futures
            return repeat(x, "b c h w -> (b n) h w c", n=samples).contiguous().movedim(-1, 1)

        starts = zip(self.prior_starts, self._latent_stages, strict=True)
        prior_states = [LSTMState(*map(copies, start(features[stage]))) for start, stage in starts]
        states = [LSTMState(*map(copies, s)) for s in self._first_decoder_states(features)]
        latest = [frames, _changes(frames, batch), *features]
        frame, change, *features = (copies(x[-batch:]) for x in latest)

        futures: list[Tensor] = []
        for _ in range(horizon):
            if futures:
                features = self._encode(frame)
            latents: list[Tensor] = []
            for level, stage in enumerate(self._latent_stages):
                p, prior_states[level] = self.priors[level](
                    features[stage], latents, prior_states[level]
                )
                latents.append(p.draw(temperature * _draw(noise, p, len(frame))))
            decoded, states = self._decode(features[_TOP], latents, states)
            if self.config.predict_change:
                # Changes below one 8-bit level are dropped, so that what is still stays exact.
                moved = frame + F.hardshrink(self.to_frame(decoded, change), 1 / 255)
                frame, change = moved.clamp(0, 1), moved.clamp(0, 1) - frame
            else:
                frame = self.to_frame(decoded).float().sigmoid()
            futures.append(frame)
        return rearrange(futures, "t (b n) c h w -> b n t c h w", b=batch)

    def _encode(self, frames: Tensor) -> list[Tensor]:
        features = []
        for stage in self.encoder:
            frames = stage(frames)
            features.append(frames)
        return features

    def _first_decoder_states(self, context: list[Tensor]) -> list[LSTMState]:
        return [start(x) for start, x in zip(self.decoder_starts, context[::-1], strict=True)]

    def _decode(
        self, x: Tensor, latents: list[Tensor], states: list[LSTMState]
    ) -> tuple[Tensor, list[LSTMState]]:
        latent_at = dict(zip(self._latent_stages, latents, strict=True))
        carried = []
        for index, (block, state) in enumerate(zip(self.decoder, states, strict=True)):
            x, state = block(x, latent_at.get(_TOP - index), state)
            carried.append(state)
        return x, carried

    def _check(self, clips: Tensor, least: int) -> None:
        frame = (self.config.channels, *self.config.size)
        if clips.shape[2:] != frame or clips.shape[1] < least or not clips.is_floating_point():
            raise UserError(
                f"this VRNN takes floats in 0..1 of shape (batch, {least} or more frames, "
                f"{', '.join(map(str, frame))}), but got {clips.dtype} of {tuple(clips.shape)}."
            )


def _to_sequence(clips: Tensor) -> Tensor:
    """Time outermost, and channels last in memory, where narrow convolutions are fastest."""
    return rearrange(clips, "b t c h w -> (t b) h w c").contiguous().movedim(-1, 1)


def _changes(frames: Tensor, batch: int) -> Tensor:
    """Each frame of a sequence less the one before it; zero for the first."""
    return frames - torch.cat([frames[:batch], frames[:-batch]])


def _draw(noise: NoiseSource | None, like: Gaussian, batch: int) -> Tensor:
    """Standard normal noise for a sequence of distributions."""
    if noise is None:
        return torch.randn_like(like.mean)
    return _to_sequence(noise((batch, len(like.mean) // batch, *like.mean.shape[1:])))
