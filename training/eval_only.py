"""`--eval-only`: score a stored model, and write a numbered result under `eval/`."""

import json
from itertools import count
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from safetensors.torch import load_file

from common.batch import Samples
from common.errors import UserError
from common.files import write_text
from common.messages import counted, log
from common.model_folder import WEIGHTS, find_model_folder
from training.best import Best
from training.config_file import is_run_folder
from training.logs import finite_or_null, save_picture
from training.options import Options, plain_values
from training.run_folder import run_folder, shown
from training.scoring import Scorer, evaluate


def baseline_data(cfg: Options) -> str | None:
    """`--data`, for a baseline that needs it; in scoring, `--val-data` if that is not at hand."""
    if not (cfg.eval_only and cfg.init_from and cfg.val_data):
        return cfg.data
    if cfg.data:
        at_hand = cfg.data.startswith("hf:") or "data" in cfg.given or Path(cfg.data).exists()
    else:
        at_hand = any(map(is_run_folder, cfg.init_from.parents[:2]))
    if not at_hand:
        log.warning("the training data is not at hand, so the baseline comes from --val-data")
    return cfg.data if at_hand else cfg.val_data


def score_stored_model(
    accelerator: Accelerator, cfg: Options, scorer: Scorer, held_out: Samples, best: Best
) -> None:
    """Score the weights of `--init-from`, which the model has, or else of these options' run."""
    folder, source = run_folder(cfg), cfg.init_from
    if source is None:
        if not folder.exists():
            raise UserError(
                f"--eval-only found no run with these options at {shown(folder)}. "
                "Name a run folder with --out, or a model with --init-from."
            )
        source = find_model_folder(folder)
        scorer.model.load_state_dict(load_file(source / WEIGHTS))
    log.info(f"scoring {shown(source)} on {held_out}")
    scorer.model.to(accelerator.device)
    report = evaluate(accelerator, cfg, scorer, held_out)

    if accelerator.is_main_process:
        candidates = (folder / "eval" / f"{number:03d}.json" for number in count(1))
        path = next(p for p in candidates if not any(p.parent.glob(f"{p.stem}[.-]*")))
        samples = [
            {"index": index, "name": held_out.name(index)}
            | {
                name: np.where(np.isfinite(column[row]), column[row], np.array(None)).tolist()
                for name, column in report.table.items()
                if name[0] != "_"
            }
            for row, index in enumerate(report.indices)
        ]
        result = {
            "model": str(source),
            "scores": finite_or_null(report.scores),
            "options": plain_values(cfg),
            "samples": samples,
        }
        write_text(path, json.dumps(result, indent=1) + "\n")
        log.info(f"{counted(len(samples), 'sample')}: {best.summary(report.scores)}")
        log.info(f"scores: {shown(path)}")
        for name, picture in report.pictures.items():
            log.info(
                f"picture: {shown(save_picture(path.with_name(f'{path.stem}-{name}'), picture))}"
            )
    accelerator.end_training()
