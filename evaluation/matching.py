"""Two-view matching: pose errors and inlier scores beside RANSAC's, and pictures."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.epipolar import epipolar_distance, essential_from_pose
from common.panels import ImageFrames, line_plot
from common.sampling import Batch
from data.pairs.base import Pair, PairDataset
from data.pairs.drawing import blank_views, draw_matches, image_grid
from data.pairs.sift import read_photograph
from evaluation.metrics import metric_key
from models.matching.pose import Pose, PoseRecovery, pose_errors, robust_pose
from models.matching.sganet import Estimate, SGANet

_RATIO_TEST = 0.8  # the baseline's, whatever the model does with ratios
_FAILED = 180.0  # degrees, the error of no pose at all
_LIMITS = (5, 10, 20)


@dataclass
class PoseScorer:
    """Scores each pair on all of its matches, and alone: no other pair can tip a close call."""

    model: SGANet
    held_out: PairDataset
    recovery: PoseRecovery
    inlier_threshold: float

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """A row a pair. A batch is a list, as its pairs differ in length."""
        rows = [
            self._baseline(pair) | self.judge(pair, self._estimate(pair)) for pair in batch.data
        ]
        return {
            key: torch.tensor([row[key] for row in rows], dtype=torch.float64) for key in rows[0]
        }

    def judge(self, pair: Pair, estimate: Estimate) -> dict[str, float]:
        """One pair's pose errors, in degrees, and its inlier scores."""
        matches, true = pair.matches.cpu().numpy(), self._within(pair.distances)
        rotation, translation = _errors(self.recovery.pose_alone(matches, estimate), pair)
        logits = estimate.logits.cpu().numpy()
        survived = np.isfinite(logits)
        by_logit = precision_recall_f(logits[survived] > 0, true[survived])
        return {
            "error": max(rotation, translation),
            "rotation_error": rotation,
            "translation_error": translation,
            "error_ransac": max(_errors(self.recovery.pose_refined(matches, estimate), pair)),
            **precision_recall_f(self._within(estimate.residuals), true),
            **{f"logit_{name}": value for name, value in by_logit.items()},
        }

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """In percent. Precision, recall and F are each a mean over the pairs."""
        scores = {}
        for column in ("error", "error_ransac", "baseline_error"):
            for limit in _LIMITS:
                scores[column.replace("error", f"auc{limit}")] = pose_auc(table[column], limit)
                if column != "baseline_error":
                    scores[column.replace("error", f"map{limit}")] = pose_map(table[column], limit)
        scores |= {name: float(x.mean()) for name, x in table.items() if "error" not in name}
        return {metric_key(name): value for name, value in scores.items()}

    def panel(self, batch: Batch) -> ImageFrames:
        """A row a pair: the matches that RANSAC is given, without the network and with it."""
        rows = zip(batch.data, batch.indices, strict=True)
        return [image_grid([self._drawn(pair, index) for pair, index in rows])]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """The curves whose areas are the AUCs."""
        degrees = np.linspace(0, max(_LIMITS), 201)
        columns = {
            f"network + {self.recovery.estimator.upper()}": "error_ransac",
            "network alone": "error",
            "baseline RANSAC": "baseline_error",
        }
        curves = {k: 100 * (table[c][:, None] <= degrees).mean(axis=0) for k, c in columns.items()}
        return {"errors": line_plot(degrees, curves, "pose error, degrees", "pairs within it, %")}

    def _estimate(self, pair: Pair) -> Estimate:
        config = self.model.config
        if len(config.admitted(*pair.inputs[:3])) >= config.fewest_matches:
            return self.model.estimate(*pair.inputs)
        nothing = torch.full_like(pair.distances, torch.inf)  # and so it counts as a failure
        return Estimate(torch.zeros(3, 3), nothing, -nothing)

    def _baseline(self, pair: Pair) -> dict[str, float]:
        matches, true = pair.matches.cpu().double(), self._within(pair.distances)
        inliers = np.zeros_like(true)
        if pose := robust_pose(matches.numpy()[_ratio_test(pair)]):
            essential = essential_from_pose(*map(torch.from_numpy, pose))
            inliers = self._within(epipolar_distance(matches, essential))
        return {
            "baseline_error": max(_errors(pose, pair)),
            "baseline_f_score": precision_recall_f(inliers, true)["f_score"],
        }

    def _drawn(self, pair: Pair, index: int) -> list[Image.Image]:
        matches, true = pair.matches.cpu().numpy(), self._within(pair.distances)
        pictures, pixels = blank_views(matches)
        if views := self.held_out.views(index):
            first, second = map(read_photograph, views)
            pictures = [first.pixels, second.pixels]
            ends = first.camera.project(matches[:, :2]), second.camera.project(matches[:, 2:])
            pixels = np.hstack(ends)
        choices = {
            "all matches" if pair.ratios is None else "ratio test": _ratio_test(pair),
            "network": self.recovery.chosen(self._estimate(pair)),
        }
        return [
            draw_matches(
                pictures,
                pixels[rows],
                true[rows],
                f"{title}: {true[rows].sum()} right (green), {(~true[rows]).sum()} wrong (red)",
            )
            for title, rows in choices.items()
        ]

    def _within(self, distances: Tensor) -> np.ndarray:
        return distances.cpu().numpy() < self.inlier_threshold


def _ratio_test(pair: Pair) -> np.ndarray:
    if pair.ratios is None:
        return np.arange(len(pair.matches))
    return np.flatnonzero(pair.ratios.cpu().numpy() < _RATIO_TEST)


def _errors(pose: Pose | None, pair: Pair) -> list[float]:
    truth = Pose(*(x.cpu().double().numpy() for x in (pair.rotation, pair.translation)))
    return [min(error, _FAILED) for error in pose_errors(pose, truth)]


def pose_auc(errors: np.ndarray, limit: float) -> float:
    """The trapezoid area under the share of pairs within an error, from 0 to `limit` degrees."""
    below = np.sort(errors[errors < limit])
    recall = np.arange(len(below) + 1) / len(errors)
    return 100 * float(np.trapezoid([*recall, recall[-1]], [0, *below, limit])) / limit


def pose_map(errors: np.ndarray, limit: int) -> float:
    """The share of pairs within 5, 10, ... `limit` degrees, averaged. It runs above the AUC."""
    return 100 * float(np.mean([errors < degrees for degrees in range(5, limit + 1, 5)]))


def precision_recall_f(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Of one pair's inliers. Where there are none to divide by, the score is 0."""
    hits, claimed, present = (predicted & true).sum(), predicted.sum(), true.sum()
    return {
        "precision": 100 * hits / max(claimed, 1),
        "recall": 100 * hits / max(present, 1),
        "f_score": 200 * hits / max(claimed + present, 1),
    }
