"""Input handling and tiled inference for the two land-cover tasks, `gan` and `segment`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from tyro.conf import Positional

from common.errors import UserError
from common.flags import NonNegativeInt, PositiveInt
from common.land import NO_CLASS, LandEncoding, hex_to_rgb
from common.logging import PREDICT, log
from data.images import to_uint8
from data.land.bands import highest_band, needs_alpha_band, with_bands
from data.land.classes import ClassLegend, unknown_class_message
from data.land.palettes import contradicts
from data.land.raster import (
    COLOUR_FLAG,
    MAX_MARGIN,
    Box,
    RasterFile,
    covering_boxes,
    open_array,
    open_raster,
    with_context,
)
from data.land.scaling import check_aligned, check_raster, read_scaled
from data.land.scan import used_palette
from data.land.writer import OutputWindow
from inference import (
    DeviceOptions,
    Input,
    as_array,
    as_path,
    best_device,
    check_paths,
    tiles_per_batch,
)
from inference.tiles import FADE, apply_in_tiles

FILE_SUFFIXES = (".tif", ".tiff", ".png")
"""The endings that make `--out` a file."""


# Tolerances for hand-painted label maps.
_COLOUR_TOLERANCE = 24  # largest RGB distance, in 8-bit levels, from a class's colour
_MIN_STROKE_PIXELS = 30  # pixels of one unknown colour in a tile that make a deliberate stroke
_EDGE_WIDTH = 3  # an unknown colour this many pixels from a known one is an anti-aliased edge


@dataclass(kw_only=True)
class RasterOptions(DeviceOptions):
    """Options shared by the two land-cover tasks."""

    inputs: Positional[tuple[Path, ...]] = ()
    """Files or folders of the main input: label maps for a model that takes them, otherwise the
    rasters. Give any further layers with --dem, --image or --sar, as a file or a folder."""
    out: Path
    """Output file: a GeoTIFF (.tif), or a .png for viewing.
    Or a folder, which gets a file for each input, under the input's stem."""
    format: Literal["tif", "png"] = "tif"
    """Format of the files that are written into a folder."""
    dem: Path | None = None
    """Digital elevation model, on the same pixel grid as the other inputs."""
    image: Path | None = None
    """Optical image, on the same pixel grid as the other inputs."""
    sar: Path | None = None
    """Radar (SAR) image, on the same pixel grid as the other inputs."""
    bands: tuple[PositiveInt, ...] = ()
    """Bands of the image that are the model's channels, counted from 1.
    By default they are found by their names, or else as in training."""
    palette: Literal["auto", "index", "colour"] = "auto"
    """Whether the classes of an indexed PNG label map are its palette indices, or their colours.
    auto reads it as in training, unless it has the classes' colours at other indices."""
    tile: PositiveInt = 512
    """Side, in pixels, of the tiles that the network takes. Smaller uses less memory."""
    batch_size: PositiveInt | None = None
    """Number of tiles in a batch. By default a GPU takes as many as make 4 megapixels."""
    margin: NonNegativeInt | None = None
    """Pixels of context around each tile.
    By default, the radius of the network's receptive field, up to 192."""
    overwrite: bool = False
    """Overwrite output files that exist."""


class _Config(Protocol):
    """The part of a generator's or U-Net's config that tiled inference needs."""

    @property
    def encoding(self) -> LandEncoding: ...
    @property
    def inputs(self) -> Sequence[str]: ...
    @property
    def multiple(self) -> int: ...
    @property
    def reach(self) -> int: ...


