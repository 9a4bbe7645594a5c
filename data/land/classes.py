"""Finding the classes of label maps, and converting a file's values to class indices.

A "code" is a pixel's stored number or colour as one integer: see `data.land.raster.COLOUR`.
"""

import colorsys
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from common.errors import UserError
from common.flags import reading_options
from common.land import NO_CLASS, UNLABELLED, LandClass, hex_to_rgb
from common.logging import counted, log
from data.land.raster import COLOUR_FLAG, Box, RasterFile, code_to_rgb, colour_codes
from data.land.scan import NAMING_ADVICE, RasterInfo
from data.soft_edges import BLURRED_MASK_ADVICE, COLOUR_TOLERANCE, is_blurred

_MAX_STRAY_PIXELS = 2  # a value with at most this many pixels per file, on average, is stray
_COLOUR = re.compile(r"#?[0-9a-fA-F]{6}")  # as a user may give one
_NUMBER = re.compile(r"-?\d+")
VOID_VALUES = (-100, -1, 255, 65535)
"""The values that datasets and loss functions use for pixels without a label."""


def _parse_code(value: str) -> int:
    return int(colour_codes(np.array(hex_to_rgb(value)))) if value[0] == "#" else int(value)


def _format_code(code: int, by_colour: bool) -> str:
    if code >= COLOUR_FLAG:
        return f"#{code - COLOUR_FLAG:06X}"
    return f"#{code * 0x010101:06X}" if by_colour and 0 <= code < 256 else str(code)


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


def _merge_similar_codes(
    files: Sequence[RasterInfo], pixels: Counter[int], named: Collection[int]
) -> dict[int, int]:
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
        distances = [(math.dist(code_to_rgb(code), code_to_rgb(other)), other) for other in kept]
        distance, nearest = min(distances, default=(math.inf, code))
        is_rare = pixels[code] <= _MAX_STRAY_PIXELS * len(files) or solid <= {*named}
        if code in named:
            kept.append(code)
        elif distance <= COLOUR_TOLERANCE or (is_rare and code not in solid):
            merged[code] = nearest
        elif code in solid:
            kept.append(code)
    return merged


def class_name(name: str) -> str:
    """A class's name as the user gave it, but with one spelling for the void class."""
    return UNLABELLED if name.lower() in (UNLABELLED, "unlabeled") else name


def _codes_of(value: str, codes: Collection[int], colours: Mapping[int, int]) -> list[int]:
    """Those of `codes` that a user's value denotes: a number, a colour, or a palette's colour."""
    readings = [int(value)] if _NUMBER.fullmatch(value) else []
    if _COLOUR.fullmatch(value):
        readings.insert(0, _parse_code(f"#{value[-6:]}"))
    for code in readings:
        found = [code] if code in codes else [x for x in codes if colours.get(x) == code]
        if found:
            return found
    return []


def named_codes(names: Sequence[str]) -> list[int]:
    """The codes in `--classes` entries, if these name several classes, and otherwise none."""
    if len({entry.partition("=")[0] for entry in names}) < 2:
        return []
    values = [value for entry in names for value in entry.partition("=")[2].split(",")]
    colours = [f"#{x[-6:]}" for x in values if _COLOUR.fullmatch(x)]
    numbers = [x for x in values if re.fullmatch(r"\d{1,5}", x)]
    return sorted({*map(_parse_code, colours + numbers)})


def _parse_class_names(
    names: Sequence[str], codes: Sequence[int], by_colour: bool, colours: Mapping[int, int]
) -> dict[int, str]:
    """Parse the `--classes` entries into a class name for each code that they mention."""
    named: dict[int, str] = {}
    for entry in names:
        name, _, values = entry.partition("=")
        for value in values.split(","):
            found = _codes_of(value, codes, colours)
            if not name or not found or named.keys() & found:
                raise UserError(
                    f"--classes {entry}: expected NAME=VALUE[,VALUE], with each value once, from "
                    f"{', '.join(_format_code(code, by_colour) for code in codes)}."
                )
            named |= dict.fromkeys(found, class_name(name))
    return named


def _conventional_voids(codes: Sequence[int], named: Collection[int]) -> list[int]:
    """Those of `VOID_VALUES` among `codes` that cannot well be classes, and that have no name.

    255 is a class in a mask of 0 and 255, and among greys that are spread out for viewing.
    """
    others = [code for code in codes if code not in VOID_VALUES]
    found = [code for code in codes if code in VOID_VALUES and code not in named]
    if len(others) < 2 or reading_options().legacy:
        return []
    voids = [x for x in found if x < 0 or max(others) <= max(0.4 * x, 2 * len(others))]
    for code in found:
        if code in voids:
            log.info(f"{code} marks void pixels. To make it a class, give --classes NAME={code}")
        else:
            log.warning(f"{code} is taken for a class. If it marks void, give --ignore {code}")
    return voids


def _ignored_codes(
    ignore: Sequence[str], names: Mapping[int, str], colours: Mapping[int, int]
) -> list[int]:
    """The codes that `--ignore` denotes, among those that `names` gives a class name."""
    ignored = []
    for value in (value for entry in ignore for value in entry.split(",")):
        found = [code for code, name in names.items() if name == class_name(value)]
        found = found or _codes_of(value, names, colours)
        if not found and not (_NUMBER.fullmatch(value) or _COLOUR.fullmatch(value)):
            raise UserError(
                f"--ignore {value}: expected a number, an RRGGBB colour, or one of the classes "
                f"{', '.join(dict.fromkeys(names.values()))}."
            )
        if not found:
            log.info(f"--ignore {value} is not one of the classes")
        ignored += found
    return ignored


