"""DeepMind's GQN datasets, read in place from their TFRecord files without TensorFlow.

Each record is one scene, stored as a `tf.train.Example`. A cached index of the records' offsets
gives random access.
"""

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
from common.files import cache_root, raise_if_fatal, write_text
from common.logging import counted, progress_bar
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import file_stamp, load_or_build
from data.files import report_skipped
from data.images import read_image
from data.scenes.base import PosedScene, ShardedScenes, scene_from_arrays

_MAX_CHECKED_BYTES = 4 << 30  # in a larger dataset, only headers are checked before the run starts
_OFFSET = np.dtype("<u8")  # an entry of the index

_HEADER = 12  # bytes before a payload: its length, and the checksum of that length
_FOOTER = 4  # bytes after a payload: its checksum
# A plausible 64-bit length ends in four zero bytes. Zero itself is excluded, so that a search
# skips a stretch of zeros at once.
_LENGTH = re.compile(rb"(?s)(?!\0{4}).{4}\0{4}")


def masked_crc(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C of `data`: the four bytes that follow it in a record."""
    from google_crc32c import value

    crc = value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _read_length(file: BinaryIO, offset: int) -> int | None:
    """Read the payload length from the header at `offset`. None if it fails its checksum."""
    file.seek(offset)
    header = file.read(_HEADER)
    return int.from_bytes(header[:8], "little") if header[8:] == masked_crc(header[:8]) else None


def _read_payload(file: BinaryIO, length: int) -> bytes | None:
    """Read a payload from the file's current position. None if it fails its checksum."""
    payload = file.read(length)
    return payload if file.read(_FOOTER) == masked_crc(payload) else None


def _next_header(file: BinaryIO, offset: int) -> int:
    """The offset of the first valid header after `offset`, or else the end of the file."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while found := _LENGTH.search(data, offset + 1):
            offset = found.start()
            del found  # a live match would keep the mmap from closing
            if data[offset + 8 : offset + _HEADER] == masked_crc(data[offset : offset + 8]):
                return offset
        return len(data)


def scan_records(path: Path, check_payloads: bool) -> tuple[list[int], list[str]]:
    """The offset of each valid record in a file, and a message for each corrupt stretch."""
    starts: list[int] = []
    problems, offset = [], 0
    message = describe_wrong_type(path)
    if message:
        return [], [message]
    try:
        with path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            if not size:
                problems.append(f"{path} is empty.")
            while offset < size:
                where = f"{path}: the record at byte {offset:,}"
                length = _read_length(file, offset)
                if length is None:
                    offset = _next_header(file, offset)
                    problems.append(f"{where} is corrupt or cut short, up to byte {offset:,}.")
                    continue
                end = offset + _HEADER + length + _FOOTER
                if length > RECORD_LIMIT.most:
                    problems.append(f"{where} is over the limit of {RECORD_LIMIT.most:,} bytes.")
                elif end > size:
                    problems.append(f"{where} is cut short.")
                elif check_payloads and _read_payload(file, length) is None:
                    problems.append(f"{where} fails its checksum.")
                else:
                    starts.append(offset)
                offset = end
    except OSError as error:
        raise_if_fatal(error)
        problems.append(f"cannot read {path}: {reason(error)}.")
    return starts, problems


def read_record(path: Path, offset: int) -> bytes:
    """Read the payload of the record that starts at `offset`, verifying both of its checksums."""
    try:
        with path.open("rb", buffering=0) as file:
            length = _read_length(file, offset)
            payload = None
            if length is not None and length <= RECORD_LIMIT.most:
                payload = _read_payload(file, length)
    except OSError as error:
        raise UserError(f"cannot read {path}: {reason(error)}.") from error
    if payload is None:
        raise UserError(f"{path}: the record at byte {offset:,} fails its checksum.")
    return payload


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """Decode the protobuf varint at position `at`. Returns its value and the position after it."""
    number = 0
    for shift, byte in enumerate(message[at : at + 10]):
        number |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return number, at + shift + 1
    raise ValueError("a number runs past the end of its message")


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the field number and the bytes of each field of a protobuf message."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        wire_type = tag & 7
        if wire_type == 2:  # length-delimited
            length, at = _varint(message, at)
        elif wire_type == 0:  # varint
            length = _varint(message, at)[1] - at
        else:  # 64 or 32 bits; any other type fails the check below
            length = {1: 8, 5: 4}.get(wire_type, len(message))
        if at + length > len(message):
            raise ValueError("a field runs past the end of its message")
        yield tag >> 3, message[at : at + length]
        at += length


def parse_example(payload: bytes) -> dict[str, list[memoryview] | np.ndarray]:
    """Parse a `tf.train.Example`'s byte and float features. Raises `ValueError` if malformed."""
    features: dict[str, list[memoryview] | np.ndarray] = {}
    for _, entries in _fields(memoryview(payload)):
        for _, entry in _fields(entries):
            parts = dict(_fields(entry))  # a map entry: field 1 is the name, field 2 the feature
            name = bytes(parts.get(1, b"")).decode()
            for kind, items in _fields(parts.get(2, memoryview(b""))):
                values = [value for _, value in _fields(items)]
                # Kind 1 is bytes, and 2 is floats. Packed or not, floats are the same once joined.
                if kind in (1, 2):
                    features[name] = values if kind == 1 else np.frombuffer(b"".join(values), "<f4")
    return features


def decode_frame(scene: str, file: Any) -> np.ndarray:
    """Decode an image from its encoded bytes. `scene` is the name to give in an error message."""
    return read_image(BytesIO(file), f"a frame of {scene}", upright=False)


def _write_index(path: Path, notes: Path, check_payloads: bool, index: Path) -> None:
    """Write the offsets of a file's valid records to `index`, and any problems to `notes`."""
    starts, problems = scan_records(path, check_payloads)
    write_text(notes, json.dumps({"skipped": problems}))
    index.write_bytes(np.array(starts, _OFFSET).tobytes())


def _load_index(index: Path) -> tuple[int, list[str]]:
    """The number of valid records in a file, and what is wrong with the rest."""
    count, notes = index.stat().st_size // _OFFSET.itemsize, index.with_suffix(".json")
    return count, read_json(notes)["skipped"]


class TFRecordScenes(ShardedScenes):
    """Scenes in TFRecord files. A record's checksums are verified every time it is read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        total_bytes = sum(path.stat().st_size for path in paths if path.exists())
        check_payloads = total_bytes <= _MAX_CHECKED_BYTES
        folder = cache_root() / "records"
        self._indexes = [
            folder / f"{keyed_seed(file_stamp(path), check_payloads):016x}" for path in paths
        ]
        counts, problems = [], []
        files = zip(paths, self._indexes, strict=True)
        for path, index in progress_bar(files, "indexing", len(paths)):
            build = partial(_write_index, path, index.with_suffix(".json"), check_payloads)
            count, skipped = load_or_build(index, _load_index, build)
            counts.append(count)
            problems += skipped
        if not any(counts):
            check_file_type(paths[0])
        report_skipped(
            problems,
            counted(len(problems), "damaged record"),
            remaining=sum(counts),
            failure="No record is valid: is it an uncompressed TFRecord?",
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
