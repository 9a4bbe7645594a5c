"""How much a file may ask for. Each limit is far above real data."""

from pathlib import Path
from typing import NamedTuple

from common.errors import UserError


class Limit(NamedTuple):
    """The most of something."""

    most: int
    what: str

    def check(self, found: int, where: str | Path, at_least: bool = False) -> None:
        """Refuse more. `at_least` says that the counting stopped there."""
        if found > self.most:
            count = "more" if at_least else f"{found:,}"
            raise UserError(f"{where}: the limit is {self.most:,} {self.what}, and it has {count}.")


FRAME = Limit(2**27, "pixels in a picture or a frame")
RASTER = Limit(2**35, "pixels in a raster")
MATCHES = Limit(100_000, "matches in a pair")
MATCH_FILE = Limit(2_000_000, "matches in a file")
SCENE = Limit(2**31, "bytes in a scene")
RECORD = Limit(2**28, "bytes in a record or a line")
JSON = Limit(2**30, "bytes in a JSON file")
CONFIG = Limit(2**20, "bytes in a YAML file")
VALUES = Limit(100_000, "values in a YAML file, with its aliases written out")
NESTING = Limit(200, "levels of nesting")

_EXPANDS_FREELY = 2**29  # bytes
_TIMES = 200


def expansion(path: Path) -> Limit:
    """Of what a compressed file holds."""
    most = max(_EXPANDS_FREELY, _TIMES * path.stat().st_size)
    return Limit(most, "bytes that a file of this size may expand to")