class LandRasters:
    """A file or an array for each of a model's layers, opened in `stack` and checked."""

    def __init__(
        self,
        stack: ExitStack,
        config: _Config,
        options: RasterOptions,
        sources: Mapping[str, Input | None],
    ) -> None:
        given = {layer: source for layer, source in sources.items() if source is not None}
        if given.keys() != set(config.inputs):
            raise UserError(
                f"this model takes {' and '.join(f'{layer}=' for layer in config.inputs)}, "
                f"but was given {' and '.join(f'{layer}=' for layer in given) or 'no input'}."
            )
        self._config = config
        self._options = options
        self._legend = ClassLegend(config.encoding.classes)
        self._scalings = dict(config.encoding.by_layer)
        self._files = {
            layer: self._as_read(layer, stack.enter_context(self._open(layer, given[layer])))
            for layer in config.inputs
        }
        if options.bands and "image" not in self._files:
            raise UserError(
                "--bands chooses among an image's bands, but this model takes no image."
            )
        if options.bands:
            count = self._files["image"].bands
            self._scalings["image"] = with_bands(self._scalings["image"], count, options.bands)
        self._warnings: dict[str, None] = {}  # an ordered set, logged once after the last tile
        zoom = config.encoding.zoom
        if zoom != 1:
            log.warning(
                f"this model was trained on files resized by {zoom:.3g}: resize inputs to match"
            )
        check_aligned([(file.path, file.header) for file in self._files.values()])
        for layer, file in self._files.items():
            if layer in self._scalings:
                check_raster(file.path, file.header, self._scalings[layer], file.tags)

    @property
    def reference(self) -> Any:
        """The dataset whose georeferencing the output copies: the first input that has any."""
        datasets = [file.dataset for file in self._files.values()]
        georeferenced = (d for d in datasets if d.crs or d.gcps[0] or not d.transform.is_identity)
        return next(georeferenced, datasets[0])

    def results(
        self,
        network: Callable[[dict[str, Tensor], Box], Tensor],
        device: torch.device | None = None,
    ) -> Iterator[OutputWindow]:
        """Run `network` tile by tile, and yield each window, its output and its validity mask."""
        return self.batched_results(
            lambda x, boxes: network(x, boxes[0]), device or best_device(), 1
        )

    def batched_results(
        self,
        network: Callable[[dict[str, Tensor], list[Box]], Tensor],
        device: torch.device,
        batch_size: int | None = None,
    ) -> Iterator[OutputWindow]:
        """Like `results`, for a network that takes a batch of tiles and their windows."""
        return self.results_within(
            lambda x, boxes, rows, columns: network(x, boxes)[..., rows, columns],
            device,
            batch_size,
        )

    def results_within(
        self,
        network: Callable[[dict[str, Tensor], list[Box], slice, slice], Tensor],
        device: torch.device,
        batch_size: int | None = None,
    ) -> Iterator[OutputWindow]:
        """Yield each window's output, from a network that returns the given rows and columns."""
        multiple, options = self._config.multiple, self._options
        margin = options.margin
        if margin is None:
            margin = min(MAX_MARGIN, self._config.reach)
        # Round up, so that every tile is aligned with the network's coarsest feature map.
        tile, margin = (side + -side % multiple for side in (options.tile, margin))
        fade = 0 if margin >= self._config.reach else min(FADE, tile)  # exact tiles have no seams
        shape: tuple[int, int] = self.reference.shape
        size = batch_size or options.batch_size or tiles_per_batch((tile + 2 * margin) ** 2, device)

        def run_batch(boxes: list[Box], kept: Box) -> Iterator[np.ndarray]:
            layers, masks = zip(*map(self._read, boxes), strict=True)
            # Pad each side to a multiple of the network's stride, and to at least two strides.
            padding = [(0, max(-side % multiple, 2 * multiple - side)) for side in boxes[0][2:]]
            inputs = {}
            for name in layers[0]:
                stacked = np.stack([each[name] for each in layers])
                padded = np.pad(stacked, [(0, 0)] * (stacked.ndim - 2) + padding, "edge")
                inputs[name] = torch.from_numpy(padded).to(device)
            rows = slice(kept.top, kept.top + kept.height)
            columns = slice(kept.left, kept.left + kept.width)
            with torch.no_grad():
                outputs = network(inputs, boxes, rows, columns).float().cpu().numpy()
            # The validity mask goes through the blending as one more channel.
            pairs = zip(outputs, masks, strict=True)
            return (np.concatenate([x, valid[None, rows, columns]]) for x, valid in pairs)

        def outputs_in_order() -> Iterator[np.ndarray]:
            tiles = covering_boxes(*shape, tile)
            for start in range(0, len(tiles), size):
                alike, done = defaultdict(list), dict[Box, np.ndarray]()
                for box in tiles[start : start + size]:  # those at the raster's edges differ
                    seen, kept = (with_context(box, *shape, x, fade) for x in (margin, 0))
                    kept = kept._replace(top=kept.top - seen.top, left=kept.left - seen.left)
                    alike[seen[2:], kept].append((box, seen))
                for (_, kept), group in alike.items():
                    outputs = run_batch([seen for _, seen in group], kept)
                    done.update(zip((box for box, _ in group), outputs, strict=True))
                yield from (done[box] for box in tiles[start : start + size])

        outputs = outputs_in_order()  # their margins are already cut off
        for box, result in apply_in_tiles(lambda _: next(outputs), *shape, tile, 0, fade):
            yield box, result[:-1], result[-1] > 0.5
        for warning in self._warnings:
            log.warning(warning)

    def stitch(
        self, windows: Iterable[OutputWindow], nodata: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Join windows into one (height, width, bands) array, and the mask of its valid pixels."""
        whole, mask = np.empty(0), np.empty(self.reference.shape, bool)
        for (top, left, height, width), values, valid in windows:
            if not whole.size:
                whole = np.empty((*mask.shape, len(values)), values.dtype)
            place = np.s_[top : top + height, left : left + width]
            whole[place], mask[place] = np.moveaxis(values, 0, -1), valid
        whole[~mask] = nodata
        return whole, mask

    def _open(self, layer: str, source: Input) -> AbstractContextManager[RasterFile]:
        if isinstance(source, str | Path):
            return open_raster(as_path(source))
        name, scaling = f"the {layer} array", self._config.encoding.by_layer.get(layer)
        array = as_array(source, name)
        if scaling and scaling.is_bytes and array.dtype.kind == "f":
            try:
                array = to_uint8(np.ma.fix_invalid(array, fill_value=0))  # NaN becomes masked
            except ValueError as error:
                raise UserError(f"{name} has {error}.") from error
        return open_array(array, name, restore_uint8=layer == "labels")

    def _as_read(self, layer: str, file: RasterFile) -> RasterFile:
        """Settle what the file alone cannot: whether its palette and its alpha band are data."""
        palette, alpha, options = file.palette, file.alpha, self._options
        if layer != "labels":
            chosen = options.bands if layer == "image" else ()
            needed = max(chosen, default=highest_band(self._scalings[layer]))
            alpha = alpha and not needs_alpha_band(file.path, file.bands, needed)
        elif file.is_indexed_image and options.palette != "auto":
            palette = options.palette == "colour"
        elif file.is_indexed_image and self._config.encoding.by_index:
            palette = contradicts(used_palette(file), self._legend)
            if palette:
                log.warning(
                    f"{file.path} has the classes' colours at other palette indices, so it is read "
                    "by colour. Give --palette index if its indices are the classes."
                )
        return RasterFile(file.path, file.dataset, palette, alpha)

    def _read(self, box: Box) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Read a window of every layer, and the mask of the pixels that are valid in all."""
        layers, masks = {}, []
        for layer, file in self._files.items():
            if layer == "labels":
                layers[layer], valid = self._read_labels(file, box)
            else:
                layers[layer], valid = self._read_raster(layer, file, box)
            masks.append(valid)
        return layers, np.all(masks, axis=0)

    def _read_raster(self, layer: str, file: RasterFile, box: Box) -> tuple[np.ndarray, np.ndarray]:
        scaling = self._scalings[layer]
        values, valid = read_scaled(file, box, scaling)
        if layer == "dem" or scaling.dtype == "uint8":
            return values, valid
        clipped = valid & (values % 1 == 0).all(axis=0)  # every channel is exactly 0 or 1
        if clipped.sum() > 0.9 * valid.sum():
            warning = (
                f"{file.path} has whole tiles outside the model's range of {scaling.span}. "
                "Is it in other units?"
            )
            self._warnings[warning] = None
        return values, valid

    def _read_labels(self, file: RasterFile, box: Box) -> tuple[np.ndarray, np.ndarray]:
        legend = self._legend
        labels, valid = legend.read(file, box)
        unknown = valid & (labels == NO_CLASS)
        if not unknown.any():
            return labels, valid
        codes = file.read_codes(box, legend.by_colour)[0]
        if legend.is_coloured(file) and (legend.by_colour or codes.max() >= COLOUR_FLAG):
            labels[unknown] = _snap_to_classes(codes, labels, unknown, legend)[unknown]
            unknown = valid & (labels == NO_CLASS)
            warning = (
                f"{file.path}: colours close to a class's colour, or on a soft edge, were assigned "
                "to that class"
            )
            self._warnings[warning] = None
        if unknown.any():
            found, counts = np.unique(codes[unknown], return_counts=True)
            most_frequent = legend.spelt(int(found[counts.argmax()]))
            raise UserError(unknown_class_message(file.path, [most_frequent], legend))
        return labels, valid


class LandInputs(LandRasters):
    """The input files of a command, with the checked path `out` that their result is written to."""

    def __init__(self, stack: ExitStack, config: _Config, options: RasterOptions) -> None:
        self.out = options.out.expanduser().resolve()
        given = inputs_by_layer(config.inputs, options)
        paths = {layer: files[0].expanduser() for layer, files in given.items()}
        if len(options.inputs) > 1:
            raise UserError(f"--out {self.out} can hold the result of one input only.")
        if self.out.suffix.lower() not in FILE_SUFFIXES:
            raise UserError(f"--out {self.out} should end in .tif or .png, or be a folder.")
        check_paths(list(paths.values()), self.out, [self.out.suffix.lower()], options.overwrite)
        super().__init__(stack, config, options, paths)
        for suffix in (".ovr", ".msk", ".aux.xml"):
            sidecar = self.out.with_name(self.out.name + suffix)
            if sidecar.exists():
                log.warning(
                    f"{sidecar} belongs to an earlier file. Delete it, or a GIS will use it"
                )


def _snap_to_classes(
    codes: np.ndarray, labels: np.ndarray, unknown: np.ndarray, legend: ClassLegend
) -> np.ndarray:
    """Assign classes to the pixels of a painted label map whose colours match none exactly.

    Brushes anti-alias their edges, and a colour may be picked slightly off. A large patch of an
    unknown colour stays unknown, as does a stroke whose colour is no blend of two class colours.
    """
    from scipy.ndimage import distance_transform_edt
    from scipy.spatial import KDTree

    distinct, inverse, counts = np.unique(codes[unknown], return_inverse=True, return_counts=True)
    # Unpack the codes to RGB. A code below COLOUR is a grey level.
    packed = np.where(distinct >= COLOUR_FLAG, distinct, distinct * 0x010101)
    colours = (packed[:, None] >> (16, 8, 0)) & 255
    palette = np.array([hex_to_rgb(land.colour) for land in legend.classes])
    blends = np.linspace(palette[:, None], palette, 16).reshape(-1, 3)
    off_palette = KDTree(blends).query(colours)[0] > _COLOUR_TOLERANCE
    strokes = off_palette & (counts >= _MIN_STROKE_PIXELS)
    distances, nearest = KDTree(palette).query(colours)

    # First match by colour, then fill thin edges from the nearest pixel that has a class.
    labels = labels.copy()
    labels[unknown] = np.where(distances <= _COLOUR_TOLERANCE, nearest, NO_CLASS)[inverse]
    distances, sources = distance_transform_edt(labels == NO_CLASS, return_indices=True)
    on_edge = (distances <= _EDGE_WIDTH) & ~np.isin(codes, distinct[strokes])
    return np.where(on_edge, labels[tuple(sources)], NO_CLASS)


def inputs_by_layer(layers: Sequence[str], options: RasterOptions) -> dict[str, Sequence[Path]]:
    """Match the positional inputs and the flags to the model's layers. The main layer is first."""
    flags = {"dem": options.dem, "image": options.image, "sar": options.sar}
    named: dict[str, Sequence[Path]] = {layer: [path] for layer, path in flags.items() if path}
    unnamed = sorted((layer for layer in layers if layer not in named), key=lambda x: x != "labels")
    if len(unnamed) != bool(options.inputs) or not named.keys() <= set(layers):
        first, *others = sorted(layers, key=lambda layer: layer != "labels")
        usage = " ".join([first.upper(), *(f"--{layer} {layer.upper()}" for layer in others)])
        raise UserError(
            f"this model takes {' and '.join(layers)}: {PREDICT} MODEL {usage} --out FILE"
        )
    return dict.fromkeys(unnamed, options.inputs) | named
