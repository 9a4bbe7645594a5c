"""Recognising the layout of a folder of rasters, and grouping its files into tiles."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError
from common.file_checks import check_file_type
from common.files import list_folder, natural_key, skip_wrapper_folders, walk
from common.land import DFC2020, GEONRW, LandEncoding
from common.logging import counted, log
from common.safe_load import text_lines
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
_FOLDER_ALIASES = {
    **{"s1": "sar", "sentinel1": "sar", "s2": "image", "sentinel2": "image"},
    **{f"{split}annot": f"{split} labels" for split in ("train", "val", "test")},  # CamVid's
}
LAYER_OF = {layer: layer for layer in _LAYER_WORDS} | {
    word: layer for layer, words in _LAYER_WORDS.items() for word in words.split()
}
"""The layer that each word in a file or folder name stands for."""
_GEONRW = re.compile(r"(\d+_\d+)_(rgb(?=\.jp2)|dem|seg|sar)\.(jp2|tif)")
_GEONRW_TEST = ("duesseldorf", "herne", "neuss")
_DFC = re.compile(r"(ROIs\d+_[^_]+)_(s1|s2|dfc|lc)_(.+)_p(\d+)\.tif")
_DFC_LAYERS = {"s1": "sar", "s2": "image", "dfc": "labels"}
# The file names of Cityscapes, Sen1Floods11 and CamVid, tried in turn if nothing else pairs up.
_NAMINGS = [
    ("image=*_leftImg8bit.*", "labels=*_gtFine_labelTrainIds.*"),
    ("image=*_leftImg8bit.*", "labels=*_gtFine_labelIds.*"),
    ("image=*_S2Hand.*", "sar=*_S1Hand.*", "labels=*_LabelHand.*"),
    ("image=*.*", "labels=*_L.*"),
    ("image=*.*", "labels=*_P.*"),
]
_SEN1FLOODS11_LIST = re.compile(r"flood_(train|valid|test|bolivia)_data\.(csv|txt)", re.IGNORECASE)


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


def rasters_of_layer(root: Path, layer: str, keep: Callable[[Path], bool]) -> list[Path]:
    """The rasters under `root` that `keep` accepts, less those that are named as other layers.

    If all are named alike, they are all taken.
    """
    files = [file for file in _rasters_under(root) if keep(root / file)]
    by_layer: dict[str, list[Path]] = {}
    for file in sorted(files, key=natural_key):
        folders = [_FOLDER_ALIASES.get(part.casefold(), part) for part in file.parent.parts]
        by_layer.setdefault(_guess_layer([*folders, file.stem]), []).append(root / file)
    chosen = next(iter(by_layer.values())) if len(by_layer) == 1 else by_layer.get(layer, [])
    if 0 < len(chosen) < len(files):
        others = [paths[0] for name, paths in by_layer.items() if name != layer]
        log.info(
            f"passing over {counted(len(files) - len(chosen), 'file')} of other layers than "
            f"{layer}, such as {others[0]}"
        )
    return chosen


def scene_key(path: Path) -> tuple[str, ...]:
    """A file's folders and stem without the words that name layers, as its partners have them."""
    folders = filter(None, map(_without_layer_words, path.absolute().parent.parts))
    return *folders, _without_layer_words(path.stem)


def _is_pattern(entry: str) -> bool:
    return "*" in entry or Path(entry).suffix.lower() in RASTER_SUFFIXES


def _match_patterns(entries: Sequence[str], files: list[Path]) -> dict[Path, tuple[str, str]]:
    """The layer of each file that a LAYER=PATTERN entry matches, and its name's text under `*`."""
    matched: dict[Path, tuple[str, str]] = {}
    # The longest pattern comes last, and wins, so that `*.png` does not take `a_truth.png`.
    for entry in sorted(entries, key=lambda entry: len(entry.partition("=")[2].replace("*", ""))):
        word, _, pattern = entry.partition("=")
        *folders, name = map(re.escape, pattern.split("/"))
        folders = [folder.replace(r"\*", "[^/]*") + "/" for folder in folders]
        name = re.sub(r"\\\.\\\*$", r"\\.\\w+", name).replace(r"\*", "([^/]*?)")
        regex = re.compile(rf"(?:.*/)?{''.join(folders)}{name}(?:\.\w+)?", re.IGNORECASE)
        for file in files:
            found = regex.fullmatch(file.as_posix())
            if found:
                matched[file] = LAYER_OF[word], "_".join(found.groups())
    return matched


