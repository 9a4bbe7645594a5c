"""The scene that a prediction starts from, and the cameras at which it is drawn."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common.errors import UserError, reason
from common.flags import NonNegativeFloat, NonNegativeInt, PositiveInt
from common.logging import counted, log
from common.safe_load import text_lines
from common.viewpoints import POSE_ENTRIES, Views, orbit_cameras
from data.scenes.base import PosedScene, ReadConfig, WorldFrame
from data.scenes.discover import find_scenes
from data.scenes.photos import PhotographedScenes, read_frames, stack_poses, world_frame_at
from data.scenes.sampling import ViewFormat, collate

_ONE_SIDE = np.radians(120)


@dataclass(kw_only=True)
class SceneChoice:
    """The options that the two scene tasks share."""

    scene: NonNegativeInt = 0
    """Which scene, from 0, if the input holds several. A held-out split is counted first."""
    views: tuple[NonNegativeInt, ...] = ()
    """The views that the model is given, from 0. By default a few, evenly spaced."""
    poses: Path | None = None
    """Cameras to draw, in place of an orbit: a transforms.json, or rows of x y z yaw pitch."""
    frames: PositiveInt = 36
    """Of the orbit."""
    arc: NonNegativeFloat | None = None
    """Degrees that the orbit covers: 360, or the cameras' own span if they keep to one side."""
    seed: NonNegativeInt = 0
    """Decides the latent noise."""
    fps: PositiveInt = 10
    """Frames a second in a GIF or a video."""


@dataclass
class InputScene:
    """A user's scene."""

    name: str
    scene: PosedScene
    photographs: Path | None = None
    """Its folder or JSON file, if its poses are matrices."""

    def choose(self, choice: SceneChoice, usual: int) -> list[int]:
        """`--views`, or `usual` evenly spaced ones that are not the scene's own test views."""
        count, kept = len(self.scene.cameras), self.scene.kept
        usual = min(usual, len(kept))
        views = [*choice.views] or [kept[i * len(kept) // usual] for i in range(usual)]
        if max(views) >= count:
            raise UserError(f"--views {max(views)}: {self.name} has views 0 to {count - 1}.")
        if count > 1:
            log.info(f"given {counted(len(views), 'view')} of {self.name}: {views}")
        return views

    def context(self, views: list[int], form: ViewFormat) -> Views:
        """Those views, as a batch of one."""
        form.check_cameras(self.scene, self.name)
        context: Views = collate([{"": form.views(self.scene, views, context=True)}])[""]
        return context

    def path(self, choice: SceneChoice) -> torch.Tensor:
        """(frames, entries) cameras: `--poses`, or an orbit; for a clip, time from start to end."""
        cameras = self.scene.cameras
        if choice.poses:
            path = self._given_poses(choice.poses.expanduser())
        elif cameras.shape[1] == 1:
            path = np.linspace(0, 1, choice.frames)[:, None]
        elif cameras.shape[1] < POSE_ENTRIES:
            log.info("these cameras are not poses, so the scene's own take the place of an orbit")
            path = cameras
        else:
            start = cameras[choice.views[0] if choice.views else 0]
            path = orbit_cameras(cameras, start, _turns(cameras[:, 3] - start[3], choice))
        return torch.tensor(path, dtype=torch.float32)

    def _given_poses(self, file: Path) -> np.ndarray:
        own = self.scene.cameras
        if file.suffix.lower() != ".json":
            poses = _read_rows(file, {min(POSE_ENTRIES, own.shape[1]), own.shape[1]})
        elif own.shape[1] < POSE_ENTRIES:
            raise UserError(f"--poses {file} has poses, but the model's cameras are not poses.")
        else:  # in the scene's own coordinates, so they are turned and scaled as its cameras were
            world = world_frame_at(self.photographs) if self.photographs else WorldFrame()
            poses = world.cameras(stack_poses(read_frames(file, need_pictures=False)))
        return np.c_[poses, np.tile(own[0, poses.shape[1] :], (len(poses), 1))]


def read_scene(path: Path, number: int, form: ViewFormat) -> InputScene:
    """A scene of any file or folder that training reads."""
    reading = ReadConfig(
        form.size, form.channels, form.context_channels, (), form.camera_entries > 0
    )
    found = find_scenes(str(path), reading)
    before = 0
    for part in filter(None, (found.val, found.train)):
        scenes = part()
        if (index := number - before) < len(scenes):
            name = scenes.name(index)
            photographs = Path(name) if isinstance(scenes, PhotographedScenes) else None
            return InputScene(name, scenes.scene(index), photographs)
        before += len(scenes)
    raise UserError(f"--scene {number}: {path} holds {counted(before, 'scene')}, counted from 0.")


def _turns(yaws: np.ndarray, choice: SceneChoice) -> np.ndarray:
    """A whole circle from 0, or an arc about the middle of the cameras' `yaws`."""
    mean = np.angle(np.exp(1j * yaws).sum())
    apart = np.angle(np.exp(1j * (yaws - mean)))
    one_sided = len(yaws) > 5 and 0.01 < np.ptp(apart) < _ONE_SIDE
    own = np.ptp(apart) if one_sided else 2 * np.pi
    arc = own if choice.arc is None else np.radians(choice.arc)
    if arc >= 2 * np.pi:
        return np.linspace(0, arc, choice.frames, endpoint=False)
    return mean + (apart.min() + apart.max()) / 2 + np.linspace(-arc / 2, arc / 2, choice.frames)


def _read_rows(file: Path, widths: set[int]) -> np.ndarray:
    rows: list[list[float]] = []
    for number, line in text_lines(file):
        if words := re.findall(r'[^\s,;"]+', line):
            try:
                rows.append([*map(float, words)])
                if len(words) not in widths or len(words) != len(rows[0]):
                    raise ValueError(f"it has {counted(len(words), 'number')}")
                if not np.isfinite(rows[-1]).all():
                    raise ValueError("a number is not finite")
            except ValueError as error:
                raise UserError(
                    f"{file}, line {number}: {reason(error)}. A line is a camera of "
                    f"{counted(max(widths), 'number')}."
                ) from error
    if not rows:
        raise UserError(f"{file} holds no cameras.")
    return np.array(rows)
