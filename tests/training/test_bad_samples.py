"""A bad sample is named, counted and replaced. Data that fails as a whole stops a saved run."""

import errno
import re
import shutil

import h5py
import numpy as np
import pytest
import torch
from accelerate import Accelerator

from common.errors import UserError
from data.land.crops import Crops
from data.pairs.hdf5 import write_pairs
from data.scenes.base import first_readable
from tests import scaling
from tests.support import posed, rasters
from tests.support.forks import fork
from tests.support.readers import SMALL_CASES, training_set, write_case
from tests.support.running import call, outcome, series
from training import Options, Run, as_seeded
from training.loader import _Shards, load_steps
from training.samples import BadSample, BadSampleLimit, example_sample, read_batch


def bad_pairs(folder):
    write_pairs(folder / "a.h5", scaling.pairs(18))
    with h5py.File(folder / "a.h5", "r+") as file:
        for number in (0, 5, 17):  # the first, and the one of the panel and the example
            file[f"ts/{number}"][...] = 0
    return "train_matching", r"a\.h5 pair 5: ts is"


def bad_blocks(folder):
    layout = {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate"}
    for number in range(3):
        labels = rasters.classes(number, 48, 1056)  # wider than what is read at the start
        rasters.write(folder / f"masks/{number}.tif", labels)
        path = rasters.write(folder / f"images/{number}.tif", rasters.looks(labels), **layout)
        with rasters.gdal_env() as rasterio, rasterio.open(path) as file:
            tags = (f"BLOCK_OFFSET_{column}_1" for column in range(0, 32, 6))
            offsets = [int(file.get_tag_item(tag, "TIFF", bidx=1)) for tag in tags]
        with path.open("r+b") as file:
            for offset in offsets if number else ():
                file.seek(offset)
                file.write(b"\xff" * 20)
    return "train_segment", r"cannot read .*images.1\.tif"


def bad_scenes(folder):
    posed.archives(folder, posed.rooms(10) * 27)  # too many to be checked at the start
    for path in sorted(folder.iterdir())[::9]:
        path.write_bytes(b"cut")
    return "train_views", r"cannot read .*\.npz"


COUNT = "train/bad_samples"
DAMAGED = [bad_pairs, bad_blocks, bad_scenes]
RUN = ("--steps", 8, "--batch-size", 4, "--log-every", 1, "--val-samples", 0, "--eval-every", 4)


@pytest.mark.parametrize("write", DAMAGED)
def test_bad_samples_are_named_and_counted_and_a_resume_is_exact(write, tmp_path):
    (data := tmp_path / "data").mkdir()
    script, named = write(data)
    flags = (*RUN, "--data", data, "--out")
    call(script, *flags, tmp_path / "whole")
    call(script, *flags, tmp_path / "resumed", "--stop-at", 3, "--workers", 1)
    call(script, *flags, tmp_path / "resumed")
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    log, count = (tmp_path / "whole/train.log").read_text(), series(tmp_path / "whole", COUNT)[-1]
    assert re.search(f"{named}.* Another sample takes its place", log)
    assert f"replaced {count} bad sample" in log and "try next" in log


@pytest.mark.slow
@pytest.mark.parametrize("write", DAMAGED)
def test_two_processes_replace_the_same_samples(write, tmp_path):
    (data := tmp_path / "data").mkdir()
    script, _ = write(data)
    flags, runs = (*RUN, "--data", data, "--out"), (tmp_path / "one", tmp_path / "two")
    call(script, *flags, runs[0])
    fork(script, *flags, runs[1], processes=2)
    for key in (COUNT, "val/count"):
        assert series(runs[0], key) == series(runs[1], key) != []
    if script != "train_matching":  # in which rounding prunes other matches
        one, two = (series(run, "train/loss")[:5] for run in runs)
        assert two == pytest.approx(one, rel=1e-2)
    named = [{*re.findall("warning: .*", (run / "train.log").read_text())} for run in runs]
    assert named[0] == named[1]


class Numbers(torch.utils.data.Dataset):
    def __init__(self, is_bad):
        self.is_bad = is_bad

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if self.is_bad(index):
            raise UserError(f"number {index} is bad.")
        return torch.tensor([index / 200])


def test_a_replacement_depends_only_on_its_place_in_the_global_batch():
    def read(positions):
        shards = _Shards(as_seeded(Numbers(lambda x: x % 2)), None, 0, 8, positions, False, 1)
        return [index for batch in shards[3].batches for index in batch.indices]

    whole = read([[*range(8)]])
    assert whole == read([[0, 1], [2, 3]]) + read([[4, 5, 6, 7]])
    assert not any(index % 2 for index in whole)


def train(folder, dataset, **options):
    accelerator, net = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    cfg = Mine(steps=20, batch_size=10, out=folder, log_with=("none",), **options)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
    with Run(accelerator, cfg, net, dataset) as run:
        for step in run.steps():
            accelerator.backward(loss := model(step.micro_batches[0].data).mean())
            optimizer.step()
            run.record({"loss": loss})


class Mine(Options):
    task = "mine"


def test_a_run_saves_and_stops_only_if_many_samples_are_bad(tmp_path):
    train(tmp_path / "few", Numbers(lambda index: index % 10 == 0))
    assert series(tmp_path / "few", COUNT) == [20]
    half = Numbers(lambda index: index % 2)
    with pytest.raises(
        UserError, match=r"of the last \d+ samples.*max-bad-fraction.*saved at step"
    ):
        train(tmp_path / "many", half)
    assert [*tmp_path.glob("many/checkpoints/step-*")]
    train(tmp_path / "many", half, max_bad_fraction=1.0)
    assert series(tmp_path / "many", COUNT) == [100]
    with pytest.raises(UserError, match="100 samples in a row cannot be read"):
        train(tmp_path / "all", Numbers(lambda index: True), max_bad_fraction=1.0)


@pytest.mark.parametrize("during", ["training", "evaluation"])
def test_a_failing_disk_replaces_no_sample_and_costs_no_step(during, tmp_path, monkeypatch):
    flags = (*RUN, "--data", rasters.folders(tmp_path / "data"), "--save-every", 0, "--out")
    call("train_segment", *flags, tmp_path / "whole")
    read, record, steps = Crops.read_box, Run.record, []

    def failing(*arguments):
        if len(steps) == (4 if during == "evaluation" else 3):
            raise UserError("cannot read a tile.") from OSError(errno.EIO, "Input/output error")
        return read(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="Check the disk") as caught:
        patch.setattr(Crops, "read_box", failing)
        patch.setattr(Run, "record", lambda *x: steps.append(record(*x)))
        call("train_segment", *flags, tmp_path / "run")
    assert str(caught.value).endswith(f"The run is saved at step {len(steps)}.")
    call("train_segment", *flags, tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 4])  # the second is in an evaluation
