"""The order of the samples, as a function that costs the same at any step and any size."""

from common.randomness import keyed_seed

_ROUNDS = 6


def sample_at(position: int, size: int, seed: int, together: int = 1) -> int:
    """The sample at a position in a run's endless stream of shuffled epochs.

    Each epoch holds every sample once. With `together` above 1, neighbouring samples stay in
    runs of that length, for readers that decode in order.
    """
    epoch, offset = divmod(position, size)
    run, within = divmod(offset, together)
    if run < size // together:  # a shorter run is left over, and comes last
        offset = _shuffled(run, size // together, (seed, epoch)) * together + within
    # Turning the whole order gives the runs other ends in each epoch.
    return (offset + keyed_seed("turn", seed, epoch)) % size


def _shuffled(index: int, size: int, key: tuple[int, ...]) -> int:
    """Where a keyed permutation of `range(size)` sends `index`, without building the permutation.

    A Feistel network permutes the next power of four; results outside the range are fed in again.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (keyed_seed("order", *key, turn, right) & mask)
        index = left << half | right
        if index < size:
            return index
