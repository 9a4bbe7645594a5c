"""A user's own posed pictures: folders with a `transforms.json` or a COLMAP reconstruction."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.files import whole_or_absent
from common.messages import counted, log
from common.randomness import keyed_seed
from common.text_files import read_json
from data.cache import cache_root, file_stamp, one_at_a_time
from data.colmap import find_reconstruction, read_reconstruction
from data.images import fit, read_image
from data.nerf import Frame, poses_of, read_frames, scene_folder, transforms_files
from data.scenes import Reading, Scene, Scenes
from data.splits import split_by_name
from data.worlds import World, world_of

_HELD = 200  # scenes whose files stay mapped


def frames_of(path: Path) -> list[Frame]:
    """The posed pictures of a scene's folder, or of one JSON file."""
    if files := [path] if path.is_file() else transforms_files(path):
        frames = [frame for file in files for frame in read_frames(file)]
        kept, held_out = split_by_name(frames)
        return kept + held_out if kept else [frame._replace(split="") for frame in frames]
    if (reconstruction := find_reconstruction(path)) is None:
        raise UserError(f"{path} has no transforms.json and no COLMAP reconstruction.")
    return [  # COLMAP's cameras have y down and z forward
        Frame(view.path, np.c_[view.rotation.T * (1, -1, -1), view.centre])
        for view in read_reconstruction(reconstruction)
    ]


def world_at(path: Path) -> World:
    """A scene's world, which is the same whichever of its split's files is named."""
    return world_of(poses_of(frames_of(scene_folder(path))))


class PhotographedScenes(Scenes):
    """A scene's pictures are shrunk once, into the cache, when it is first used."""

    def __init__(self, paths: Sequence[Path], reading: Reading) -> None:
        self._paths, self._size = paths, reading.size
        self._open: dict[int, Scene] = {}
        self._warned: set[int] = set()

    def __len__(self) -> int:
        return len(self._paths)

    def scene(self, index: int) -> Scene:
        if index not in self._open:
            if len(self._open) >= _HELD:
                del self._open[next(iter(self._open))]
            self._open[index] = self._read(index)
        return self._open[index]

    def name(self, index: int) -> str:
        return str(self._paths[index])

    def _read(self, index: int) -> Scene:
        path = self._paths[index]
        frames = frames_of(path)
        world = world_of(poses_of(frames)) if path.is_dir() else world_at(path)
        sketched = any(frame.context_path for frame in frames)
        if sketched and not all(frame.context_path for frame in frames):
            raise UserError(f"{path}: some frames have a context_path, and others do not.")
        files = [[f.path, f.context_path] if sketched else [f.path] for f in frames]
        pixels, problems = _shrunk([[file for file in row if file] for row in files], self._size)
        if len(problems) == len(frames):
            raise UserError(f"no picture of {path} can be read: {next(iter(problems.values()))}")
        frames = [frame for number, frame in enumerate(frames) if str(number) not in problems]

        if index not in self._warned:
            self._warned.add(index)
            for problem in problems.values():
                log.warning(problem)
            if problems:
                log.warning(f"skipped {counted(len(problems), 'view')} of {path}")
            if rolled := sum(abs(f.to_world[:, 0] @ world.rotation[2]) > 0.25 for f in frames):
                log.warning(
                    f"{path} has {counted(rolled, 'view')} with a roll of more than 15 degrees, "
                    "which a viewpoint cannot express."
                )
        held_out = tuple(i for i, frame in enumerate(frames) if frame.split not in ("", "train"))
        context = pixels[:, 1] if sketched else None
        return Scene(
            world.cameras(poses_of(frames)),
            pixels[:, 0],
            context,
            in_sequence=True,
            held_out=held_out,
        )


def _shrunk(files: list[list[Path]], size: tuple[int, int]) -> tuple[np.ndarray, dict[str, str]]:
    """(readable rows, files a row, height, width, 3), and what is wrong with each other row."""
    key = keyed_seed(*size, *(file_stamp(file) for row in files for file in row))
    entry = cache_root() / "photographs" / f"{key:016x}"
    if not entry.exists():
        with one_at_a_time(entry), ThreadPoolExecutor(4) as pool:
            if not entry.exists():
                rows = [*pool.map(partial(_read_row, size), files)]
                problems = {i: row for i, row in enumerate(rows) if isinstance(row, str)}
                with whole_or_absent(entry) as staged:
                    staged.mkdir()
                    np.save(staged / "pixels.npy", [r for r in rows if not isinstance(r, str)])
                    (staged / "skipped.json").write_text(json.dumps(problems))
    pixels = np.asarray(np.load(entry / "pixels.npy", mmap_mode="r"))
    return pixels, read_json(entry / "skipped.json")


def _read_row(size: tuple[int, int], files: list[Path]) -> np.ndarray | str:
    try:  # a pose is that of the pixels as they are stored, whatever EXIF says
        return np.stack([fit(read_image(f, upright=False, over=255), size, 3) for f in files])
    except UserError as error:
        return str(error)
