"""This hierarchical conditional VRNN (Castrejon et al., ICCV 2019) predicts future video frames.

In the shape comments, B is the batch size, K the number of context frames and T the number of
predicted frames. Frames are (C, H, W), and (c, h, w) is the feature map of some stage. Inside the
network, time and batch share the first axis, with time outermost.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple, cast

import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError
from common.flags import PositiveInt
from common.logging import progress_bar
from common.sampling import NoiseSource
from models.fast_paths import ConvTranspose2d, weights_copied_once
from models.layers import Gaussian, Input, check_inputs, kl, kl_at_sample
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
from models.vae.sprites import SpriteWarp
from models.vae.warping import PatchWarp, Warp

PixelLoss = Literal["l1", "l2", "bce"]

_TOP = 5  # the encoder's last stage, whose feature map is 1x1
_LATENT_STAGES = (_TOP, 3, 1)  # the encoder and decoder stage of each level, coarsest first


@dataclass(frozen=True)
class VRNNConfig:
    """Architecture of the VRNN, and the format of its clips. The default sizes are the original's.

    The encoder and the decoder have six stages each, and one or three of them have latents.
    """

    channels: int = 3
    """Number of channels in a frame."""
    size: tuple[PositiveInt, PositiveInt] = (64, 64)
    """Height and width of a frame, each a multiple of 16."""
    context: int = 2
    """Number of context frames that the prediction is conditioned on."""
    levels: int = 3
    """Number of latent levels: 3 for the hierarchical model, or 1."""
    width: int = 64
    """Base number of channels."""
    width_factors: tuple[int, ...] = (1, 2, 4, 8, 8, 8)
    """Number of channels in each of the six stages, finest first, in multiples of `width`."""
    top_latent: int = 10
    """Number of channels in the coarsest latent."""
    fine_latents: tuple[int, int] | None = None
    """Number of channels in the two finer latents; by default, as many as their stages have."""
    conditioned_prior: bool = True
    """Whether each level's prior is conditioned on the coarser latents, as its posterior is."""
    predict_change: bool = False
    """Whether the decoder predicts the difference from the previous frame, instead of the frame."""
    frame_stride: PositiveInt = 1
    """Temporal stride at which videos are sampled for this model. The network does not use it."""
    patch: PositiveInt = field(default=1, kw_only=True)
    """Side of the square of pixels that the finest stage takes as one position."""
    warp: int = field(default=0, kw_only=True)
    """The output shifts the previous frame by up to this many pixels. With 0 it is drawn anew."""
    sprites: int = field(default=0, kw_only=True)
    """Number of rigid sprites that `warp` shifts. With 0 it shifts each patch on its own."""
    skips: bool = field(default=False, kw_only=True)
    """Whether each decoder stage gets the previous frame's features of its own resolution."""

    def __post_init__(self) -> None:
        unit = 16 * self.patch
        if any(side < unit or side % unit for side in self.size):
            raise UserError(
                f"size is {self.size}, but both sides must be multiples of {unit}."
                + (f" That is 16 times --patch {self.patch}." if self.patch > 1 else "")
            )
        if self.warp and self.predict_change:
            raise UserError("--warp and --predict-change are two kinds of output. Choose one.")
        if self.sprites and not (self.warp and self.context > 1):
            raise UserError("--sprites needs a --warp above 0, and a --context of at least 2.")
        if self.levels not in (1, 3):
            raise UserError(f"levels is {self.levels}, but the VRNN has 1 or 3.")
        if len(self.width_factors) != 6 or min(*self.widths, *self.latents, self.context) < 1:
            raise UserError("the VRNN needs six widths, and every width and count above 0.")
        if self.widths[_TOP] < 32:
            raise UserError(
                f"the top stage would have {self.widths[_TOP]} channels, too few for group norm "
                "on a 1x1 feature map. Raise the width or the last width factor to give it 32."
            )

    @property
    def widths(self) -> list[int]:
        """Number of channels in each stage, finest first."""
        return [self.width * factor for factor in self.width_factors]

    @property
    def latents(self) -> list[int]:
        """Number of channels in each latent level, coarsest first."""
        fine = self.fine_latents or [self.widths[stage] for stage in _LATENT_STAGES[1:]]
        return [self.top_latent, *fine][: self.levels]


