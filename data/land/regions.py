"""Opening tiles as regions to crop from, and checking their files against an encoding."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from common.errors import UserError
from common.files import raise_if_fatal
from common.land import LandClass, LandEncoding
from common.logging import counted, log, progress_bar
from data.files import report_skipped
from data.land.bands import highest_band, needs_alpha_band
from data.land.classes import (
    ClassLegend,
    unknown_class_message,
    without_voids,
)
from data.land.crops import TileRegion
from data.land.discover import Tile, TileCollection
from data.land.palettes import as_indices
from data.land.raster import Box
from data.land.scaling import check_aligned, check_raster
from data.land.scan import RasterInfo, scan_raster

_MAX_WARNINGS = 5  # label maps with unknown values that are named one by one


def split_region(place: TileRegion, crop: tuple[int, int]) -> tuple[TileRegion, TileRegion]:
    """Split a lone tile into a training region and a validation strip.

    The strip is the last ninth of the rows, or of the columns if there are too few rows, and is at
    least one crop wide.
    """
    for start, side, least in [("top", "height", crop[0]), ("left", "width", crop[1])]:
        length = getattr(place.box, side)
        kept = length - max(least, length // 9)
        if kept >= least:
            strip = place.box._replace(**{start: kept, side: length - kept})
            return place._replace(box=place.box._replace(**{side: kept})), place._replace(box=strip)
    raise UserError(
        f"{place.name} is the only scene, and has no room for a training crop beside a validation "
        "one. Give a smaller --crop and --val-crop, or give --val-data."
    )


def _open_tile(
    scene: Tile, layers: Sequence[str], crop: tuple[int, int], alpha: bool, named: Sequence[int]
) -> TileRegion:
    """Scan a tile's layers. Raise if they are missing, misaligned or smaller than a crop."""
    for layer in layers:
        if layer not in scene.files:
            present = next(scene.files[name][0] for name in layers if name in scene.files)
            raise UserError(
                f"{present} has no {layer} file of the same name. Other names are paired by "
                f"patterns, as in --columns '{layer}=*_suffix.png'."
            )
        paths = scene.files[layer]
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1]} are both the {layer} of {scene.name}.")
    files = {
        layer: scan_raster(scene.files[layer][0], layer == "labels", alpha, named)
        for layer in layers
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


def open_tiles(
    collection: TileCollection,
    scenes: list[Tile],
    layers: Sequence[str],
    crop: tuple[int, int],
    purpose: str,
    named: Sequence[int] = (),
) -> list[TileRegion]:
    """Scan the tiles in parallel and return the usable ones. Warn about those that are skipped.

    `named` are the codes of the known classes, as `scan_raster` takes them.
    """

    def attempt(scene: Tile) -> TileRegion | UserError:
        try:
            return _open_tile(scene, layers, crop, collection.alpha, named)
        except UserError as error:
            raise_if_fatal(error)
            return error

    scenes = [scene for scene in scenes if scene.files.keys() & set(layers)]
    pool = ThreadPoolExecutor(torch.get_num_threads())  # GDAL releases the GIL while decoding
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


def with_reading(
    places: Sequence[TileRegion], bands: Mapping[str, int], by_index: bool
) -> list[TileRegion]:
    """The regions, with their files set to be read for a model that needs these `bands`."""

    def adapt(layer: str, file: RasterInfo) -> RasterInfo:
        if layer == "labels":
            return as_indices(file) if by_index else file
        if file.alpha and needs_alpha_band(file.path, file.header.bands, bands.get(layer, 0)):
            return replace(file, alpha=False, header=file.header._replace(bands=bands[layer]))
        return file

    return [
        place._replace(files={layer: adapt(layer, file) for layer, file in place.files.items()})
        for place in places
    ]


def for_encoding(places: Sequence[TileRegion], encoding: LandEncoding) -> list[TileRegion]:
    """The regions, with their files set to be read as `encoding` needs."""
    bands = {layer: highest_band(scaling) for layer, scaling in encoding.by_layer.items()}
    return with_reading(places, bands, encoding.by_index)


def check_files(places: Sequence[TileRegion], encoding: LandEncoding) -> None:
    """Reject rasters whose bands or data type do not match the encoding."""
    for scaling in encoding.scalings:
        for file in (place.files[scaling.layer] for place in places):
            # A blank file is valid in any units, so its data type is not checked.
            header = file.header._replace(dtype=scaling.dtype) if file.blank else file.header
            check_raster(file.path, header, scaling, file.tags)


def warn_of_unknown_classes(
    places: Sequence[TileRegion], classes: Sequence[LandClass], ignore: Sequence[str] = ()
) -> None:
    """Warn about validation label maps with unknown values. Raise if all values are unknown."""
    legend = ClassLegend(classes)
    files = [place.files["labels"] for place in places if classes]
    messages, known_pixels = [], 0
    for file in files:
        counts, unknown = legend.counts(file)
        unknown = without_voids(unknown, ignore)
        if unknown:
            messages.append(unknown_class_message(file.path, unknown, legend))
            known_pixels += counts.sum()
    if messages and len(messages) == len(files) and known_pixels == 0:
        raise UserError(messages[0])
    for message in messages[:_MAX_WARNINGS]:
        log.warning(f"{message} Those pixels are not scored.")
    if len(messages) > _MAX_WARNINGS:
        log.warning(f"{len(messages)} validation label maps have unknown values")
