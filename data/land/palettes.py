"""Whether the classes of indexed PNG label maps are their palette indices, or their colours."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.land import NO_CLASS
from common.logging import log
from data.land.classes import ClassLegend
from data.land.raster import COLOUR_FLAG
from data.land.scan import RasterInfo


def indices_are_classes(files: Sequence[RasterInfo]) -> bool:
    """Whether to go by index, which is right unless the files show it to be arbitrary."""
    plain = {code for file in files if not file.indices for code in file.counts}
    if any(code >= COLOUR_FLAG for code in plain):
        return False  # RGB label maps have no indices to agree with
    users = {(index, colour): file.path for file in files for index, colour, _ in file.indices}
    indices, colours = {index for index, _ in users}, {colour for _, colour in users}
    # An optimiser or an image editor orders each file's palette anew.
    is_recoloured = len(indices) < len(users)
    is_reordered = is_recoloured and len(colours) < len(users)
    is_packed_grey = any(colour in plain and colour != index for index, colour in users)
    by_index = not (is_reordered or is_packed_grey)
    if is_recoloured or is_packed_grey:
        used, other = ("index", "colour") if by_index else ("colour", "index")
        log.warning(
            f"the label maps, such as {[*users.values()][-1]}, have different palettes, and are "
            f"read by {used}. Give --palette {other} if that is what their classes go by."
        )
    return by_index


def as_indices(file: RasterInfo) -> RasterInfo:
    """The scan of an indexed PNG, as it is if read by index. Any other scan is left alone."""
    if not file.indices:
        return file
    return replace(
        file,
        palette=False,
        counts={index: pixels for index, _, pixels in file.indices},
        colours={index: colour for index, colour, _ in file.indices},
        solid=[index for index, colour, _ in file.indices if colour in file.solid],
        sloping={index: file.sloping.get(colour, 0) for index, colour, _ in file.indices},
    )


def contradicts(indices: Sequence[Sequence[int]], legend: ClassLegend) -> bool:
    """Whether a palette in use has a class's colour at an index that is not that class's."""
    index, colour, _ = np.array(indices, np.int64).reshape(-1, 3).T
    by_index, by_colour = legend.numbers(index), legend.numbers(colour, coloured=True)
    agreeing = colour[by_index == by_colour]  # two classes may share a colour
    return bool(((by_colour != NO_CLASS) & ~np.isin(colour, agreeing)).any())
