"""Recognises what `--data` names, as scenes of pairs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError
from common.file_checks import wrong_type_hint
from common.files import list_folder, walk
from common.logging import log
from data.colmap import find_reconstruction, scene_folder
from data.pairs.base import PairSubset
from data.pairs.oanet import is_oanet_scene, oanet_pairing, published_list
from data.pairs.pairing import Pairing, PairSelection, colmap_pairing
from data.pairs.sift import SiftConfig
from data.splits import canonical_split, split_word

_HDF5 = (".hdf5", ".h5")


class PairScene(NamedTuple):
    """Pairs that are trained on or held out together. Nothing is read until `open`."""

    name: str
    split: str
    """Such as `train` or `val`, if the data has a split of its own."""
    place: str
    """The same however the scene was reached."""
    open: Callable[[PairSelection, SiftConfig], PairSubset]


def find_pair_scenes(spec: str, columns: Sequence[str] = ()) -> list[PairScene]:
    """The scenes of a file, a folder or `hf:NAME`, in natural order."""
    if spec.startswith("hf:"):
        from data.pairs.hub import hub_subsets

        return [
            PairScene(part.label, split, f"{spec} {split} {part.label}", partial(_ready, part))
            for split, part in hub_subsets(spec, columns)
        ]
    root = Path(spec)
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    if not (
        scenes := [_file_scene(root, root.parent)] if root.is_file() else [*_scenes_under(root)]
    ):
        raise UserError(
            f"{root} holds no pairs. Expected COLMAP scenes (images/ and sparse/), OANet's HDF5 "
            "files, or OANet's raw scene folders. Photographs alone have no poses to learn from: "
            "reconstruct them with COLMAP first, or give two of them to predict.py."
            + wrong_type_hint(root)
        )
    first: dict[str, PairScene] = {}
    for scene in scenes:
        if first.setdefault(scene.place, scene) is not scene:
            log.warning(f"{scene.place} has several reconstructions: using the first by name")
    return list(first.values())


def sibling_split_files(path: Path) -> list[PairScene]:
    """For `x-train.hdf5`: `x-val.hdf5`, `x-test.hdf5` and the like, where they exist."""

    def rest(file: Path) -> str:
        return file.name.lower().replace(split_word(file.stem), "")

    if canonical_split(split_word(path.stem)) != "train":
        return []
    others = (e for e in list_folder(path.parent) if split_word(e.stem) and e != path)
    return [_file_scene(e, path.parent) for e in others if rest(e) == rest(path) and e.is_file()]


def _scenes_under(root: Path) -> Iterator[PairScene]:
    for path, entries in walk(root):
        if entries is None:
            if path.suffix.lower() in _HDF5:
                from data.pairs.hdf5 import is_hdf5_without_pairs

                if is_hdf5_without_pairs(path):
                    log.warning(f"skipped {path}, which has no group xs")
                else:
                    yield _file_scene(path, root)
        elif is_oanet_scene(path):
            entries.clear()
            split = canonical_split(split_word(path.name))
            if split != "test" and published_list(path):
                continue  # a test scene is never trained or validated on
            name = _name(path.parent if split else path, root)
            opener = partial(_matched, name, partial(oanet_pairing, path))
            yield PairScene(name, split, str(path.resolve()), opener)
        elif model := find_reconstruction(path):
            entries.clear()
            scene = scene_folder(model)
            name, split = _name(scene, root), _split_of(path.relative_to(root))
            opener = partial(_matched, name, partial(colmap_pairing, model))
            yield PairScene(name, split, str(scene.resolve()), opener)


def _name(folder: Path, root: Path) -> str:
    inside = folder.is_relative_to(root) and folder != root
    return folder.relative_to(root).as_posix() if inside else folder.name


def _split_of(path: Path) -> str:
    """By a folder above the scene's own: `train` is also the name of a well-known scene."""
    return next((p.lower() for p in path.parts[-2::-1] if split_word(p) == p.lower()), "")


def _file_scene(path: Path, root: Path) -> PairScene:
    name = _name(path.with_suffix(""), root)
    split = split_word(path.stem) or _split_of(path.relative_to(root))
    return PairScene(name, split, str(path.resolve()), partial(_open_file, name, path))


def _ready(part: PairSubset, choice: PairSelection, sift: SiftConfig) -> PairSubset:
    return part


def _open_file(name: str, path: Path, choice: PairSelection, sift: SiftConfig) -> PairSubset:
    from data.pairs.hdf5 import PairFile

    source = PairFile(path)
    return PairSubset(name, source, range(len(source)))


def _matched(
    name: str, pair_up: Callable[[PairSelection], Pairing], choice: PairSelection, sift: SiftConfig
) -> PairSubset:
    from data.pairs.hdf5 import match_scene

    source = match_scene(name, pair_up(choice), sift)
    return PairSubset(name, source, range(len(source)))