def test_all_processes_save_if_the_disk_of_one_fails(step, tmp_path):
    flags = (*RUN, "--data", rasters.folders(tmp_path / "data"), "--out", tmp_path / "run")
    flags += ("--save-every", 0, "--val-stride", 8)
    fault = f"disk_fails_after {step}"
    output = fork("train_segment", *flags, processes=2, succeeds=False, FAULT=fault)
    assert output.count(f"The run is saved at step {step}.") == 1 and "Traceback" not in output
    assert f"resuming after step {step}" in fork("train_segment", *flags, processes=2)


@pytest.mark.parametrize("case", SMALL_CASES)
@pytest.mark.usefixtures("few_landscapes")
def test_a_cache_that_is_purged_under_a_run_changes_no_sample(case, tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONLOOPS_CACHE", str(cache := tmp_path / "cache"))
    command = (*write_case(case, tmp_path), "--out", tmp_path / "run")

    def read(samples):
        steps = load_steps(Accelerator(cpu=True), Options(batch_size=2), samples, range(1, 4), 3)
        return [(step.micro_batches[0].data, step.bad_samples) for step in steps]

    expected, samples = (
        read(training_set(monkeypatch, *command)),
        training_set(monkeypatch, *command),
    )
    shutil.rmtree(cache, ignore_errors=True)
    try:
        torch.testing.assert_close(read(samples), expected, rtol=0, atol=0)
    except UserError as error:
        assert "deleted from the cache. The same command makes it again" in str(error)


def test_reading_a_batch_without_replacements_still_raises():
    class Bad:
        def sample(self, index, rng):
            raise UserError("it is bad.")

    with pytest.raises(UserError, match="it is bad"):
        read_batch(Bad(), [0], [(0,)])


def test_an_export_leaves_bad_pairs_out(tmp_path, capsys):
    bad_pairs(tmp_path)
    call("train_matching", "--data", tmp_path / "a.h5", "--export", tmp_path / "out")
    assert "skipped 2 pairs" in capsys.readouterr().err
    with h5py.File(tmp_path / "out/pairs-train.hdf5") as file:
        assert len(file["xs"]) == 14


def test_bad_luck_at_the_start_stops_no_run_that_is_under_the_limit():
    for seed in range(100):
        rng, limit = np.random.default_rng(seed), BadSampleLimit(64, 0.25)
        for _ in range(8):
            limit.check([BadSample(n, ["bad."]) for n in rng.choice(9999, rng.binomial(64, 0.2))])
    with pytest.raises(UserError, match="max-bad-fraction"):
        for _ in range(16):
            limit.check([BadSample(n, ["bad."]) for n in range(18)])


def test_a_long_stretch_of_bad_scenes_is_jumped_over():
    def read(index):
        if 500 <= index < 800:
            raise UserError(f"scene {index} is bad.")
        return index

    assert first_readable(range(9000), 790, read) == 800
    assert not 500 <= first_readable(range(9000), 500, read) < 800


def test_the_example_for_a_prediction_is_a_sample_that_can_be_read():
    assert example_sample(Numbers(lambda index: index in (100, 101))).item() == pytest.approx(0.51)
