"""A little data for every reader, and the dataset that a script makes of it."""

import importlib
from contextlib import suppress
from functools import partial

import h5py
import numpy as np

from tests.scaling import LARGE, READERS, on_hub, picture
from tests.support import media
from tests.support.running import call
from training import loader


def hr_array(suffix, folder, count):
    clips = np.stack([media.drifting(10, LARGE, seed) for seed in range(count)])
    if suffix == "h5":
        with h5py.File(folder / "clips.h5", "w") as file:
            file["clips"] = clips
    else:
        (np.save if suffix == "npy" else np.savez)(folder / f"clips.{suffix}", clips)


def hr_hub_clips(folder, count):
    rows = [[*map(picture, media.drifting(10, LARGE, seed))] for seed in range(count)]
    return on_hub(folder, lambda d: d.List(d.Image()), frames=rows)


def hr_hub_videos(folder, count):
    (folder.parent / "clips").mkdir()
    files = (
        media.save_video(folder.parent / f"clips/{n}.mp4", media.drifting(10, LARGE, n))
        for n in range(count)
    )
    rows = [{"bytes": file.read_bytes(), "path": None} for file in files]
    return on_hub(folder, lambda d: d.Video(decode=False), video=rows)


LEAST = {"MNIST": 3000, "one video": 300, "one video, HR": 100, "megapixels": 1, "files": 10}
LEAST |= {
    "scenes": 20,
    "scene batches": 100,
    "CLEVR": 100,
    "COLMAP": 2,
    "OANet raw": 2,
    "GeoTIFF tiles": 10,
    "PNG tiles": 10,
}
LEAST |= {"images": 100, "hf: scenes": 20, "OANet HDF5": 100, "hf: pairs": 100}
CASES = {
    name: (script, write, LEAST.get(name, LEAST.get(unit, 10)))
    for name, (script, write, _, unit) in READERS.items()
}
CASES |= {f"{x}, HR": ("superres", partial(hr_array, x), 10) for x in ("npy", "npz", "h5")}
CASES |= {
    "hf: clips, HR": ("superres", hr_hub_clips, 10),
    "hf: videos, HR": ("superres", hr_hub_videos, 10),
}
TASKS = [
    "vae",
    "superres",
    "matching",
    "gan",
    "segment",
    "views",
    "objects",
    "objects --arch iodine",
]
CASES |= {f"built-in {task}": (task, None, 0) for task in TASKS}
CASES |= {"built-in narratives": ("views --arch narratives", None, 0)}
CASES |= {"videos as scenes": ("views --arch narratives", READERS["videos"][1], 10)}


# Without the cases that only repeat another's reader and cache.
_REPEATS = ("built-in gan", "built-in objects", "built-in objects --arch iodine")
SMALL_CASES = [name for name in CASES if name not in _REPEATS]


def write_case(case, folder):
    """Write the data of one of `CASES`, and return the command that trains on it."""
    command, write, amount = CASES[case]
    (folder := folder / "data").mkdir()
    spec = write and write(folder, amount)
    return command, *(("--data", spec if isinstance(spec, str) else folder) if write else ())


class Caught(Exception):
    pass


def training_set(monkeypatch, command, *flags):
    """What a script gives to `Run`."""
    caught, (task, *words) = [], command.split()

    def run(accelerator, cfg, model, samples, *_):
        caught.append(samples)
        raise Caught

    monkeypatch.setattr(importlib.import_module(f"train_{task}"), "Run", run)
    with suppress(Caught):
        call(f"train_{task}", *words, *flags)
    return caught[0]


def first_batch(samples):
    shards = loader._Shards(samples, None, 0, 2, [[0, 1]], packs=False, parts=1)
    if isinstance(shard := shards[1], Exception):
        raise shard
    return shard.batches[0].data
