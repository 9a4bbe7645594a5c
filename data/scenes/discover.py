"""Recognises the format of the posed scenes in a file, a folder tree or an `hf:` dataset."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError
from common.file_checks import wrong_type_hint
from common.files import raise_if_fatal, skip_wrapper_folders, walk
from common.logging import counted, log
from data.colmap import find_reconstructions
from data.images import IMAGE_SUFFIXES
from data.scenes.base import ReadConfig, SceneSource
from data.scenes.hdf5 import HDF5Scenes
from data.scenes.images import ImageScenes
from data.scenes.npz import ListedScenes, is_scene_list, open_archives
from data.scenes.photos import PhotographedScenes
from data.scenes.tfrecord import TFRecordScenes
from data.scenes.torch_files import open_torch_files
from data.splits import split_by_name, split_of, split_word
from data.transforms import is_transforms, nerf_scene_folder, transforms_files
from data.video.sources import VIDEO_SUFFIXES

# The reader of each format. A folder may hold several formats, such as TFRecords and their
# converted copy, and then the first of these is used.
_READERS: dict[str, Callable[[Sequence[Path], ReadConfig], SceneSource]] = {
    "TFRecord file": lambda paths, _: TFRecordScenes(paths),
    "scene list": lambda paths, _: ListedScenes(paths),
    "photographed scene": PhotographedScenes,
    "HDF5 file": lambda paths, _: HDF5Scenes(paths),
    "PyTorch file": open_torch_files,
    "NumPy archive": open_archives,
}
_SUFFIXES = {
    "TFRecord file": (".tfrecord", ".tfrecords"),
    "HDF5 file": (".h5", ".hdf5"),
    "PyTorch file": (".pt", ".pt.gz"),
    "NumPy archive": (".npz",),
    "image": tuple(IMAGE_SUFFIXES),
    "video": tuple(VIDEO_SUFFIXES),
}


class FoundScenes(NamedTuple):
    """Functions that open the splits of a dataset, so that an unused split is never read."""

    origin: str
    """Where the data comes from, such as its path."""
    train: Callable[[], SceneSource]
    """Opens the training split, or all of the data if it has no validation split."""
    val: Callable[[], SceneSource] | None = None
    """Opens the validation split, if there is one."""
    val_origin: str = ""
    """Where the validation split comes from, if that differs from `origin`."""


class OnlyVideoError(UserError):
    """The data holds no posed scenes, but does hold video."""


class _Item(NamedTuple):
    """A file or folder that may hold scenes, with its format and the split that its path names."""

    kind: str
    path: Path
    split: str


def _kind_by_suffix(path: Path) -> str | None:
    name = path.name.lower()
    if name.endswith(".json"):
        return "JSON file"
    return next((kind for kind, ends in _SUFFIXES.items() if name.endswith(ends)), None)


def _items_under(root: Path) -> Iterator[_Item]:
    """Yield every file or folder under `root` that may hold scenes."""
    for path, entries in walk(root, lambda path: _kind_by_suffix(path) is not None):
        name, kind = path.name.lower(), _kind_by_suffix(path)
        split = split_of(path.parts[len(root.parts) : -1])
        if entries is not None:  # a folder
            if transforms_files(path) or find_reconstructions(path):
                entries.clear()  # the folder is one scene, so do not descend into it
                yield _Item("photographed scene", path, split)
        elif kind == "JSON file":
            if is_scene_list(path):
                yield _Item("scene list", path, split or split_word(name))
            elif path == root and is_transforms(path):
                yield _Item("photographed scene", path, "")
        elif kind == "PyTorch file" and name.endswith(".gz") and path.with_suffix("").exists():
            continue  # the decompressed copy beside it is read instead
        elif kind:
            yield _Item(kind, path, split or ("" if kind == "image" else split_word(name)))


def _is_readable(open_scenes: Callable[[], SceneSource]) -> bool:
    """Whether a source opens and its first scene can be read."""
    try:
        scenes = open_scenes()
        return len(scenes) > 0 and scenes.scene(0) is not None
    except UserError as error:
        raise_if_fatal(error)
        return False


def find_scenes(spec: str, reading: ReadConfig) -> FoundScenes:
    """Find the scenes at a path or in `hf:NAME`, and choose the reader for their format."""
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
            item = item._replace(kind="image")
        by_kind.setdefault(item.kind, []).append(item)
    readers = dict(_READERS)
    if not reading.posed:
        readers["image"] = lambda paths, _: ImageScenes(paths, root)

    def opener(items: list[_Item]) -> Callable[[], SceneSource]:
        return partial(readers[items[0].kind], [item.path for item in items], reading)

    images = by_kind.get("image")
    if images and not reading.posed:
        # Files beside images are often metadata, so another format counts only if it can be read.
        by_kind = {
            kind: items
            for kind, items in by_kind.items()
            if kind not in _READERS or _is_readable(opener(items[:1]))
        }
        # File names give the split only if all of them name one: a lone train.jpg may show a train.
        if all(split_word(item.path.stem) for item in images):
            by_kind["image"] = [
                x._replace(split=x.split or split_word(x.path.stem)) for x in images
            ]

    kinds = [kind for kind in readers if kind in by_kind]
    if not kinds:
        hint = " Images without cameras suit IODINE, and video frames suit --arch narratives."
        raise (OnlyVideoError if "video" in by_kind else UserError)(
            f"{path} holds no {'posed' if reading.posed else 'images or'} scenes. Expected "
            ".tfrecord, .pt.gz, .h5 or .npz files, folders with a transforms.json or a COLMAP "
            f"reconstruction, or MulMON's JSON lists.{hint if 'image' in by_kind else ''}"
            + wrong_type_hint(path)
        )
    kind = kinds[0]
    for other in kinds[1:]:
        if (kind, other) != ("scene list", "NumPy archive"):  # the lists refer to those archives
            log.info(f"{path} has {kind}s; not used: {counted(len(by_kind[other]), other)}")

    train_items, val_items = split_by_name(by_kind[kind])
    if train_items and val_items:
        return FoundScenes(str(path), opener(train_items), opener(val_items))
    return FoundScenes(str(path), opener(by_kind[kind]))


def shared_nerf_scene(data: str, val_data: str) -> Path | None:
    """The folder of the NeRF scene of which the two paths are different parts, or else None."""
    first, second = (Path(spec).expanduser().resolve() for spec in (data, val_data))
    if first != second and nerf_scene_folder(first) == nerf_scene_folder(second):
        return nerf_scene_folder(first)
    return None
