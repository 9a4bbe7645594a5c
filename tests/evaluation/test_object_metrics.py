"""The segmentation and disentanglement metrics of the slot models."""

import numpy as np
import pytest
import torch

from common.sampling import keyed_rng
from data.scenes.synthetic import RenderedScenes
from evaluation.colour_regions import colour_regions
from evaluation.object_metrics import (
    dci,
    foreground_ari,
    matched_miou,
    mean_best_overlap,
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


def test_best_overlap_counts_visible_objects_alone_and_lets_them_share_a_slot():
    true, predicted = torch.tensor([[[0, 0, 1, 1, 1, 3]]]), torch.tensor([[[0, 1, 2, 2, 2, 2]]])
    assert mean_best_overlap(overlap_table(true, predicted, 4, 3)) == (3 / 4 + 1 / 4) / 2


def test_colour_regions_part_objects_of_one_colour_but_not_the_background():
    image = torch.zeros(3, 5, 9)
    image[0, :, 2], image[0, 1:3, 6], image[2, 1:3, 7] = 1, 1, 1
    regions = colour_regions(image)
    assert torch.equal(regions == 0, image.sum(dim=0) == 0)
    assert sorted(regions.flatten().bincount().tolist()) == [2, 2, 5, 36]


def test_colour_regions_ignore_shading():
    scene = RenderedScenes("blocks", "val", 1, (24, 24)).scene(0)
    regions = colour_regions(torch.tensor(scene.images[0]).movedim(-1, 0) / 255)
    table = overlap_table(torch.tensor(scene.masks[:1]), regions[None], 4, int(regions.max()) + 1)
    assert matched_miou(table) == 1
