"""Land-cover data for training and validation, from whatever `--data` names.

`LandData`, at the end, is the entry point: it finds the tiles, splits them and makes the datasets.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, cast, get_args

from common.errors import UserError, did_you_mean
from common.file_checks import wrong_type_hint
from common.files import suppress_bad_input
from common.flags import NonNegativeInt, PositiveInt, height_and_width, reading_options
from common.land import DFC2020, UNLABELLED, LandClass, LandEncoding, Raster, Sensor
from common.logging import counted, log
from data.land.bands import highest_band, with_bands
from data.land.class_colours import with_class_colours
from data.land.classes import (
    ClassLegend,
    class_name,
    class_table,
    find_classes,
    named_codes,
    with_class_frequencies,
    with_ignored,
)
from data.land.crops import Crops, GridCrops, RandomCrops, TileRegion
from data.land.discover import Tile, TileCollection, find_in_folder
from data.land.palettes import contradicts, indices_are_classes
from data.land.regions import (
    check_files,
    for_encoding,
    open_tiles,
    split_region,
    warn_of_unknown_classes,
    with_reading,
)
from data.land.scaling import find_scaling, with_mean
from data.land.scan import RasterInfo
from data.land.synthetic import built_in_tiles
from data.splits import Divided, SplitPolicy, Splits, as_splits, every_ninth, split_by_name


@dataclass
class SceneOptions:
    """How scenes are cropped into samples. Validation crops lie on a grid and are never flipped."""

    crop: tuple[PositiveInt, ...] = (32,)
    """Size of a training crop in pixels: one number for a square, or a height and a width."""
    val_crop: NonNegativeInt = 64
    """Minimum side of a validation crop, which is never smaller than --crop.
    Ignored with --resize."""
    resize: tuple[PositiveInt, ...] = ()
    """Resize each crop to this size: one number for a square, or a height and a width."""
    flip: bool = True
    """Flip each training crop horizontally with probability 0.5."""
    bands: tuple[PositiveInt, ...] = ()
    """Bands to read from the image files, counted from 1. By default, all of them."""
    classes: tuple[str, ...] = ()
    """Name or merge classes, as NAME=VALUE[,VALUE], where a value is a number or an RRGGBB colour.
    A class called unlabelled is void: see --ignore. Soft edges take the nearest named value."""
    ignore: tuple[str, ...] = field(default=(), kw_only=True)
    """Values, colours or names of the void classes, which metrics and the U-Net's loss leave out.
    Among class numbers, 255, -1 and -100 are void without this."""
    palette: Literal["auto", "index", "colour"] = field(default="auto", kw_only=True)
    """Whether the classes of an indexed PNG are its palette indices, or their colours.
    auto goes by index, unless the files order their palettes differently."""
    nodata: tuple[str, ...] = field(default=(), kw_only=True)
    """Fill values that mark no-data in rasters without such a tag, as VALUE or LAYER=VALUE."""
    val_scenes: tuple[str, ...] = ()
    """Validate on the scenes with these names, or in these folders, cities or places."""
    quarter_turns: bool = field(default=False, kw_only=True)
    """Rotate each training crop by a random multiple of 90 degrees. It suits views from above."""


def _resolved_paths(scene: Tile) -> set[Path]:
    return {path.resolve() for paths in scene.files.values() for path in paths}


def _tiles_named(name: str, collection: TileCollection) -> list[Tile]:
    """The tiles that one `--val-scenes` entry matches, by name or by folder."""
    found = [tile for tile in collection.scenes if f"/{name.strip('/')}/" in f"/{tile.name}/"]
    if not found:
        parts = {part for scene in collection.scenes for part in scene.name.split("/")}
        raise UserError(
            f"--val-scenes {name} is not in {collection.origin}, whose scenes have names such as "
            f"{collection.scenes[0].name}.{did_you_mean(name, parts)}"
        )
    return found


@dataclass
class TileSplit(SplitPolicy[list[Tile], list[Tile]]):
    """Splits tiles regardless of the layers in use, so a U-Net and a generator get one split.

    An empty `val` means that there is only one tile, a strip of which has to be held out.
    """

    find_collection: Callable[[], TileCollection]
    val_scenes: Sequence[str]
    val_collection: TileCollection | None

    def _find_data(self) -> Splits[list[Tile]]:
        collection = self.find_collection()
        train, held_out = split_by_name(collection.scenes)
        if all(len(tile.files) < 2 for tile in held_out):  # a benchmark's unlabelled test set
            held_out = []
        if self.val_scenes:
            named = {
                tile.name for name in self.val_scenes for tile in _tiles_named(name, collection)
            }
            # DFC2020's default split is by patch number, so a split by place replaces it entirely.
            pool = collection.scenes if collection.known == DFC2020 else train
            train = [tile for tile in pool if tile.name not in named]
            held_out = [tile for tile in collection.scenes if tile.name in named]
        if self._val_data:  # never train on a file that `--val-data` also reaches
            val_files = set().union(*map(_resolved_paths, self._val_data()))
            train = [tile for tile in train if val_files.isdisjoint(_resolved_paths(tile))]
        return as_splits(train, held_out)

    def _find_val_data(self) -> Splits[list[Tile]] | None:
        if self.val_collection is None:
            return None
        tiles = self.val_collection.scenes
        return as_splits(tiles, split_by_name(tiles)[1])

    def _open(self, source: list[Tile], training: bool) -> list[Tile]:
        return source

    def _files(self, dataset: list[Tile]) -> list[Path]:
        # Label maps and heights may well be alike, where all is one class or at sea level.
        return [
            path for tile in dataset for x in get_args(Sensor) for path in tile.files.get(x, ())
        ]

    def _divide(self, source: list[Tile]) -> Divided[list[Tile]]:
        paired = [tile for tile in source if len(tile.files) > 1]
        val = [paired[i] for i in every_ninth(len(paired))[1]] if len(paired) > 1 else []
        held_out = set(map(id, val))
        return lambda: [tile for tile in source if id(tile) not in held_out], lambda: val


def _fill_values(entries: Sequence[str], layer: str) -> tuple[float, ...]:
    """The values of the `--nodata` entries that apply to a layer."""
    values = []
    for entry in entries:
        name, _, value = entry.rpartition("=")
        try:
            number = float(value)
            if name not in ("", *get_args(Raster)):
                raise ValueError
        except ValueError:
            raise UserError(
                f"--nodata {entry}: expected a number, or image=, sar= or dem= and a number. "
                "For label maps, use --ignore."
            ) from None
        if name in ("", layer) and math.isfinite(number):  # any other is no-data already
            values.append(number)
    return tuple(values)


@dataclass
class LandData:
    """The training and validation crops of a land-cover dataset. Files are opened on first use."""

    data: str | None
    """A folder or `hf:NAME`, or None for the built-in synthetic landscapes."""
    val_data: str | None
    layers: Sequence[str]
    options: SceneOptions
    columns: Sequence[str] = ()

    @property
    def crop(self) -> tuple[int, int]:
        """Height and width of a training crop, before any resizing."""
        return height_and_width(self.options.crop, "crop")

    @property
    def size(self) -> tuple[int, int]:
        """Height and width of a training sample, as the network sees it."""
        return height_and_width(self.options.resize or self.options.crop, "resize")

    @property
    def _val_crop_and_size(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Height and width of a validation crop, before and after resizing."""
        if self.options.resize:
            return self.crop, self.size
        crop = max(self.crop[0], self.options.val_crop), max(self.crop[1], self.options.val_crop)
        return crop, crop

    def check_size(self, multiple: int, least: int = 0) -> None:
        """Reject sample sides that are not multiples of `multiple`, the network's total stride.

        A side must also be at least `least`, and at least twice `multiple`.
        """
        least = max(least, 2 * multiple)
        first = "--resize" if self.options.resize else "--crop"
        for option, size in [(first, self.size), ("--val-crop", self._val_crop_and_size[1])]:
            if any(side % multiple or side < least for side in size):
                raise UserError(
                    f"{option} is {size}, but the networks need "
                    f"multiples of {multiple}, from {least}."
                )

    def encoding(self, stored: LandEncoding | None = None, keep: bool = False) -> LandEncoding:
        """The classes and scalings, with the class frequencies and means of the training files.

        They come from a `stored` model, or else from the layout, or else from the training files.
        With `keep`, a stored encoding that already has its statistics keeps them.
        """
        if stored and keep and any(scaling.mean for scaling in stored.scalings):
            return self._with_class_colours(self._with_options(stored))
        known = stored or self._collection.known
        by_index = self._reads_by_index(stored)
        bands = {
            layer: highest_band(known.by_layer[layer])
            if layer in known.by_layer
            else max(region.files[layer].header.bands for region in self._train_regions)
            for layer in self.layers
        }
        if self.options.bands and not stored:
            bands["image"] = max(self.options.bands)
        regions = with_reading(self._train_regions, bands, by_index)
        files = {layer: [region.files[layer] for region in regions] for layer in self.layers}
        classes = self._classes(files["labels"], stored) if "labels" in files else ()
        scalings = []
        for layer in (cast(Raster, name) for name in files if name != "labels"):
            chosen = self.options.bands if layer == "image" else ()
            scaling, nodata = known.by_layer.get(layer), _fill_values(self.options.nodata, layer)
            if scaling is None or (chosen and not stored):
                scaling = find_scaling(layer, files[layer], chosen, min(self.crop), nodata)
            elif chosen and not reading_options().legacy:
                # Other files than the model's own may have their bands elsewhere.
                scaling = with_bands(scaling, files[layer][0].header.bands, chosen)
            scaling = replace(scaling, nodata=nodata or scaling.nodata)
            check_files(regions, LandEncoding((), (scaling,)))
            scalings.append(scaling if layer == "dem" else with_mean(scaling, files[layer]))
            channels = counted(len(scaling.low), "band")
            log.info(f"{layer}: {channels}, {scaling.span} as 0 to 1 ({scaling.kind})")
        # The last layer is the one that the model predicts.
        masks_void = self.layers[-1] == "labels" and not reading_options().legacy
        if masks_void and not any(x.share for x in classes if x.name != UNLABELLED):
            raise UserError(
                "every pixel of the training label maps is void, so none can be learnt."
            )
        zoom = self.size[1] / self.crop[1]
        encoding = LandEncoding(classes, tuple(scalings), zoom, masks_void, by_index)
        if "labels" not in self.layers[:-1]:
            return encoding
        crops = Crops("", for_encoding(regions, encoding), encoding, self.crop, self.size)
        return with_class_colours(crops, self.layers[-1])

    def _with_class_colours(self, stored: LandEncoding) -> LandEncoding:
        """Give a generator that does not store its classes' colours those of the training files."""
        if "labels" not in self.layers[:-1] or stored.by_layer[self.layers[-1]].by_class:
            return stored
        with suppress_bad_input(UserError):
            if self.data or not self.val_data:
                regions = for_encoding(self._train_regions, stored)
                check_files(regions, stored)
                crops = Crops("", regions, stored, self.crop, self.size)
                return with_class_colours(crops, self.layers[-1])
        log.warning("the training data is not available, so the baseline is the mean colour")
        return stored

    def _with_options(self, stored: LandEncoding) -> LandEncoding:
        """A model's encoding, with what the options say about the files that it is scored on."""
        names = {land.name for land in stored.classes}
        values = dict(entry.partition("=")[::2] for entry in self.options.classes)
        ignore = [x if x in names else values.get(x, x) for x in self.options.ignore]
        scalings = tuple(
            replace(x, nodata=_fill_values(self.options.nodata, x.layer) or x.nodata)
            for x in stored.scalings
        )
        classes = with_ignored(stored.classes, ignore) if stored.classes else ()
        by_index = self._reads_by_index(stored)
        return replace(stored, classes=classes, scalings=scalings, by_index=by_index)

    def _reads_by_index(self, stored: LandEncoding | None) -> bool:
        """Whether the classes of indexed PNG label maps are their indices."""
        if self.options.palette != "auto":
            return self.options.palette == "index"
        if stored or "labels" not in self.layers or reading_options().legacy:
            return bool(stored and stored.by_index)
        return indices_are_classes([region.files["labels"] for region in self._train_regions])

    def _classes(
        self, files: list[RasterInfo], stored: LandEncoding | None
    ) -> tuple[LandClass, ...]:
        """The classes of the stored model, or the layout, or else the files, with their shares."""
        classes, ignore = (stored or self._collection.known).classes, self.options.ignore
        entries = (entry.partition("=") for entry in self.options.classes)
        values = {class_name(name): value for name, _, value in entries}
        if classes:
            names = {land.name for land in classes}
            # A name that --ignore made void when the model was trained stands for its values.
            ignore = tuple(x if x in names else values.pop(x, x) for x in ignore)
            ignore += (values.pop(UNLABELLED),) if UNLABELLED in values else ()
            if not values.keys() <= names:
                owner = "the --init-from model" if stored else self._collection.origin
                raise UserError(f"{owner} names its classes: leave --classes out.")
            classes = with_ignored(classes, () if reading_options().legacy else ignore)
        else:
            classes = find_classes(files, self.options.classes, ignore)
        classes = with_class_frequencies(classes, files, ignore)
        log.info(class_table(classes))
        return classes

    def train(self, encoding: LandEncoding, candidates: int = 1) -> RandomCrops:
        """The training set, of random crops. With more `candidates`, it favours rare classes."""
        origin = self._collection.origin
        regions = for_encoding(self._train_regions, encoding)
        flip, turns = self.options.flip, self.options.quarter_turns
        if turns and (self.crop[0] != self.crop[1] or self.size[0] != self.size[1]):
            raise UserError(
                "--quarter-turns needs square crops: give --crop and --resize one number."
            )
        return RandomCrops(origin, regions, encoding, self.crop, self.size, flip, turns, candidates)

    def val(
        self, encoding: LandEncoding, stride: int | None, keep_small: bool = False
    ) -> GridCrops:
        """The validation set, of crops that are `stride` pixels apart.

        A `stride` of None means twice the crop size, and 0 means one centre crop per tile. With
        `keep_small`, tiles that are smaller than a crop stay in the set, for `WholeScenes`.
        """
        labels = ["labels"] if encoding.classes else []
        layers = list(dict.fromkeys([*self.layers, *labels]))
        collection = self._val_collection or self._collection
        (crop, size), scenes = self._val_crop_and_size, self._split.val
        named = named_codes(self.options.classes)
        least = (1, 1) if keep_small and scenes else crop
        regions = open_tiles(
            collection, scenes or self._split.train, layers, least, "hold out", named
        )
        if not any(x.box.height >= crop[0] and x.box.width >= crop[1] for x in regions):
            raise UserError(
                f"every held-out scene is smaller than a crop of {crop[1]}x{crop[0]}: see --crop "
                "and --val-crop."
            )
        regions = for_encoding(regions, encoding)
        if not scenes:
            regions = [split_region(regions[0], crop)[1]]
            log.warning(
                f"{regions[0].name} is the only scene, so a strip at its end is held out. "
                "To validate on another area, give more scenes or --val-data."
            )
        check_files(regions, encoding)
        warn_of_unknown_classes(regions, encoding.classes, self.options.ignore)
        if encoding.by_index and labels and self.options.palette == "auto":
            legend = ClassLegend(encoding.classes)
            files = (region.files["labels"] for region in regions)
            odd = next((file for file in files if contradicts(file.indices, legend)), None)
            if odd:
                log.warning(
                    f"{odd.path} has the classes' colours at other palette indices, and is read by "
                    "index. If the classes go by colour, train with --palette colour."
                )
        step = (2 * crop[0], 2 * crop[1]) if stride is None else (stride, stride)
        return GridCrops(
            collection.origin, regions, encoding, crop, size, step if step[0] else None
        )

    def _find(self, spec: str) -> TileCollection:
        if not spec.startswith("hf:"):
            return find_in_folder(Path(spec), self.columns)
        from data.land.hub import find_in_hub

        return find_in_hub(spec, self.columns)

    @cached_property
    def _collection(self) -> TileCollection:
        if self.data is None:
            return built_in_tiles(max(self._val_crop_and_size[0]))
        return self._find(self.data)

    @cached_property
    def _val_collection(self) -> TileCollection | None:
        """The tiles that `--val-data` names, if it was given."""
        return None if self.val_data is None else self._require_layers(self._find(self.val_data))

    @cached_property
    def _split(self) -> TileSplit:
        return TileSplit(
            lambda: self._require_layers(self._collection),
            self.options.val_scenes,
            self._val_collection,
        )

    @cached_property
    def _train_regions(self) -> list[TileRegion]:
        scenes, held_out = self._split.train, self._split.val
        named = named_codes(self.options.classes)
        regions = open_tiles(self._collection, scenes, self.layers, self.crop, "train on", named)
        return regions if held_out else [split_region(regions[0], self._val_crop_and_size[0])[0]]

    def _require_layers(self, collection: TileCollection) -> TileCollection:
        """Return `collection`, or raise if it lacks one of the layers that are needed."""
        found = sorted({layer for scene in collection.scenes for layer in scene.files})
        missing = [layer for layer in self.layers if layer not in found]
        if missing:
            raise UserError(
                f"{collection.origin} has no {missing[0]} files; "
                f"it has {', '.join(found) or 'none'}. "
                "A layer is known by its folder (images/, masks/, dem/, sar/) or by the end of its "
                "name (a_mask.png), or is named with --columns labels=FOLDER or, by a "
                "pattern, --columns 'labels=*_truth.png'. "
                "--inputs and --output choose among them."
                + wrong_type_hint(Path(collection.origin))
            )
        return collection
