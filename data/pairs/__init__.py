"""Pairs of views with their matches and relative pose. Start at `PairData` in dataset.py."""

from common.epipolar import essential_from_pose, virtual_matches
from data.pairs.base import Pair, stack_pairs
from data.pairs.dataset import Augmentation, PairData, TrainingPairs, example_inputs
from data.pairs.pairing import PairSelection
from data.pairs.sift import SiftConfig
from data.pairs.synthetic import Generator

__all__ = [
    "Augmentation",
    "Generator",
    "Pair",
    "PairData",
    "PairSelection",
    "SiftConfig",
    "TrainingPairs",
    "essential_from_pose",
    "example_inputs",
    "stack_pairs",
    "virtual_matches",
]
