"""MulMON (Li et al., NeurIPS 2020): slots, refined view by view and drawn for any camera."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.private_apis import uncompiled
from common.sampling import NoiseSource, noise_or_default
from common.viewpoints import (
    POSE_ENTRIES,
    ViewpointEncoding,
    Views,
    check_encoding,
    encode_cameras,
    viewpoint_size,
)
from models.layers import Gaussian, kl_at_sample
from models.objects.base import Refinement, Sigma, SlotConfig, SlotModel
from models.objects.blocks import BroadcastDecoder, Refiner, mlp, strided_convs
from models.objects.mixture import Slots


@dataclass(frozen=True, kw_only=True)
class MulMONConfig(SlotConfig):
    """The defaults are the original's, for CLEVR."""

    viewpoint: ViewpointEncoding = "azimuth"
    camera_entries: int = POSE_ENTRIES
    position_scale: float = 1.0
    view_width: int = 128
    projector_width: int = 512
    refiner_padding: bool = False
    context_views: int = 5
    """How many views a prediction is given, unless the user chooses."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.viewpoint, self.camera_entries)
        if min(self.refined_size) < 1:
            raise UserError(
                f"--size {min(self.size)} is too small for {len(self.refiner_widths)} unpadded "
                "layers of the refiner. Add --refiner-padding, or give fewer --refiner-widths."
            )

    @property
    def refined_size(self) -> tuple[int, int]:
        """Of the refiner's last map."""
        height, width = self.size
        for _ in self.refiner_widths:
            height, width = ((n - 1) // 2 + self.refiner_padding for n in (height, width))
        return height, width


class MulMONOutput(NamedTuple):
    """The parts of the loss, for each scene."""

    nll: Tensor
    """(scenes, observed views, iterations)."""
    kl: Tensor
    query_nll: Tensor
    """(scenes, queries)."""


class MulMON(SlotModel):
    """A slot's latent is the same from every side; a projector turns it to face a camera."""

    config_class = MulMONConfig
    config: MulMONConfig
    _MASK_FLOOR = 1e-6
    _ONLY_THE_LSTM_LINKS_ITERATIONS = False

    def __init__(self, config: MulMONConfig) -> None:
        super().__init__()
        self.config, latent, state = config, config.latent, config.lstm_width
        entries = viewpoint_size(config.camera_entries, config.viewpoint)
        self.start = nn.Parameter(
            torch.randn(2 if config.background_sigma else 1, 2 * latent) - 0.5
        )
        self.view_encoder = mlp(entries, config.view_width, entries)
        self.projector = mlp(latent + entries, config.projector_width, latent)
        kernels = [*[config.kernel] * config.decoder_layers, 1]
        relu = nn.ReLU(inplace=True)
        self.decoder = BroadcastDecoder(latent, config.decoder_width, kernels, False, relu)
        convolutions = strided_convs(config.refiner_widths, config.refiner_padding, relu)
        features = config.refiner_widths[-1] * config.refined_size[0] * config.refined_size[1]
        head = mlp(features, 2 * state, state)
        self.refiner = Refiner(convolutions, head, state, latent, read_cell=False)

    @uncompiled(recursive=False)  # or each number of views would be compiled anew
    def forward(
        self,
        context: Views,
        targets: Views,
        noise: NoiseSource,
        sigma: Sigma | None = None,
        jitter: float = 0.0,
    ) -> MulMONOutput:
        """The training pass. `jitter` is the deviation of noise on the viewpoints."""
        seen, asked = (self.viewpoints(views.cameras) for views in (context, targets))
        if jitter:
            seen, asked = (x + jitter * noise(x.shape) for x in (seen, asked))
        views = self._observe(context.pixels, seen, noise, sigma, None, None)

        def nll(viewpoints: Tensor, latents: Tensor, images: Tensor) -> Tensor:
            queries = self._decode(self.view_encoder(viewpoints), latents)
            return self.mixture(queries, images, sigma).nll

        latents = self._draw(views[-1].posterior, asked.shape[1], noise)
        return MulMONOutput(
            torch.stack([view.nll for view in views], dim=1),
            torch.stack([view.kl for view in views], dim=1),
            self.by_view(nll, asked, latents, targets.pixels),
        )

    @torch.no_grad()
    def infer(
        self,
        context: Views,
        *,
        noise: NoiseSource | None = None,
        slots: int | None = None,
        iterations: int | None = None,
    ) -> list[Refinement]:
        """The slots after each view in turn. The last posterior knows them all."""
        viewpoints, noise = self.viewpoints(context.cameras), noise_or_default(noise, self.start)
        return self._observe(context.pixels, viewpoints, noise, None, slots, iterations)

    @torch.no_grad()
    def query(
        self, posterior: Gaussian, cameras: Tensor, noise: NoiseSource | None = None
    ) -> Slots:
        """The slots at (scenes, views, entries) `cameras`, with a fresh draw for each view."""
        latents = self._draw(posterior, cameras.shape[1], noise_or_default(noise, self.start))
        return self.render(latents, cameras)

    def render(self, latents: Tensor, cameras: Tensor) -> Slots:
        """(..., slots, latent) `latents` as (..., entries) `cameras` see them."""
        return self._decode(self.view_encoder(self.viewpoints(cameras)), latents)

    def viewpoints(self, cameras: Tensor) -> Tensor:
        """Cameras as this model's weights expect them."""
        return encode_cameras(cameras, self.config.viewpoint, self.config.position_scale)

    @uncompiled(recursive=False)
    def _observe(
        self,
        images: Tensor,
        viewpoints: Tensor,
        noise: NoiseSource,
        sigma: Sigma | None,
        slots: int | None,
        iterations: int | None,
    ) -> list[Refinement]:
        posterior, views = self.first_posterior(len(images), slots), []
        for image, code in zip(
            images.unbind(1), self.view_encoder(viewpoints).unbind(1), strict=True
        ):
            decode = partial(self._decode, code)
            views.append(self._refine(image, posterior, decode, noise, sigma, iterations))
            posterior = views[-1].posterior  # it starts the next view, and is that one's prior
        return views

    def _draw(self, posterior: Gaussian, views: int, noise: NoiseSource) -> Tensor:
        scenes, *each = posterior.mean.shape
        return Gaussian(*(x[:, None] for x in posterior)).draw(noise((scenes, views, *each)))

    def _decode(self, code: Tensor, latents: Tensor) -> Slots:
        code = code[..., None, :].expand(*latents.shape[:-1], -1)
        decoded = self.decoder(self.projector(torch.cat([latents, code], -1)), self.config.size)
        return self._slots(*decoded.split([3, 1], dim=-3))

    def _divergence(self, z: Tensor, posterior: Gaussian, entry: Gaussian) -> tuple[Tensor, Tensor]:
        """An estimate from the one draw, against the posterior that the view began with."""
        if posterior is entry:
            return torch.zeros_like(z), z.new_zeros(())
        with torch.no_grad():
            to_z = (z - entry.mean) * (-entry.log_var).exp()
            gradient = torch.cat([to_z, 0.5 * to_z * (z - posterior.mean) - 0.5], dim=-1)
        return kl_at_sample(z, posterior, entry), gradient
