"""Opens scenes, and checks their files against each other and against a model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from common.errors import UserError
from common.land import Encoding, LandClass
from common.messages import counted, log, progress
from data.land_classes import Legend, never_seen
from data.land_crops import Place
from data.land_layouts import Collection, Scene
from data.land_reading import check_aligned, check_raster
from data.raster_survey import survey
from data.rasters import Box

_NAMED = 5  # files that a warning names


def open_scenes(
    collection: Collection,
    scenes: list[Scene],
    layers: Sequence[str],
    crop: tuple[int, int],
    purpose: str,
) -> list[Place]:
    """The scenes that can be used. The others are named and counted."""

    def attempt(scene: Scene) -> Place | UserError:
        try:
            return _place(scene, layers, crop, collection.alpha)
        except UserError as error:
            return error

    scenes = [scene for scene in scenes if scene.files.keys() & set(layers)]
    pool = ThreadPoolExecutor(torch.get_num_threads())  # GDAL decodes without Python's lock
    try:
        results = list(progress(pool.map(attempt, scenes), "reading scenes", len(scenes)))
    finally:
        pool.shutdown(cancel_futures=True)
    errors = [result for result in results if isinstance(result, UserError)]
    if len(errors) == len(results):
        raise UserError(f"no scene is left to {purpose}. {errors[0] if errors else ''}".strip())
    for error in errors[:_NAMED]:
        log.warning(f"skipped: {error}")
    if errors:
        log.warning(f"skipped {len(errors)} of the {counted(len(results), 'scene')} to {purpose}")
    return [result for result in results if isinstance(result, Place)]


def _place(scene: Scene, layers: Sequence[str], crop: tuple[int, int], alpha: bool) -> Place:
    for layer in layers:
        if layer not in scene.files:
            present = next(scene.files[name][0] for name in layers if name in scene.files)
            raise UserError(f"{present} has no {layer} file of the same name.")
        if len(paths := scene.files[layer]) > 1:
            raise UserError(f"{paths[0]} and {paths[1]} are both the {layer} of {scene.name}.")
    files = {layer: survey(scene.files[layer][0], layer == "labels", alpha) for layer in layers}
    check_aligned([(file.path, file.header) for file in files.values()])
    first = files[layers[0]]
    height, width = first.header.height, first.header.width
    if height < crop[0] or width < crop[1]:
        raise UserError(
            f"{first.path} is {width}x{height}, "
            f"smaller than a crop of {crop[1]}x{crop[0]}: see --crop and --val-crop."
        )
    return Place(scene.name, files, Box(0, 0, height, width))


def check_files(places: Sequence[Place], encoding: Encoding) -> None:
    """Refuse rasters whose bands or type are not those of the encoding."""
    for scaling in encoding.scalings:
        for file in (place.files[scaling.layer] for place in places):
            typed = file.header._replace(dtype=scaling.dtype) if file.blank else file.header
            check_raster(file.path, typed, scaling)


def warn_of_new_classes(places: Sequence[Place], classes: Sequence[LandClass]) -> None:
    """Name held-out label maps with values that are no class. If they have no other, refuse."""
    legend = Legend(classes)
    files = [place.files["labels"] for place in places if classes]
    odd = [(file, *found) for file in files if (found := legend.counts(file))[1]]
    if odd and sum(counts.sum() for _, counts, _ in odd) == 0 and len(odd) == len(files):
        raise UserError(never_seen(odd[0][0].path, odd[0][2], legend))
    for file, _, unknown in odd[:_NAMED]:
        log.warning(f"{never_seen(file.path, unknown, legend)} Those pixels are not scored.")
    if len(odd) > _NAMED:
        log.warning(f"{len(odd)} held-out label maps have such values")
