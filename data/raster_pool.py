"""Rasters that stay open between crops, since opening one takes longer than reading a window."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from data.raster_survey import Surveyed
from data.rasters import RasterFile, open_file

_MOST_OPEN = 160  # macOS allows a process 256 files


class RasterPool:
    """The files that were last used. Read them within `gdal()`, which bounds its cache."""

    def __init__(self) -> None:
        # By process: a forked worker must neither read nor close its parent's files.
        self._open: dict[int, dict[Path, RasterFile]] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return RasterPool, ()

    def __getitem__(self, surveyed: Surveyed) -> RasterFile:
        files, path = self._open[os.getpid()], surveyed.readable
        if path not in files:
            files[path] = open_file(path, surveyed.palette, surveyed.alpha)
        files[path] = files.pop(path)  # the most recently used comes last
        if len(files) > _MOST_OPEN:
            files.pop(next(iter(files))).dataset.close()
        return files[path]
