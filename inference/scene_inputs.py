"""The input scene of the `views` and `objects` tasks, and the cameras to render it from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common.errors import UserError
from common.file_checks import CAMERAS_LIMIT
from common.flags import NonNegativeFloat, NonNegativeInt, PositiveInt
from common.logging import counted, log
from common.viewpoints import POSE_ENTRIES, Views, orbit_cameras
from data.scenes.base import PosedScene, ReadConfig, WorldFrame, scene_from_arrays
from data.scenes.discover import find_scenes
from data.scenes.photos import PhotographedScenes, world_frame_at
from data.scenes.sampling import ViewFormat, collate
from data.tables import read_table
from data.transforms import read_frames, stack_poses
from inference import Array, DeviceOptions, Input, as_array, as_path

_POSE_TITLES = ("x", "y", "z", "yaw", "pitch")
_ONE_SIDED_SPAN = np.radians(120)  # cameras whose yaws span less see only one side of a scene


@dataclass(kw_only=True)
class SceneChoice(DeviceOptions):
    """Options shared by the two scene tasks."""

    scene: NonNegativeInt = 0
    """Index, from 0, of the scene to use if the input holds several.
    Scenes of a validation split are counted first."""
    views: tuple[NonNegativeInt, ...] = ()
    """Indices, from 0, of the context views that the model observes.
    By default, a few evenly spaced views."""
    poses: Path | None = None
    """File of camera poses to render instead of an orbit.
    It is a transforms.json, or text with rows of x y z yaw pitch."""
    frames: PositiveInt = 36
    """Number of frames to render along the orbit."""
    arc: NonNegativeFloat | None = None
    """Angle that the orbit covers, in degrees.
    By default 360, or the span of the scene's cameras if they are all on one side."""
    seed: NonNegativeInt = 0
    """Random seed for sampling the latents."""
    fps: PositiveInt = 10
    """Frame rate of the output GIF or video."""


