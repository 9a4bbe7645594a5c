"""IODINE (Greff et al., ICML 2019), as in its PyTorch port: the slots of a single picture."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.sampling import NoiseSource, noise_or_default
from models.layers import Gaussian, kl
from models.objects.base import Refinement, Sigma, SlotConfig, SlotModel
from models.objects.blocks import BroadcastDecoder, Refiner, strided_convs
from models.objects.mixture import Slots


@dataclass(frozen=True, kw_only=True)
class IODINEConfig(SlotConfig):
    """The defaults are the port's, for Multi-dSprites."""

    slots: int = 6
    iterations: int = 6
    decoder_layers: int = 5
    refiner_widths: tuple[int, ...] = (32, 32, 32)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.latent < 2:
            raise UserError("IODINE takes a --latent of 2 or more.")


class IODINE(SlotModel):
    """Its prior is a standard normal, and it knows nothing of cameras."""

    config_class = IODINEConfig
    config: IODINEConfig
    _MASK_FLOOR = 1e-12
    _ONLY_THE_LSTM_LINKS_ITERATIONS = True

    def __init__(self, config: IODINEConfig) -> None:
        super().__init__()
        self.config, latent, state = config, config.latent, config.lstm_width
        self.start = nn.Parameter(torch.zeros(2 if config.background_sigma else 1, 2 * latent))
        kernels = [config.kernel] * (config.decoder_layers + 1)
        self.decoder = BroadcastDecoder(latent, config.decoder_width, kernels, True, nn.ELU())
        convolutions = strided_convs(config.refiner_widths, True, nn.ELU())
        convolutions.append(nn.AdaptiveAvgPool2d(1))
        # The second ELU and the read of the LSTM's cell are the port's, and its weights need them.
        mlp = nn.Sequential(nn.Linear(config.refiner_widths[-1], state), nn.ELU(), nn.ELU())
        self.refiner = Refiner(convolutions, mlp, state, latent, read_cell=True)

    def forward(self, images: Tensor, noise: NoiseSource, sigma: Sigma | None = None) -> Refinement:
        """The training pass, on (pictures, 3, height, width) in 0..1."""
        first = self.first_posterior(len(images))
        return self._refine(images, first, self.render, noise, sigma, None)

    @torch.no_grad()
    def infer(
        self,
        images: Tensor,
        *,
        noise: NoiseSource | None = None,
        slots: int | None = None,
        iterations: int | None = None,
    ) -> Refinement:
        """The slots of each picture."""
        first, noise = self.first_posterior(len(images), slots), noise_or_default(noise, images)
        return self._refine(images, first, self.render, noise, None, iterations)

    def render(self, latents: Tensor) -> Slots:
        """Decode (..., slots, latent) `latents`."""
        colours, logits = self.decoder(latents, self.config.size).split([3, 1], dim=-3)
        return self._slots(colours.sigmoid(), logits)

    def _divergence(self, z: Tensor, posterior: Gaussian, entry: Gaussian) -> tuple[Tensor, Tensor]:
        mean, log_var = posterior
        gradient = torch.cat([mean, 0.5 * log_var.expm1()], dim=-1).detach()
        return kl(posterior, Gaussian(z.new_zeros(()), z.new_zeros(()))), gradient

    def _standardised(self, gradient: Tensor) -> Tensor:
        """The means' half and the log-variances' half, each on its own."""
        return super()._standardised(gradient.unflatten(-1, (2, -1))).flatten(-2)
