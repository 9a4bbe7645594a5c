"""This hierarchical conditional VRNN (Castrejon et al., ICCV 2019) predicts future video frames.

In the shape comments, B is the batch size, K the number of context frames and T the number of
predicted frames. Frames are (C, H, W), and (c, h, w) is the feature map of some stage. Inside the
network, time and batch share the first axis, with time outermost.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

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

    def __post_init__(self) -> None:
        if any(side < 16 or side % 16 for side in self.size):
            raise UserError(f"size is {self.size}, but both sides must be multiples of 16.")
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
        below_top = (config.size[0] // 16, config.size[1] // 16)  # the size of stage 4's maps

        # The frame encoder. Stages 1 to 4 each halve the resolution, and the top pools to 1x1.
        stem = nn.Sequential(Pointwise(config.channels, widths[0]), ResBlock(widths[0], widths[0]))
        self.encoder = nn.ModuleList([stem])
        for stage, (a, b) in enumerate(pairwise(widths), start=1):
            top = stage == _TOP
            pool = nn.MaxPool2d(below_top if top else 2)
            self.encoder.append(nn.Sequential(pool, ResBlock(a, b, top), ResBlock(b, b, top)))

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
            elif stage > 0:
                layer = ConvTranspose2d(width, widths[stage - 1], 4, stride=2, padding=1)
            else:
                layer = conv3x3(width, width)
            self.decoder.append(DecoderBlock(width, latent_at.get(stage, 0), layer, stage == _TOP))
            self.decoder_starts.append(InitialState(width, config.context))

        head = ChangeHead if config.predict_change else conv3x3
        self.to_frame = head(widths[0], config.channels)

    def forward(self, clips: Tensor, noise: NoiseSource | None = None) -> Reconstruction:
        """Reconstruct the frames after the context, with teacher forcing and posterior samples."""
        self._check_clips(clips, self.config.context + 1)
        batch = len(clips)
        frames = _to_sequence(clips)  # ((K + T) * B, C, H, W)
        features = self._encode(frames)  # for each stage, ((K + T) * B, c, h, w)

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
            priors.append(p)
            posteriors.append(q)
            latents.append(q.draw(_standard_normal(noise, q, batch)))  # (T * B, latent, h, w)

        # Decode. The context's fine detail reaches the decoder through its initial states.
        states = self._initial_decoder_states([x[context] for x in features])
        decoded, _ = self._decode(features[_TOP][previous], latents, states)  # (T * B, c, H, W)
        if self.config.predict_change:
            logits = None
            recon = frames[previous] + self.to_frame(decoded, _changes(frames, batch)[previous])
        else:
            logits = self.to_frame(decoded).float()  # (T * B, C, H, W)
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
        features = self._encode(frames)  # for each stage, (K * B, c, h, w)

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

        futures: list[Tensor] = []
        with weights_copied_once(self.encoder, self.priors, self.decoder):
            for step in (
                progress_bar(range(horizon), "frames", horizon) if progress else range(horizon)
            ):
                if step > 0:  # feed the last prediction back in
                    features = self._encode(frame)

                # Sample the latents from the priors, coarse to fine.
                latents: list[Tensor] = []
                for level, stage in enumerate(self._latent_stages):
                    p, prior_states[level] = self.priors[level](
                        features[stage], latents, prior_states[level]
                    )
                    epsilon = _standard_normal(noise, p, len(frame))
                    latents.append(p.draw(temperature * epsilon))  # (N, latent, h, w)

                decoded, states = self._decode(features[_TOP], latents, states)  # (N, c, H, W)
                if self.config.predict_change:
                    # Changes below one 8-bit level are dropped, so static regions stay exact.
                    predicted = F.hardshrink(self.to_frame(decoded, change), 1 / 255)
                    next_frame = (frame + predicted).clamp(0, 1)
                    frame, change = next_frame, next_frame - frame
                else:
                    frame = self.to_frame(decoded).float().sigmoid()  # (N, C, H, W)
                futures.append(frame)
        return rearrange(futures, "t (b n) c h w -> b n t c h w", b=batch)

    def _encode(self, frames: Tensor) -> list[Tensor]:
        """Return every encoder stage's feature maps, finest first."""
        features = []
        for stage in self.encoder:
            frames = stage(frames)
            features.append(frames)
        return features

    def _initial_decoder_states(self, context: list[Tensor]) -> list[LSTMState]:
        return [start(x) for start, x in zip(self.decoder_starts, context[::-1], strict=True)]

    def _decode(
        self, x: Tensor, latents: list[Tensor], states: list[LSTMState]
    ) -> tuple[Tensor, list[LSTMState]]:
        """Decode top-stage features to full resolution, adding each latent at its own stage."""
        latent_at = dict(zip(self._latent_stages, latents, strict=True))
        new_states = []
        for index, (block, state) in enumerate(zip(self.decoder, states, strict=True)):
            x, state = block(x, latent_at.get(_TOP - index), state)
            new_states.append(state)
        return x, new_states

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
