from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from common.sampling import BlockShuffle, Noise, sample_at
from training.validation import evenly_spaced


def epoch(number, size, seed=0, runs=BlockShuffle()):
    return [sample_at(number * size + i, size, seed, runs) for i in range(size)]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
@pytest.mark.parametrize(
    "runs", [BlockShuffle(), BlockShuffle(7), BlockShuffle(5, 6), BlockShuffle(64, 32)]
)
def test_an_epoch_has_every_sample_once(size, runs):
    assert sorted(epoch(3, size, runs=runs)) == list(range(size))


def test_epochs_and_seeds_have_their_own_orders():
    def neighbours(order):
        return set(pairwise(order))

    first = neighbours(epoch(0, 200))
    assert len(first & neighbours(epoch(1, 200))) < 10
    assert len(first & neighbours(epoch(0, 200, seed=1))) < 10
    assert len(first & neighbours(range(200))) < 10


def test_every_sample_is_as_likely_to_come_first():
    counts = Counter(sample_at(5 * number, 5, 0) for number in range(2000))
    assert all(340 < counts[index] < 460 for index in range(5))


def test_the_order_needs_no_table_of_the_samples():
    size = 10**15
    assert len({sample_at(10**17 + i, size, 0) for i in range(100)}) == 100


def test_neighbours_can_stay_together():
    order = epoch(0, 100, runs=BlockShuffle(8))
    assert all((b - a) % 100 == 1 for i, (a, b) in enumerate(pairwise(order), 1) if i % 8)
    assert order != sorted(order)


def test_lanes_take_turns_and_each_reads_in_runs():
    order = epoch(0, 1000, runs=BlockShuffle(20, 8))
    for lane in range(8):
        assert sum((b - a) % 1000 != 1 for a, b in pairwise(order[lane::8])) <= 125 // 20 + 1
    assert min(np.diff(sorted(order[:8]))) > 1


def test_noise_belongs_to_the_sample_and_leaves_the_global_generator_alone():
    cpu, state = torch.device("cpu"), torch.get_rng_state()
    both, second = Noise([(1,), (2,)], cpu), Noise([(2,)], cpu)
    draws = [both((2, 50)), both((6, 50))]
    assert torch.equal(draws[0][1:], second((1, 50)))
    assert torch.equal(draws[1][3:], second((3, 50)))
    assert not torch.equal(*draws[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_evenly_spaced_subsets():
    assert evenly_spaced(100, 4) == [12, 37, 62, 87]
    assert evenly_spaced(3, 0) == evenly_spaced(3, 9) == [0, 1, 2]
