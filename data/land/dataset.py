"""Training and held-out scenes of land cover, from whatever `--data` names."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import torch

from common.errors import UserError, did_you_mean
from common.file_checks import wrong_type_hint
from common.flags import NonNegativeInt, PositiveInt, height_and_width
from common.land import DFC2020, UNLABELLED, LandClass, LandEncoding, Raster
from common.logging import counted, log, progress_bar
from data.files import report_skipped
from data.land.classes import (
    ClassLegend,
    class_table,
    find_classes,
    unknown_class_message,
    with_class_frequencies,
)
from data.land.crops import GridCrops, RandomCrops, TileRegion
from data.land.discover import Tile, TileCollection, find_in_folder
from data.land.raster import Box
from data.land.scaling import check_aligned, check_raster, find_scaling, with_mean
from data.land.scan import scan_raster
from data.land.synthetic import built_in_tiles
from data.splits import Divided, SplitPolicy, Splits, as_splits, every_ninth, split_by_name

_MOST_NAMED = 5  # files that a warning names


@dataclass
class SceneOptions:
    """What a sample is. Held-out crops lie on a grid, and are never flipped."""

    crop: tuple[PositiveInt, ...] = (32,)
    """A side, or a height and a width."""
    val_crop: NonNegativeInt = 64
    """Held-out crops are as large as --crop and, unless they are resized, at least this large."""
    resize: tuple[PositiveInt, ...] = ()
    """Then resize the crop to this."""
    flip: bool = True
    """Mirror half of the crops."""
    bands: tuple[PositiveInt, ...] = ()
    """Of the image files, counted from 1. By default all."""
    classes: tuple[str, ...] = ()
    """NAME=VALUE[,VALUE] names or joins classes, by number or as RRGGBB. Scores leave out a class
    called unlabelled."""
    val_scenes: tuple[str, ...] = ()
    """Hold out the scenes with these names, or in these folders, cities or places."""


@dataclass
class LandData:
    """Opens the files on first use."""

    data: str | None
    """A folder or `hf:NAME`; without one, the built-in landscapes."""
    val_data: str | None
    layers: Sequence[str]
    options: SceneOptions
    columns: Sequence[str] = ()

    @property
    def crop(self) -> tuple[int, int]:
        """Height and width in the files."""
        return height_and_width(self.options.crop, "crop")

    @property
    def size(self) -> tuple[int, int]:
        """Height and width as the network sees them."""
        return height_and_width(self.options.resize or self.options.crop, "resize")

    @property
    def _val_sides(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """`crop` and `size` of what is held out."""
        if self.options.resize:
            return self.crop, self.size
        crop = max(self.crop[0], self.options.val_crop), max(self.crop[1], self.options.val_crop)
        return crop, crop

    def check_size(self, multiple: int, least: int = 0) -> None:
        """Refuse crops that a network with this coarsest cell cannot take."""
        least = max(least, 2 * multiple)
        first = "--resize" if self.options.resize else "--crop"
        for option, size in [(first, self.size), ("--val-crop", self._val_sides[1])]:
            if any(side % multiple or side < least for side in size):
                raise UserError(
                    f"{option} is {size}, but the networks need "
                    f"multiples of {multiple}, from {least}."
                )

    def encoding(self, stored: LandEncoding | None = None, keep: bool = False) -> LandEncoding:
        """The classes and scalings of a `stored` model, of the layout, or as found in the training
        files; with those files' shares and means. With `keep`, stored ones stay, if there are any.
        """
        if stored and keep and any(scaling.mean for scaling in stored.scalings):
            return stored
        given = stored or self._collection.known
        files = {layer: [place.files[layer] for place in self._training] for layer in self.layers}
        classes = given.classes if "labels" in files else ()
        names = {
            entry.partition("=")[0].replace("unlabeled", UNLABELLED)
            for entry in self.options.classes
        }
        if classes and not names <= {land.name for land in classes}:
            owner = "the --init-from model" if stored else self._collection.origin
            raise UserError(f"{owner} names its classes: leave --classes out.")
        if "labels" in files:
            classes = classes or find_classes(files["labels"], self.options.classes)
            classes = with_class_frequencies(classes, files["labels"])
            log.info(class_table(classes))
        scalings = []
        for layer in (cast(Raster, name) for name in files if name != "labels"):
            bands = self.options.bands if layer == "image" else ()
            scaling = given.by_layer.get(layer)
            if scaling is None or (bands and not stored):
                scaling = find_scaling(layer, files[layer], bands, min(self.crop))
            check_files(self._training, LandEncoding((), (scaling,)))
            scalings.append(scaling if layer == "dem" else with_mean(scaling, files[layer]))
            channels = counted(len(scaling.low), "band")
            log.info(f"{layer}: {channels}, {scaling.span} as 0 to 1 ({scaling.kind})")
        return LandEncoding(classes, tuple(scalings), self.size[1] / self.crop[1])

    def train(self, encoding: LandEncoding) -> RandomCrops:
        """The crops to train on."""
        origin = self._collection.origin
        return RandomCrops(
            origin, self._training, encoding, self.crop, self.size, self.options.flip
        )

    def val(self, encoding: LandEncoding, stride: int | None) -> GridCrops:
        """The crops that are held out: `stride` apart; for None, two crops; for 0, the centres."""
        layers = list(dict.fromkeys([*self.layers, *["labels"] * bool(encoding.classes)]))
        collection = self._given or self._collection
        (crop, size), scenes = self._val_sides, self._split.val
        places = open_tiles(collection, scenes or self._split.train, layers, crop, "hold out")
        if not scenes:
            places = [split_region(places[0], crop)[1]]
            log.warning(
                f"{places[0].name} is the only scene, so a strip at its end is held out. "
                "For scores on another place, give more scenes or --val-data."
            )
        check_files(places, encoding)
        warn_of_new_classes(places, encoding.classes)
        step = (2 * crop[0], 2 * crop[1]) if stride is None else (stride, stride)
        return GridCrops(collection.origin, places, encoding, crop, size, step if step[0] else None)

    def _find(self, spec: str) -> TileCollection:
        if not spec.startswith("hf:"):
            return find_in_folder(Path(spec), self.columns)
        from data.land.hub import find_in_hub

        return find_in_hub(spec, self.columns)

    @cached_property
    def _collection(self) -> TileCollection:
        return (
            built_in_tiles(max(self._val_sides[0])) if self.data is None else self._find(self.data)
        )

    @cached_property
    def _given(self) -> TileCollection | None:
        """What `--val-data` names."""
        return None if self.val_data is None else self._with_layers(self._find(self.val_data))

    @cached_property
    def _split(self) -> "TileSplit":
        return TileSplit(
            lambda: self._with_layers(self._collection), self.options.val_scenes, self._given
        )

    @cached_property
    def _training(self) -> list[TileRegion]:
        scenes, held_out = self._split.train, self._split.val
        places = open_tiles(self._collection, scenes, self.layers, self.crop, "train on")
        return places if held_out else [split_region(places[0], self._val_sides[0])[0]]

    def _with_layers(self, collection: TileCollection) -> TileCollection:
        """Return `collection`, unless it lacks one of the layers that are needed."""
        found = sorted({layer for scene in collection.scenes for layer in scene.files})
        if missing := [layer for layer in self.layers if layer not in found]:
            raise UserError(
                f"{collection.origin} has no {missing[0]} files; "
                f"it has {', '.join(found) or 'none'}. "
                "A layer is known by its folder (images/, masks/, dem/, sar/) or by the end of its "
                "name (a_mask.png), or is named with --columns labels=FOLDER. "
                "--inputs and --output choose among them."
                + wrong_type_hint(Path(collection.origin))
            )
        return collection


@dataclass
class TileSplit(SplitPolicy[list[Tile], list[Tile]]):
    """Splits tiles whatever layers are in use, so a U-Net and a generator hold out the same ones.

    An empty `val` means that there is only one tile, a strip of which has to be held out.
    """

    find_collection: Callable[[], TileCollection]
    val_scenes: Sequence[str]
    val_collection: TileCollection | None

    def _find_data(self) -> Splits[list[Tile]]:
        collection = self.find_collection()
        train, held_out = split_by_name(collection.scenes)
        if all(len(tile.files) < 2 for tile in held_out):  # a contest's unlabelled test images
            held_out = []
        if self.val_scenes:
            named = {tile.name for name in self.val_scenes for tile in _called(name, collection)}
            # DFC2020's own split goes by patch, and one by place replaces it.
            pool = collection.scenes if collection.known == DFC2020 else train
            train = [tile for tile in pool if tile.name not in named]
            held_out = [tile for tile in collection.scenes if tile.name in named]
        if self._val_data:
            taken = set().union(*map(_real_files, self._val_data()))
            train = [tile for tile in train if taken.isdisjoint(_real_files(tile))]
        return as_splits(train, held_out)

    def _find_val_data(self) -> Splits[list[Tile]] | None:
        if self.val_collection is None:
            return None
        tiles = self.val_collection.scenes
        return as_splits(tiles, split_by_name(tiles)[1])

    def _open(self, source: list[Tile], training: bool) -> list[Tile]:
        return source

    def _divide(self, source: list[Tile]) -> Divided[list[Tile]]:
        paired = [tile for tile in source if len(tile.files) > 1]
        val = [paired[i] for i in every_ninth(len(paired))[1]] if len(paired) > 1 else []
        held_out = set(map(id, val))
        return lambda: [tile for tile in source if id(tile) not in held_out], lambda: val


def split_region(place: TileRegion, crop: tuple[int, int]) -> tuple[TileRegion, TileRegion]:
    """A single scene's training part, and the last ninth of its rows or, if need be, columns."""
    for start, side, least in [("top", "height", crop[0]), ("left", "width", crop[1])]:
        whole = getattr(place.box, side)
        if (kept := whole - max(least, whole // 9)) >= least:
            strip = place.box._replace(**{start: kept, side: whole - kept})
            return place._replace(box=place.box._replace(**{side: kept})), place._replace(box=strip)
    raise UserError(
        f"{place.name} is the only scene, and has no room for a training crop beside a held-out "
        "one. Give a smaller --crop, or --val-data."
    )


def _real_files(scene: Tile) -> set[Path]:
    return {path.resolve() for paths in scene.files.values() for path in paths}


def _called(name: str, collection: TileCollection) -> list[Tile]:
    if not (found := [s for s in collection.scenes if f"/{name.strip('/')}/" in f"/{s.name}/"]):
        parts = {part for scene in collection.scenes for part in scene.name.split("/")}
        raise UserError(
            f"--val-scenes {name} is not in {collection.origin}, whose scenes have names such as "
            f"{collection.scenes[0].name}.{did_you_mean(name, parts)}"
        )
    return found


def open_tiles(
    collection: TileCollection,
    scenes: list[Tile],
    layers: Sequence[str],
    crop: tuple[int, int],
    purpose: str,
) -> list[TileRegion]:
    """The scenes that can be used. The others are named and counted."""

    def attempt(scene: Tile) -> TileRegion | UserError:
        try:
            return _place(scene, layers, crop, collection.alpha)
        except UserError as error:
            return error

    scenes = [scene for scene in scenes if scene.files.keys() & set(layers)]
    pool = ThreadPoolExecutor(torch.get_num_threads())  # GDAL decodes without Python's lock
    try:
        results = list(progress_bar(pool.map(attempt, scenes), "reading scenes", len(scenes)))
    finally:
        pool.shutdown(cancel_futures=True)
    errors = [result for result in results if isinstance(result, UserError)]
    report_skipped(
        errors,
        f"{len(errors)} of the {counted(len(results), 'scene')} to {purpose}",
        remaining=len(results) - len(errors),
        failure=f"no scene is left to {purpose}.",
    )
    return [result for result in results if isinstance(result, TileRegion)]


def _place(scene: Tile, layers: Sequence[str], crop: tuple[int, int], alpha: bool) -> TileRegion:
    for layer in layers:
        if layer not in scene.files:
            present = next(scene.files[name][0] for name in layers if name in scene.files)
            raise UserError(f"{present} has no {layer} file of the same name.")
        if len(paths := scene.files[layer]) > 1:
            raise UserError(f"{paths[0]} and {paths[1]} are both the {layer} of {scene.name}.")
    files = {
        layer: scan_raster(scene.files[layer][0], layer == "labels", alpha) for layer in layers
    }
    check_aligned([(file.path, file.header) for file in files.values()])
    first = files[layers[0]]
    height, width = first.header.height, first.header.width
    if height < crop[0] or width < crop[1]:
        raise UserError(
            f"{first.path} is {width}x{height}, "
            f"smaller than a crop of {crop[1]}x{crop[0]}: see --crop and --val-crop."
        )
    return TileRegion(scene.name, files, Box(0, 0, height, width))


def check_files(places: Sequence[TileRegion], encoding: LandEncoding) -> None:
    """Refuse rasters whose bands or type are not those of the encoding."""
    for scaling in encoding.scalings:
        for file in (place.files[scaling.layer] for place in places):
            typed = file.header._replace(dtype=scaling.dtype) if file.blank else file.header
            check_raster(file.path, typed, scaling)


def warn_of_new_classes(places: Sequence[TileRegion], classes: Sequence[LandClass]) -> None:
    """Name held-out label maps with values that are no class. If they have no other, refuse."""
    legend = ClassLegend(classes)
    files = [place.files["labels"] for place in places if classes]
    odd = [(file, *found) for file in files if (found := legend.counts(file))[1]]
    if odd and sum(counts.sum() for _, counts, _ in odd) == 0 and len(odd) == len(files):
        raise UserError(unknown_class_message(odd[0][0].path, odd[0][2], legend))
    for file, _, unknown in odd[:_MOST_NAMED]:
        log.warning(
            f"{unknown_class_message(file.path, unknown, legend)} Those pixels are not scored."
        )
    if len(odd) > _MOST_NAMED:
        log.warning(f"{len(odd)} held-out label maps have such values")
