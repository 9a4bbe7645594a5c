"""Parity with the original SGA-Net: imported weights must reproduce its recorded numbers."""

import numpy as np
import pytest
import torch

from common.epipolar import epipolar_distance, essential_from_pose, virtual_matches
from data.pairs.base import Pair
from evaluation.matching import PoseScorer, pose_auc, pose_map
from models.matching.blocks import nearest_neighbours
from models.matching.convert import import_sganet
from models.matching.pose import PoseRecovery
from models.matching.sganet import Estimate
from tests.support.parity_cases import Case
from tests.support.running import options
from train_matching import classification_loss, essential_loss, essential_weight
from training.loader import Step

CASE, METRICS = Case("sganet"), Case("sganet-metrics")
PREDICTIONS = ["local0", "global0", "local1", "global1", "final"]
FIELDS = ["matches", "distances", "rotation", "translation"]


@pytest.fixture
def model(tmp_path):
    state = {
        f"module.{name}": x.long() if name.endswith("tracked") else x
        for name, x in CASE.state_dict().items()
    }
    torch.save({"epoch": 3, "state_dict": state, "best_auc": np.float64(31.5)}, tmp_path / "m.pth")
    return import_sganet(tmp_path / "m.pth")


def pairs(mode):
    return Pair(*(CASE.tensors[f"input/{mode}/{name}"] for name in FIELDS))


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_every_stage_matches_the_original(model, mode):
    seen = {}
    watched = {
        "trunk0": model.first.before,
        "trunk1": model.second.before,
        "annular0": model.first.annular,
        "context0": model.first.context,
        "gate0": model.first.attention.gate,
        "fused": model.fusion,
        "head": model.head,
    }
    for name, module in watched.items():
        module.register_forward_hook(lambda _, x, y, name=name: seen.update({name: y.detach()}))
    matches = pairs(mode).matches
    out = model.train(mode == "train")(matches)

    def expected(name):
        return CASE.tensors[f"output/{mode}/{name}"]

    for name in ("trunk0", "annular0", "context0", "fused"):
        CASE.check(f"{mode}/{name}", seen[name].permute(1, 2, 0)[:, ::8])
    CASE.check(f"{mode}/gate0", seen["gate0"].mT[..., ::8])
    CASE.check(f"{mode}/log_weights", seen["head"][..., 1].T)
    for name, prediction in zip(PREDICTIONS, out.verdicts, strict=True):
        CASE.check(f"{mode}/logits_{name}", prediction.logits)
    for stage, count in enumerate(model.config.neighbours):
        found = nearest_neighbours(seen[f"trunk{stage}"], count).permute(2, 0, 1)
        assert found.tolist() == expected(f"knn{stage}").tolist()
    assert out.verdicts[2].indices.tolist() == expected("kept0").tolist()
    assert out.verdicts[4].indices.tolist() == expected("kept").tolist()

    sign = (out.matrix * expected("essential")).sum((1, 2), keepdim=True).sign()
    atol = CASE.tolerance["essential_atol"]
    torch.testing.assert_close(sign * out.matrix, expected("essential"), atol=atol, rtol=0)
    residuals = epipolar_distance(matches, out.matrix)
    if mode == "eval":
        residuals = torch.stack([model.estimate(one).residuals for one in matches])
    torch.testing.assert_close(residuals.sqrt(), expected("residuals").sqrt(), atol=1e-3, rtol=0)


def test_running_statistics_match_but_for_the_folded_bias(model):
    model.train()(pairs("train").matches)
    stem, block = model.first.stem[1], model.first.before[0].first[1]
    bias = CASE.state_dict()["ds_0.conv.0.bias"]
    CASE.check("train/ds_0.conv.1.running_mean", stem.running_mean + bias)
    CASE.check("train/ds_0.conv.1.running_var", stem.running_var)
    CASE.check("train/ds_0.res_module1.0.left.2.running_mean", block.running_mean)
    CASE.check("train/ds_0.res_module1.0.left.2.running_var", block.running_var)


