"""A held-out pair in a form that `predict.py` takes."""

from pathlib import Path

import numpy as np

from common.files import whole_or_absent
from data.colmap import reconstruction_around
from data.pairs import Pairs


def example_inputs(pairs: Pairs, run: Path) -> list[str | Path]:
    """Its photographs, if their cameras will be found; else its matches, left in `samples/`."""
    index = len(pairs) // 2
    if (views := pairs.views(index)) and reconstruction_around(views[0].path):
        return [view.path for view in views]
    pair, path = pairs.sample(index), run / "samples" / "matches.npz"
    if not path.exists():
        arrays = {"matches": pair.matches, "ratios": pair.ratios, "mutuals": pair.mutuals}
        with whole_or_absent(path) as staged:
            np.savez(
                staged, allow_pickle=False, **{k: x for k, x in arrays.items() if x is not None}
            )
    return [path, "--normalised"]
