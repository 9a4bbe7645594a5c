"""Training and held-out windows for super-resolution, from whatever `--data` names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from common.batch import Runs
from common.errors import UserError
from data.clip_places import Places
from data.digits import Digits
from data.footage import Footage
from data.textures import MovingTextures
from data.video_index import survey_all
from data.videos import Video, hold_out, readable
from data.windows import Cut, Window, Windows

_BUILT_IN_FRAME = (128, 128)


class WholeWindows(Windows):
    """Windows that differ in size, so that a batch of them is a list."""

    def collate(self, samples: list[Window]) -> list[Window]:
        """Leave them as they are."""
        return samples


class WholeTextures(MovingTextures):
    """The built-in windows, batched as `WholeWindows` are."""

    collate = WholeWindows.collate


@dataclass
class WindowData:
    """Opens `train` and `val` on first use. Held-out windows are never cropped or flipped."""

    data: str | None
    """A file, a folder or `hf:NAME`; without one, the built-in textures."""
    val_data: str | None
    cut: Cut
    runs: Runs
    cursors: int
    """Runs that one loader process reads side by side."""
    columns: Sequence[str] = ()

    @cached_property
    def train(self) -> Windows | MovingTextures:
        """The windows to train on."""
        if self.data is None:
            return MovingTextures("train", 4096, self.cut, self.cut.crop or _BUILT_IN_FRAME)
        footage, videos = self._training
        videos = videos if self._places.is_split else hold_out(videos)[0]
        windows = Windows(footage, videos, self.cut, self.runs, self.cursors)
        if len(sizes := windows.sizes()) > 1:
            listed = ", ".join(f"{width}x{height}" for height, width in sorted(sizes)[:5])
            raise UserError(
                f"{footage.origin} has frames of {listed}. Give a --crop or a --resize."
            )
        return windows

    @cached_property
    def val(self) -> Windows | MovingTextures:
        """The windows that are held out."""
        whole = replace(self.cut, crop=None, flip=False, reverse=False)
        if self.data is None and self.val_data is None:
            return WholeTextures("val", 240, whole, _BUILT_IN_FRAME)
        if self._places.is_split:
            return WholeWindows(*_surveyed(self._places.held_out()), whole, Runs())
        footage, videos = self._training
        return WholeWindows(footage, hold_out(videos)[1], whole, Runs())

    @cached_property
    def _places(self) -> Places:
        return Places(self.data or "", self.val_data, side=128, columns=self.columns)

    @cached_property
    def _training(self) -> tuple[Footage, list[Video]]:
        return _surveyed(self._places.training)


def _surveyed(found: Footage | Digits) -> tuple[Footage, list[Video]]:
    if isinstance(found, Digits):
        raise UserError(f"{found.origin} holds digits. Super-resolution needs videos or frames.")
    return found, readable(found, survey_all(found))
