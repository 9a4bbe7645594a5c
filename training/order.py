"""The order of the samples, as a function that costs the same at any step and any size."""

from functools import lru_cache

from common.batch import Runs
from common.randomness import keyed_seed

_ROUNDS = 6
_hashed = lru_cache(2**15)(keyed_seed)  # an epoch of 16 million samples asks for fewer than that


def sample_at(position: int, size: int, seed: int, runs: Runs = Runs()) -> int:
    """The sample at a position in a run's endless stream of shuffled epochs.

    Each epoch holds every sample once. It is shuffled as whole runs of neighbours, and then cut
    into as many lanes as are read side by side.
    """
    epoch, offset = divmod(position, size)
    turn, lane = divmod(offset, runs.lanes)
    offset = lane * (size // runs.lanes) + min(lane, size % runs.lanes) + turn
    run, within = divmod(offset, runs.length)
    if run < size // runs.length:  # a shorter run is left over, and comes last
        offset = _shuffled(run, size // runs.length, (seed, epoch)) * runs.length + within
    # Turning the whole order gives the runs other ends in each epoch.
    return (offset + _hashed("turn", seed, epoch)) % size


def _shuffled(index: int, size: int, key: tuple[int, ...]) -> int:
    """Where a keyed permutation of `range(size)` sends `index`, without building the permutation.

    A Feistel network permutes the next power of four; results outside the range are fed in again.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_hashed("order", *key, turn, right) & mask)
        index = left << half | right
        if index < size:
            return index
