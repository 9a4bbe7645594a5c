"""Iterative amortised inference of slots: the refinement loop that MulMON and IODINE share.

In this package's shape comments, B is the number of scenes, K of slots, T of observed views, Q of
query views and I of iterations. D is the size of a slot's latent, P that of a viewpoint vector, and
(H, W) that of an image. As in the papers, λ is a slot's posterior: its mean and log-variance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from common.errors import UserError
from common.flags import PositiveInt
from common.private_apis import uncompiled
from common.sampling import NoiseSource
from models.layers import Checkpointable, Gaussian, Input, check_inputs
from models.objects.blocks import Refiner
from models.objects.mixture import Mixture, Slots
from models.pretrained import Pretrained


@dataclass(frozen=True, kw_only=True)
class SlotConfig:
    """The settings that MulMON and IODINE share. Each is an option of train_objects.py."""

    size: tuple[PositiveInt, PositiveInt] = (64, 64)
    """Height and width of the images."""
    slots: int = 7
    """Number of slots, K."""
    iterations: int = 5
    """Number of decodes per view. The posterior is updated between consecutive decodes."""
    latent: int = 16
    """Size of a slot's latent, D."""
    decoder_width: int = 32
    """Channels of the spatial broadcast decoder."""
    decoder_layers: int = 4
    """Number of the decoder's convolutions before its output layer."""
    kernel: int = 3
    """Kernel size of the decoder's convolutions."""
    refiner_widths: tuple[int, ...] = (32, 32, 64, 64)
    """Channels of the refinement network's convolutions, each of which has a stride of 2."""
    lstm_width: int = 128
    """Hidden size of the refinement network's LSTM."""
    sigma: float = 0.1
    """Standard deviation of the Gaussian pixel likelihood."""
    background_sigma: float | None = None
    """If set, the first slot is a background of one colour, with this standard deviation."""
    joint_channels: bool = False
    """Whether one slot explains all channels of a pixel. The originals mix each channel apart."""
    nll_weight: float = 1.0
    """Weight of the NLL in the loss whose gradients the refinement network sees."""
    beta: float = 1.0
    """Weight of the KL in the loss whose gradients the refinement network sees."""

    def __post_init__(self) -> None:
        if self.kernel % 2 == 0 or not self.refiner_widths:
            raise UserError("--kernel must be odd, and --refiner-widths needs at least one number.")
        if self.iterations < 2:
            raise UserError(f"--iterations is {self.iterations}, but refinement needs at least 2.")
        if not (self.sigma > 0 and self.background_sigma != 0):
            raise UserError("--sigma and --background-sigma must be above 0.")


class Sigma(NamedTuple):
    """Standard deviations of the Gaussian pixel likelihood."""

    objects: float
    """The standard deviation of the object slots."""
    background: float | None = None
    """The standard deviation of the first slot. None uses `objects` for it too."""


class Refinement(NamedTuple):
    """The result of iterative inference on one view."""

    posterior: Gaussian
    """The final posterior, whose mean and log-variance are each (B, K, D)."""
    slots: Slots
    """The slots decoded in the last iteration."""
    nll: Tensor
    """The negative log-likelihood at each iteration, (B, I)."""
    kl: Tensor
    """The KL at each iteration, summed over slots, (B, I)."""