class Reconstruction(NamedTuple):
    """The output of the training pass. Each list has one entry per latent level, coarsest first."""

    frames: Tensor
    """The reconstructed frames, (B, T, C, H, W)."""
    logits: Tensor | None
    """The frames before the sigmoid; None with `predict_change`, which has no sigmoid."""
    priors: list[Gaussian]
    posteriors: list[Gaussian]
    latents: list[Tensor]
    """Samples of the posteriors. Like both distributions, they are (B, T, latent, h, w)."""

    def error(self, target: Tensor, loss: PixelLoss) -> Tensor:
        """Compute each clip's reconstruction loss, (B,), summed over time, channels and pixels."""
        if loss == "bce":
            logits = self.logits
            if logits is None:
                # A straight-through clamp, so that pixels outside 0..1 still get a gradient.
                excess = (self.frames - self.frames.clamp(1e-3, 1 - 1e-3)).detach()
                logits = (self.frames - excess).logit()
            errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        else:
            difference = self.frames - target
            errors = difference.abs() if loss == "l1" else difference.square()
        return errors.sum(dim=(1, 2, 3, 4))

    def kl(self, closed_form: bool = True) -> Tensor:
        """Compute KL(posterior ‖ prior) as (B, levels), summed over time, channels and pixels.

        Without `closed_form` it is a single-sample estimate, as in the original.
        """
        levels = zip(self.latents, self.posteriors, self.priors, strict=True)
        terms = (kl(q, p) if closed_form else kl_at_sample(z, q, p) for z, q, p in levels)
        return torch.stack([term.sum(dim=(1, 2, 3, 4)) for term in terms], dim=1)


