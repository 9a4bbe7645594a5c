"""The scores of two-view matching, in percent."""

import numpy as np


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
