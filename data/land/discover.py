"""Recognising the layout of a folder of rasters, and grouping its files into tiles."""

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

_LAYER_WORDS = {
    "labels": "label labels mask masks msk seg segmentation annotation annotations ann gt truth "
    "groundtruth landcover lulc",
    "image": "image images img imgs imagery rgb optical ortho sat",
    "dem": "dem dems dsm ndsm dtm height heights elevation",
    "sar": "sar radar",
}
_SENTINELS = {"s1": "sar", "sentinel1": "sar", "s2": "image", "sentinel2": "image"}
LAYER_OF = {layer: layer for layer in _LAYER_WORDS} | {
    word: layer for layer, words in _LAYER_WORDS.items() for word in words.split()
}
"""The layer that each word in a file or folder name stands for."""
_GEONRW = re.compile(r"(\d+_\d+)_(rgb(?=\.jp2)|dem|seg|sar)\.(jp2|tif)")
_GEONRW_TEST = ("duesseldorf", "herne", "neuss")
_DFC = re.compile(r"(ROIs\d+_[^_]+)_(s1|s2|dfc|lc)_(.+)_p(\d+)\.tif")
_DFC_LAYERS = {"s1": "sar", "s2": "image", "dfc": "labels"}


@dataclass
class Tile:
    """The files that cover one area on the ground. Flags and messages call this a scene."""

    name: str
    split: str = ""
    """The tile's split, such as `train` or `test`, if the dataset declares one."""
    files: dict[str, list[Path]] = field(default_factory=dict)
    """The files of each layer. More than one is an error, reported if that layer is used."""


class TileCollection(NamedTuple):
    """The tiles of a folder or a Hub dataset, in natural order."""

    origin: str
    scenes: list[Tile]
    known: LandEncoding = LandEncoding()
    """The classes and scalings that the layout defines, as GeoNRW and DFC2020 do."""
    alpha: bool = True
    """Whether a band tagged as alpha may be a mask. GeoNRW's fourth band is infrared."""


def _words(name: str) -> list[str]:
    """Split a name into words and numbers. A number keeps its minus sign, for coordinates."""
    return re.findall(r"(?<![^\W_])-\d+|\d+|[^\W\d_]+", name.casefold())


def _without_layer_words(name: str) -> str:
    """A name without the words that name layers, which is the same for all of a tile's files."""
    return " ".join(word for word in _words(name) if word not in LAYER_OF)


def _guess_layer(parts: list[str]) -> str:
    """A file's layer, from the parts of its path.

    The last word of its name decides, as in `a_mask`; then the nearest folder that names a layer;
    then any word of its name. The default is `image`.
    """
    *folders, stem = map(_words, parts)
    last = [word for word in stem[-1:] if LAYER_OF.get(word) != "image"]
    for words in (last, *folders[::-1], stem):
        layers = [LAYER_OF[word] for word in words if word in LAYER_OF]
        if layers:
            return next((layer for layer in layers[::-1] if layer != "image"), "image")
    return "image"


def _holds_one_layer(folder: Path) -> bool:
    """Whether a folder has only files, and none of their names mentions a layer."""
    entries = list_folder(folder)
    return not any(e.is_dir() or LAYER_OF.keys() & _words(e.stem) for e in entries)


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


def find_in_folder(root: Path, choices: Sequence[str] = ()) -> TileCollection:
    """Find the tiles of GeoNRW, DFC2020 or a user's own files under `root`.

    `choices` are the `--columns LAYER=FOLDER` entries, which say what a folder holds.
    """
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    if root.is_file():
        check_file_type(root)
        raise UserError(f"{root} is a file. Name the folder that holds the images and label maps.")
    collection, inner = TileCollection(str(root), []), skip_wrapper_folders(root)
    # Ignore a wrapper folder's name, unless nothing else says which layer the files are.
    root = inner.parent if inner != root and _holds_one_layer(inner) else inner
    files = _rasters_under(root)
    scenes: dict[object, Tile] = {}

    def add(key: object, name: str, split: str, layer: str, file: Path) -> None:
        scene = scenes.setdefault(key, Tile(name, split))
        scene.files.setdefault(layer, []).append(root / file)

    patches = [(file, match) for file in files if (match := _DFC.fullmatch(file.name))]
    if patches:
        collection = collection._replace(known=DFC2020)
        for file, patch in patches:
            part, kind, place, number = patch.groups()
            name, split = f"{part}/{place}/p{number}", "test" if number[-1] == "9" else "train"
            if kind in _DFC_LAYERS:
                add(name, name, split, _DFC_LAYERS[kind], file)
    elif any(_GEONRW.fullmatch(file.name) and file.suffix == ".jp2" for file in files):
        collection = collection._replace(known=GEONRW, alpha=False)
        for file in files:
            tile = _GEONRW.fullmatch(file.name)
            if tile:
                city = (root / file).parent.name
                name, split = f"{city}/{tile[1]}", "test" if city in _GEONRW_TEST else "train"
                add(name, name, split, LAYER_OF[tile[2]], file)
    else:
        # Files belong to one tile if their paths differ only in the words that name layers.
        aliases = _SENTINELS | _folder_aliases(choices, root, files)
        for file in files:
            folders = [aliases.get(part.casefold(), part) for part in file.parent.parts]
            parts, kept = [*folders, file.stem], filter(_without_layer_words, folders)
            key = tuple(filter(None, map(_without_layer_words, parts)))
            split = split_of(parts)
            add(key, "/".join([*kept, file.stem]), split, _guess_layer(parts), file)
        if all(len(scene.files) < 2 for scene in scenes.values()):
            # Nothing was paired, as with a folder called `building_masks`: use file names alone.
            unpaired, scenes = list(scenes.values()), {}
            for scene in unpaired:
                for layer, paths in scene.files.items():
                    for path in paths:
                        name = f"{scene.split}/{path.stem}".lstrip("/")
                        stem = _without_layer_words(path.stem)
                        add((scene.split, stem), name, scene.split, layer, path)
    return collection._replace(scenes=sorted(scenes.values(), key=lambda s: natural_key(s.name)))
