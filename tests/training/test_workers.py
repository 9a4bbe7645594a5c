"""Loader workers: spawned ones for every reader, how they share the work, and when they fail."""

import multiprocessing
import pickle
import sys
import time
from collections import Counter, defaultdict
from functools import partial
from multiprocessing.connection import wait

import joblib
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, get_worker_info

from data.pairs.base import PairDataset
from tests.support.readers import CASES, first_batch, hr_array, training_set, write_case
from tests.support.running import call, options, weights
from training import BlockShuffle, Options, lanes_per_worker, loader, set_up
from training.loader import load_steps
from training.start import workers_for


def first_batch_pickled(samples):
    return pickle.dumps(first_batch(pickle.loads(samples)))


@pytest.fixture(scope="module")
def spawned():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool


@pytest.mark.xdist_group("spawned")
@pytest.mark.parametrize("case", CASES)
def test_a_dataset_pickles_small_and_gives_the_same_in_a_spawned_process(
    case, spawned, tmp_path, monkeypatch
):
    samples = training_set(monkeypatch, *write_case(case, tmp_path), "--out", tmp_path / "run")
    expected = first_batch(samples)  # which opens files and fills caches
    pickled = pickle.dumps(samples)
    assert len(pickled) < 50_000
    found = pickle.loads(spawned.apply(first_batch_pickled, [pickled]))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_run_with_such_workers_is_that_without(method, tmp_path, monkeypatch):
    hr_array("h5", tmp_path, 10)
    flags = ("--data", tmp_path / "clips.h5", "--steps", 3, "--out")
    call("train_superres", *flags, tmp_path / "none")
    monkeypatch.setattr(loader, "DataLoader", partial(DataLoader, multiprocessing_context=method))
    call("train_superres", *flags, tmp_path / "workers", "--workers", 1)
    assert "workers failed" not in (tmp_path / "workers/train.log").read_text()
    assert weights(tmp_path / "workers") == weights(tmp_path / "none")


class Numbers:
    runs = BlockShuffle(length=48, lanes=32)

    def __len__(self):
        return 32 * 48

    def sample(self, index, rng):
        worker = get_worker_info()
        return {
            "index": index,
            "noise": rng.random(),
            "name": str(index),
            "by": worker.id if worker else 0,
        }


def read(samples, steps=8, **chosen):
    cfg = Options(batch_size=8, **chosen)
    steps = load_steps(Accelerator(cpu=True), cfg, samples, range(1, steps + 1), steps)
    return [batch for step in steps for batch in step.micro_batches]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("workers", "grad_accum", "used"), [(3, 1, 3), (4, 1, 4), (8, 2, 8), (7, 1, 6)]
)
def test_each_lane_stays_with_one_worker_and_the_batches_are_the_same(workers, grad_accum, used):
    chosen = {"workers": workers, "grad_accum": grad_accum}
    batches, readers = read(Numbers(), **chosen), defaultdict(set)
    for position, worker in enumerate(torch.cat([x.data.pop("by") for x in batches]).tolist()):
        readers[position % 32].add(worker)
    assert all(len(each) == 1 for each in readers.values())
    load = Counter(each.pop() for each in readers.values())
    assert len(load) == used
    assert max(load.values()) == lanes_per_worker(Numbers.runs, Options(batch_size=8, **chosen), 1)

    for batch, plain in zip(batches, read(Numbers(), grad_accum=grad_accum), strict=True):
        assert batch.data.pop("name") == plain.data.pop("name") and batch.indices == plain.indices
        torch.testing.assert_close(batch.data, {k: plain.data[k] for k in batch.data})
        assert torch.equal(
            batch.noise((len(batch.indices), 3)), plain.noise((len(batch.indices), 3))
        )


class Ragged:
    def __len__(self):
        return 100

    def sample(self, index, rng):
        return (
            torch.from_numpy(rng.random((index, 2))),
            torch.tensor(index),
            torch.eye(3).T[1:],
            None,
        )

    def collate(self, samples):
        return samples


def test_a_list_of_samples_leaves_a_worker_in_one_buffer_for_each_dtype():
    class Many(Ragged):
        def collate(self, samples):
            return samples * 2

    (packed,), (plain,) = read(Many(), 1, workers=1), read(Many(), 1)
    torch.testing.assert_close(packed.data, plain.data, rtol=0, atol=0)
    assert len({row[0].untyped_storage().data_ptr() for row in packed.data}) == 1
    loss = (torch.ones(1, requires_grad=True) * packed.data[0][0]).sum()
    packed.data[1][0].mul_(2)
    loss.backward()  # the other sample's change does not count as one of this


class FailsInWorkers(Numbers):
    def sample(self, index, rng):
        self.count = getattr(self, "count", 0) + 1
        if get_worker_info() and self.count > 20:
            raise RuntimeError("unable to allocate shared memory")
        return index


def test_if_the_workers_fail_the_run_goes_on_without_and_says_so_once(caplog):
    found, expected = read(FailsInWorkers(), workers=1), read(FailsInWorkers())
    assert [x.data.tolist() for x in found] == [x.data.tolist() for x in expected]
    (message,) = caplog.messages
    assert "unable to allocate shared memory" in message and "--shm-size" in message


@pytest.mark.parametrize("deaths", [1, 99])
def test_killed_workers_start_again_and_interrupt_no_step(deaths, caplog):
    cfg, found = Options(batch_size=8, workers=2), []
    others = {*multiprocessing.active_children()}
    for step in load_steps(Accelerator(cpu=True), cfg, Numbers(), range(1, 9), 8):
        found.append(step.micro_batches[0].data["noise"])
        for worker in [*{*multiprocessing.active_children()} - others][: step.number <= deaths]:
            worker.kill()
            wait([worker.sentinel])  # torch would raise here, in the middle of the step
            time.sleep(0.05)
    assert torch.equal(torch.cat(found), torch.cat([x.data["noise"] for x in read(Numbers())]))
    assert "the workers start again" in caplog.messages[0]
    assert ("as with --workers 0" in caplog.text) == (deaths > 1)


def test_a_fault_of_the_dataset_is_not_blamed_on_the_workers(caplog):
    class Broken(Numbers):
        def sample(self, index, rng):
            return 1 / 0

    with pytest.raises(ZeroDivisionError):
        read(Broken(), workers=1)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("method", "guard", "ours", "given", "workers"),
    [
        *[("fork", False, False, False, 7), ("spawn", True, True, False, 7)],
        *[("spawn", False, True, False, 0), ("spawn", True, False, False, 0)],
        ("fork", True, True, True, 0),
    ],
)
def test_an_accelerator_gets_workers_by_default_where_that_is_safe(
    method, guard, ours, given, workers, monkeypatch, tmp_path
):
    (script := tmp_path / "mine.py").write_text(
        'if __name__ == "__main__":\n    ' * guard + "main()"
    )
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    accelerator, cfg = Accelerator(cpu=True), options("train_vae", *["--workers", 0] * given)
    monkeypatch.setattr(Accelerator, "device", torch.device("mps"))
    set_up(accelerator, cfg)
    assert workers_for(accelerator, cfg, PairDataset([]) if ours else Numbers()) == workers


def test_the_workers_that_a_run_recorded_are_no_choice_of_the_users(tmp_path):
    call("train_views", "--out", tmp_path, "--stop-at", 1)
    assert "workers" not in options("train_views", "--config", tmp_path / "config.yaml").given
    (own := tmp_path / "samples" / "own.yaml").parent.mkdir(exist_ok=True)
    own.write_text("workers: 0")
    assert "workers" in options("train_views", "--config", own).given
