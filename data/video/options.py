"""Two groups of `train_superres.py`'s options: where LR frames come from, and augmentation."""

from dataclasses import dataclass
from typing import Literal

from common.errors import UserError
from common.flags import NonNegativeFloat, NonNegativeInt
from data.video.degrade import Degradation, check_crf


@dataclass(kw_only=True)
class LowResOptions:
    """Where LR frames come from. By default, the HR frames are downsampled as --shrink says."""

    scale: Literal[2, 3, 4] = 4
    """The super-resolution factor. With --init-from, it comes from that model."""
    lr_data: str | None = None
    """A folder with an LR copy of each video of --data, under the same name.
    By default, those of REDS, Vimeo-90K and Vid4 are found inside --data. none ignores them."""
    degrade: bool = False
    """Train for real video: blur, downsample, add noise and compress with H.264, by seeded amounts.
    Validation frames are then compressed at --val-crf."""
    blur: NonNegativeFloat = 0.4
    """With --degrade, half of the windows get a Gaussian blur of up to this σ, in LR pixels."""
    noise: NonNegativeFloat = 4.0
    """With --degrade, half of the windows get Gaussian noise of up to this σ, in 8-bit levels."""
    crf: tuple[NonNegativeInt, ...] = (18, 32)
    """With --degrade, the lowest and highest constant rate factor of H.264.
    Give no value for no compression."""

    def degradation(self) -> Degradation | None:
        """What --degrade does to a training window."""
        if len(self.crf) > 2 or sorted(self.crf) != list(self.crf):
            raise UserError("--crf takes one value, or the lowest and then the highest.")
        check_crf("--crf", self.crf)
        return Degradation(self.scale, self.blur, self.noise, self.crf) if self.degrade else None


@dataclass(kw_only=True)
class AugmentationOptions:
    """Which windows are trained on, and their augmentation beyond --flip and --reverse."""

    val_scenes: tuple[str, ...] = ()
    """Names of the clips in --data to hold out for validation, such as REDS4's 000 011 015 020."""
    within_shots: bool = True
    """Leave out the training windows that span a shot change."""
    turn: bool = False
    """Flip half of the windows vertically, and transpose half of the square ones."""
    zoom: tuple[NonNegativeFloat, ...] = ()
    """Rescale each window by a random factor in this range, as far as the crop fits in the frame.
    Factors below 1 hide the compression artefacts of HR videos. Paired videos are not zoomed."""
    pan: NonNegativeFloat = 0.0
    """Move each crop at a random velocity with this σ, in HR pixels a frame, as a camera would.
    Paired videos are not panned."""

    def __post_init__(self) -> None:
        if self.zoom and not (len(self.zoom) == 2 and 0 < self.zoom[0] <= self.zoom[1]):
            raise UserError("--zoom takes the lowest factor, above 0, and then the highest.")