def test_virtual_matches_are_the_originals():
    batch = pairs("train")
    ours = virtual_matches(essential_from_pose(batch.rotation, batch.translation))
    atol = CASE.tolerance["virtual_atol"]
    torch.testing.assert_close(ours, CASE.tensors["input/train/virtual"], atol=atol, rtol=0)


def gradient_norms(model):
    """Compute gradient norms by the original's modules. Its four mixers are slices of ours."""
    fusion = model.fusion
    parts = {"ds_0": model.first, "ds_1": model.second, "conv5": fusion.last, "all": model}
    parts |= {"res": model.refine, "linear": model.head}
    grads = {k: [p.grad for p in m.parameters() if p.grad is not None] for k, m in parts.items()}
    for i in range(4):
        joined = [*fusion.mixers.parameters(), fusion.weight, fusion.bias]
        grads[f"conv{i + 1}"] = [p.grad.chunk(4)[i] for p in joined]
    return {name: float(torch.nn.utils.get_total_norm(g)) for name, g in grads.items()}


@pytest.mark.parametrize("which", ["before", "after", "essential_only"])
def test_losses_and_gradients_match_the_original(model, which):
    cfg, batch = options("train_matching", "--preset", "paper"), pairs("train")
    out = model.train()(batch.matches)
    terms = {
        f"classification_{name}": classification_loss(v, batch.distances, cfg.inlier_threshold)
        for name, v in zip(PREDICTIONS, out.verdicts, strict=True)
    }
    classification = terms["classification"] = sum(terms.values())
    terms["essential"] = essential_loss(out, batch, cfg.essential_margin)
    done = CASE.config["step_before" if which == "before" else "step_after"]  # counted from 0
    loss = essential_weight(Step(done + 1, 10**6, 1, 0, []), cfg) * terms["essential"]
    if which != "essential_only":
        loss = terms[f"total_{which}"] = loss + classification
    loss.backward()

    expected = {name: CASE.scalars[f"loss/{name}"] for name in terms}
    found = {name: value.item() for name, value in terms.items()}
    assert found == pytest.approx(expected, rel=CASE.tolerance["loss_rtol"])
    norms = gradient_norms(model)
    expected = {name: CASE.scalars[f"grad_norm/{which}/{name}"] for name in norms}
    assert norms == pytest.approx(expected, rel=CASE.tolerance["grad_norm_rtol"])


def test_metrics_match_the_original():
    tensors, tolerance = METRICS.tensors, METRICS.tolerance
    scorer, rows = PoseScorer(None, None, PoseRecovery(), METRICS.config["inlier_threshold"]), []
    for i, essential in enumerate(tensors["input/essential"]):
        pair = Pair(*(tensors[f"input/{name}"][i] for name in FIELDS))
        residuals = epipolar_distance(pair.matches, essential)
        expected = tensors["output/residuals"][i].sqrt()
        torch.testing.assert_close(residuals.sqrt(), expected, atol=1e-5, rtol=0)
        rows.append(scorer.judge(pair, Estimate(essential, residuals, -torch.ones(300))))
    table = {name: np.array([row[name] for row in rows]) for name in rows[0]}

    errors = np.stack([table["rotation_error"], table["translation_error"]], axis=1)
    expected = tensors["output/errors_auc"].clamp(max=180).numpy()
    assert errors == pytest.approx(expected, abs=tolerance["errors_degrees_atol"])
    inliers = np.stack([table[name] for name in ("precision", "recall", "f_score")], axis=1)
    assert inliers / 100 == pytest.approx(tensors["output/precision_recall_f"].numpy(), abs=1e-5)

    scores = scorer.summarise(table | {"baseline_error": table["error"]})
    scores["val/map15"] = pose_map(table["error"], 15)
    edge = tensors["input/edge_errors"].double().numpy()
    scores |= {f"val/edge/auc{limit}": pose_auc(edge, limit) for limit in (5, 10, 20)}
    scores |= {f"val/edge/map{limit}": pose_map(edge, limit) for limit in (5, 10, 15, 20)}
    for name, value in METRICS.scalars.items():
        atol = tolerance["auc_atol" if "auc" in name else "other_scalars_atol"]
        assert scores[f"val/{name}"] == pytest.approx(value, abs=atol), name
