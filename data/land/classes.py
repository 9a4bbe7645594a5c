"""Finds the classes of label maps, and turns a file's values into class numbers."""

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
from data.land.raster import COLOUR, Box, RasterFile, colour_codes
from data.land.scan import RasterInfo
from data.soft_edges import BLURRED_MASK_ADVICE, COLOUR_TOLERANCE, is_blurred

_SLIVER = 2  # pixels of a value in a file, on average


class ClassLegend:
    """Knows a class by its values, and also by the colour that it is drawn in."""

    def __init__(self, classes: Sequence[LandClass]) -> None:
        self.classes = classes
        self.by_colour = any(value[0] == "#" for land in classes for value in land.values)
        self._numbers = {_code(land.colour): n for n, land in enumerate(classes)}
        self._values = {_code(v): n for n, land in enumerate(classes) for v in land.values}
        self._numbers |= self._values

    def numbers(self, codes: np.ndarray, coloured: bool = False) -> np.ndarray:
        """uint8, with `NO_CLASS` for a code that is not known. `coloured` is of the file."""
        known = self._numbers if coloured else self._values  # no number passes for a grey
        listed, numbers = np.array(sorted(known.items()) or [(0, NO_CLASS)]).T
        places = listed[:-1].searchsorted(codes)
        return np.where(listed[places] == codes, numbers[places], NO_CLASS).astype(np.uint8)

    def read(self, file: RasterFile, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """A window's class numbers, and where it has data."""
        codes, valid = file.read_codes(box, self.by_colour)
        coloured = self.is_coloured(file)
        numbers = self.numbers(codes, coloured)
        # The number that marks no-data may also be a class. What lies under any other mask is not.
        tagged = (codes == file.dataset.nodata) & (not coloured)
        return np.where(valid | tagged, numbers, NO_CLASS), valid

    def is_coloured(self, file: RasterFile) -> bool:
        """Whether a file is read by its colours."""
        return file.bands == 3 and (self.by_colour or file.palette or not file.table)

    def counts(self, file: RasterInfo) -> tuple[np.ndarray, list[str]]:
        """A file's pixels of each class, and its values that are not known."""
        counts = _counts(file, self.by_colour)
        if file.nodata is not None and file.nodata in self._values and not self.by_colour:
            counts[file.nodata] = file.header.height * file.header.width - sum(counts.values())
        coloured = file.header.bands == 3 and (self.by_colour or not file.colours)
        numbers = self.numbers(np.array(list(counts), np.int64), coloured)
        unknown = [self.spelt(c) for c, n in zip(counts, numbers, strict=True) if n == NO_CLASS]
        pixels = np.bincount(numbers, list(counts.values()), NO_CLASS + 1)
        return pixels[: len(self.classes)], unknown

    def spelt(self, code: int) -> str:
        """As a user would write it."""
        return _spelt(code, self.by_colour)

    def __str__(self) -> str:
        return ", ".join(_described(land) for land in self.classes)


def find_classes(files: Sequence[RasterInfo], names: Sequence[str]) -> tuple[LandClass, ...]:
    """A class for each value in the files. `names`, as NAME=VALUE[,VALUE], name and join them."""
    by_colour = any(code >= COLOUR for file in files for code in file.counts)
    codes = sorted({code for file in files for code in _counts(file, by_colour)})
    if len(codes) == 1 and not by_colour:  # one kind of thing, on a background tagged as no-data
        codes = sorted({*codes, *(file.nodata for file in files if file.nodata is not None)})
    worst = max(files, key=lambda file: len(file.counts))
    pixels, sloping = Counter[int](), Counter[int]()
    for file in files:
        pixels.update(file.counts)
        sloping.update(file.sloping)
    meant = _meant(files, pixels)
    left = {code: count for code, count in pixels.items() if code not in meant}
    if len(names) < len(codes) / 2 and is_blurred(left, sloping):
        raise UserError(
            f"the label maps, such as {worst.path}, have {len(codes)} values, {BLURRED_MASK_ADVICE} "
            "If they are all classes, name them with --classes."
        )
    if len(codes) == 1 and worst.alpha:
        raise UserError(
            f"the label maps, such as {worst.path}, have one colour, and their transparency is "
            "read as no-data. Save them with a colour or a number for each class."
        )
    if not 0 < len(codes) - len(meant) < NO_CLASS:
        raise UserError(
            f"the label maps have {len(codes)} values, the most in {worst.path}. "
            f"Expected 1 to {NO_CLASS - 1}. JPEG and smooth resizing blur classes."
        )
    named = _named(names, codes, by_colour)
    groups: dict[str, list[int]] = {}
    for code in sorted(codes, key=lambda code: (meant.get(code, code), code in meant, code)):
        first = meant.get(code, code)
        groups.setdefault(named.get(first, _spelt(first, by_colour).lstrip("#")), []).append(code)

    tables = {code: colour for file in files for code, colour in file.colours.items()}
    if len(set(tables.values())) < len(codes):  # painting needs a colour of its own for each
        tables = {code: _made_colour(number) for number, code in enumerate(codes)}
    return tuple(
        LandClass(
            name,
            tuple(_spelt(code, by_colour) for code in group),
            _spelt(group[0] if by_colour else tables[group[0]], by_colour=True),
        )
        for name, group in groups.items()
    )


def with_class_frequencies(
    classes: Sequence[LandClass], files: Iterable[RasterInfo]
) -> tuple[LandClass, ...]:
    """The classes, with their shares of these files. A value that none of them has is refused."""
    legend, total, area = ClassLegend(classes), np.zeros(len(classes)), 0
    for file in files:
        counts, unknown = legend.counts(file)
        if unknown:
            raise UserError(unknown_class_message(file.path, unknown, legend))
        total, area = total + counts, area + file.header.height * file.header.width
    if total.sum() < area:
        log.info(f"{1 - total.sum() / area:.2%} of the label maps is no-data, and is left out")
    shares = (total / max(1, total.sum())).tolist()
    return tuple(replace(land, share=share) for land, share in zip(classes, shares, strict=True))


def unknown_class_message(path: object, values: Sequence[str], legend: ClassLegend) -> str:
    """The message for a label map with classes that a model does not have."""
    listed = ", ".join(values[:5]) + " and more" * (len(values) > 5)
    return f"{path} has the value {listed}, which the model never saw. Its classes are {legend}."


def class_table(classes: Sequence[LandClass]) -> str:
    """A line for each class, with its share."""
    lines = [f"{land.share:8.2%}  {_described(land)}" for land in classes]
    return "\n".join([f"{len(classes)} classes, and their shares of the training pixels:", *lines])


def _described(land: LandClass) -> str:
    values = ", ".join(land.values)
    notes = [values] * (land.name != values.lstrip("#")) + [land.colour] * (values[0] != "#")
    return f"{land.name} ({'; '.join(notes)})" if notes else values


def _meant(files: Sequence[RasterInfo], pixels: Counter[int]) -> dict[int, int]:
    """Where masks were soft, the class of a colour that JPEG shifted, or that a sliver left."""
    if not (mended := [file for file in files if file.mended]):
        return {}
    log.warning(
        f"{counted(len(mended), 'label map')}, such as {mended[0].path}, had anti-aliased or "
        "JPEG-blurred edges: each pixel there takes the class beside it that is nearest in colour"
    )
    solid = {code for file in files for code in file.solid}
    kept = sorted({code for file in files if not file.mended for code in file.solid} & {*pixels})
    meant = {}
    for code in sorted(pixels.keys() - kept, key=lambda c: (c not in solid, -pixels[c], c)):
        distances = [(math.dist(_levels(code), _levels(other)), other) for other in kept]
        apart, nearest = min(distances, default=(math.inf, code))
        if apart <= COLOUR_TOLERANCE or (
            code not in solid and pixels[code] <= _SLIVER * len(files)
        ):
            meant[code] = nearest
        elif code in solid:
            kept.append(code)
    return meant


def _levels(code: int) -> tuple[int, ...]:
    return hex_to_rgb(_spelt(code, by_colour=True)) if code >= COLOUR else (code,) * 3


def _counts(file: RasterInfo, by_colour: bool) -> dict[int, int]:
    counts: Counter[int] = Counter()
    for code, pixels in file.counts.items():
        counts[file.colours.get(code, code) if by_colour else code] += pixels
    return counts


def _named(names: Sequence[str], codes: Sequence[int], by_colour: bool) -> dict[int, str]:
    named = {}
    for entry in names:
        name, _, values = entry.partition("=")
        for value in values.split(","):
            colour = re.fullmatch(r"#?([0-9a-fA-F]{6})", value) if by_colour else None
            code = (
                _code(f"#{colour[1]}")
                if colour
                else int(value)
                if re.fullmatch(r"-?\d+", value)
                else None
            )
            if not name or code is None or code not in codes or code in named:
                raise UserError(
                    f"--classes {entry}: expected NAME=VALUE[,VALUE], with each value once, from "
                    f"{', '.join(_spelt(code, by_colour) for code in codes)}."
                )
            named[code] = UNLABELLED if name.lower() in (UNLABELLED, "unlabeled") else name
    return named


def _code(value: str) -> int:
    return int(colour_codes(np.array(hex_to_rgb(value)))) if value[0] == "#" else int(value)


def _spelt(code: int, by_colour: bool) -> str:
    if code >= COLOUR:
        return f"#{code - COLOUR:06X}"
    return f"#{code * 0x010101:06X}" if by_colour and 0 <= code < 256 else str(code)


def _made_colour(number: int) -> int:
    """Hues a golden angle apart, so that neighbours differ however many there are."""
    levels = colorsys.hsv_to_rgb((0.6 + 0.381966 * number) % 1, 0.75, (0.95, 0.7)[number // 5 % 2])
    return int(colour_codes(np.round(255 * np.array(levels))))
