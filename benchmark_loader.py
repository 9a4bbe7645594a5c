"""Times the super-resolution loader on compressed videos and on the same frames as PNG folders.

python benchmark_loader.py my_videos/
"""

import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import tyro
from tyro.conf import Positional

from common.errors import UserError, exit_on_user_error
from common.flags import PositiveInt, check_bounds
from common.logging import print_messages, progress_bar
from common.panels import to_image
from common.sampling import BlockShuffle, keyed_rng, sample_at
from data.video.discover import sources_at
from data.video.sources import WindowSpec, skip_damaged
from data.video.windows import WindowData


@dataclass
class Options:
    """Compare videos with PNG folders: windows a second on one core, and bytes on the disk."""

    videos: Positional[Path]
    """A folder of videos that has no train and val subfolders."""
    windows: PositiveInt = 3000
    """Number of windows to read with a block shuffle. A tenth as many are read fully shuffled."""
    frames: PositiveInt = 3
    crop: PositiveInt = 64
    run_length: PositiveInt = 48
    lanes: PositiveInt = 32
    """Number of blocks that are read side by side: --interleave times --batch-size."""


def windows_a_second(folder: Path, runs: BlockShuffle, count: int, options: Options) -> float:
    """Windows a second over a training run's first `count`. Indexing is not timed."""
    cut = WindowSpec(options.frames, crop=(options.crop, options.crop))
    windows = WindowData(str(folder), str(folder), cut, runs, runs.lanes + 1).train
    start = time.perf_counter()
    for position in range(count):
        windows.sample(sample_at(position, len(windows), 0, runs), keyed_rng(position))
    return count / (time.perf_counter() - start)


def main(options: Options) -> None:
    """Write the PNG files to a temporary folder, time both forms, and print a table."""
    check_bounds(options)
    print_messages()
    torch.set_num_threads(1)
    sources = sources_at(options.videos)
    files = [Path(source.name) for source in sources]
    if not files or not all(file.is_file() for file in files):
        raise UserError(f"{options.videos} should hold video files, and no other clips.")

    with TemporaryDirectory() as temporary:
        pngs = Path(temporary)
        for number, source in enumerate(progress_bar(sources, "writing PNG files", len(sources))):
            (pngs / str(number)).mkdir()
            for index, frame in enumerate(skip_damaged(source.frames())):
                to_image(frame).save(pngs / str(number) / f"{index}.png")

        print("| stored as | MB | windows a second, in runs | fully shuffled |")
        print("| --- | --- | --- | --- |")
        forms = [("videos", options.videos, files), ("PNG", pngs, pngs.rglob("*.png"))]
        for name, folder, stored in forms:
            size = sum(file.stat().st_size for file in stored) / 1e6
            runs = BlockShuffle(options.run_length, options.lanes)
            in_runs = windows_a_second(folder, runs, options.windows, options)
            shuffled = windows_a_second(folder, BlockShuffle(), -(-options.windows // 10), options)
            print(f"| {name} | {size:,.1f} | {in_runs:,.0f} | {shuffled:,.0f} |")


if __name__ == "__main__":
    with exit_on_user_error():
        main(tyro.cli(Options))
