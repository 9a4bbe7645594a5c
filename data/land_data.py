"""Training and held-out scenes of land cover, from whatever `--data` names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

from common.errors import UserError
from common.flags import Count, Whole, height_and_width
from common.impostors import impostor_under
from common.land import UNLABELLED, Encoding, Raster
from common.messages import counted, log
from data.land_classes import class_table, find_classes, with_shares
from data.land_crops import GridCrops, Place, RandomCrops
from data.land_layouts import Collection, Scene, find_in_folder
from data.land_places import check_files, open_scenes, warn_of_new_classes
from data.land_scaling import find_scaling, with_mean
from data.land_splits import hold_out, split_place
from data.landscapes import built_in_scenes
from data.splits import split_by_name


@dataclass
class SceneOptions:
    """What a sample is. Held-out crops lie on a grid, and are never flipped."""

    crop: tuple[Count, ...] = (32,)
    """A side, or a height and a width."""
    val_crop: Whole = 64
    """Held-out crops are as large as --crop and, unless they are resized, at least this large."""
    resize: tuple[Count, ...] = ()
    """Then resize the crop to this."""
    flip: bool = True
    """Mirror half of the crops."""
    bands: tuple[Count, ...] = ()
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

    def encoding(self, stored: Encoding | None = None, keep: bool = False) -> Encoding:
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
            classes = with_shares(classes, files["labels"])
            log.info(class_table(classes))
        scalings = []
        for layer in (cast(Raster, name) for name in files if name != "labels"):
            bands = self.options.bands if layer == "image" else ()
            scaling = given.by_layer.get(layer)
            if scaling is None or (bands and not stored):
                scaling = find_scaling(layer, files[layer], bands, min(self.crop))
            check_files(self._training, Encoding((), (scaling,)))
            scalings.append(scaling if layer == "dem" else with_mean(scaling, files[layer]))
            channels = counted(len(scaling.low), "band")
            log.info(f"{layer}: {channels}, {scaling.span} as 0 to 1 ({scaling.kind})")
        return Encoding(classes, tuple(scalings), self.size[1] / self.crop[1])

    def train(self, encoding: Encoding) -> RandomCrops:
        """The crops to train on."""
        origin = self._collection.origin
        return RandomCrops(
            origin, self._training, encoding, self.crop, self.size, self.options.flip
        )

    def val(self, encoding: Encoding, stride: int | None) -> GridCrops:
        """The crops that are held out: `stride` apart; for None, two crops; for 0, the centres."""
        layers = list(dict.fromkeys([*self.layers, *["labels"] * bool(encoding.classes)]))
        collection = self._given or self._collection
        (crop, size), scenes = (
            self._val_sides,
            self._given.scenes if self._given else self._split[1],
        )
        places = open_scenes(collection, scenes or self._split[0], layers, crop, "hold out")
        if not scenes:
            places = [split_place(places[0], crop)[1]]
            log.warning(
                f"{places[0].name} is the only scene, so a strip at its end is held out. "
                "For scores on another place, give more scenes or --val-data."
            )
        check_files(places, encoding)
        warn_of_new_classes(places, encoding.classes)
        step = (2 * crop[0], 2 * crop[1]) if stride is None else (stride, stride)
        return GridCrops(collection.origin, places, encoding, crop, size, step if step[0] else None)

    def _find(self, spec: str) -> Collection:
        if not spec.startswith("hf:"):
            return find_in_folder(Path(spec), self.columns)
        from data.land_hub import find_in_hub

        return find_in_hub(spec, self.columns)

    @cached_property
    def _collection(self) -> Collection:
        return (
            built_in_scenes(max(self._val_sides[0])) if self.data is None else self._find(self.data)
        )

    @cached_property
    def _given(self) -> Collection | None:
        """What `val_data` offers: its held-out split if it has one, else all of it."""
        if self.val_data is None:
            return None
        found = self._find(self.val_data)
        self._require_layers(found, self.layers)
        return found._replace(scenes=split_by_name(found.scenes)[1] or found.scenes)

    @cached_property
    def _split(self) -> tuple[list[Scene], list[Scene]]:
        """No held-out scenes means that the one training scene has to be divided."""
        self._require_layers(self._collection, self.layers)
        return hold_out(self._collection, self.options.val_scenes, self._given)

    @cached_property
    def _training(self) -> list[Place]:
        scenes, held_out = self._split
        places = open_scenes(self._collection, scenes, self.layers, self.crop, "train on")
        return places if held_out else [split_place(places[0], self._val_sides[0])[0]]

    def _require_layers(self, collection: Collection, layers: Sequence[str]) -> None:
        found = sorted({layer for scene in collection.scenes for layer in scene.files})
        if missing := [layer for layer in layers if layer not in found]:
            raise UserError(
                f"{collection.origin} has no {missing[0]} files; "
                f"it has {', '.join(found) or 'none'}. "
                "A layer is known by its folder (images/, masks/, dem/, sar/) or by the end of its "
                "name (a_mask.png), or is named with --columns labels=FOLDER. "
                "--inputs and --output choose among them." + impostor_under(Path(collection.origin))
            )
