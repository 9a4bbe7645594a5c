"""What differs on accelerators, Macs and Windows, as far as a Linux CPU can show it."""

import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from scipy import stats
from torch.nn import functional as F

from benchmarks.kernels import count_step
from common import logging as our_logging
from common import sampling
from common.files import atomic_write
from common.private_apis import dispatch_mode_class
from common.sampling import Noise
from models.grid_layers import _average_windows
from models.superres.resampling import _sample_by_gather, warp
from training.logs import StepTimer

META = torch.device("meta")


def test_hashed_noise_is_split_mix_and_standard_normal():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423 - 2**64]
    assert sampling._split_mix(torch.tensor(1234567), torch.arange(1, 4)).tolist() == published
    noise = Noise([(0,), (1,)], torch.device("cpu"))
    rows = torch.cat([noise._hashed(100_001), noise._hashed(100_001)])
    assert min(stats.kstest(row, "norm").pvalue for row in rows) > 0.01
    both = torch.cat([rows[:, 1:], rows[:, :-1]])  # also each row against itself, one value later
    assert (both.corrcoef() - torch.eye(8)).abs().max() < 0.015


@pytest.mark.parametrize("size", [8, 2**20])
def test_the_kernels_for_noise_do_not_grow_with_the_batch(size):
    class Kernels(dispatch_mode_class()):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            counts[batch] += isinstance(result, torch.Tensor) and result.is_meta
            return result

    counts = Counter()
    for batch in (2, 64):
        with Kernels():
            Noise([(row,) for row in range(batch)], META)((batch, size))
    assert 0 < counts[2] == counts[64]


def test_sganet_launches_fewer_kernels_and_moves_fewer_bytes_than_its_original():
    step = count_step("sganet")
    assert 1000 < step.kernels.total() < 1681
    assert 50e9 < step.bytes.total() < 92e9


def test_the_warp_by_gathering_is_grid_samples():
    x = torch.rand(2, 3, 9, 7, dtype=torch.float64, requires_grad=True)
    flow = (4 * torch.randn(2, 2, 9, 7, dtype=torch.float64)).requires_grad_()
    rows, columns = flow[:, 1] + torch.arange(9)[:, None], flow[:, 0] + torch.arange(7)
    results = _sample_by_gather(x, rows, columns), warp(x, flow)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [x, flow]) for y in results))


@pytest.mark.parametrize("size", [(4, 2), (3, 5), (12, 7)])
def test_averaging_windows_is_adaptive_pooling(size):
    x = torch.rand(2, 8, 6, 3)
    expected = F.adaptive_avg_pool2d(x.movedim(-1, 1), size).movedim(1, -1)
    torch.testing.assert_close(_average_windows(x, size), expected)


def test_a_wait_for_data_counts_only_while_the_gpu_is_idle(monkeypatch):
    clock = iter([0, 0, 5, 6])  # the host waits 5 s for a batch, and launches its step in 1 s
    idle = SimpleNamespace(elapsed_time=lambda _: 2000)
    monkeypatch.setattr("training.logs.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(StepTimer, "_event", lambda _: idle)
    timer = StepTimer(SimpleNamespace(device=torch.device("cuda")), 4)
    for mark in (timer.restart, timer.loaded, timer.computed, timer.caught_up):
        mark()
    assert str(timer).startswith("6 s: 66.7% in steps; 33.3% waiting for data")


def test_a_folder_replaces_an_empty_one_where_the_system_would_refuse(tmp_path, monkeypatch):
    def as_on_windows(source, target, replace=os.replace):
        if Path(target).is_dir():
            raise PermissionError("Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    (out := tmp_path / "out").mkdir()
    with atomic_write(out) as staged:
        staged.mkdir()
        (staged / "a").touch()
    assert os.listdir(out) == ["a"]


def test_a_printed_command_is_quoted_for_the_systems_shell(monkeypatch):
    words = [r"runs\a-1", r"C:\my files\it's.mp4", "a&b", "x y\\"]
    assert our_logging.shell_command(words[1:3]) == """'C:\\my files\\it'"'"'s.mp4' 'a&b'"""
    monkeypatch.setattr(our_logging, "sys", SimpleNamespace(platform="win32"))
    assert our_logging.shell_command(words) == r'''runs\a-1 "C:\my files\it's.mp4" "a&b" "x y\\"'''


def test_land_cover_from_the_hub_makes_no_link(tmp_path, monkeypatch):
    import datasets

    from data.land.hub import find_in_hub
    from tests.scaling import png_tiles

    png_tiles(tmp_path, 2)
    files = {x: sorted(map(str, tmp_path.glob(f"{x}s/*"))) for x in ("image", "mask")}
    table = datasets.Dataset.from_dict(files).cast(
        datasets.Features(dict.fromkeys(files, datasets.Image()))
    )
    monkeypatch.setattr("data.land.hub.named_splits", lambda _: {"train": table})
    monkeypatch.delattr(os, "symlink")  # Windows allows it only to administrators
    for _ in range(2):  # then from the cache
        tiles = find_in_hub("hf:tiles", ()).scenes
        assert [str(tile.files["labels"][0]) for tile in tiles] == files["mask"]
