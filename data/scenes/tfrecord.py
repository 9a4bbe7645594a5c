"""DeepMind's GQN data sets, read in place: a TFRecord a scene, found through a cached index."""

import json
import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from common.errors import UserError, reason
from common.file_checks import RECORD_LIMIT, check_file_type, describe_wrong_type
from common.files import write_text
from common.logging import counted, progress_bar
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import cache_root, file_stamp, load_or_build
from data.files import report_skipped
from data.images import read_image
from data.scenes.base import PosedScene, ShardedScenes, scene_from_arrays

_CHECKED_WHOLE = 4 << 30  # bytes; of more, only the headers are read before the run starts
_OFFSET = np.dtype("<u8")

_HEADER, _FOOTER = 12, 4  # bytes: a length and its checksum; the payload's checksum
_LENGTH = re.compile(rb"(?s)(?!\0{4}).{4}\0{4}")  # so a stretch of zeros is passed over at once


class RecordScenes(ShardedScenes):
    """Each record's checksums are verified whenever it is read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        whole = sum(path.stat().st_size for path in paths if path.exists()) <= _CHECKED_WHOLE
        folder = cache_root() / "records"
        self._indexes = [folder / f"{keyed_seed(file_stamp(path), whole):016x}" for path in paths]
        counts, problems = [], []
        files = zip(paths, self._indexes, strict=True)
        for path, index in progress_bar(files, "indexing", len(paths)):
            build = partial(_write_index, path, index.with_suffix(".json"), whole)
            count, skipped = load_or_build(index, _load_index, build)
            counts.append(count)
            problems += skipped
        if not any(counts):
            check_file_type(paths[0])
        report_skipped(
            problems,
            counted(len(problems), "damaged record"),
            remaining=sum(counts),
            failure="No record is sound: is it an uncompressed TFRecord?",
        )
        super().__init__(counts)

    def scene(self, index: int) -> PosedScene:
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
        return scene_from_arrays(
            name, features["cameras"], features["frames"], partial(decode_frame, name)
        )

    def name(self, index: int) -> str:
        shard, number = self.locate(index)
        return f"{self._paths[shard]}, scene {number}"


def decode_frame(scene: str, file: Any) -> np.ndarray:
    """A picture from the bytes of its file."""
    return read_image(BytesIO(file), f"a frame of {scene}", upright=False)


def _write_index(path: Path, notes: Path, check_payloads: bool, index: Path) -> None:
    starts, problems = scan_records(path, check_payloads)
    if problems:
        write_text(notes, json.dumps({"skipped": problems}))
    index.write_bytes(np.array(starts, _OFFSET).tobytes())


def _load_index(index: Path) -> tuple[int, list[str]]:
    """The number of valid records in a file, and what is wrong with the rest."""
    count, notes = index.stat().st_size // _OFFSET.itemsize, index.with_suffix(".json")
    return count, read_json(notes)["skipped"] if notes.exists() else []


def masked_crc(data: bytes) -> bytes:
    """The four bytes that follow `data` in a record."""
    from google_crc32c import value

    crc = value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def scan_records(path: Path, check_payloads: bool) -> tuple[list[int], list[str]]:
    """Where each sound record starts, and a message for each stretch that is not one."""
    starts: list[int] = []
    problems, offset = [], 0
    if message := describe_wrong_type(path):
        return [], [message]
    try:
        with path.open("rb", buffering=0) as file:
            if not (size := path.stat().st_size):
                problems.append(f"{path} is empty.")
            while offset < size:
                where = f"{path}: the record at byte {offset:,}"
                if (length := _length_at(file, offset)) is None:
                    offset = _next_header(file, offset)
                    problems.append(f"{where} is corrupt or cut short, up to byte {offset:,}.")
                    continue
                end = offset + _HEADER + length + _FOOTER
                if length > RECORD_LIMIT.most:
                    problems.append(f"{where} is over the limit of {RECORD_LIMIT.most:,} bytes.")
                elif end > size:
                    problems.append(f"{where} is cut short.")
                elif check_payloads and _payload(file, length) is None:
                    problems.append(f"{where} fails its checksum.")
                else:
                    starts.append(offset)
                offset = end
    except OSError as error:
        problems.append(f"cannot read {path}: {reason(error)}.")
    return starts, problems


def read_record(path: Path, offset: int) -> bytes:
    """The payload of the record that starts at `offset`, once both its checksums hold."""
    try:
        with path.open("rb", buffering=0) as file:
            length = _length_at(file, offset)
            payload = (
                None if length is None or length > RECORD_LIMIT.most else _payload(file, length)
            )
    except OSError as error:
        raise UserError(f"cannot read {path}: {reason(error)}.") from error
    if payload is None:
        raise UserError(f"{path}: the record at byte {offset:,} fails its checksum.")
    return payload


def parse_example(payload: bytes) -> dict[str, list[memoryview] | np.ndarray]:
    """An `Example`'s lists of bytes and of floats. Raises `ValueError` if it is not one."""
    features: dict[str, list[memoryview] | np.ndarray] = {}
    for _, entries in _fields(memoryview(payload)):
        for _, entry in _fields(entries):
            parts = dict(_fields(entry))
            name = bytes(parts.get(1, b"")).decode()
            for kind, items in _fields(parts.get(2, memoryview(b""))):
                values = [value for _, value in _fields(items)]
                if kind in (1, 2):  # floats come packed, or one by one: joined, they are the same
                    features[name] = values if kind == 1 else np.frombuffer(b"".join(values), "<f4")
    return features


def _length_at(file: BinaryIO, offset: int) -> int | None:
    file.seek(offset)
    header = file.read(_HEADER)
    return int.from_bytes(header[:8], "little") if header[8:] == masked_crc(header[:8]) else None


def _payload(file: BinaryIO, length: int) -> bytes | None:
    payload = file.read(length)
    return payload if file.read(_FOOTER) == masked_crc(payload) else None


def _next_header(file: BinaryIO, offset: int) -> int:
    """The first sound header after `offset`, or the file's end. A length ends in four zeros."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while found := _LENGTH.search(data, offset + 1):
            offset = found.start()
            del found  # which holds on to the mapping
            if data[offset + 8 : offset + _HEADER] == masked_crc(data[offset : offset + 8]):
                return offset
        return len(data)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field of a protobuf message."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == 2:
            length, at = _varint(message, at)
        elif tag & 7 == 0:
            length = _varint(message, at)[1] - at
        else:
            length = {1: 8, 5: 4}.get(tag & 7, len(message))
        if at + length > len(message):
            raise ValueError("a field runs past the end of its message")
        yield tag >> 3, message[at : at + length]
        at += length


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift, byte in enumerate(message[at : at + 10]):
        number |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return number, at + shift + 1
    raise ValueError("a number runs past the end of its message")