@dataclass
class InputScene:
    """A scene read from the user's input, with a name for messages."""

    name: str
    scene: PosedScene
    photographs: Path | None = None
    """The scene's folder or JSON file, if its poses are stored as matrices."""

    def choose(self, choice: SceneChoice, usual: int) -> list[int]:
        """Return the indices in `--views`, or else `usual` evenly spaced non-test views."""
        count, kept = len(self.scene.cameras), self.scene.kept
        usual = min(usual, len(kept))
        views = [*choice.views] or [kept[i * len(kept) // usual] for i in range(usual)]
        if max(views) >= count:
            raise UserError(f"--views {max(views)}: {self.name} has views 0 to {count - 1}.")
        if count > 1:
            log.info(f"observing {counted(len(views), 'view')} of {self.name}: {views}")
        return views

    def context(self, views: list[int], form: ViewFormat) -> Views:
        """Return the given views as the model's context, in a batch of one."""
        form.check_cameras(self.scene, self.name)
        context: Views = collate([{"": form.views(self.scene, views, context=True)}])[""]
        return context

    def path(self, choice: SceneChoice, poses: Input | None = None) -> torch.Tensor:
        """Return the (frames, entries) cameras to render: `poses`, `--poses`, or else an orbit.

        For a video clip the camera is the time, which runs from start to end.
        """
        cameras = self.scene.cameras
        poses = choice.poses if poses is None else poses
        if poses is not None:
            path = self._read_poses(poses)
        elif cameras.shape[1] == 1:
            path = np.linspace(0, 1, choice.frames)[:, None]
        elif cameras.shape[1] < POSE_ENTRIES:
            log.info("these cameras are not poses, so the scene's cameras are used, not an orbit")
            path = cameras
        else:
            start = cameras[choice.views[0] if choice.views else 0]
            path = orbit_cameras(cameras, start, _orbit_angles(cameras[:, 3] - start[3], choice))
        return torch.tensor(path, dtype=torch.float32)

    def _read_poses(self, source: Input) -> np.ndarray:
        cameras = self.scene.cameras
        widths = {min(POSE_ENTRIES, cameras.shape[1]), cameras.shape[1]}
        file = as_path(source) if isinstance(source, str | Path) else None
        if file is None:
            poses = as_array(source, "poses")
            fits = poses.ndim == 2 and poses.size and poses.shape[1] in widths
            if not (fits and np.isfinite(poses).all()):
                raise UserError(
                    f"poses has the shape {poses.shape}, and should have a row of "
                    f"{counted(max(widths), 'finite number')} for each camera."
                )
        elif file.suffix.lower() != ".json":
            poses = _read_rows(file, widths)
        elif cameras.shape[1] < POSE_ENTRIES:
            raise UserError(f"--poses {file} has poses, but the model's cameras are not poses.")
        else:  # the poses are in the scene's coordinates: rotate and scale them like its cameras
            world = world_frame_at(self.photographs) if self.photographs else WorldFrame()
            poses = world.cameras(stack_poses(read_frames(file, need_pictures=False)))
        # Entries after the pose are copied from the scene's first camera.
        return np.c_[poses, np.tile(cameras[0, poses.shape[1] :], (len(poses), 1))]


def as_scene(source: Input, cameras: Array | None, number: int, form: ViewFormat) -> InputScene:
    """Read scene `number` from a path, or make a scene from arrays of images and cameras."""
    if isinstance(source, str | Path):
        if cameras is not None:
            raise UserError(f"{source} has its own cameras. Give those to render as poses=.")
        return read_scene(Path(source).expanduser(), number, form)
    if cameras is None:
        raise UserError("an array of images needs its cameras, as the next argument.")
    if number:
        raise UserError(f"scene is {number}, but arrays hold one scene.")
    arrays = as_array(cameras, "cameras"), as_array(source, "the scene")
    return InputScene("the input", scene_from_arrays("the input", *arrays))


def read_scene(path: Path, number: int, form: ViewFormat) -> InputScene:
    """Read scene `number` from any file or folder that training can read."""
    read_config = ReadConfig(
        form.size, form.channels, form.context_channels, (), form.camera_entries > 0
    )
    splits = find_scenes(str(path), read_config)
    skipped = 0
    for open_split in filter(None, (splits.val, splits.train)):
        scenes = open_split()
        index = number - skipped
        if index < len(scenes):
            name = scenes.name(index)
            photographs = Path(name) if isinstance(scenes, PhotographedScenes) else None
            return InputScene(name, scenes.scene(index), photographs)
        skipped += len(scenes)
    raise UserError(f"--scene {number}: {path} holds {counted(skipped, 'scene')}, counted from 0.")


def _orbit_angles(yaws: np.ndarray, choice: SceneChoice) -> np.ndarray:
    """Return the orbit's angles: a full circle from 0, or an arc centred on the cameras' `yaws`."""
    mean = np.angle(np.exp(1j * yaws).sum())  # the circular mean
    offsets = np.angle(np.exp(1j * (yaws - mean)))  # wrapped to -π..π
    one_sided = len(yaws) > 5 and 0.01 < np.ptp(offsets) < _ONE_SIDED_SPAN
    default_arc = np.ptp(offsets) if one_sided else 2 * np.pi
    arc = default_arc if choice.arc is None else np.radians(choice.arc)
    if arc >= 2 * np.pi:
        return np.linspace(0, arc, choice.frames, endpoint=False)
    middle = mean + (offsets.min() + offsets.max()) / 2
    return middle + np.linspace(-arc / 2, arc / 2, choice.frames)


def _read_rows(file: Path, widths: set[int]) -> np.ndarray:
    """Read a table of one camera per line, each with as many numbers as one of `widths`."""
    layout = f"Each line should be a camera of {counted(max(widths), 'number')}."
    if min(widths) == POSE_ENTRIES:
        layout += f" A header may name them, as {' '.join(_POSE_TITLES)}."
    table = read_table(file, layout, lambda titles: {*titles} >= {*_POSE_TITLES}, CAMERAS_LIMIT)
    if not table.rows:
        raise UserError(f"{file} holds no cameras.")
    columns: Sequence[int | str] = range(table.width)
    if table.titles:  # any further entries of a camera follow its pose
        last = max(map(table.titles.index, _POSE_TITLES))
        rest = range(last + 1 - len(table.titles), 0)
        columns = [*_POSE_TITLES, *(rest if POSE_ENTRIES + len(rest) in widths else ())]
    elif table.width == table.numbered + 1 > 1:  # the first column numbers the rows
        columns = columns[1:]
    elif table.numbered:
        log.info(f"the first line of {file} numbers the columns, and is left out")
    poses = np.column_stack([*map(table.column, columns)])
    numbers, is_finite = [*table.rows], np.isfinite(poses).all(axis=1)
    if len(columns) not in widths:
        found = counted(len(columns), "number")
        raise UserError(f"{file}, line {numbers[0]}: it has {found}. {layout}")
    if not is_finite.all():
        raise UserError(f"{file}, line {numbers[is_finite.argmin()]}: a number is not finite.")
    return poses
