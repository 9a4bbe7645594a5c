"""Video as scenes, for JUMP's Narratives: a frame is a view, and its time is the camera."""

from typing import Literal, cast

import numpy as np

from common.errors import UserError
from common.sampling import keyed_rng
from data.scenes.base import PosedScene, ReadConfig, SceneSource
from data.scenes.discover import FoundScenes
from data.video.dataset import ClipData, Clips


def frame_times(frames: int) -> np.ndarray:
    """The cameras of a clip, (frames, 1): each frame's time, from 0 to 1."""
    return np.linspace(0, 1, frames, dtype=np.float32)[:, None]


class ClipScenes(SceneSource):
    """Video clips, each of which is read as one scene."""

    def __init__(self, clips: Clips) -> None:
        self._clips = clips

    def __len__(self) -> int:
        return len(self._clips)

    def scene(self, index: int) -> PosedScene:
        return self.draw(index, keyed_rng("clip", index))

    def draw(self, index: int, rng: np.random.Generator) -> PosedScene:
        frames = self._clips.sample(index, rng).movedim(1, -1).numpy()
        return PosedScene(frame_times(len(frames)), frames, in_sequence=True)

    def name(self, index: int) -> str:
        return self._clips.name(index)


def find_clips(
    data: str | None, val_data: str | None, reading: ReadConfig, frames: int, stride: int
) -> FoundScenes:
    """Open video as train_vae.py does, with the same splits. Without `data`, use moving digits."""
    if reading.channels not in (None, 1, 3):
        raise UserError(f"--channels is {reading.channels}, but video has 1 or 3.")
    clips = ClipData(
        data,
        val_data,
        frames,
        reading.size,
        stride,
        force_channels=cast(Literal[1, 3] | None, reading.channels),
        digits=1,
        columns=reading.columns,
    )
    origin = f"{frames} frames of {data or 'built-in digits'}"
    val_origin = f"{frames} frames of {val_data}" if val_data else ""
    return FoundScenes(
        origin, lambda: ClipScenes(clips.train), lambda: ClipScenes(clips.val), val_origin
    )
