"""`best/`: the model with the best score so far."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.files import write_text
from common.loading import read_json
from common.model_folder import Storable


@dataclass(frozen=True)
class Best:
    """The score that picks `best/`."""

    score: str
    higher_is_better: bool = False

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
