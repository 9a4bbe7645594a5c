"""Recognises a folder of rasters, and finds the files that show the same place."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError
from common.file_checks import check_file_type
from common.files import list_folder, natural_key, skip_wrapper_folders, walk
from common.land import DFC2020, GEONRW, LandEncoding
from data.hub import parse_columns
from data.land.raster import RASTER_SUFFIXES
from data.splits import split_of

_WORDS = {
    "labels": "label labels mask masks msk seg segmentation annotation annotations ann gt truth "
    "groundtruth landcover lulc",
    "image": "image images img imgs imagery rgb optical ortho sat",
    "dem": "dem dems dsm ndsm dtm height heights elevation",
    "sar": "sar radar",
}
_SENTINELS = {"s1": "sar", "sentinel1": "sar", "s2": "image", "sentinel2": "image"}
LAYER_OF = {layer: layer for layer in _WORDS} | {
    word: layer for layer, words in _WORDS.items() for word in words.split()
}
_GEONRW = re.compile(r"(\d+_\d+)_(rgb(?=\.jp2)|dem|seg|sar)\.(jp2|tif)")
_GEONRW_TEST = ("duesseldorf", "herne", "neuss")
_DFC = re.compile(r"(ROIs\d+_[^_]+)_(s1|s2|dfc|lc)_(.+)_p(\d+)\.tif")
_DFC_LAYERS = {"s1": "sar", "s2": "image", "dfc": "labels"}


@dataclass
class Tile:
    """One place."""

    name: str
    split: str = ""
    """Such as `train` or `test`, if the data has a split of its own."""
    files: dict[str, list[Path]] = field(default_factory=dict)
    """By layer. More than one is a mistake, which is reported if that layer is wanted."""


class TileCollection(NamedTuple):
    """The scenes of a folder or a data set, in natural order."""

    origin: str
    scenes: list[Tile]
    known: LandEncoding = LandEncoding()
    """What the layout itself says about classes and scalings."""
    alpha: bool = True
    """Whether a band that is tagged as alpha is one. GeoNRW's fourth is infrared."""


def find_in_folder(root: Path, choices: Sequence[str] = ()) -> TileCollection:
    """GeoNRW, DFC2020, or a user's own files. `choices`, as LAYER=FOLDER, name their folders."""
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    if root.is_file():
        check_file_type(root)
        raise UserError(f"{root} is a file. Name the folder that holds the images and label maps.")
    collection, inner = TileCollection(str(root), []), skip_wrapper_folders(root)
    # A wrapping folder's name says nothing of splits or layers, unless it is all that does.
    root = inner.parent if inner != root and _is_one_layer(inner) else inner
    files = _rasters_under(root)
    scenes: dict[object, Tile] = {}

    def add(key: object, name: str, split: str, layer: str, file: Path) -> None:
        scene = scenes.setdefault(key, Tile(name, split))
        scene.files.setdefault(layer, []).append(root / file)

    if patches := [(file, match) for file in files if (match := _DFC.fullmatch(file.name))]:
        collection = collection._replace(known=DFC2020)
        for file, (part, kind, place, number) in ((f, m.groups()) for f, m in patches):
            name, split = f"{part}/{place}/p{number}", "test" if number[-1] == "9" else "train"
            if kind in _DFC_LAYERS:
                add(name, name, split, _DFC_LAYERS[kind], file)
    elif any(_GEONRW.fullmatch(file.name) and file.suffix == ".jp2" for file in files):
        collection = collection._replace(known=GEONRW, alpha=False)
        for file in files:
            if tile := _GEONRW.fullmatch(file.name):
                city = (root / file).parent.name
                name, split = f"{city}/{tile[1]}", "test" if city in _GEONRW_TEST else "train"
                add(name, name, split, LAYER_OF[tile[2]], file)
    else:
        aliases = _SENTINELS | _folder_aliases(choices, root, files)
        for file in files:
            folders = [aliases.get(part.casefold(), part) for part in file.parent.parts]
            parts, kept = [*folders, file.stem], filter(_other_words, folders)
            key = tuple(filter(None, map(_other_words, parts)))
            split = split_of(parts)
            add(key, "/".join([*kept, file.stem]), split, _layer(parts), file)
        if all(len(scene.files) < 2 for scene in scenes.values()):
            # The folders have other words too, as in `building_masks`: go by the files' names.
            apart, scenes = list(scenes.values()), {}
            for scene in apart:
                for layer, paths in scene.files.items():
                    for path in paths:
                        key, name = (
                            (scene.split, _other_words(path.stem)),
                            f"{scene.split}/{path.stem}",
                        )
                        add(key, name.lstrip("/"), scene.split, layer, path)
    return collection._replace(scenes=sorted(scenes.values(), key=lambda s: natural_key(s.name)))


def _folder_aliases(choices: Sequence[str], root: Path, files: list[Path]) -> dict[str, str]:
    """The layer that `--columns` assigns to each folder name."""
    folders = sorted({part for file in files for part in file.parent.parts}) if choices else []
    named = parse_columns(choices, str(root), LAYER_OF, folders, "folders of rasters")
    return {folder.casefold(): word for word, folder in named}


def _rasters_under(root: Path) -> list[Path]:
    """The paths of all rasters, relative to `root`."""

    def is_raster(path: Path) -> bool:
        return path.suffix.lower() in RASTER_SUFFIXES and path != root

    return [path.relative_to(root) for path, _ in walk(root, is_raster) if is_raster(path)]


def _is_one_layer(folder: Path) -> bool:
    entries = list_folder(folder)
    return not any(e.is_dir() or LAYER_OF.keys() & _words(e.stem) for e in entries)


def _words(name: str) -> list[str]:
    """A minus sign before a number stays, as it may be part of a coordinate."""
    return re.findall(r"(?<![^\W_])-\d+|\d+|[^\W\d_]+", name.casefold())


def _other_words(name: str) -> str:
    return " ".join(word for word in _words(name) if word not in LAYER_OF)


def _layer(parts: list[str]) -> str:
    """By the name's last word, as in `a_mask`; else by the nearest folder; else by any word."""
    *folders, stem = map(_words, parts)
    last = [word for word in stem[-1:] if LAYER_OF.get(word) != "image"]
    for words in (last, *folders[::-1], stem):
        if layers := [LAYER_OF[word] for word in words if word in LAYER_OF]:
            return next((layer for layer in layers[::-1] if layer != "image"), "image")
    return "image"
