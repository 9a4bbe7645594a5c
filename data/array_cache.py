"""A cache of arrays that fills as they are computed, for as long as the disk has room."""

import os
import shutil
from contextlib import suppress

import numpy as np

from common.errors import reason
from common.files import cache_root
from common.logging import warn_from_any_rank

_RESERVE = 2**32  # bytes of the disk that always stay free, for checkpoints
_MEASURE_EVERY = 2**28  # bytes that a process writes before it looks at the disk again


class ArrayCache:
    """Keeps arrays of shape (planes, height, width) as raw files, which any processes may share.

    It takes at most `limit` bytes, and at most half of the disk's free space. It never fails: an
    array that is absent, truncated or unreadable is a miss, and the caller computes it again.
    """

    def __init__(self, key: int, limit: float) -> None:
        self._folder, self._limit = cache_root() / "frames" / f"{key:016x}", limit
        self._allowance = 0.0  # bytes that may be written without another look at the disk
        self._is_closed = not limit

    def read(self, name: str, out: np.ndarray, height: int, top: int = 0) -> bool:
        """Fill `out` from row `top` on of an array with `height` rows. False means a miss."""
        if not self._limit:
            return False
        row_bytes = out[0, 0].nbytes
        try:
            with open(self._folder / name, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size != len(out) * height * row_bytes:
                    return False
                for number, plane in enumerate(out):
                    file.seek((number * height + top) * row_bytes)
                    if file.readinto(plane) != plane.nbytes:
                        return False
        except OSError:
            return False
        return True

    def write(self, name: str, array: np.ndarray) -> None:
        """Store an array, unless it is there already or there is no room."""
        if self._is_closed:
            return
        path, staged = self._folder / name, self._folder / f"{name}.{os.urandom(4).hex()}"
        try:
            with suppress(FileNotFoundError):
                if path.stat().st_size == array.nbytes:
                    return
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._allowance < array.nbytes:
                self._allowance = min(self._room(), max(_MEASURE_EVERY, array.nbytes))
            self._allowance -= array.nbytes
            self._is_closed = self._allowance < 0
            if not self._is_closed:
                staged.write_bytes(np.ascontiguousarray(array).data)
                staged.replace(path)
        except FileNotFoundError:  # someone is clearing the cache
            return
        except OSError as error:  # perhaps a quota, which the run's checkpoints need more
            self._is_closed = True
            shutil.rmtree(self._folder, ignore_errors=True)
            warn_from_any_rank(
                f"frames cannot be cached in {cache_root()} ({reason(error)}), so they are "
                "decoded each time. Lower --cache-gb, or set VISIONLOOPS_CACHE to another folder."
            )

    def _room(self) -> float:
        used = 0
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # another process has just renamed it
                    used += entry.stat().st_size
        free = shutil.disk_usage(self._folder).free
        return min(self._limit - used, (free - used) / 2, free - _RESERVE)
