"""From SGA-Net's estimate to a pose: by the network alone, or followed by a robust estimator."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from common.flags import Amount, Count
from common.pose import Estimator, Pose, recover_pose, robust_pose
from models.sganet import Estimate


@dataclass
class PoseRecovery:
    """How a pose is got from what the network says."""

    estimator: Estimator = "ransac"
    """The robust estimator that follows the network."""
    candidates: Literal["residual", "logit"] = "logit"
    """What it is given: all matches within --pose-threshold of the network's fit, as in the
    original, or the survivors with a positive logit."""
    top_k: Count | None = None
    """Give it only the best so many of those."""
    pose_threshold: Amount = 3e-5
    """The squared epipolar distance within which a match votes among the fit's four poses."""

    def pose_alone(self, matches: np.ndarray, estimate: Estimate) -> Pose | None:
        """The pose of the network's own fit to the (n, 4) matches."""
        voters = matches[estimate.residuals.cpu().numpy() < self.pose_threshold]
        return recover_pose(estimate.essential.cpu().numpy(), voters)

    def pose_refined(self, matches: np.ndarray, estimate: Estimate) -> Pose | None:
        """The robust estimator's pose."""
        return robust_pose(matches[self.chosen(estimate)], self.estimator)

    def chosen(self, estimate: Estimate) -> np.ndarray:
        """The indices of the candidates, best first, as PROSAC needs them."""
        by_logit = self.candidates == "logit"
        doubt = (-estimate.logits if by_logit else estimate.residuals).cpu().numpy()
        order = doubt.argsort(kind="stable")
        return order[doubt[order] < (0 if by_logit else self.pose_threshold)][: self.top_k]
