"""Trains each tiny preset on some data and on ten times as much, for every reader.

    python -m tests.scaling [--only COLMAP TFRecords ...]

Start-up is the time from the script's `main` to the end of its first step, so without the imports:
first with an empty cache, then in a new run folder with the cache as that left it.
"""

import gzip
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import tyro

from data.pairs.base import to_record
from data.pairs.hdf5 import write_pairs
from data.pairs.synthetic import SyntheticPairs
from tests.support import media, posed, rasters, scenes
from tests.support.running import ROOT, call
from training.logs import peak_memory
from training.run import Run

STEPS = 12
SMALL, LARGE = (32, 32), (96, 96)
IMPORTS = ["av", "cv2", "datasets", "h5py", "rasterio", "torch._dynamo", "torch.utils.tensorboard"]


def videos(folder, count, frames=30, size=SMALL):
    first = media.save_video(
        folder / "0.mp4", media.drifting(frames, size), codec_options={"g": "50"}
    )
    for number in range(1, count):
        (folder / f"{number}.mp4").write_bytes(first.read_bytes())


def frame_folders(folder, count, size=SMALL):
    for number in range(count):
        media.save_frames(folder / str(number), media.drifting(20, size, number))


def clip_array(folder, count):
    np.save(folder / "clips.npy", np.stack([media.drifting(20, seed=n) for n in range(count)]))


def on_hub(folder, column_type, **columns):
    import datasets

    table = datasets.Dataset.from_dict(columns)
    for name in columns if column_type else ():
        table = table.cast_column(name, column_type(datasets))
    table.to_parquet(folder / "train.parquet")
    return f"hf:{folder}"


def picture(pixels):
    return {"bytes": posed.encoded(pixels), "path": None}


def hub_clips(folder, count):
    clip = [*map(picture, media.drifting(20))]
    return on_hub(folder, lambda d: d.List(d.Image()), frames=[clip] * count)


def pairs(count):
    return map(SyntheticPairs("scaling", count, 256).pair, range(count))


def hub_pairs(folder, count):
    rows = [*map(to_record, pairs(count))]
    return on_hub(folder, None, **{key: [row[key].tolist() for row in rows] for key in rows[0]})


def each(write):
    def all_of_them(folder, count):
        for number in range(count):
            write(folder / f"scene{number}", number)

    return all_of_them


def one_raster(folder, megapixels):
    rasters.folders(folder, 1, height=1000, width=1000 * megapixels)


def png_tiles(folder, count):
    for number in range(count):
        classes = rasters.classes(number, 64)
        posed.write(folder / f"images/{number}.png", posed.encoded(rasters.COLOURS[classes]))
        posed.write(folder / f"masks/{number}.png", posed.encoded(classes))


def hub_tiles(folder, count):
    classes = rasters.classes(0, 64)
    image, label = picture(rasters.COLOURS[classes]), picture(classes)
    return on_hub(folder, lambda d: d.Image(), image=[image] * count, label=[label] * count)