def _check_patterns(entries: Sequence[str], root: Path, files: list[Path]) -> None:
    for entry in entries:
        if entry.partition("=")[0] not in LAYER_OF or not _match_patterns([entry], files):
            raise UserError(
                f"--columns {entry} matches nothing in {root}. Expected labels=, image=, dem= or "
                f"sar=, and a file name with a *.{f' One file is {files[0]}.' if files else ''}"
            )


def _pair_files(
    root: Path,
    files: Iterable[Path],
    aliases: Mapping[str, str],
    matched: Mapping[Path, tuple[str, str]],
) -> list[Tile]:
    """Group files into tiles, by their paths without the words that name layers.

    If that pairs nothing, as with a folder called `building_masks`, their names alone are used.
    """
    by_path: dict[object, Tile] = {}
    by_name: dict[object, Tile] = {}
    patterned = {layer for layer, _ in matched.values()}
    for file in files:
        folders = [aliases.get(part.casefold(), part) for part in file.parent.parts]
        layer, stem = matched.get(file) or (_guess_layer([*folders, file.stem]), file.stem)
        if layer in patterned and file not in matched:
            continue
        parts, kept = [*folders, stem], filter(_without_layer_words, folders)
        split = split_of(parts)
        for tiles, key, name in [
            (by_path, tuple(filter(None, map(_without_layer_words, parts))), [*kept, stem]),
            (by_name, (split, _without_layer_words(stem)), [split, stem]),
        ]:
            tile = tiles.setdefault(key, Tile("/".join(filter(None, name)), split))
            tile.files.setdefault(layer, []).append(root / file)
    return list((by_path if _any_paired(by_path.values()) else by_name).values())


def _any_paired(tiles: Iterable[Tile]) -> bool:
    return any(len(tile.files) > 1 for tile in tiles)


def _apply_sen1floods11_lists(root: Path, tiles: list[Tile]) -> None:
    """Give each tile the split whose list names it, if there are such lists under `root`."""
    splits: dict[str, str] = {}
    for path, _ in walk(root, Path.is_file):
        found = _SEN1FLOODS11_LIST.fullmatch(path.name)
        if found:
            text = " ".join(line for _, line in text_lines(path))
            names = re.findall(r"([\w-]+)_(?:label|s1|s2)hand", text.lower())
            if not names:
                raise UserError(f"{path} names no tile, such as Ghana_103272_LabelHand.tif.")
            splits |= dict.fromkeys(names, found[1].lower())
    for tile in tiles if "train" in splits.values() else ():
        tile.split = splits.get(tile.name.rpartition("/")[2].lower(), "unlisted")


def _find_own_tiles(root: Path, files: list[Path], choices: Sequence[str]) -> list[Tile]:
    """Pair files by the user's patterns, by their names, or else by a benchmark's naming."""
    patterns = [entry for entry in choices if _is_pattern(entry)]
    _check_patterns(patterns, root, files)
    folders = [entry for entry in choices if entry not in patterns]
    aliases = _FOLDER_ALIASES | _folder_aliases(folders, root, files)
    tiles = _pair_files(root, files, aliases, _match_patterns(patterns, files))
    if patterns or _any_paired(tiles):
        return tiles
    for naming in _NAMINGS:
        matched = _match_patterns(naming, files)
        named = _pair_files(root, matched, aliases, matched)
        if any("labels" in tile.files and len(tile.files) > 1 for tile in named):
            if "labels=*_LabelHand.*" in naming:
                _apply_sen1floods11_lists(root, named)
            return named
    return tiles


def find_in_folder(root: Path, choices: Sequence[str] = ()) -> TileCollection:
    """Find the tiles of GeoNRW, DFC2020 or a user's own files under `root`.

    `choices` are the `--columns` entries: LAYER=FOLDER says what a folder holds, and LAYER=PATTERN
    which files are a layer, and which part of their names, that under `*`, pairs them.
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
        scenes = dict(enumerate(_find_own_tiles(root, files, choices)))
    return collection._replace(scenes=sorted(scenes.values(), key=lambda s: natural_key(s.name)))
