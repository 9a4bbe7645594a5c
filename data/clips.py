"""Training and held-out clips for video prediction, from whatever `--data` names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from common.errors import UserError
from data.clip_cache import decode
from data.clip_files import Part, find_in_files
from data.clip_windows import Windows, hold_out_end
from data.digits import Digits, MovingDigits, font_digits
from data.footage import Footage
from data.splits import every_ninth

Clips = MovingDigits | Windows


@dataclass
class ClipData:
    """Opens `train` and `val` on first use, so that scoring a model needs no training data."""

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

    @cached_property
    def channels(self) -> Literal[1, 3]:
        """As forced; else one for digits and grey arrays, and three for the rest."""
        if self.force_channels:
            return self.force_channels
        found = self._training_part
        return 1 if isinstance(found, Digits) or all(s.grey for s in found.sources) else 3

    @cached_property
    def train(self) -> Clips:
        """The clips to train on."""
        if self.val_data is None and self._parts[1] is None:
            return self._divided[0]
        return self._whole(self._training_part, training=True)

    @cached_property
    def val(self) -> Clips:
        """`val_data`, else the data's own held-out split, else a part of the data."""
        if self.val_data is not None:
            everything, held_out = self._find(self.val_data)
            return self._whole((held_out or everything)(), training=False)
        held_out = self._parts[1]
        return self._whole(held_out(), training=False) if held_out else self._divided[1]

    @cached_property
    def _parts(self) -> tuple[Part, Part | None]:
        if self.data is None:
            return partial(font_digits, 1000, "train"), partial(font_digits, 200, "val")
        return self._find(self.data)

    @cached_property
    def _training_part(self) -> Footage | Digits:
        return self._parts[0]()

    @cached_property
    def _divided(self) -> tuple[Clips, Clips]:
        found = self._training_part
        if isinstance(found, Digits):
            if len(found.images) < 2:
                raise UserError(f"{found.origin} has one digit: too few to hold any out.")
            train, val = (found.images[part] for part in every_ninth(len(found.images)))
            return self._moving(Digits(found.origin, train)), self._moving(
                Digits(found.origin, val)
            )
        store, videos = decode(found, self.size, self.channels)
        if len(videos) == 1:
            kept, held_out = ([part] for part in hold_out_end(videos[0]))
        else:
            kept, held_out = ([videos[i] for i in part] for part in every_ninth(len(videos)))
        windows = partial(Windows, found, store, frames=self.frames, stride=self.stride)
        return windows(kept, training=True), windows(held_out, training=False)

    def _find(self, spec: str) -> tuple[Part, Part | None]:
        if spec.startswith("hf:"):
            from data.clip_hub import find_in_hub  # `datasets` takes a second to import

            return find_in_hub(spec, self.columns)
        return find_in_files(Path(spec).expanduser(), self.size, self.time_axis)

    def _whole(self, found: Footage | Digits, training: bool) -> Clips:
        if isinstance(found, Digits):
            return self._moving(found)
        store, videos = decode(found, self.size, self.channels)
        return Windows(
            found, store, videos, frames=self.frames, stride=self.stride, training=training
        )

    def _moving(self, pool: Digits) -> MovingDigits:
        return MovingDigits(pool, self.frames, self.size, self.digits, self.stride, self.channels)
