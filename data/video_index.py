"""Each video's usable frames and key frames, found once and kept in the cache.

Finding them decodes the video, which costs less than an epoch. Counting packets would be quicker,
but is wrong for damaged files and for frames that an edit list hides.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field

import torch

from common.errors import UserError
from common.files import write_text
from common.messages import progress
from common.randomness import keyed_seed
from common.text_files import read_json
from data.cache import cache_root, one_at_a_time
from data.footage import Footage, Source
from data.videos import Survey

_VERSION = 1  # part of the key: raise it when the same file would give another index


@dataclass
class Index(Survey):
    """A survey, with the places that decoding can start from."""

    keys: list[list[int]] = field(default_factory=list)
    """[number, timestamp] of each key frame that its timestamp identifies."""


def survey_all(footage: Footage) -> list[Survey]:
    """The sources' surveys. Their key frames stay on the disk, so that memory does not grow."""

    def survey(source: Source) -> Survey:
        index = index_of(source)
        return Survey(index.pieces, index.problems)

    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(progress(pool.map(survey, footage.sources), "indexing", len(footage.sources)))
    finally:
        pool.shutdown(cancel_futures=True)


def index_of(source: Source) -> Index:
    """From the cache, where one process puts it."""
    path = cache_root() / "indexes" / f"{keyed_seed(_VERSION, source.name, source.stamp):016x}.json"
    if not path.exists():
        with one_at_a_time(path):
            if not path.exists():
                write_text(path, json.dumps(asdict(_scan(source))))
    return Index(**read_json(path))


def _scan(source: Source) -> Index:
    index = Index()
    try:
        content = source.content()
        if isinstance(content, list):
            for _ in index.watch(source.frames()):
                pass
            return index

        from data.video import VideoFile, quarter_turns

        with closing(VideoFile(content, source.name)) as video:
            for number, frame in enumerate(video.frames()):
                if isinstance(frame, UserError):
                    index.problems.append(str(frame))
                    continue
                size = (frame.height, frame.width)
                index.note(number, size[::-1] if quarter_turns(frame) % 2 else size)
                if frame.key_frame and frame.pts is not None:
                    index.keys.append([number, frame.pts])
    except UserError as error:
        index.problems.append(str(error))
    if len({timestamp for _, timestamp in index.keys}) < len(index.keys):
        index.keys = []  # time starts again, as in joined recordings: no seek can be trusted
    return index
