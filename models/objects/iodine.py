"""IODINE (Greff et al., ICML 2019) splits a single image into object slots, without labels.

This follows zhixuan-lin's PyTorch port. Shapes use the letters of models/objects/base.py.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.flags import PositiveInt
from common.sampling import NoiseSource, noise_or_default
from models.layers import Gaussian, Input, check_inputs, kl
from models.objects.base import Refinement, Sigma, SlotConfig, SlotModel
from models.objects.blocks import BroadcastDecoder, Refiner, strided_convs
from models.objects.mixture import Slots


@dataclass(frozen=True, kw_only=True)
class IODINEConfig(SlotConfig):
    """IODINE's architecture. The defaults are the PyTorch port's, for Multi-dSprites."""

    slots: int = 6
    iterations: int = 6
    decoder_layers: int = 5
    refiner_widths: tuple[int, ...] = (32, 32, 32)
    restarts: PositiveInt = 1
    """Number of times that `infer` starts anew, since refinement can end in a local optimum."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.latent < 2:
            raise UserError("IODINE needs a --latent of at least 2.")


class IODINE(SlotModel):
    """A single-image slot model, with a standard normal prior and no cameras."""

    config_class = IODINEConfig
    config: IODINEConfig
    _MASK_FLOOR = 1e-12
    _DETACH_REFINER_INPUTS = True

    def __init__(self, config: IODINEConfig) -> None:
        super().__init__()
        self.config = config
        latent, state = config.latent, config.lstm_width
        self.start = nn.Parameter(torch.zeros(2 if config.background_sigma else 1, 2 * latent))
        kernels = [config.kernel] * (config.decoder_layers + 1)
        self.decoder = BroadcastDecoder(latent, config.decoder_width, kernels, True, nn.ELU())
        convolutions = strided_convs(config.refiner_widths, True, nn.ELU())
        convolutions.append(nn.AdaptiveAvgPool2d(1))
        # The port applies ELU twice and reads the LSTM's cell state. Its weights depend on both.
        mlp = nn.Sequential(nn.Linear(config.refiner_widths[-1], state), nn.ELU(), nn.ELU())
        self.refiner = Refiner(convolutions, mlp, state, latent, read_cell=True)

    def forward(self, images: Tensor, noise: NoiseSource, sigma: Sigma | None = None) -> Refinement:
        """The training pass: iterative inference on (B, 3, H, W) images in 0..1."""
        check_inputs(self, Input("images", images, ("batch", 3, *self.config.size), "images"))
        initial = self.first_posterior(len(images))  # (B, K, D)
        return self._refine(images, initial, self.render, noise, sigma, None)

    @torch.no_grad()
    def infer(
        self,
        images: Tensor,
        *,
        noise: NoiseSource | None = None,
        slots: int | None = None,
        iterations: int | None = None,
    ) -> Refinement:
        """Infer the slots of each image. `slots` and `iterations` default to the config's.

        Of the config's `restarts`, each image keeps the one with the lowest final loss.
        """
        check_inputs(self, Input("images", images, ("batch", 3, *self.config.size), "images"))
        initial = self.first_posterior(len(images), slots)  # (B, K, D)
        noise = noise_or_default(noise, images)
        config = self.config
        tries = [
            self._refine(images, initial, self.render, noise, None, iterations)
            for _ in range(config.restarts)
        ]
        losses = torch.stack([config.nll_weight * x.nll + config.beta * x.kl for x in tries])
        chosen = losses[..., -1].argmin(dim=0), torch.arange(len(images), device=images.device)
        fields = zip(*((*x.posterior, *x.slots, x.nll, x.kl) for x in tries), strict=True)
        mean, log_var, colours, logits, nll, divergence = (torch.stack(x)[chosen] for x in fields)
        return Refinement(Gaussian(mean, log_var), Slots(colours, logits), nll, divergence)

    def render(self, latents: Tensor) -> Slots:
        """Decode (..., K, D) `latents` to colours and mask logits."""
        check_inputs(self, Input("latents", latents, ("...", self.config.latent), "floats"))
        decoded = self.decoder(latents, self.config.size)  # (..., K, 4, H, W)
        colours, logits = decoded.split([3, 1], dim=-3)
        return self._slots(colours.sigmoid(), logits)

    def _kl_and_gradient(
        self, z: Tensor, posterior: Gaussian, initial: Gaussian
    ) -> tuple[Tensor, Tensor]:
        """The closed-form KL to a standard normal prior, and its gradient with respect to λ."""
        mean, log_var = posterior
        gradient = torch.cat([mean, 0.5 * log_var.expm1()], dim=-1).detach()
        return kl(posterior, Gaussian(z.new_zeros(()), z.new_zeros(()))), gradient

    def _normalise(self, gradient: Tensor) -> Tensor:
        """Normalise the means' gradient and the log-variances' gradient separately."""
        return super()._normalise(gradient.unflatten(-1, (2, -1))).flatten(-2)
