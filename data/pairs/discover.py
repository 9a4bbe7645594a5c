"""Recognises the layout of `--data` (COLMAP, NeRF, OANet or `hf:`), and lists its scenes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError
from common.file_checks import wrong_type_hint
from common.files import list_folder, walk
from common.flags import reading_options
from common.logging import counted, log
from data.colmap import find_reconstruction, scene_folder
from data.files import report_skipped
from data.pairs.base import PairSubset
from data.pairs.oanet import find_published_pairs, is_oanet_scene, oanet_pairing
from data.pairs.pairing import Pairing, PairSelection, colmap_pairing, transforms_pairing
from data.pairs.sift import SiftConfig
from data.pairs.stored import HDF5_SUFFIXES
from data.splits import canonical_split, split_word
from data.transforms import nerf_scene_folder, transforms_files


class PairScene(NamedTuple):
    """A group of pairs that all go to the same split. Nothing is read until `open` is called."""

    name: str
    split: str
    """The split that the data declares for the scene, such as `train`, or an empty string."""
    place: str
    """The scene's canonical location, which identifies it whichever path led to it."""
    open: Callable[[PairSelection, SiftConfig], PairSubset]
    """A function that loads the pairs, first selecting and matching them if necessary."""


def find_pair_scenes(spec: str, columns: Sequence[str] = ()) -> list[PairScene]:
    """List the scenes of a file, a folder or `hf:NAME`, in natural order."""
    if spec.startswith("hf:"):
        from data.pairs.hub import hub_subsets

        return [
            PairScene(
                part.label, split, f"{spec} {split} {part.label}", partial(_already_open, part)
            )
            for split, part in hub_subsets(spec, columns)
        ]
    root = nerf_scene_folder(Path(spec))
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    scenes = [_file_scene(root, root.parent)] if root.is_file() else list(_scenes_under(root))
    if not scenes:
        raise UserError(
            f"{root} holds no pairs. Expected COLMAP scenes (images/ and sparse/), folders with a "
            "transforms.json, OANet's HDF5 files, or OANet's raw scene folders. "
            "Images alone have no poses to learn from: "
            "reconstruct them with COLMAP first, or give two of them to predict.py."
            + wrong_type_hint(root)
        )
    by_place: dict[str, PairScene] = {}
    for scene in scenes:
        if by_place.setdefault(scene.place, scene) is not scene:
            log.warning(f"{scene.place} has several reconstructions: using the first by name")
    return list(by_place.values())


def sibling_split_files(path: Path) -> list[PairScene]:
    """Find the other splits beside a file such as `x-train.hdf5`: `x-val.hdf5` and the like."""

    def without_split(file: Path) -> str:
        return file.name.lower().replace(split_word(file.stem), "")

    if canonical_split(split_word(path.stem)) != "train":
        return []
    others = (e for e in list_folder(path.parent) if split_word(e.stem) and e != path)
    return [
        _file_scene(e, path.parent)
        for e in others
        if without_split(e) == without_split(path) and e.is_file()
    ]


def _scenes_under(root: Path) -> Iterator[PairScene]:
    """Yield a scene for each HDF5 file, and each OANet, COLMAP or NeRF scene, under `root`."""
    problems = []
    for path, entries in walk(root):
        if entries is None:  # a file
            if path.suffix.lower() in HDF5_SUFFIXES:
                from data.pairs.hdf5 import is_hdf5_without_pairs

                if is_hdf5_without_pairs(path):
                    problems.append(f"{path} has no group xs.")
                else:
                    yield _file_scene(path, root)
        elif is_oanet_scene(path):
            entries.clear()  # do not descend into the scene
            split = canonical_split(split_word(path.name))
            if split != "test" and find_published_pairs(path):
                continue  # the other splits of a published test scene are never used
            name = _scene_name(path.parent if split else path, root)
            opener = partial(_open_by_matching, name, partial(oanet_pairing, path))
            yield PairScene(name, split, str(path.resolve()), opener)
        else:
            model = find_reconstruction(path)
            if model:
                scene, pairing = scene_folder(model), partial(colmap_pairing, model)
            elif transforms_files(path) and not reading_options().legacy:
                scene, pairing = path, partial(transforms_pairing, path)
            else:
                continue
            entries.clear()
            name, split = _scene_name(scene, root), _split_from_parents(path.relative_to(root))
            opener = partial(_open_by_matching, name, pairing)
            yield PairScene(name, split, str(scene.resolve()), opener)
    report_skipped(problems, counted(len(problems), "HDF5 file"), remaining=None)


def _scene_name(folder: Path, root: Path) -> str:
    """Name a scene by its path relative to `root` if it is inside, else by its folder name."""
    inside = folder.is_relative_to(root) and folder != root
    return folder.relative_to(root).as_posix() if inside else folder.name


def _split_from_parents(path: Path) -> str:
    """The split that a parent folder names, or an empty string.

    The scene's own folder is ignored, because `train` is also the name of a well-known scene.
    """
    return next((p.lower() for p in path.parts[-2::-1] if split_word(p) == p.lower()), "")


def _file_scene(path: Path, root: Path) -> PairScene:
    name = _scene_name(path.with_suffix(""), root)
    split = split_word(path.stem) or _split_from_parents(path.relative_to(root))
    return PairScene(name, split, str(path.resolve()), partial(_open_file, name, path))


def _already_open(part: PairSubset, choice: PairSelection, sift: SiftConfig) -> PairSubset:
    return part


def _open_file(name: str, path: Path, choice: PairSelection, sift: SiftConfig) -> PairSubset:
    from data.pairs.hdf5 import PairFile

    source = PairFile(path)
    return PairSubset(name, source, range(len(source)))


def _open_by_matching(
    name: str,
    make_pairing: Callable[[PairSelection], Pairing],
    choice: PairSelection,
    sift: SiftConfig,
) -> PairSubset:
    from data.pairs.hdf5 import match_scene

    source = match_scene(name, make_pairing(choice), sift)
    return PairSubset(name, source, range(len(source)))
