"""The segmentation and disentanglement metrics of the slot models."""

import numpy as np
import pytest
import torch

from common.sampling import keyed_rng
from evaluation.object_metrics import (
    dci,
    foreground_ari,
    matched_miou,
    original_miou,
    overlap_table,
)


def test_the_scores_are_defined_for_one_object_and_for_a_hidden_one():
    true, split = torch.tensor([[[0, 0, 1, 1]]]), torch.tensor([[[0, 0, 1, 2]]])
    whole = overlap_table(true, 1 - true, labels=3, slots=3)  # object 2 is hidden
    assert [rule(whole) for rule in (foreground_ari, matched_miou, original_miou)] == [1, 1, 1]
    assert foreground_ari(overlap_table(true, split, 2, 3)) == 0
    merged = overlap_table(true, 0 * true, 2, 1)
    assert (matched_miou(merged), original_miou(merged)) == (0.25, pytest.approx(0.5))


@pytest.mark.parametrize("regressor", ["lasso", "forest"])
def test_dci_tells_separate_factors_from_mixed_ones(regressor):
    factors = keyed_rng(0).uniform(size=(600, 4))
    apart = dci(factors[:, ::-1], np.c_[factors, np.ones(600)], regressor)
    mixed = dci(factors @ (np.eye(4) - 0.5), factors, regressor)
    assert min(apart["disentanglement"], apart["completeness"]) > 0.98
    assert apart["informativeness"] < 0.05
    assert max(mixed["disentanglement"], mixed["completeness"]) < 0.05
    assert dci(factors[:20], factors[:20], regressor) == {}
