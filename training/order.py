"""The order of the samples, as a function that costs the same at any step and any size."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

from common.batch import Runs
from common.randomness import keyed_seed

_ROUNDS = 6


def sample_at(position: int, size: int, seed: int, runs: Runs = Runs()) -> int:
    """The sample at a position in a run's endless stream of shuffled epochs.

    Each epoch holds every sample once. It is shuffled as whole runs of neighbours, and then cut
    into as many lanes as are read side by side.
    """
    epoch, offset = divmod(position, size)
    shift, rounds = _hashes(seed, epoch)
    turn, lane = divmod(offset, runs.lanes)
    offset = lane * (size // runs.lanes) + min(lane, size % runs.lanes) + turn
    run, within = divmod(offset, runs.length)
    if run < size // runs.length:  # a shorter run is left over, and comes last
        offset = _shuffled(run, size // runs.length, rounds) * runs.length + within
    # Turning the whole order gives the runs other ends in each epoch.
    return (offset + shift) % size


@lru_cache(2)
def _hashes(seed: int, epoch: int) -> tuple[int, list[Callable[[int], int]]]:
    """An epoch's shift and rounds. A round keeps its results: about the root of the size."""
    rounds = (partial(keyed_seed, "order", seed, epoch, turn) for turn in range(_ROUNDS))
    return keyed_seed("turn", seed, epoch), [*map(cache, rounds)]


def _shuffled(index: int, size: int, rounds: list[Callable[[int], int]]) -> int:
    """Where a keyed permutation of `range(size)` sends `index`, without building the permutation.

    A Feistel network permutes the next power of four; results outside the range are fed in again.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for hashed in rounds:
            left, right = right, left ^ (hashed(right) & mask)
        index = left << half | right
        if index < size:
            return index
