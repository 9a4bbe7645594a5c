"""Finding the classes of label maps, and converting a file's values to class indices.

A "code" is a pixel's stored number or colour as one integer: see `data.land.raster.COLOUR`.
"""

import colorsys
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from common.errors import UserError
from common.land import NO_CLASS, UNLABELLED, LandClass, hex_to_rgb
from common.logging import counted, log
from data.land.raster import COLOUR_FLAG, Box, RasterFile, colour_codes
from data.land.scan import RasterInfo
from data.soft_edges import BLURRED_MASK_ADVICE, COLOUR_TOLERANCE, is_blurred

_MAX_STRAY_PIXELS = 2  # a value with at most this many pixels per file, on average, is stray


def _parse_code(value: str) -> int:
    return int(colour_codes(np.array(hex_to_rgb(value)))) if value[0] == "#" else int(value)


def _format_code(code: int, by_colour: bool) -> str:
    if code >= COLOUR_FLAG:
        return f"#{code - COLOUR_FLAG:06X}"
    return f"#{code * 0x010101:06X}" if by_colour and 0 <= code < 256 else str(code)


def _code_to_rgb(code: int) -> tuple[int, ...]:
    return hex_to_rgb(_format_code(code, by_colour=True)) if code >= COLOUR_FLAG else (code,) * 3