class SlotModel(Pretrained, Checkpointable):
    """Explains an image as a mixture of slots, whose posteriors a learned optimiser refines."""

    task = "objects"
    config: SlotConfig
    refiner: Refiner
    start: Tensor
    """The learned initial λ of every slot, (1, 2*D). With a background slot it is (2, 2*D): the
    background's row, then the row that the other slots share."""

    _MASK_FLOOR: ClassVar[float]
    """The epsilon that is added to each mask before its logarithm is taken."""
    _DETACH_REFINER_INPUTS: ClassVar[bool]
    """Whether λ and the refiner's inputs are detached, so that only the LSTM links iterations."""

    def first_posterior(self, scenes: int, slots: int | None = None) -> Gaussian:
        """The posterior before any view is seen. Only sampling noise tells object slots apart."""
        others = self.start[-1:].expand((slots or self.config.slots) - 1, -1)  # (K-1, 2*D)
        start = torch.cat([self.start[:1], others]).expand(scenes, -1, -1)  # (B, K, 2*D)
        return Gaussian(*start.chunk(2, -1))

    def mixture(self, slots: Slots, images: Tensor, sigma: Sigma | None = None) -> Mixture:
        """The likelihood of `images` under `slots`. `sigma` defaults to the config's values."""
        check_inputs(
            self, Input("images", images, ("...", "channels", "height", "width"), "floats")
        )
        sigma = sigma or Sigma(self.config.sigma, self.config.background_sigma)
        std = images.new_full((slots.logits.shape[-4], 1, 1, 1), sigma.objects)  # (K, 1, 1, 1)
        std[0] = sigma.background or sigma.objects
        return Mixture(slots, images, std, self._MASK_FLOOR, self.config.joint_channels)

    def _slots(self, colours: Tensor, logits: Tensor) -> Slots:
        """Build `Slots`. A background slot is made one flat colour, so it cannot hold an object."""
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
        """Refine `posterior` on `images`, (B, 3, H, W), which hold one view of each scene."""
        scenes, slots, latent = posterior.mean.shape
        iterations = iterations or self.config.iterations
        all_eps = noise((scenes, iterations, slots, latent)).unbind(dim=1)  # I of (B, K, D)
        iterate = partial(self._iterate, images, decode, sigma, posterior)
        state, nll, kl = None, [], []
        for iteration, eps in enumerate(all_eps, 1):
            last = iteration == len(all_eps)
            out, state = self.part(iterate, eps, posterior, state, last)
            posterior = out.posterior
            nll.append(out.nll)
            kl.append(out.kl)
        return out._replace(nll=torch.stack(nll, dim=1), kl=torch.stack(kl, dim=1))  # (B, I) each

    # Compiling this would recompile it for each of its many cases. What it calls is still compiled.
    @uncompiled(recursive=False)
    def _iterate(
        self,
        images: Tensor,
        decode: Callable[[Tensor], Slots],
        sigma: Sigma | None,
        initial: Gaussian,
        eps: Tensor,
        posterior: Gaussian,
        state: tuple[Tensor, Tensor] | None,
        last: bool,
    ) -> tuple[Refinement, tuple[Tensor, Tensor] | None]:
        """Run one iteration, and return its result and the LSTM's next state.

        The last iteration only evaluates the loss, and leaves the posterior as it is.
        """
        # Sample the latents, decode them to colours and masks, and evaluate the loss terms.
        z = posterior.draw(eps)  # (B, K, D)
        slots, backprop_to_z = _with_pullback(decode, z)  # (B, K, 3, H, W) and (B, K, 1, H, W)
        mixture = self.mixture(slots, images, sigma)
        kl, grad_kl = self._kl_and_gradient(z, posterior, initial)
        out = Refinement(posterior, slots, mixture.nll, kl.sum(dim=(1, 2)))  # NLL and KL are (B,)
        if last:
            return out, state

        # The gradient of each scene's own loss with respect to λ. Only the decoder needs autograd;
        # the rest is in closed form. No `.grad` is written, and there is no second-order term.
        grad_slots, grad_masks = mixture.gradients(self.config.nll_weight)
        grad_z = backprop_to_z(grad_slots)  # (B, K, D)
        with torch.no_grad():
            # Through the reparameterisation: dz/dmean = 1, and dz/dlog_var = (z - mean) / 2.
            grad = torch.cat([grad_z, 0.5 * grad_z * (z - posterior.mean)], dim=-1)  # (B, K, 2*D)
            grad = self._normalise(grad + self.config.beta * grad_kl)

        # The refinement network maps the auxiliary inputs to an additive update of λ.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._DETACH_REFINER_INPUTS):
            evidence = mixture.evidence(grad_slots.colours, grad_masks)  # (B, K, 15, H, W)
            current = torch.cat(posterior, dim=-1)  # λ: (B, K, 2*D)
        update, state = self.refiner(evidence, torch.cat([current, grad], dim=-1), state)
        return out._replace(posterior=Gaussian(*(current + update).chunk(2, dim=-1))), state

    def _kl_and_gradient(
        self, z: Tensor, posterior: Gaussian, initial: Gaussian
    ) -> tuple[Tensor, Tensor]:
        """The (B, K, D) KL terms, and their (B, K, 2*D) gradient with respect to λ.

        `initial` is the posterior before this view's first iteration.
        """
        raise NotImplementedError

    def _normalise(self, gradient: Tensor) -> Tensor:
        """Normalise each slot's gradient to zero mean and unit standard deviation."""
        centred = gradient - gradient.mean(dim=-1, keepdim=True)
        return centred / (gradient.std(dim=-1, keepdim=True) + 1e-5)


# A compiled backward pass can run only once and computes every gradient, so this stays eager.
@uncompiled
def _with_pullback(
    decode: Callable[[Tensor], Slots], z: Tensor
) -> tuple[Slots, Callable[[Slots], Tensor]]:
    """Return `decode(z)`, and a function that backpropagates a gradient on the slots to `z`.

    This also works under `no_grad` and `inference_mode`, keeping only this decode's graph.
    """
    training = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        source = z if training and z.requires_grad else z.detach().clone().requires_grad_()
        slots = decode(source)

    @uncompiled
    def pull_back(gradient: Slots) -> Tensor:
        return torch.autograd.grad(slots, source, gradient, retain_graph=training)[0]

    output = slots if training else Slots(*(x.detach() for x in slots))
    return output, pull_back
