"""Iterative inference of slots: the one loop that MulMON and IODINE share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from common.errors import UserError
from common.private_apis import uncompiled
from common.sampling import NoiseSource
from models.layers import Checkpointable, Gaussian
from models.objects.blocks import Refiner
from models.objects.mixture import Mixture, Slots
from models.pretrained import Pretrained


@dataclass(frozen=True, kw_only=True)
class SlotConfig:
    """train_objects.py has an option for each of these, and says what it means."""

    size: tuple[int, int] = (64, 64)
    slots: int = 7
    iterations: int = 5
    """Decodes of a view. There is an update between each two."""
    latent: int = 16
    decoder_width: int = 32
    decoder_layers: int = 4
    kernel: int = 3
    refiner_widths: tuple[int, ...] = (32, 32, 64, 64)
    lstm_width: int = 128
    sigma: float = 0.1
    background_sigma: float | None = None
    nll_weight: float = 1.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        if self.kernel % 2 == 0 or not self.refiner_widths:
            raise UserError("--kernel must be odd, and --refiner-widths takes one number or more.")
        if self.iterations < 2:
            raise UserError(f"--iterations is {self.iterations}, but an update takes 2 or more.")
        if not (self.sigma > 0 and self.background_sigma != 0):
            raise UserError("--sigma and --background-sigma must be above 0.")


class Sigma(NamedTuple):
    """Deviations of the pixel noise."""

    objects: float
    background: float | None = None
    """Of the first slot, if it has its own."""


class Refinement(NamedTuple):
    """What became of the slots over the iterations on one view."""

    posterior: Gaussian
    """(scenes, slots, latent) each."""
    slots: Slots
    """The last decode."""
    nll: Tensor
    """(scenes, iterations)."""
    kl: Tensor


class SlotModel(Pretrained, Checkpointable):
    """Explains a picture by slots, whose Gaussian posteriors a learned optimiser improves."""

    task = "objects"
    config: SlotConfig
    refiner: Refiner
    start: Tensor
    """(1, 2 * latent): the mean and log-variance at which every slot starts; or with a background
    slot, (2, 2 * latent): its own, and the others'."""

    _MASK_FLOOR: ClassVar[float]
    _ONLY_THE_LSTM_LINKS_ITERATIONS: ClassVar[bool]

    def first_posterior(self, scenes: int, slots: int | None = None) -> Gaussian:
        """Before any view is seen. Only the noise tells the objects' slots apart."""
        others = self.start[-1:].expand((slots or self.config.slots) - 1, -1)
        return Gaussian(*torch.cat([self.start[:1], others]).expand(scenes, -1, -1).chunk(2, -1))

    def mixture(self, slots: Slots, images: Tensor, sigma: Sigma | None = None) -> Mixture:
        """The likelihood of `images`, by default with the config's deviations."""
        sigma = sigma or Sigma(self.config.sigma, self.config.background_sigma)
        deviation = images.new_full((slots.logits.shape[-4], 1, 1, 1), sigma.objects)
        deviation[0] = sigma.background or sigma.objects
        return Mixture(slots, images, deviation, self._MASK_FLOOR)

    def _slots(self, colours: Tensor, logits: Tensor) -> Slots:
        """A background slot has one colour all over, so that it cannot take an object too."""
        if self.config.background_sigma:
            background, objects = colours.split([1, colours.shape[-4] - 1], dim=-4)
            flat = background.mean(dim=(-2, -1), keepdim=True).expand_as(background)
            colours = torch.cat([flat, objects], dim=-4)
        return Slots(colours, logits)

    def _refine(
        self,
        images: Tensor,
        posterior: Gaussian,
        decode: Callable[[Tensor], Slots],
        noise: NoiseSource,
        sigma: Sigma | None,
        iterations: int | None,
    ) -> Refinement:
        """Improve `posterior` on one view of each scene."""
        entry, state, nll, kl = posterior, None, [], []
        scenes, *each = posterior.mean.shape
        draws = noise((scenes, iterations or self.config.iterations, *each)).unbind(dim=1)
        iterate = partial(self._iterate, images, decode, sigma, entry)
        for iteration, draw in enumerate(draws, 1):
            last = iteration == len(draws)
            out, state = self.part(iterate, draw, posterior, state, last)
            posterior = out.posterior
            nll.append(out.nll)
            kl.append(out.kl)
        return out._replace(nll=torch.stack(nll, dim=1), kl=torch.stack(kl, dim=1))

    @uncompiled(recursive=False)  # it has many cases, and what it calls has few
    def _iterate(
        self,
        images: Tensor,
        decode: Callable[[Tensor], Slots],
        sigma: Sigma | None,
        entry: Gaussian,
        draw: Tensor,
        posterior: Gaussian,
        state: tuple[Tensor, Tensor] | None,
        last: bool,
    ) -> tuple[Refinement, tuple[Tensor, Tensor] | None]:
        """Decode one draw and, unless it is the last, update the posterior and the LSTM's state."""
        z = posterior.draw(draw)
        slots, to_latent = _with_pullback(decode, z)
        mixture = self.mixture(slots, images, sigma)
        divergence, kl_gradient = self._divergence(z, posterior, entry)
        out = Refinement(posterior, slots, mixture.nll, divergence.sum(dim=(1, 2)))
        if last:
            return out, state

        # The gradient of each scene's own loss, in closed form but for the decoder's part.
        # Nothing is written to a parameter, and no outer gradient passes through it.
        to_slots, to_masks = mixture.gradients(self.config.nll_weight)
        to_z = to_latent(to_slots)
        with torch.no_grad():
            gradient = torch.cat([to_z, 0.5 * to_z * (z - posterior.mean)], dim=-1)
            gradient = self._standardised(gradient + self.config.beta * kl_gradient)
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and not self._ONLY_THE_LSTM_LINKS_ITERATIONS
        ):
            evidence = mixture.evidence(to_slots.colours, to_masks)
            current = torch.cat(posterior, dim=-1)
        change, state = self.refiner(evidence, torch.cat([current, gradient], dim=-1), state)
        return out._replace(posterior=Gaussian(*(current + change).chunk(2, dim=-1))), state

    def _divergence(self, z: Tensor, posterior: Gaussian, entry: Gaussian) -> tuple[Tensor, Tensor]:
        """The KL of each latent, and its gradient to the means and then the log-variances."""
        raise NotImplementedError

    def _standardised(self, gradient: Tensor) -> Tensor:
        centred = gradient - gradient.mean(dim=-1, keepdim=True)
        return centred / (gradient.std(dim=-1, keepdim=True) + 1e-5)


@uncompiled  # a compiled backward pass runs once, and gives every gradient
def _with_pullback(
    decode: Callable[[Tensor], Slots], z: Tensor
) -> tuple[Slots, Callable[[Slots], Tensor]]:
    """`decode(z)`, and the function that takes a gradient to the slots back to `z`.

    Outside training, the graph of this one decode is all that is kept.
    """
    training = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        source = z if training and z.requires_grad else z.detach().clone().requires_grad_()
        slots = decode(source)

    @uncompiled
    def pull_back(gradient: Slots) -> Tensor:
        return torch.autograd.grad(slots, source, gradient, retain_graph=training)[0]

    return slots if training else Slots(*(x.detach() for x in slots)), pull_back
