"""SGA-Net's pruning, eight-point fit, blocks and importer, and pose recovery."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from einops import rearrange
from torch.nn import functional as F

from common.epipolar import (
    epipolar_distance,
    essential_from_pose,
    homogeneous,
    virtual_matches,
    weighted_eight_point,
)
from common.errors import UserError
from data.pairs.base import stack_pairs
from data.pairs.synthetic import SyntheticPairs
from evaluation.matching import precision_recall_f
from models.matching.blocks import (
    AnnularConv,
    Fusion,
    GraphAttention,
    gather_points,
    nearest_neighbours,
)
from models.matching.convert import import_sganet
from models.matching.pose import Pose, PoseRecovery, pose_errors, recover_pose, robust_pose
from models.matching.sganet import Estimate, SGANet, SGANetConfig
from tests.support.parity_cases import Case
from train_matching import classification_loss, essential_loss

TINY = SGANetConfig(width=8, depth=1, clusters=4)
PAIRS = SyntheticPairs("test", 8, 120)
PAIR = PAIRS.pair(0)
TRUTH = Pose(PAIR.rotation.double().numpy(), PAIR.translation.double().numpy())


def build(**changes):
    torch.manual_seed(0)
    return SGANet(replace(TINY, **changes))


def backward(model, batch):
    out = model(*batch.inputs)
    loss = sum(classification_loss(v, batch.distances, 1e-4) for v in out.verdicts)
    (loss + essential_loss(out, batch, 0.1)).backward()
    return out


@pytest.mark.parametrize("original", [False, True])
def test_only_the_original_fusion_depends_on_the_order_of_the_matches(original):
    model = build(original_fusion=original)
    order = torch.randperm(120)
    logits = []
    for rows in (torch.arange(120), order):
        final = model(PAIR.matches[None, rows]).verdicts[-1]
        logits.append(torch.zeros(120).index_put((rows[final.indices[0]],), final.logits[0]))
    assert torch.allclose(*logits, atol=1e-3) != original


def test_the_paper_model_has_no_unused_parameter():
    model = SGANet(SGANetConfig())
    backward(model, stack_pairs([PAIR, PAIRS.pair(1)], 120, None))
    assert [name for name, p in model.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize(("fraction", "fewest"), [(0.3, 90), (0.5, 32), (0.7, 18), (1.0, 9)])
def test_any_fraction_can_be_kept_down_to_the_fewest_matches(fraction, fewest):
    model = build(keep_share=fraction).eval()
    assert model.config.fewest_matches == fewest
    assert model.estimate(PAIR.matches[:fewest]).logits.isfinite().sum() >= 8
    assert model.estimate(PAIR.matches[:100]).logits.isfinite().sum() == round(100 * fraction**2)
    with pytest.raises(UserError, match=f"needs {fewest}, and there are {fewest - 1}"):
        model.estimate(PAIR.matches[: fewest - 1])


def test_side_inputs_reach_the_network_and_filters_keep_matches_from_it():
    ratios, mutuals = torch.linspace(0, 1, 120), torch.arange(120.0) % 2
    model = build(ratio="input", mutual="input").eval()
    plain = model.estimate(PAIR.matches, ratios, mutuals).logits
    assert not torch.equal(model.estimate(PAIR.matches, 1 - ratios, mutuals).logits, plain)
    assert not torch.equal(model.estimate(PAIR.matches, ratios, 1 - mutuals).logits, plain)
    with pytest.raises(UserError, match="needs them"):
        model.estimate(PAIR.matches)

    filtered = build(ratio="filter", mutual="filter").eval().estimate(PAIR.matches, ratios, mutuals)
    survived = filtered.logits.isfinite()
    assert survived.sum() == 12 and ratios[survived].max() < 0.8 and mutuals[survived].all()
    assert filtered.residuals.isfinite().sum() == 120


def test_a_fundamental_fit_is_mapped_back_and_has_zero_loss_on_exact_matches():
    exact = virtual_matches(essential_from_pose(PAIR.rotation, PAIR.translation)[None])[0]
    pair = PAIR._replace(
        matches=exact, intrinsics=torch.tensor([[900.0, 700, 5, 5], [50, 60, 1, 1]])
    )
    model, batch = build(fundamental=True).eval(), stack_pairs([pair], 400, None)
    assert essential_loss(model(*batch.inputs), batch, 0.1) < 1e-8
    estimate = model.estimate(*pair.inputs)
    assert max(pose_errors(PoseRecovery().pose_alone(exact.numpy(), estimate), TRUTH)) < 0.1


def test_a_fundamental_model_ignores_the_intrinsics():
    model, focals = build(fundamental=True).eval(), torch.tensor([[2.0, 3.0], [0.5, 0.5]])
    other = model.estimate((PAIR.matches + 0.3) / focals.flatten(), focals=focals)
    torch.testing.assert_close(other.logits, model.estimate(PAIR.matches).logits)


def test_the_fit_has_the_gradient_of_the_eigendecomposition():
    matches, weights = PAIR.matches[None].double(), torch.rand(1, 120).double().requires_grad_()
    first, second = homogeneous(matches[0, :, :2]), homogeneous(matches[0, :, 2:])
    rows = torch.einsum("ni,nj->nij", second, first).flatten(1)
    plain = torch.linalg.eigh(rows.T @ (weights.T * rows)).eigenvectors[:, 0].view(1, 3, 3)
    fits = [plain, weighted_eight_point(matches, weights)]
    gradients = [torch.autograd.grad(epipolar_distance(matches, e).sum(), weights) for e in fits]
    torch.testing.assert_close(*gradients)
    assert torch.autograd.gradgradcheck(
        lambda weights: weighted_eight_point(matches, weights).square(), weights, fast_mode=True
    )


@pytest.mark.parametrize("fundamental", [False, True])
@pytest.mark.parametrize(
    "matches",
    [torch.zeros(120, 4), PAIR.matches[:, :2].repeat(1, 2), PAIR.matches[:3].repeat(40, 1)],
    ids=["one point", "identical views", "three points"],
)
def test_a_singular_fit_leaves_the_gradients_finite(matches, fundamental):
    model = build(fundamental=fundamental)
    out = backward(model, stack_pairs([PAIR._replace(matches=matches), PAIR], 120, None))
    assert out.matrix.isfinite().all()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_a_huge_log_weight_does_not_overflow():
    model = build()
    model.head.weight.data[1] *= 1e4
    assert backward(model, stack_pairs([PAIR], 120, None)).matrix.isfinite().all()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_virtual_matches_are_those_of_opencv():
    generator = torch.Generator().manual_seed(0)
    random_matrices = torch.randn(6, 3, 3, generator=generator).double() * 0.4
    translations = torch.cat([torch.eye(3)[:1], torch.randn(5, 3, generator=generator)]).double()
    matrices = essential_from_pose(
        (random_matrices - random_matrices.mT).matrix_exp(), translations
    )
    matrices[3:] *= torch.tensor([1.0, 2.0, 0.5])  # these three are fundamental matrices
    grid = np.stack(np.meshgrid(*[np.arange(-10, 10) / 10] * 2), axis=-1).reshape(1, -1, 2)
    for matrix, ours in zip(matrices, virtual_matches(matrices), strict=True):
        theirs = np.concatenate(cv2.correctMatches(matrix.numpy(), grid, grid), axis=-1)[0]
        assert epipolar_distance(ours, matrix).max() < 1e-12
        # Where two corrections cost almost the same, either may be chosen.
        assert (np.abs(ours.numpy() - theirs).max(axis=1) < 1e-6).mean() > 0.98


def test_graph_attention_equals_its_plain_form():
    block, x = GraphAttention(8, 6).double(), torch.randn(30, 2, 8).double()
    indices = nearest_neighbours(x, 6)
    by_distance = torch.cdist(x.transpose(0, 1), x.transpose(0, 1)).argsort()[..., :6]
    assert torch.equal(indices.permute(2, 0, 1), by_distance)
    centre = x[:, None].expand(-1, 6, -1, -1)
    edges = torch.cat([centre, centre - gather_points(x, indices)], dim=-1)
    a = F.relu(block.edge_norm(block.edge(edges)))
    gate = block.gate(F.relu(block.summary(a)).mean(0).permute(1, 2, 0)).permute(2, 0, 1)
    ranks = block(x)
    torch.testing.assert_close(torch.stack(ranks, dim=1), F.relu(block.widen(a * gate) + edges))

    annular = AnnularConv(8, 6).double()
    rings = annular.within(rearrange(ranks, "(r k) n b c -> n b r (k c)", k=3)).relu()
    torch.testing.assert_close(annular(ranks), annular.across(rings.flatten(2)).relu())


def test_a_gpus_stacked_edges_give_the_gradients_of_a_cpus_lists(monkeypatch):
    batch, gradients = stack_pairs([PAIR, PAIRS.pair(1)], 120, None), []
    for is_cpu in (True, False):
        for module in ("blocks", "fast_paths"):
            monkeypatch.setattr(f"models.matching.{module}.is_eager_cpu", lambda _, x=is_cpu: x)
        model = build()
        assert isinstance(model.first.attention(torch.randn(30, 2, 8)), list) == is_cpu
        backward(model, batch)
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


def test_the_collapsed_fusion_equals_its_layers():
    fusion, maps = Fusion(), torch.randn(10, 2, 8, 4)
    fusion(3 * maps + 1)
    torch.testing.assert_close(fusion.eval()(maps), fusion._mix(maps))


@pytest.mark.parametrize("estimator", ["poselib", "ransac", "magsac", "prosac"])
def test_an_estimator_copes_with_shared_keypoints_and_degenerate_input(estimator):
    matches = PAIR.matches[PAIR.distances.argsort()].double().numpy()[:60]
    matches[40:, 2:] = matches[:20, 2:]
    assert max(pose_errors(robust_pose(np.repeat(matches, 2, axis=0), estimator), TRUTH)) < 5
    assert robust_pose(matches[:4], estimator) is None
    assert max(pose_errors(robust_pose(np.zeros((20, 4)), estimator), TRUTH)) > 5


def test_only_predicted_inliers_vote_and_candidates_come_best_first():
    essential = essential_from_pose(PAIR.rotation, PAIR.translation)
    estimate = Estimate(essential, PAIR.distances, 1e-5 - PAIR.distances)
    pose = PoseRecovery().pose_alone(PAIR.matches.numpy(), estimate)
    assert pose.translation == pytest.approx(TRUTH.translation, abs=1e-4)
    assert recover_pose(essential.numpy(), np.empty((0, 4))) is None
    for candidates, limit in [("residual", 3e-5), ("logit", 1e-5)]:
        chosen = PoseRecovery(candidates=candidates).chosen(estimate)
        assert torch.equal(PAIR.distances[chosen], PAIR.distances[PAIR.distances < limit].sort()[0])
    assert len(PoseRecovery(top_k=7).chosen(estimate)) == 7


def test_a_pair_without_inliers_scores_zero():
    none, some = np.zeros(4, bool), np.array([True, False, True, False])
    for predicted, true in [(none, some), (some, none), (none, none)]:
        assert set(precision_recall_f(predicted, true).values()) == {0}


@pytest.mark.parametrize("missing", ["ds_1.embed.right.0.weight", "conv3.conv.1.bias"])
def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, missing):
    weights = Case("sganet").state_dict()
    del weights[missing]
    torch.save(weights, tmp_path / "model.pth")
    with pytest.raises(UserError, match="the original SGA-Net"):
        import_sganet(tmp_path / "model.pth")