def with_ignored(classes: Sequence[LandClass], ignore: Sequence[str]) -> tuple[LandClass, ...]:
    """Make void those of a model's or a layout's classes that `--ignore` denotes."""
    owners = {_parse_code(value): land for land in classes for value in land.values}
    names = {code: land.name for code, land in owners.items()}
    colours = {code: _parse_code(land.colour) for code, land in owners.items()}
    void = [owners[code] for code in _ignored_codes(ignore, names, colours)]
    return tuple(replace(land, name=UNLABELLED) if land in void else land for land in classes)


def _display_colours(
    groups: Sequence[Sequence[int]], codes: Sequence[int], table: Mapping[int, int]
) -> list[int]:
    """A colour for each class: the masks' own, unless another class has it. Painting needs that."""
    colours: list[int] = []
    for code, *_ in groups:
        choices = [table[code]] if code in table else []
        choices += (_default_colour(codes.index(code) + n) for n in range(len(groups) + 1))
        colours.append(next(x for x in choices if x not in colours))
    return colours


def find_classes(
    files: Sequence[RasterInfo], names: Sequence[str], ignore: Sequence[str] = ()
) -> tuple[LandClass, ...]:
    """Make a class for each value in the files. `names` (NAME=VALUE[,VALUE]) name or merge them.

    The values or names in `ignore`, and the conventional void values, make up the void class.
    """
    by_colour = any(code >= COLOUR_FLAG for file in files for code in file.counts)
    codes = sorted({code for file in files for code in _pixel_counts(file, by_colour)})
    if len(codes) == 1 and not by_colour:  # one class, on a background tagged as no-data
        codes = sorted({*codes, *(file.nodata for file in files if file.nodata is not None)})
    worst = max(files, key=lambda file: len(file.counts))
    pixels, blends = Counter[int](), Counter[int]()
    for file in files:
        pixels.update(file.counts)
        blends.update(file.sloping)
    merged = _merge_similar_codes(
        files, pixels, () if reading_options().legacy else named_codes(names)
    )
    unmerged = {code: count for code, count in pixels.items() if code not in merged}
    if len(names) < len(codes) / 2 and is_blurred(unmerged, blends):
        raise UserError(
            f"the label maps, such as {worst.path}, have {len(codes)} values, "
            f"{BLURRED_MASK_ADVICE} {NAMING_ADVICE}"
        )
    if len(codes) == 1 and worst.alpha:
        raise UserError(
            f"the label maps, such as {worst.path}, have one colour, and their transparency is "
            "read as no-data. Save them with a colour or a number for each class."
        )
    if not 0 < len(codes) - len(merged) < NO_CLASS:
        raise UserError(
            f"the label maps have {len(codes)} values, the most in {worst.path}. "
            f"Expected 1 to {NO_CLASS - 1}. JPEG and smooth resizing blur classes. {NAMING_ADVICE}"
        )

    table = {} if by_colour else {k: v for file in files for k, v in file.colours.items()}
    named = _parse_class_names(names, codes, by_colour, table)
    name_of = {code: named.get(code, _format_code(code, by_colour).lstrip("#")) for code in codes}
    voids = _ignored_codes(ignore, name_of, table)
    if not by_colour:
        voids += _conventional_voids([x for x in codes if x not in merged], [*named, *voids])
    name_of |= dict.fromkeys(voids, UNLABELLED)

    # Group the codes by class name. A stray code comes after the code that it is merged into.
    by_name: dict[str, list[int]] = {}
    for code in sorted(codes, key=lambda code: (merged.get(code, code), code in merged, code)):
        by_name.setdefault(name_of[merged.get(code, code)], []).append(code)
    groups = list(by_name.values())
    colours = [x[0] for x in groups] if by_colour else _display_colours(groups, codes, table)
    return tuple(
        LandClass(
            name,
            tuple(_format_code(code, by_colour) for code in group),
            _format_code(colour, by_colour=True),
        )
        for name, group, colour in zip(by_name, groups, colours, strict=True)
    )


def without_voids(values: Sequence[str], ignore: Sequence[str]) -> list[str]:
    """Those of a file's values that are neither conventional void values nor in `ignore`."""
    voids = [*map(str, VOID_VALUES), *(value for entry in ignore for value in entry.split(","))]
    return [x for x in values if not any(_codes_of(void, [_parse_code(x)], {}) for void in voids)]


def with_class_frequencies(
    classes: Sequence[LandClass], files: Iterable[RasterInfo], ignore: Sequence[str] = ()
) -> tuple[LandClass, ...]:
    """Add each class's fraction of the pixels in `files`.

    Raise on a value that no class has, unless it is void or in `ignore`.
    """
    legend, total, area = ClassLegend(classes), np.zeros(len(classes)), 0
    for file in files:
        counts, unknown = legend.counts(file)
        unknown = without_voids(unknown, ignore)
        if unknown:
            advice = f" To leave those pixels out, give --ignore {unknown[0].lstrip('#')}."
            raise UserError(unknown_class_message(file.path, unknown, legend) + advice)
        total, area = total + counts, area + file.header.height * file.header.width
    if total.sum() < area:
        log.info(f"{1 - total.sum() / area:.2%} of the label maps is no-data, and is left out")
    fractions = (total / max(1, total.sum())).tolist()
    return tuple(
        replace(land, share=fraction) for land, fraction in zip(classes, fractions, strict=True)
    )
