"""Recognises the posed scenes in a file, a folder tree or an `hf:` data set."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError
from common.file_checks import wrong_type_hint
from common.files import skip_wrapper_folders, walk
from common.logging import counted, log
from data.colmap import find_reconstruction
from data.images import IMAGE_SUFFIXES
from data.scenes.base import ReadConfig, SceneSource
from data.scenes.hdf5 import HDF5Scenes
from data.scenes.images import ImageScenes
from data.scenes.npz import ListedScenes, is_scene_list, read_archive
from data.scenes.photos import (
    PhotographedScenes,
    is_transforms,
    nerf_scene_folder,
    transforms_files,
)
from data.scenes.tfrecord import RecordScenes
from data.scenes.torch_files import SceneFiles, open_torch_files
from data.splits import split_by_name, split_of, split_word
from data.video.sources import VIDEO_SUFFIXES

# In order of preference, for a folder that has several, such as records and their converted copy.
_READERS: dict[str, Callable[[Sequence[Path], ReadConfig], SceneSource]] = {
    "TFRecord file": lambda paths, _: RecordScenes(paths),
    "scene list": lambda paths, _: ListedScenes(paths),
    "photographed scene": PhotographedScenes,
    "HDF5 file": lambda paths, _: HDF5Scenes(paths),
    "PyTorch file": open_torch_files,
    "NumPy archive": lambda paths, _: SceneFiles(paths, read_archive),
}
_SUFFIXES = {
    "TFRecord file": (".tfrecord", ".tfrecords"),
    "HDF5 file": (".h5", ".hdf5"),
    "PyTorch file": (".pt", ".pt.gz"),
    "NumPy archive": (".npz",),
    "picture": tuple(IMAGE_SUFFIXES),
    "video": tuple(VIDEO_SUFFIXES),
}


class FoundScenes(NamedTuple):
    """The splits of some data, which are opened only if they are asked for."""

    origin: str
    train: Callable[[], SceneSource]
    """All of the data, if it has no held-out split."""
    val: Callable[[], SceneSource] | None = None
    val_origin: str = ""


class OnlyVideoError(UserError):
    """The data holds no posed scenes, but does hold video."""


class _Item(NamedTuple):
    kind: str
    path: Path
    split: str


def find_scenes(spec: str, reading: ReadConfig) -> FoundScenes:
    """The scenes at a path or `hf:NAME`."""
    if spec.startswith("hf:"):
        from data.scenes.hub import open_hub  # `datasets` takes a second to import

        train, val = open_hub(spec, reading)
        return FoundScenes(spec, lambda: train, None if val is None else lambda: val)

    path = Path(spec).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a file or folder of scenes, or hf:NAME.")
    by_kind: dict[str, list[_Item]] = {}
    root = skip_wrapper_folders(path)
    for item in _items_under(root):
        if not reading.posed and item.path.suffix.lower() == ".gif":
            item = item._replace(kind="picture")
        by_kind.setdefault(item.kind, []).append(item)
    readers = dict(_READERS)
    if not reading.posed:
        readers["picture"] = lambda paths, _: ImageScenes(paths, root)

    def part(items: list[_Item]) -> Callable[[], SceneSource]:
        return partial(readers[items[0].kind], [item.path for item in items], reading)

    if not reading.posed and (pictures := by_kind.get("picture")):
        # Other files beside the pictures are often no scenes, but notes on those.
        by_kind = {k: v for k, v in by_kind.items() if k not in _READERS or _opens(part(v[:1]))}
        if all(split_word(item.path.stem) for item in pictures):  # one alone may show a train
            by_kind["picture"] = [
                x._replace(split=x.split or split_word(x.path.stem)) for x in pictures
            ]
    if not (kinds := [kind for kind in readers if kind in by_kind]):
        hint = " Pictures without cameras suit IODINE; frames of video, --arch narratives."
        raise (OnlyVideoError if "video" in by_kind else UserError)(
            f"{path} holds no {'posed' if reading.posed else 'pictures or'} scenes. Expected "
            ".tfrecord, .pt.gz, .h5 or .npz files, folders with a transforms.json or a COLMAP "
            f"reconstruction, or MulMON's JSON lists.{hint if 'picture' in by_kind else ''}"
            + wrong_type_hint(path)
        )
    kind = kinds[0]
    for other in kinds[1:]:
        if (kind, other) != ("scene list", "NumPy archive"):  # those are what the lists name
            log.info(f"{path} has {kind}s; not used: {counted(len(by_kind[other]), other)}")

    kept, held_out = split_by_name(by_kind[kind])
    if kept and held_out:
        return FoundScenes(str(path), part(kept), part(held_out))
    return FoundScenes(str(path), part(by_kind[kind]))


def shared_nerf_scene(data: str, val_data: str) -> Path | None:
    """The NeRF scene of which the two are different parts, if they are."""
    first, second = (Path(spec).expanduser().resolve() for spec in (data, val_data))
    return (
        nerf_scene_folder(first)
        if first != second and nerf_scene_folder(first) == nerf_scene_folder(second)
        else None
    )


def _opens(part: Callable[[], SceneSource]) -> bool:
    try:
        return len(scenes := part()) > 0 and scenes.scene(0) is not None
    except UserError:
        return False


def _kind_by_suffix(path: Path) -> str | None:
    name = path.name.lower()
    if name.endswith(".json"):
        return "JSON file"
    return next((kind for kind, ends in _SUFFIXES.items() if name.endswith(ends)), None)


def _items_under(root: Path) -> Iterator[_Item]:
    """Every file or folder that may hold scenes, with the split that a word in its path names."""
    for path, entries in walk(root, lambda path: _kind_by_suffix(path) is not None):
        name, kind = path.name.lower(), _kind_by_suffix(path)
        split = split_of(path.parts[len(root.parts) : -1])
        if entries is not None:
            if transforms_files(path) or find_reconstruction(path):
                entries.clear()
                yield _Item("photographed scene", path, split)
        elif kind == "JSON file":
            if is_scene_list(path):
                yield _Item("scene list", path, split or split_word(name))
            elif path == root and is_transforms(path):
                yield _Item("photographed scene", path, "")
        elif kind == "PyTorch file" and name.endswith(".gz") and path.with_suffix("").exists():
            continue  # its unpacked copy is read in its place
        elif kind:
            yield _Item(kind, path, split or ("" if kind == "picture" else split_word(name)))
