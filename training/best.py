"""`best/`: the model with the best score so far."""

import fnmatch
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.files import write_text
from common.model_folder import Storable
from common.text_files import read_json


@dataclass(frozen=True)
class Best:
    """The score that picks `best/`, and that a run prints first."""

    score: str
    higher_is_better: bool = False
    also_shown: tuple[str, ...] = ()
    """Patterns of further scores to print, such as `val/iou/*`."""

    def summary(self, scores: Mapping[str, float]) -> str:
        """This score, each one that has a baseline with that, and those that are also shown.

        A score such as `val/auc20_ransac` shares the baseline of `val/auc20`.
        """
        own = self.score.replace("val/", "baseline/")
        parts = [] if own in scores else [f"{self.score} {scores[self.score]:.5g}"]
        if parts and (shared := own.rpartition("_")[0]) in scores:
            parts[0] += f" (baseline {scores[shared]:.4g})"
        for name, baseline in scores.items():
            ours = name.replace("baseline/", "val/")
            if name.startswith("baseline/") and ours in scores:
                parts.append(f"{ours} {scores[ours]:.4g} (baseline {baseline:.4g})")
        further = (name for pattern in self.also_shown for name in fnmatch.filter(scores, pattern))
        return ", ".join([*parts, *(f"{name} {scores[name]:.4g}" for name in further)])

    def offer(self, run: Path, model: Storable, step: int, value: float, test: Any) -> None:
        """Store the model if it beats the record. Scores compare only within one `test`."""
        record_file = run / "best" / "score.json"
        record = read_json(record_file) if record_file.exists() else {}
        sign = -1 if self.higher_is_better else 1
        to_beat = sign * record["value"] if record.get("test") == test else math.inf
        if sign * value < to_beat:
            model.save_pretrained(run / "best")
            record = {"step": step, "score": self.score, "value": value, "test": test}
            write_text(record_file, json.dumps(record, indent=2) + "\n")