def rooms(write):
    return lambda folder, count: write(folder, posed.rooms(min(count, 100)) * max(1, count // 100))


def scene_batches(folder, some):
    content = gzip.compress(
        posed.saved([(np.array(s.images), s.cameras.copy()) for s in some[:50]])
    )
    for number in range(len(some) // 50):
        posed.write(folder / f"1-of-1-{number:02d}.pt.gz", content)


def clevr(folder, count):
    for split, share in [("train", count), ("test", count // 10)]:
        posed.clevr_lists(folder, posed.rooms(10) * (share // 10), split)


def pictures(folder, count):
    media.save_frames(folder, media.drifting(100).repeat(count // 100, axis=0))


# The script, what writes the data, the smaller amount, and of what.
READERS = {
    "videos": ("vae", videos, 200, "files"),
    "one video": ("vae", lambda f, n: videos(f, 1, n), 3000, "frames"),
    "frame folders": ("vae", frame_folders, 100, "folders"),
    "clip array": ("vae", clip_array, 500, "clips"),
    "MNIST": (
        "vae",
        lambda f, n: [
            media.save_idx(f / f"{x}-images-idx3-ubyte", np.ones((n, 28, 28), np.uint8))
            for x in ("train", "t10k")
        ],
        6000,
        "digits",
    ),
    "hf: clips": ("vae", hub_clips, 100, "rows"),
    "videos, HR": ("superres", lambda f, n: videos(f, n, size=LARGE), 200, "files"),
    "one video, HR": ("superres", lambda f, n: videos(f, 1, n, LARGE), 3000, "frames"),
    "frame folders, HR": ("superres", lambda f, n: frame_folders(f, n, LARGE), 50, "folders"),
    "COLMAP": ("matching", each(lambda f, n: scenes.colmap_scene(f, 4, seed=n)), 5, "scenes"),
    "OANet raw": (
        "matching",
        each(lambda f, _: scenes.raw_scene(f / "train", np.full((4, 4), 500))),
        5,
        "scenes",
    ),
    "OANet HDF5": ("matching", lambda f, n: write_pairs(f / "a.hdf5", pairs(n)), 500, "pairs"),
    "hf: pairs": ("matching", hub_pairs, 200, "rows"),
    "GeoTIFF tiles": ("segment", lambda f, n: rasters.folders(f, n, height=64), 200, "scenes"),
    "PNG tiles": ("segment", png_tiles, 200, "scenes"),
    "one GeoTIFF": ("segment", one_raster, 4, "megapixels"),
    "hf: tiles": ("segment", hub_tiles, 100, "rows"),
    "TFRecords": ("views", rooms(posed.tfrecords), 1000, "scenes"),
    "scene files": ("views", rooms(posed.scene_files), 500, "scenes"),
    "scene batches": ("views", rooms(scene_batches), 1000, "scenes"),
    "scene HDF5": ("views", rooms(posed.hdf5), 1000, "scenes"),
    "scene archives": ("views", rooms(posed.archives), 500, "scenes"),
    "NeRF": ("views", rooms(posed.nerf_folders), 300, "scenes"),
    "hf: scenes": ("views", rooms(posed.hub), 500, "rows"),
    "CLEVR": ("objects", clevr, 500, "scenes"),
    "images": ("objects --arch iodine", pictures, 1000, "files"),
}


def start(script, data, folder, run):
    """In a process of its own: seconds of start-up, peak MiB, and milliseconds a step."""
    os.environ.update(VISIONLOOPS_CACHE=f"{folder}/cache")
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    ends, record = [], Run.record
    Run.record = lambda *step: record(*step) or ends.append(time.perf_counter())
    flags = ["--steps", 1000, "--stop-at", STEPS, "--log-every", 0, "--eval-every", 0]
    began = time.perf_counter()
    call(
        *f"train_{script}".split(), *flags, "--save-every", 0, "--data", data, "--out", folder / run
    )
    step = np.diff(ends[1:]).mean()
    return ends[0] - began, peak_memory(torch.device("cpu")) / 2**20, 1000 * step


def measure(script, write, amount, context):
    with tempfile.TemporaryDirectory() as name:
        (data := Path(name, "data")).mkdir()
        spec = write(data, amount)
        data, starts = spec if isinstance(spec, str) else data, []
        for run in ("first", "second"):
            with ProcessPoolExecutor(1, context) as pool:
                starts.append(pool.submit(start, script, data, Path(name), run).result())
    return starts[0][0], *starts[1]


def main(only: tuple[str, ...] = tuple(READERS)):
    """Each cell has the figure for the smaller amount, and then for the larger."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*IMPORTS, *(path.stem for path in ROOT.glob("train_*.py"))])
    print("| reader | amount | first start, s | second start, s | peak MiB | ms a step |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in only:
        script, write, amount, unit = READERS[name]
        less, more = (measure(script, write, n, context) for n in (amount, 10 * amount))
        cells = (f"{a:.{n}f}, {b:.{n}f}" for a, b, n in zip(less, more, (1, 2, 0, 1), strict=True))
        print(f"| {name} | {amount:,} {unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(ACCELERATE_USE_CPU="1", HF_HUB_OFFLINE="1", HF_HOME=scratch)
        os.environ["VISIONLOOPS_CACHE"] = scratch
        tyro.cli(main)
