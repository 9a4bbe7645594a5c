"""Evaluation of two-view matching: pose errors and inlier metrics, beside the estimator alone."""

from dataclasses import dataclass, replace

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
from evaluation import metric_key
from models.matching.estimators import Pose
from models.matching.pose import PoseRecovery, plain_rows, pose_errors
from models.matching.sganet import Estimate, SGANet

_FAILURE_ERROR = 180.0  # pose error, in degrees, when no pose is found
_THRESHOLDS = (5, 10, 20)  # pose error thresholds of AUC and mAP, in degrees


def pose_auc(errors: np.ndarray, limit: float) -> float:
    """Return the area under the cumulative pose error curve up to `limit` degrees, in percent.

    The curve is integrated with the trapezoid rule.
    """
    below = np.sort(errors[errors < limit])
    recall = np.arange(len(below) + 1) / len(errors)
    return 100 * float(np.trapezoid([*recall, recall[-1]], [0, *below, limit])) / limit


def pose_map(errors: np.ndarray, limit: int) -> float:
    """Return the percentage of pairs within 5, 10, ... `limit` degrees, averaged over thresholds.

    This mAP is higher than the AUC at the same `limit`.
    """
    return 100 * float(np.mean([errors < degrees for degrees in range(5, limit + 1, 5)]))


def precision_recall_f(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Return the precision, recall and F-score of one pair's inlier mask, in percent.

    A metric whose denominator is zero is 0.
    """
    true_positives, num_predicted, num_true = (predicted & true).sum(), predicted.sum(), true.sum()
    return {
        "precision": 100 * true_positives / max(num_predicted, 1),
        "recall": 100 * true_positives / max(num_true, 1),
        "f_score": 200 * true_positives / max(num_predicted + num_true, 1),
    }


@dataclass
class PoseScorer:
    """Evaluates each pair on all of its matches.

    Pairs are not batched, so that rounding caused by other pairs cannot flip a borderline decision.
    """

    model: SGANet
    held_out: PairDataset
    recovery: PoseRecovery
    inlier_threshold: float

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-pair metrics. `batch.data` is a list, as the number of matches varies."""
        rows = [self.judge(pair, self._estimate(pair)) for pair in batch.data]
        return {  # each (B,)
            key: torch.tensor([row[key] for row in rows], dtype=torch.float64) for key in rows[0]
        }

    def judge(self, pair: Pair, estimate: Estimate) -> dict[str, float]:
        """Return one pair's pose errors, in degrees, and its inlier precision, recall and F."""
        matches = pair.matches.cpu().numpy()  # (N, 4)
        true_inliers = self._inlier_mask(pair.distances)  # (N,)
        rotation, translation = _capped_errors(self.recovery.pose_alone(matches, estimate), pair)
        plain = self.recovery.pose_plain(matches, pair.ratios, pair.mutuals)
        refined = self.recovery.pose_refined(matches, estimate, pair.mutuals)
        refined = self.recovery.winner(matches, pair.mutuals, refined, plain)
        logits = estimate.logits.cpu().numpy()
        survived = np.isfinite(logits)  # filtered and pruned matches have a logit of -inf
        by_logit = precision_recall_f(logits[survived] > 0, true_inliers[survived])
        return {
            **self._baseline(pair, plain),
            "error": max(rotation, translation),
            "rotation_error": rotation,
            "translation_error": translation,
            "error_ransac": max(_capped_errors(refined, pair)),
            **precision_recall_f(self._inlier_mask(estimate.residuals), true_inliers),
            **{f"logit_{name}": value for name, value in by_logit.items()},
        }

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Return pose AUC and mAP, and the means of the per-pair inlier metrics, in percent."""
        metrics = {}
        for column in ("error", "error_ransac", "baseline_error"):
            errors = table[column]
            for limit in _THRESHOLDS:
                metrics[column.replace("error", f"auc{limit}")] = pose_auc(errors, limit)
                if column != "baseline_error":
                    metrics[column.replace("error", f"map{limit}")] = pose_map(errors, limit)
        metrics |= {name: float(x.mean()) for name, x in table.items() if "error" not in name}
        return {metric_key(name): value for name, value in metrics.items()}

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw one row per pair: the plain matches, and those that the network accepts."""
        rows = zip(batch.data, batch.indices, strict=True)
        return [image_grid([self._draw_pair(pair, index) for pair, index in rows])]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Plot the cumulative pose error curves, whose areas are the AUCs."""
        degrees = np.linspace(0, max(_THRESHOLDS), 201)
        estimator = self.recovery.estimator.upper().replace("POSELIB", "PoseLib")
        columns = {
            f"network + {estimator}": "error_ransac",
            "network alone": "error",
            f"{estimator} alone": "baseline_error",
        }
        curves = {k: 100 * (table[c][:, None] <= degrees).mean(axis=0) for k, c in columns.items()}
        return {"errors": line_plot(degrees, curves, "pose error, degrees", "pairs within it, %")}

    def _estimate(self, pair: Pair) -> Estimate:
        config = self.model.config
        if len(config.admitted(*pair.inputs[:3])) >= config.fewest_matches:
            return self.model.estimate(*pair.inputs)
        # Too few matches: reject them all, so that the pair counts as a failure.
        infinite = torch.full_like(pair.distances, torch.inf)
        return Estimate(torch.zeros(3, 3), infinite, -infinite)

    def _baseline(self, pair: Pair, pose: Pose | None) -> dict[str, float]:
        """Return the metrics of the pose that was estimated without the network."""
        matches, true_inliers = pair.matches.cpu().double(), self._inlier_mask(pair.distances)
        inliers = np.zeros_like(true_inliers)
        if pose:
            essential = essential_from_pose(*map(torch.from_numpy, pose))
            inliers = self._inlier_mask(epipolar_distance(matches, essential))
        return {
            "baseline_error": max(_capped_errors(pose, pair)),
            "baseline_f_score": precision_recall_f(inliers, true_inliers)["f_score"],
        }

    def _draw_pair(self, pair: Pair, index: int) -> list[Image.Image]:
        matches, true_inliers = pair.matches.cpu().numpy(), self._inlier_mask(pair.distances)
        images, pixels = blank_views(matches)
        views = self.held_out.views(index)
        if views:
            first, second = map(read_photograph, views)
            images = [first.pixels, second.pixels]
            keypoints = first.camera.project(matches[:, :2]), second.camera.project(matches[:, 2:])
            pixels = np.hstack(keypoints)
        shown = self.recovery
        if shown.candidates == "survivors":  # always a quarter, however few the network believes
            shown = replace(shown, candidates="logit")
        subsets = {
            "without the network": plain_rows(len(matches), pair.ratios, pair.mutuals),
            "network": shown.chosen(self._estimate(pair)),
        }
        return [
            draw_matches(
                images,
                pixels[rows],
                true_inliers[rows],
                f"{title}: {true_inliers[rows].sum()} right (green), "
                f"{(~true_inliers[rows]).sum()} wrong (red)",
            )
            for title, rows in subsets.items()
        ]

    def _inlier_mask(self, distances: Tensor) -> np.ndarray:
        return distances.cpu().numpy() < self.inlier_threshold


def _capped_errors(pose: Pose | None, pair: Pair) -> list[float]:
    """Return the rotation and translation errors in degrees, capped at `_FAILURE_ERROR`."""
    truth = Pose(*(x.cpu().double().numpy() for x in (pair.rotation, pair.translation)))
    return [min(error, _FAILURE_ERROR) for error in pose_errors(pose, truth)]