def _default_colour(number: int) -> int:
    """A display colour. Hues are a golden angle apart, so consecutive classes always differ."""
    rgb = colorsys.hsv_to_rgb((0.6 + 0.381966 * number) % 1, 0.75, (0.95, 0.7)[number // 5 % 2])
    return int(colour_codes(np.round(255 * np.array(rgb))))


def _pixel_counts(file: RasterInfo, by_colour: bool) -> dict[int, int]:
    """A file's number of pixels per code. With `by_colour`, its colour table is applied."""
    counts: Counter[int] = Counter()
    for code, pixels in file.counts.items():
        counts[file.colours.get(code, code) if by_colour else code] += pixels
    return counts


def _describe_class(land: LandClass) -> str:
    """A class's name, followed by its values and colour where they add information."""
    values = ", ".join(land.values)
    notes = []
    if land.name != values.lstrip("#"):
        notes.append(values)
    if values[0] != "#":
        notes.append(land.colour)
    return f"{land.name} ({'; '.join(notes)})" if notes else values


class ClassLegend:
    """Maps codes to class indices. A class is known by its values and by its display colour."""

    def __init__(self, classes: Sequence[LandClass]) -> None:
        self.classes = classes
        self.by_colour = any(value[0] == "#" for land in classes for value in land.values)
        self._numbers = {_parse_code(land.colour): n for n, land in enumerate(classes)}
        self._values = {_parse_code(v): n for n, land in enumerate(classes) for v in land.values}
        self._numbers |= self._values

    def numbers(self, codes: np.ndarray, coloured: bool = False) -> np.ndarray:
        """Convert codes to uint8 class indices, with `NO_CLASS` for an unknown code.

        Display colours count only if the file is `coloured`, so a number is never taken for a grey.
        """
        known = self._numbers if coloured else self._values
        known_codes, numbers = np.array(sorted(known.items()) or [(0, NO_CLASS)]).T
        positions = known_codes[:-1].searchsorted(codes)
        is_known = known_codes[positions] == codes
        return np.where(is_known, numbers[positions], NO_CLASS).astype(np.uint8)

    def read(self, file: RasterFile, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Read a window's class indices, and the mask of its valid pixels."""
        codes, valid = file.read_codes(box, self.by_colour)
        coloured = self.is_coloured(file)
        numbers = self.numbers(codes, coloured)
        # The no-data value may also be a class. Pixels that are masked in any other way have none.
        tagged = (codes == file.dataset.nodata) & (not coloured)
        return np.where(valid | tagged, numbers, NO_CLASS), valid

    def is_coloured(self, file: RasterFile) -> bool:
        """Whether a file's classes are read from its colours rather than its numbers."""
        return file.bands == 3 and (self.by_colour or file.palette or not file.table)

    def counts(self, file: RasterInfo) -> tuple[np.ndarray, list[str]]:
        """A file's number of pixels in each class, and the values in it that are unknown."""
        counts = _pixel_counts(file, self.by_colour)
        if file.nodata is not None and file.nodata in self._values and not self.by_colour:
            counts[file.nodata] = file.header.height * file.header.width - sum(counts.values())
        coloured = file.header.bands == 3 and (self.by_colour or not file.colours)
        numbers = self.numbers(np.array(list(counts), np.int64), coloured)
        unknown = [self.spelt(c) for c, n in zip(counts, numbers, strict=True) if n == NO_CLASS]
        pixels = np.bincount(numbers, list(counts.values()), NO_CLASS + 1)
        return pixels[: len(self.classes)], unknown

    def spelt(self, code: int) -> str:
        """Format a code as a user would write it: a number or `#RRGGBB`."""
        return _format_code(code, self.by_colour)

    def __str__(self) -> str:
        return ", ".join(_describe_class(land) for land in self.classes)


def unknown_class_message(path: object, values: Sequence[str], legend: ClassLegend) -> str:
    """The message for a label map with values that are not among the model's classes."""
    listed = ", ".join(values[:5]) + (" and more" if len(values) > 5 else "")
    return f"{path} has the value {listed}, which the model never saw. Its classes are {legend}."


def class_table(classes: Sequence[LandClass]) -> str:
    """A table for the log, with each class and its fraction of the training pixels."""
    lines = [f"{land.share:8.2%}  {_describe_class(land)}" for land in classes]
    heading = f"{len(classes)} classes, and their fractions of the training pixels:"
    return "\n".join([heading, *lines])


def _merge_similar_codes(files: Sequence[RasterInfo], pixels: Counter[int]) -> dict[int, int]:
    """Map the stray codes of repaired masks to the codes of their true classes.

    A stray code is a class colour that JPEG shifted, or a blend left over in a few pixels.
    """
    repaired = [file for file in files if file.mended]
    if not repaired:
        return {}
    log.warning(
        f"{counted(len(repaired), 'label map')}, such as {repaired[0].path}, had anti-aliased or "
        "JPEG-blurred edges: each pixel there takes the neighbouring class nearest in colour"
    )
    # Codes that fill a patch in a sharp mask are certainly classes. Each other code either joins
    # the nearest class or, if it fills a patch, becomes a class itself.
    solid = {code for file in files for code in file.solid}
    kept = sorted({code for file in files if not file.mended for code in file.solid} & {*pixels})
    merged = {}
    for code in sorted(pixels.keys() - kept, key=lambda c: (c not in solid, -pixels[c], c)):
        distances = [(math.dist(_code_to_rgb(code), _code_to_rgb(other)), other) for other in kept]
        distance, nearest = min(distances, default=(math.inf, code))
        is_rare = code not in solid and pixels[code] <= _MAX_STRAY_PIXELS * len(files)
        if distance <= COLOUR_TOLERANCE or is_rare:
            merged[code] = nearest
        elif code in solid:
            kept.append(code)
    return merged


def _parse_class_names(
    names: Sequence[str], codes: Sequence[int], by_colour: bool
) -> dict[int, str]:
    """Parse the `--classes` entries into a class name for each code that they mention."""
    named = {}
    for entry in names:
        name, _, values = entry.partition("=")
        for value in values.split(","):
            colour = re.fullmatch(r"#?([0-9a-fA-F]{6})", value) if by_colour else None
            code = None
            if colour:
                code = _parse_code(f"#{colour[1]}")
            elif re.fullmatch(r"-?\d+", value):
                code = int(value)
            if not name or code is None or code not in codes or code in named:
                raise UserError(
                    f"--classes {entry}: expected NAME=VALUE[,VALUE], with each value once, from "
                    f"{', '.join(_format_code(code, by_colour) for code in codes)}."
                )
            named[code] = UNLABELLED if name.lower() in (UNLABELLED, "unlabeled") else name
    return named


def find_classes(files: Sequence[RasterInfo], names: Sequence[str]) -> tuple[LandClass, ...]:
    """Make a class for each value in the files. `names` (NAME=VALUE[,VALUE]) name or merge them."""
    by_colour = any(code >= COLOUR_FLAG for file in files for code in file.counts)
    codes = sorted({code for file in files for code in _pixel_counts(file, by_colour)})
    if len(codes) == 1 and not by_colour:  # one class, on a background tagged as no-data
        codes = sorted({*codes, *(file.nodata for file in files if file.nodata is not None)})
    worst = max(files, key=lambda file: len(file.counts))
    pixels, blends = Counter[int](), Counter[int]()
    for file in files:
        pixels.update(file.counts)
        blends.update(file.sloping)
    merged = _merge_similar_codes(files, pixels)
    unmerged = {code: count for code, count in pixels.items() if code not in merged}
    if len(names) < len(codes) / 2 and is_blurred(unmerged, blends):
        raise UserError(
            f"the label maps, such as {worst.path}, have {len(codes)} values, "
            f"{BLURRED_MASK_ADVICE} If they are all classes, name them with --classes."
        )
    if len(codes) == 1 and worst.alpha:
        raise UserError(
            f"the label maps, such as {worst.path}, have one colour, and their transparency is "
            "read as no-data. Save them with a colour or a number for each class."
        )
    if not 0 < len(codes) - len(merged) < NO_CLASS:
        raise UserError(
            f"the label maps have {len(codes)} values, the most in {worst.path}. "
            f"Expected 1 to {NO_CLASS - 1}. JPEG and smooth resizing blur classes."
        )

    # Group the codes by class name. A stray code comes after the code that it is merged into.
    named = _parse_class_names(names, codes, by_colour)
    groups: dict[str, list[int]] = {}
    for code in sorted(codes, key=lambda code: (merged.get(code, code), code in merged, code)):
        class_code = merged.get(code, code)
        default_name = _format_code(class_code, by_colour).lstrip("#")
        groups.setdefault(named.get(class_code, default_name), []).append(code)

    tables = {code: colour for file in files for code, colour in file.colours.items()}
    if len(set(tables.values())) < len(codes):  # painting needs a distinct colour per class
        tables = {code: _default_colour(number) for number, code in enumerate(codes)}
    return tuple(
        LandClass(
            name,
            tuple(_format_code(code, by_colour) for code in group),
            _format_code(group[0] if by_colour else tables[group[0]], by_colour=True),
        )
        for name, group in groups.items()
    )


def with_class_frequencies(
    classes: Sequence[LandClass], files: Iterable[RasterInfo]
) -> tuple[LandClass, ...]:
    """Add each class's fraction of the pixels in `files`. Raise on a value that no class has."""
    legend, total, area = ClassLegend(classes), np.zeros(len(classes)), 0
    for file in files:
        counts, unknown = legend.counts(file)
        if unknown:
            raise UserError(unknown_class_message(file.path, unknown, legend))
        total, area = total + counts, area + file.header.height * file.header.width
    if total.sum() < area:
        log.info(f"{1 - total.sum() / area:.2%} of the label maps is no-data, and is left out")
    fractions = (total / max(1, total.sum())).tolist()
    return tuple(
        replace(land, share=fraction) for land, fraction in zip(classes, fractions, strict=True)
    )
