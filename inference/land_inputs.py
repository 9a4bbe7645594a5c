"""A user's label map and rasters, as a land-cover model wants them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from tyro.conf import Positional

from common.errors import UserError
from common.flags import NonNegativeInt, PositiveInt
from common.land import NO_CLASS, LandEncoding, hex_to_rgb
from common.logging import PREDICT, log, progress_bar
from data.land.classes import ClassLegend, unknown_class_message
from data.land.raster import COLOUR, Box, RasterFile, covering_boxes, open_raster
from data.land.scaling import check_aligned, check_raster, read_scaled
from inference.outputs import best_device, check_paths

_MARGIN = 192  # pixels, at most, by default
_NEAR = 24  # levels between a painted colour and a class's
_STROKE = 30  # pixels of one colour in a tile
_THIN = 3  # pixels from a known colour, within which another is the blend of a brush's edge

_FADE = 32  # pixels over which a tile gives way to the next


@dataclass(kw_only=True)
class RasterOptions:
    """What both land-cover tasks take."""

    inputs: Positional[tuple[Path, ...]] = ()
    """The label map, or else the one input that no flag names."""
    out: Path
    """A GeoTIFF (.tif), or a .png to look at."""
    dem: Path | None = None
    """Heights, on the same grid."""
    image: Path | None = None
    """An optical image, on the same grid."""
    sar: Path | None = None
    """A radar image, on the same grid."""
    tile: PositiveInt = 512
    """Pixels a side that are made at once. Smaller takes less memory."""
    margin: NonNegativeInt | None = None
    """Pixels of context around a tile. By default as far as the network sees, up to 192."""
    overwrite: bool = False
    """Replace the file at --out."""


class _Config(Protocol):
    @property
    def encoding(self) -> LandEncoding: ...
    @property
    def inputs(self) -> Sequence[str]: ...
    @property
    def multiple(self) -> int: ...
    @property
    def reach(self) -> int: ...


class LandInputs:
    """The files, opened in `stack` and checked against each other and the model."""

    def __init__(self, stack: ExitStack, config: _Config, options: RasterOptions) -> None:
        self.out, paths = options.out.expanduser().resolve(), _paths(config.inputs, options)
        if self.out.suffix.lower() not in (".tif", ".tiff", ".png"):
            raise UserError(f"--out {self.out} should end in .tif or .png.")
        check_paths(list(paths.values()), self.out, [self.out.suffix.lower()], options.overwrite)
        self._config, self._options, self._legend = (
            config,
            options,
            ClassLegend(config.encoding.classes),
        )
        self._files = {layer: stack.enter_context(open_raster(p)) for layer, p in paths.items()}
        self._doubts: dict[str, None] = {}
        if (zoom := config.encoding.zoom) != 1:
            log.warning(
                f"this model saw its training files resized by {zoom:.3g}: give it that scale"
            )
        sides = (
            self.out.with_name(self.out.name + suffix) for suffix in (".ovr", ".msk", ".aux.xml")
        )
        for side in filter(Path.exists, sides):
            log.warning(f"{side} belongs to an earlier file. Delete it, or a GIS will go by it")
        check_aligned([(file.path, file.header) for file in self._files.values()])
        for layer, file in self._files.items():
            if scaling := config.encoding.by_layer.get(layer):
                check_raster(file.path, file.header, scaling)

    @property
    def reference(self) -> Any:
        """The data set whose place the output takes: the first that is on a map."""
        datasets = [file.dataset for file in self._files.values()]
        placed = (d for d in datasets if d.crs or d.gcps[0] or not d.transform.is_identity)
        return next(placed, datasets[0])

    def results(
        self, network: Callable[[dict[str, Tensor], Box], Tensor]
    ) -> Iterator[tuple[Box, np.ndarray, np.ndarray]]:
        """Windows of the network's output, each with where the inputs have data."""
        multiple, options, device = self._config.multiple, self._options, best_device()
        margin = min(_MARGIN, self._config.reach) if options.margin is None else options.margin

        def run(box: Box) -> np.ndarray:
            layers, valid = self._read(box)
            extra = [(0, max(-side % multiple, 2 * multiple - side)) for side in box[2:]]
            padded = {
                k: np.pad(x, [(0, 0)] * (x.ndim - 2) + extra, "edge") for k, x in layers.items()
            }
            with torch.no_grad():
                out = network(
                    {k: torch.from_numpy(x)[None].to(device) for k, x in padded.items()}, box
                )
            return np.concatenate([out[0, :, : box.height, : box.width].cpu().numpy(), valid[None]])

        # Every tile must begin on the grid of the network's coarsest cells.
        tile, margin = (side + -side % multiple for side in (options.tile, margin))
        height, width = self.reference.shape
        for box, result in apply_in_tiles(run, height, width, tile, margin):
            yield box, result[:-1], result[-1] > 0.5
        for doubt in self._doubts:
            log.warning(doubt)

    def _read(self, box: Box) -> tuple[dict[str, np.ndarray], np.ndarray]:
        read = {
            layer: self._labels(file, box) if layer == "labels" else self._raster(layer, file, box)
            for layer, file in self._files.items()
        }
        return {k: x for k, (x, _) in read.items()}, np.all([v for _, v in read.values()], axis=0)

    def _raster(self, layer: str, file: RasterFile, box: Box) -> tuple[np.ndarray, np.ndarray]:
        scaling = self._config.encoding.by_layer[layer]
        values, valid = read_scaled(file, box, scaling)
        clipped = valid & (values % 1 == 0).all(axis=0)
        if layer != "dem" and scaling.dtype != "uint8" and clipped.sum() > 0.9 * valid.sum():
            doubt = f"{file.path} has whole tiles outside the model's {scaling.span}. Other units?"
            self._doubts[doubt] = None
        return values, valid

    def _labels(self, file: RasterFile, box: Box) -> tuple[np.ndarray, np.ndarray]:
        legend = self._legend
        numbers, valid = legend.read(file, box)
        if not (unknown := valid & (numbers == NO_CLASS)).any():
            return numbers, valid
        codes = file.read_codes(box, legend.by_colour)[0]
        if legend.is_coloured(file) and (legend.by_colour or codes.max() >= COLOUR):
            numbers[unknown] = _repainted(codes, numbers, unknown, legend)[unknown]
            unknown = valid & (numbers == NO_CLASS)
            self._doubts[
                f"{file.path}: colours near a class's, or on a soft edge, were taken for it"
            ] = None
        if unknown.any():
            found, counts = np.unique(codes[unknown], return_counts=True)
            raise UserError(
                unknown_class_message(
                    file.path, [legend.spelt(int(found[counts.argmax()]))], legend
                )
            )
        return numbers, valid


