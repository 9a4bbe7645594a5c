"""What GQN and JUMP share: their settings, their result, and the calls that they answer."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.sampling import NoiseSource, noise_or_default
from common.viewpoints import (
    POSE_ENTRIES,
    ViewpointEncoding,
    Views,
    check_encoding,
    encode_cameras,
    viewpoint_size,
)
from models.layers import Checkpointable, Gaussian, kl
from models.pretrained import Pretrained


@dataclass(frozen=True, kw_only=True)
class ViewModelConfig:
    """train_views.py has an option for each of these, and says what it means."""

    size: tuple[int, int] = (64, 64)
    channels: int = 3
    context_channels: int = 3
    viewpoint: ViewpointEncoding = "cos-sin"
    camera_entries: int = POSE_ENTRIES
    position_scale: float = 1.0
    layers: int = 12
    width: int = 128
    inference_width: int = 128
    canvas_width: int = 128
    latent: int = 3
    kernel: int = 5
    stride: int = 4
    """Pixels to a side of one position of the cells' grid."""
    encoder_widths: tuple[int, ...] = (32, 64, 128, 256)
    encoder_strides: tuple[int, ...] = (2, 2, 2)
    context_views: int = 3
    """How many views a prediction is given, unless the user chooses."""
    clip: tuple[int, int] | None = None
    """For a model of video: the frames from time 0 to time 1, and the stride between them."""

    def __post_init__(self) -> None:
        if self.kernel % 2 == 0:
            raise UserError(f"--kernel is {self.kernel}, but must be odd.")
        check_encoding(self.viewpoint, self.camera_entries)
        if not 0 < len(self.encoder_strides) < len(self.encoder_widths):
            raise UserError("--encoder-strides takes one number or more, fewer than the widths.")
        self.require_multiple(self.stride, "--stride")

    def require_multiple(self, factor: int, of: str) -> None:
        """Refuse a size that `factor` does not divide."""
        if any(side % factor for side in self.size):
            raise UserError(
                f"--size is {self.size[0]} by {self.size[1]}, but must be a multiple of {factor}, "
                f"to fit {of}."
            )

    @property
    def grid(self) -> tuple[int, int]:
        """The height and width of the cells' states."""
        return self.size[0] // self.stride, self.size[1] // self.stride

    @property
    def viewpoint_size(self) -> int:
        """Entries of an encoded camera."""
        return viewpoint_size(self.camera_entries, self.viewpoint)


class Rendering(NamedTuple):
    """A pass through the layers."""

    images: Tensor
    """(scenes, targets, channels, height, width), not clamped."""
    priors: list[Gaussian]
    """A layer each, with the channels last."""
    posteriors: list[Gaussian]

    def kl(self) -> Tensor:
        """For each scene, summed over layers and latents."""
        q, p = (
            Gaussian(*(torch.stack(x, dim=1) for x in zip(*side, strict=True)))
            for side in (self.posteriors, self.priors)
        )
        return kl(q, p).reshape(len(self.images), -1).sum(dim=1)

    def squared_error(self, targets: Views) -> Tensor:
        """For each scene, summed over targets and pixels."""
        return (self.images - targets.pixels).square().sum(dim=(1, 2, 3, 4))


def gaussian_nll(squared_error: Tensor, dimensions: int, sigma: float) -> Tensor:
    """-log p(targets) under pixel noise of deviation `sigma`, with the constant."""
    return squared_error / (2 * sigma**2) + dimensions * math.log(sigma * math.sqrt(2 * math.pi))


class ViewModel(Pretrained, Checkpointable):
    """Draws a scene, of which it has some views, from other cameras."""

    task = "views"
    config: ViewModelConfig

    def forward(self, context: Views, targets: Views, noise: NoiseSource) -> Rendering:
        """The training pass, whose latents come from the posterior."""
        return self._render(self.represent(context), targets.cameras, noise, targets)

    @torch.no_grad()
    def sample(
        self,
        context: Views,
        cameras: Tensor,
        *,
        noise: NoiseSource | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """Pictures in 0..1 at (scenes, views, entries) `cameras`, with latents from the prior."""

        def scaled(shape: tuple[int, ...]) -> Tensor:
            return temperature * noise_or_default(noise, cameras)(shape)

        return self._render(self.represent(context), cameras, scaled, None).images.clamp(0, 1)

    def options(self) -> dict[str, Any]:
        """The options of train_views.py that build this model."""
        options = asdict(self.config) | {"arch": type(self).__name__.lower()}
        if clip := self.config.clip:
            options |= {"frames": clip[0], "frame_stride": clip[1]}
        if options["arch"] == "jump" and self.config.camera_entries == 1:
            options["arch"] = "narratives"
        derived = ("camera_entries", "context_views", "clip")
        return {name: value for name, value in options.items() if name not in derived}

    def represent(self, context: Views) -> Tensor:
        """The sum of the views' encodings: a map a scene, with the channels last."""
        raise NotImplementedError

    def viewpoints(self, cameras: Tensor) -> Tensor:
        """Cameras as this model's weights expect them."""
        return encode_cameras(cameras, self.config.viewpoint, self.config.position_scale)

    def _encode(self, encoder: nn.Module, views: Views) -> Tensor:
        """(scenes, views, height, width, channels)."""

        def encode(images: Tensor, cameras: Tensor) -> Tensor:
            pixels = Views(images, cameras).pixels.flatten(0, 1).movedim(1, -1)
            encoded: Tensor = encoder(pixels, self.viewpoints(cameras).flatten(0, 1))
            return encoded.unflatten(0, cameras.shape[:2])

        return self.by_view(encode, *views)

    def _draws(self, noise: NoiseSource, rows: int) -> tuple[Tensor, ...]:
        """A map of noise for each layer."""
        config = self.config
        return noise((rows, config.layers, config.latent, *config.grid)).movedim(2, -1).unbind(1)

    def _render(
        self, scene: Tensor, cameras: Tensor, noise: NoiseSource, targets: Views | None
    ) -> Rendering:
        raise NotImplementedError
