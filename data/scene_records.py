"""DeepMind's GQN data sets, read in place: a TFRecord a scene, found through a cached index."""

import json
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, reason
from common.files import whole_or_absent, write_text
from common.impostors import refuse_impostor
from common.messages import counted, log, progress
from common.randomness import keyed_seed
from common.text_files import read_json
from data.cache import cache_root, file_stamp, one_at_a_time
from data.images import read_image
from data.scene_arrays import scene_of
from data.scenes import Scene, Shards
from data.tfrecords import parse_example, read_record, scan

_CHECKED_WHOLE = 4 << 30  # bytes; of more, only the headers are read before the run starts
_OFFSET = np.dtype("<u8")


class RecordScenes(Shards):
    """Each record's checksums are verified whenever it is read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        whole = sum(path.stat().st_size for path in paths if path.exists()) <= _CHECKED_WHOLE
        folder = cache_root() / "records"
        self._indexes = [folder / f"{keyed_seed(file_stamp(path), whole):016x}" for path in paths]
        if missing := [
            pair for pair in zip(paths, self._indexes, strict=True) if not pair[1].exists()
        ]:
            for path, index in progress(missing, "indexing", len(missing)):
                with one_at_a_time(index):
                    if not index.exists():
                        _write_index(path, index, whole)

        notes = (index.with_suffix(".json") for index in self._indexes)
        problems = [line for note in notes if note.exists() for line in read_json(note)["skipped"]]
        counts = [index.stat().st_size // _OFFSET.itemsize for index in self._indexes]
        if not any(counts):
            refuse_impostor(paths[0])
            raise UserError(f"{problems[0]} No record is sound: is it an uncompressed TFRecord?")
        for problem in problems:
            log.warning(problem)
        if problems:
            log.warning(f"skipped {counted(len(problems), 'damaged record')}")
        super().__init__(counts)

    def scene(self, index: int) -> Scene:
        shard, number = self.locate(index)
        with self._indexes[shard].open("rb", buffering=0) as file:  # so no index is held in memory
            file.seek(number * _OFFSET.itemsize)
            offset = int.from_bytes(file.read(_OFFSET.itemsize), "little")
        payload, name = read_record(self._paths[shard], offset), self.name(index)
        try:
            features = parse_example(payload)
        except ValueError as error:
            raise UserError(f"{name} is not an Example: {reason(error)}.") from error
        if not {"frames", "cameras"} <= features.keys():
            raise UserError(f"{name} should have frames and cameras, but has {list(features)}.")
        return scene_of(name, features["cameras"], features["frames"], partial(decode, name))

    def name(self, index: int) -> str:
        shard, number = self.locate(index)
        return f"{self._paths[shard]}, scene {number}"


def decode(scene: str, file: Any) -> np.ndarray:
    """A picture from the bytes of its file."""
    return read_image(BytesIO(file), f"a frame of {scene}", upright=False)


def _write_index(path: Path, index: Path, whole: bool) -> None:
    starts, problems = scan(path, whole)
    if problems:
        write_text(index.with_suffix(".json"), json.dumps({"skipped": problems}))
    with whole_or_absent(index) as staged:
        staged.write_bytes(np.array(starts, _OFFSET).tobytes())