def _repainted(
    codes: np.ndarray, numbers: np.ndarray, unknown: np.ndarray, legend: ClassLegend
) -> np.ndarray:
    """A brush blends its edges, and a colour may be picked slightly off.

    A patch stays unknown, and so does a stroke in a colour that is no blend of two classes'.
    """
    from scipy.ndimage import distance_transform_edt
    from scipy.spatial import KDTree

    odd, places, counts = np.unique(codes[unknown], return_inverse=True, return_counts=True)
    colours = np.where(odd >= COLOUR, odd, odd * 0x010101)[:, None] >> (16, 8, 0) & 255
    palette = np.array([hex_to_rgb(land.colour) for land in legend.classes])
    blends = np.linspace(palette[:, None], palette, 16).reshape(-1, 3)
    strokes = (KDTree(blends).query(colours)[0] > _NEAR) & (counts >= _STROKE)
    distances, nearest = KDTree(palette).query(colours)

    numbers = numbers.copy()
    numbers[unknown] = np.where(distances <= _NEAR, nearest, NO_CLASS)[places]
    distances, sources = distance_transform_edt(numbers == NO_CLASS, return_indices=True)
    thin = (distances <= _THIN) & ~np.isin(codes, odd[strokes])
    return np.where(thin, numbers[tuple(sources)], NO_CLASS)


def _paths(wanted: Sequence[str], options: RasterOptions) -> dict[str, Path]:
    flags = {"dem": options.dem, "image": options.image, "sar": options.sar}
    named = {layer: path for layer, path in flags.items() if path}
    rest = sorted((layer for layer in wanted if layer not in named), key=lambda x: x != "labels")
    if len(rest) != len(options.inputs) or len(rest) > 1 or not named.keys() <= set(wanted):
        first, *others = sorted(wanted, key=lambda layer: layer != "labels")
        usage = " ".join([first.upper(), *(f"--{layer} {layer.upper()}" for layer in others)])
        raise UserError(
            f"this model takes {' and '.join(wanted)}: {PREDICT} MODEL {usage} --out FILE"
        )
    named |= zip(rest, options.inputs, strict=True)
    return {layer: named[layer].expanduser() for layer in wanted}


def apply_in_tiles(
    run: Callable[[Box], np.ndarray], height: int, width: int, tile: int, margin: int
) -> Iterator[tuple[Box, np.ndarray]]:
    """The (channels, height, width) results of `run`, as windows that cover the raster.

    Each tile is run with `margin` pixels around it. If the network sees no further, the result is
    that of the whole raster at once. If it does, the tiles still fade into each other.
    """
    fade = min(_FADE, tile)
    ramp = ((np.arange(fade) + 0.5) / fade).astype(np.float32)
    from_left = np.empty(0)  # what a tile adds to the next one in its row,
    from_above: dict[int, np.ndarray] = {}  # and, by column, to the one below

    def weights(start: int, length: int) -> np.ndarray:
        rising = ramp if start else np.ones_like(ramp)
        return np.concatenate([rising, np.ones(tile - fade, np.float32), 1 - ramp])[:length]

    windows = covering_boxes(height, width, tile)
    for box in progress_bar(windows, "tiles", len(windows)):
        bottom, right = min(height, box.top + tile + fade), min(width, box.left + tile + fade)
        top, left = max(0, box.top - margin), max(0, box.left - margin)
        seen = Box(top, left, min(height, bottom + margin) - top, min(width, right + margin) - left)
        result = run(seen)[:, box.top - top : bottom - top, box.left - left : right - left]
        result = result * np.outer(
            weights(box.top, bottom - box.top), weights(box.left, right - box.left)
        )
        if box.left:
            result[:, :, :fade] += from_left
        if box.top:
            result[:, :fade, :tile] += from_above[box.left]
        from_left, from_above[box.left] = result[:, :, tile:], result[:, tile:, :tile].copy()
        yield box, result[:, :tile, :tile]
