"""Pose estimation with and without the network, and the inputs that we add to the paper's."""

import json

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from data.pairs.base import stack_pairs
from data.pairs.synthetic import RealisticPairs
from evaluation.matching import PoseScorer
from models.matching import ExtendedConfig, SGANet, SGANetConfig
from models.matching.consistency import local_consistency
from models.matching.estimators import (
    SIFT_THRESHOLD,
    Pose,
    noise_threshold,
    refine_pose,
    sampson_distances,
    support,
)
from models.matching.pose import PoseRecovery, plain_rows, pose_errors
from models.matching.sganet import Estimate
from tests.support.scenes import TRUE_POSE, exact_matches

PAIRS = RealisticPairs("test", 40, 2000)
AUTO = ExtendedConfig(8, 1, 4, ratio="auto", mutual="auto", hartley=True, consistency=True)


def test_the_plain_matches_pass_both_tests_and_come_best_first():
    ratios, mutuals = torch.tensor([0.7, 0.9, 0.2, 0.1, np.nan]), torch.tensor([1.0, 1, 1, 0, 1])
    assert plain_rows(5, ratios, mutuals).tolist() == [2, 0, 4]
    assert plain_rows(5, None, mutuals).tolist() == [0, 1, 2, 4]
    assert plain_rows(5, ratios, None).tolist() == [3, 2, 0, 4]


def test_support_counts_a_keypoint_once_and_nothing_behind_the_cameras():
    matches = exact_matches(30)
    assert support(np.repeat(matches, 3, axis=0), TRUE_POSE) == pytest.approx(30)
    assert support(matches, Pose(TRUE_POSE.rotation, -TRUE_POSE.translation)) == 0


@pytest.mark.parametrize(("noise", "expected"), [(1e-4, SIFT_THRESHOLD), (6e-4, 1.5e-3)])
def test_refinement_uses_every_match_within_a_threshold_that_follows_the_noise(noise, expected):
    matches = exact_matches(500, noise=noise)
    turn = Rotation.from_rotvec([0.001, 0, 0]).as_matrix()
    pose = refine_pose(matches, Pose(turn @ TRUE_POSE.rotation, TRUE_POSE.translation))
    assert np.median(sampson_distances(matches, pose)) < 0.75 * noise
    assert noise_threshold(matches, pose) == pytest.approx(expected, rel=0.15)


def test_the_plain_pose_wins_when_the_network_keeps_only_outliers():
    pair = PAIRS.pair(0)
    wrong = Estimate(torch.eye(3), pair.distances, torch.where(pair.distances > 0.01, 1, -np.inf))
    alone, competing = (
        PoseScorer(None, None, PoseRecovery(compete=x), 1e-4).judge(pair, wrong)
        for x in (False, True)
    )
    assert alone["error_ransac"] > 10
    assert competing["error_ransac"] == competing["baseline_error"] < 3


def test_the_baseline_has_the_chosen_estimator_and_seed():
    pair = PAIRS.pair(0)
    estimate = Estimate(torch.eye(3), pair.distances, -pair.distances)
    recoveries = [PoseRecovery(), PoseRecovery("magsac"), PoseRecovery("ransac")]
    scores = [PoseScorer(None, None, x, 1e-4).judge(pair, estimate) for x in recoveries]
    assert len({x["baseline_error"] for x in scores}) == 3
    chance = np.random.default_rng(0).uniform(-0.5, 0.5, (100, 4))
    a, again, b = (PoseRecovery(estimator_seed=x).pose_plain(chance, None, None) for x in (0, 0, 1))
    assert np.array_equal(a.rotation, again.rotation) and max(pose_errors(a, b)) > 1


def test_local_consistency_finds_inliers_at_any_rotation_and_is_not_fooled_by_repeats():
    rng = np.random.default_rng(0)
    outliers = np.repeat(rng.uniform(-0.4, 0.4, (100, 4)), 2, axis=0)
    matches = 4 * torch.from_numpy(np.vstack([exact_matches(100, relief=0), outliers])).float()
    features = local_consistency(matches[:, None])[:, 0]
    assert features[:100, 0].median() > 1 and features[100:, 0].quantile(0.9) < 0.3
    turned = torch.cat([matches[:, :2], -matches[:, 3:], matches[:, 2:3]], dim=1)  # by 90 degrees
    after = local_consistency(turned[:, None])[:100, 0]
    assert (after[:, :4] - features[:100, :4]).abs().median() < 1e-4
    assert (after[:, 5] - features[:100, 4]).abs().median() < 1e-3


def test_a_model_with_auto_inputs_takes_matches_with_or_without_them():
    model, pair = SGANet(AUTO).eval(), PAIRS.pair(1)
    assert not model.config.needs
    assert pair.mutuals[model.estimate(*pair.inputs).logits.isfinite()].all()
    unknown = torch.full_like(pair.ratios, np.nan)
    without = model.estimate(pair.matches).logits
    assert without.isfinite().sum() == 500
    assert torch.equal(without, model.estimate(pair.matches, unknown, unknown).logits)
    batch = stack_pairs([pair, pair._replace(ratios=None)], 2000, np.random.default_rng)
    assert torch.equal(batch.ratios[0], pair.ratios) and batch.ratios[1].isnan().all()


def test_only_a_model_with_our_additions_has_them_in_its_config(tmp_path):
    for name, config in {"ours": AUTO, "paper": SGANetConfig(8, 1, 4)}.items():
        SGANet(config).save_pretrained(tmp_path / name)
        assert SGANet.from_pretrained(tmp_path / name).config == config
    assert "hartley" not in json.loads((tmp_path / "paper/config.json").read_text())["config"]


def test_realistic_pairs_have_the_statistics_of_sift():
    pairs = [*map(PAIRS.pair, range(len(PAIRS)))]
    assert torch.equal(pairs[3].matches, PAIRS.pair(3).matches)
    distances, ratios, mutuals = (
        torch.cat([getattr(pair, name) for pair in pairs])
        for name in ("distances", "ratios", "mutuals")
    )
    inlier, outlier = distances < 3e-6, distances > 1e-3
    assert len(distances) == 40 * 2000 and 0.05 < inlier.float().mean() < 0.25
    assert 0.5 < ratios[inlier].median() < 0.75 and ratios[outlier].median() > 0.93
    assert mutuals[inlier].mean() > 0.75 and 0.15 < mutuals[outlier].mean() < 0.3
