"""Training and held-out clips for video prediction, from whatever `--data` names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from common.errors import UserError
from data.clip_cache import decode
from data.clip_places import Places
from data.clip_windows import CachedClips
from data.digits import Digits, MovingDigits, font_digits
from data.footage import Footage
from data.splits import every_ninth
from data.videos import hold_out

Clips = MovingDigits | CachedClips

_BUILT_IN = (partial(font_digits, 1000, "train"), partial(font_digits, 200, "val"))


@dataclass
class ClipData:
    """Opens `train` and `val` on first use."""

    data: str | None
    """A file, a folder or `hf:NAME`; without one, the built-in digits."""
    val_data: str | None
    frames: int
    size: tuple[int, int] = (64, 64)
    stride: int = 1
    force_channels: Literal[1, 3] | None = None
    digits: int = 2
    """Digits a clip, where the data is digits."""
    time_axis: int | None = None
    columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        data = self.data or _BUILT_IN
        self._places = Places(data, self.val_data, max(self.size), self.time_axis, self.columns)

    @cached_property
    def channels(self) -> Literal[1, 3]:
        """As forced; else one for digits and grey arrays, and three for the rest."""
        if self.force_channels:
            return self.force_channels
        found = self._places.training
        return 1 if isinstance(found, Digits) or all(s.grey for s in found.sources) else 3

    @cached_property
    def train(self) -> Clips:
        """The clips to train on."""
        places = self._places
        return self._whole(places.training, training=True) if places.is_split else self._divided[0]

    @cached_property
    def val(self) -> Clips:
        """The clips that are held out."""
        places = self._places
        return (
            self._whole(places.held_out(), training=False) if places.is_split else self._divided[1]
        )

    @cached_property
    def _divided(self) -> tuple[Clips, Clips]:
        found = self._places.training
        if isinstance(found, Digits):
            if len(found.images) < 2:
                raise UserError(f"{found.origin} has one digit: too few to hold any out.")
            train, val = (
                Digits(found.origin, found.images[i]) for i in every_ninth(len(found.images))
            )
            return self._moving(train), self._moving(val)
        store, videos = decode(found, self.size, self.channels)
        kept, held_out = hold_out(videos)
        clips = partial(CachedClips, found, store, frames=self.frames, stride=self.stride)
        return clips(kept, training=True), clips(held_out, training=False)

    def _whole(self, found: Footage | Digits, training: bool) -> Clips:
        if isinstance(found, Digits):
            return self._moving(found)
        store, videos = decode(found, self.size, self.channels)
        return CachedClips(
            found, store, videos, frames=self.frames, stride=self.stride, training=training
        )

    def _moving(self, pool: Digits) -> MovingDigits:
        return MovingDigits(pool, self.frames, self.size, self.digits, self.stride, self.channels)