class VRNN(Pretrained):
    """A sequential VAE with a frame encoder, recurrent priors and posteriors, and an LSTM decoder.

    Clips are (batch, time, channels, height, width), in 0..1. Calling the model runs the training
    pass; `sample` rolls out a future. Latent levels and decoder blocks run coarse to fine.
    """

    task = "vae"
    config_class = VRNNConfig
    config: VRNNConfig

    def __init__(self, config: VRNNConfig) -> None:
        super().__init__()
        self.config = config
        widths, latents = config.widths, config.latents
        self._latent_stages = _LATENT_STAGES[: config.levels]
        unit, values = 16 * config.patch, config.channels * config.patch**2
        below_top = (config.size[0] // unit, config.size[1] // unit)  # the size of stage 4's maps
        # The first stage whose maps are 1x1, and whose kernels need only their centre tap.
        first_flat = _TOP - 1 if config.patch > 1 and below_top == (1, 1) else _TOP

        # The frame encoder. Stages 1 to 4 each halve the resolution, and the top pools to 1x1.
        stem = nn.Sequential(Pointwise(values, widths[0]), ResBlock(widths[0], widths[0]))
        self.encoder = nn.ModuleList([stem])
        for stage, (a, b) in enumerate(pairwise(widths), start=1):
            pool, flat = nn.MaxPool2d(below_top if stage == _TOP else 2), stage >= first_flat
            self.encoder.append(nn.Sequential(pool, ResBlock(a, b, flat), ResBlock(b, b, flat)))

        # A prior and a posterior for each level. The `starts` compute the LSTMs' initial states.
        self.priors, self.prior_starts = nn.ModuleList(), nn.ModuleList()
        self.posteriors, self.posterior_starts = nn.ModuleList(), nn.ModuleList()
        for level, stage in enumerate(self._latent_stages):
            width, coarser, top = widths[stage], latents[:level], stage == _TOP
            seen_by_prior = coarser if config.conditioned_prior else []
            self.priors.append(LatentBranch(width, latents[level], seen_by_prior, top))
            self.posteriors.append(LatentBranch(width, latents[level], coarser, top))
            self.prior_starts.append(InitialState(width, config.context))
            self.posterior_starts.append(InitialState(width, config.context))

        # The decoder mirrors the encoder, from the top stage back to full resolution.
        self.decoder, self.decoder_starts = nn.ModuleList(), nn.ModuleList()
        latent_at = dict(zip(self._latent_stages, latents, strict=True))
        for stage in range(_TOP, -1, -1):
            width = widths[stage]
            layer: nn.Conv2d | nn.ConvTranspose2d
            if stage == _TOP:
                layer = ConvTranspose2d(width, widths[stage - 1], below_top)
            elif stage == first_flat:
                layer = ConvTranspose2d(width, widths[stage - 1], 2)
            elif stage > 0:
                layer = ConvTranspose2d(width, widths[stage - 1], 4, stride=2, padding=1)
            else:
                layer = conv3x3(width, width)
            latent, flat = latent_at.get(stage, 0), stage >= first_flat
            self.decoder.append(DecoderBlock(width, latent, layer, flat))
            self.decoder_starts.append(InitialState(width, config.context))

        # The output either draws a frame, as the original's does, or moves the previous one.
        self.warp: Warp | None = None
        sizes = widths[0], latents, config.patch, config.warp
        if config.sprites:
            self.warp = SpriteWarp(*sizes, config.sprites)
        elif config.warp:
            self.warp = PatchWarp(*sizes, config.channels)
        else:
            head = ChangeHead if config.predict_change else conv3x3
            self.to_frame = head(widths[0], values)
        for posterior in self.posteriors if self.warp else []:
            cast(LatentBranch, posterior).start_narrow()

    def forward(self, clips: Tensor, noise: NoiseSource | None = None) -> Reconstruction:
        """Reconstruct the frames after the context, with teacher forcing and posterior samples."""
        self._check_clips(clips, self.config.context + 1)
        batch = len(clips)
        frames = _to_sequence(clips)  # ((K + T) * B, C, H, W)
        seen, motion = self._observe_motion(frames, batch)
        features = self._encode(frames, motion)  # for each stage, ((K + T) * B, c, h, w)

        # Time is outermost, so a range of frames is a slice of the first axis.
        split = self.config.context * batch
        context = slice(split)  # the first K frames
        target = slice(split, None)  # the T frames to reconstruct
        previous = slice(split - batch, -batch)  # the frame before each of those

        # Infer the latents, coarse to fine. The prior sees the frames before the target, and the
        # posterior sees the target too. Both are given the coarser levels' posterior samples.
        priors, posteriors = [], []
        latents: list[Tensor] = []
        for level, stage in enumerate(self._latent_stages):
            x = features[stage]
            p, _ = self.priors[level](x[previous], latents, self.prior_starts[level](x[context]))
            q, _ = self.posteriors[level](
                x[target], latents, self.posterior_starts[level](x[context])
            )
            if self.warp and motion is not None:
                shortcut = self.warp.posterior_shortcut(level, motion[target], x.shape[2:])
                q = Gaussian(q.mean + shortcut, q.log_var)
            priors.append(p)
            posteriors.append(q)
            latents.append(q.draw(_standard_normal(noise, q, batch)))  # (T * B, latent, h, w)

        # Decode. The context's fine detail reaches the decoder through its initial states.
        states = self._initial_decoder_states([x[context] for x in features])
        decoded, _ = self._decode([x[previous] for x in features], latents, states)
        if self.config.predict_change:
            logits = None
            recon = frames[previous] + self._draw(decoded, _changes(frames, batch)[previous])
        elif self.warp:
            logits = self.warp(decoded, type(seen)(*(x[:-batch] for x in seen)))
            recon = logits.sigmoid()
        else:
            logits = self._draw(decoded)  # (T * B, C, H, W)
            recon = logits.sigmoid()

        def to_clips(x: Tensor) -> Tensor:
            return rearrange(x, "(t b) c h w -> b t c h w", b=batch)

        return Reconstruction(
            frames=to_clips(recon),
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
        progress: bool = False,
    ) -> Tensor:
        """Roll out futures from each clip's last K frames, as (B, samples, horizon, C, H, W).

        `temperature` scales the prior's standard deviation, so 0 follows its means. Each latent is
        sampled once and the LSTM states are carried over, so the cost is linear in the horizon.
        """
        self._check_clips(clips, self.config.context)
        batch = len(clips)
        frames = _to_sequence(clips[:, -self.config.context :])  # (K * B, C, H, W)
        seen, motion = self._observe_motion(frames, batch)
        features = self._encode(frames, motion)  # for each stage, (K * B, c, h, w)

        # The context is encoded once, then repeated for each sample. Below, N = B * samples.
        def tile(x: Tensor) -> Tensor:
            return repeat(x, "b c h w -> (b n) h w c", n=samples).contiguous().movedim(-1, 1)

        starts = zip(self.prior_starts, self._latent_stages, strict=True)
        prior_states = [LSTMState(*map(tile, start(features[stage]))) for start, stage in starts]
        states = [LSTMState(*map(tile, s)) for s in self._initial_decoder_states(features)]

        # The rollout starts from the last context frame.
        frame = tile(frames[-batch:])  # (N, C, H, W)
        change = tile(_changes(frames, batch)[-batch:])
        features = [tile(x[-batch:]) for x in features]  # for each stage, (N, c, h, w)
        if self.warp:
            seen = type(seen)(*(x.repeat_interleave(samples, dim=0) for x in seen))

        futures: list[Tensor] = []
        with weights_copied_once(self.encoder, self.priors, self.decoder):
            for step in (
                progress_bar(range(horizon), "frames", horizon) if progress else range(horizon)
            ):
                if step > 0:  # feed the last prediction back in
                    features = self._encode(frame, motion)

                # Sample the latents from the priors, coarse to fine.
                latents: list[Tensor] = []
                for level, stage in enumerate(self._latent_stages):
                    p, prior_states[level] = self.priors[level](
                        features[stage], latents, prior_states[level]
                    )
                    epsilon = _standard_normal(noise, p, len(frame))
                    latents.append(p.draw(temperature * epsilon))  # (N, latent, h, w)

                decoded, states = self._decode(features, latents, states)  # (N, c, h, w)
                if self.config.predict_change:
                    # Changes below one 8-bit level are dropped, so static regions stay exact.
                    predicted = F.hardshrink(self._draw(decoded, change), 1 / 255)
                    next_frame = (frame + predicted).clamp(0, 1)
                    frame, change = next_frame, next_frame - frame
                elif self.warp:
                    frame, seen, motion = self.warp.advance(decoded, seen)
                else:
                    frame = self._draw(decoded).sigmoid()  # (N, C, H, W)
                futures.append(frame)
        return rearrange(futures, "t (b n) c h w -> b n t c h w", b=batch)

    def _observe_motion(self, frames: Tensor, batch: int) -> tuple[Any, Tensor | None]:
        """The warp's state from the last context frame on, and every frame's motion features."""
        if not self.warp:
            return None, None
        sequence, earlier = frames.unflatten(0, (-1, batch)), self.config.context - 1
        seen, motion = self.warp.observe(torch.cat([sequence[:1], sequence])[earlier:])
        return seen, torch.cat([motion.new_zeros(earlier * batch, *motion.shape[1:]), motion])

    def _encode(self, frames: Tensor, motion: Tensor | None = None) -> list[Tensor]:
        """Return every encoder stage's feature maps, finest first."""
        stem, *stages = self.encoder
        x = stem(self._to_patches(frames))
        features = [x if motion is None else x + motion]
        for stage in stages:
            features.append(stage(features[-1]))
        return features

    def _to_patches(self, frames: Tensor) -> Tensor:
        """Fold each patch of (N, C, H, W) frames into the channels, which stay last in memory."""
        if self.config.patch == 1:
            return frames
        patches = F.pixel_unshuffle(frames, self.config.patch)
        return patches.contiguous(memory_format=torch.channels_last)

    def _draw(self, decoded: Tensor, *frames: Tensor) -> Tensor:
        """Apply `to_frame` to the decoder's features and any `frames`, giving (N, C, H, W)."""
        patches = self.to_frame(decoded, *map(self._to_patches, frames)).float()
        return patches if self.config.patch == 1 else F.pixel_shuffle(patches, self.config.patch)

    def _initial_decoder_states(self, context: list[Tensor]) -> list[LSTMState]:
        return [start(x) for start, x in zip(self.decoder_starts, context[::-1], strict=True)]

    def _decode(
        self, features: list[Tensor], latents: list[Tensor], states: list[LSTMState]
    ) -> tuple[Tensor, list[LSTMState]]:
        """Decode the previous frame's top-stage features, adding each latent at its own stage."""
        latent_at = dict(zip(self._latent_stages, latents, strict=True))
        x, new_states = features[_TOP], []
        for index, (block, state) in enumerate(zip(self.decoder, states, strict=True)):
            x, state = block(x, latent_at.get(_TOP - index), state)
            new_states.append(state)
            if self.config.skips:  # the last block keeps the finest stage's resolution
                x = x + features[max(0, _TOP - index - 1)]
        return self.warp.add_latents(x, latents) if self.warp else x, new_states

    def _check_clips(self, clips: Tensor, min_frames: int) -> None:
        shape = ("batch", f"{min_frames} or more frames", self.config.channels, *self.config.size)
        expected = Input("clips", clips, shape, "images")
        check_inputs(self, expected)
        if clips.shape[1] < min_frames:
            raise expected.refusal(self)


def _to_sequence(clips: Tensor) -> Tensor:
    """Flatten clips to (T * B, C, H, W), in the channels-last layout that convolves fastest."""
    return rearrange(clips, "b t c h w -> (t b) h w c").contiguous().movedim(-1, 1)


def _changes(frames: Tensor, batch: int) -> Tensor:
    """Subtract from each frame of a sequence the frame before it. The first frame gives zero."""
    return frames - torch.cat([frames[:batch], frames[:-batch]])


def _standard_normal(noise: NoiseSource | None, like: Gaussian, batch: int) -> Tensor:
    """Sample noise shaped like a sequence of Gaussians, from `noise` or torch's global RNG."""
    if noise is None:
        return torch.randn_like(like.mean)
    return _to_sequence(noise((batch, len(like.mean) // batch, *like.mean.shape[1:])))
