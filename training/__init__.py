"""Everything that a training script needs, apart from its data, its model and its scorer."""

from common import _compat  # noqa: F401 (old names)
from common.errors import UserError, exit_on_user_error
from common.files import atomic_write, require_unused
from common.flags import NonNegativeFloat, NonNegativeInt, PositiveInt, height_and_width
from common.logging import log
from common.model_folder import load_weights
from common.sampling import Batch, BlockShuffle, Noise, SeededDataset, keyed_rng, to_float_images
from training.cli import for_arch, parse
from training.distributed import min_across_ranks, run_while_others_wait
from training.loader import Step, lanes_per_worker
from training.logs import Metrics, mean_metrics
from training.optim import (
    Muon,
    ScheduleOptions,
    fused_adam,
    linear_decay,
    scheduled_lr,
    set_lr,
    skip_if_nonfinite,
)
from training.options import MayChangeOnResume, MemoryOptions, Options, adopt_options, pick_options
from training.preemption import raise_if_preempted
from training.run import Run
from training.run_folder import init_from_path, load_init_from, print_next_command
from training.samples import as_seeded, example_sample
from training.start import set_up
from training.validation import Best, Scorer, baseline_data, evaluate, evaluate_saved_model

__all__ = [
    "Batch",
    "Best",
    "BlockShuffle",
    "MayChangeOnResume",
    "MemoryOptions",
    "Metrics",
    "Muon",
    "Noise",
    "NonNegativeFloat",
    "NonNegativeInt",
    "Options",
    "PositiveInt",
    "Run",
    "ScheduleOptions",
    "Scorer",
    "SeededDataset",
    "Step",
    "UserError",
    "adopt_options",
    "as_seeded",
    "atomic_write",
    "baseline_data",
    "evaluate",
    "evaluate_saved_model",
    "example_sample",
    "exit_on_user_error",
    "for_arch",
    "fused_adam",
    "height_and_width",
    "init_from_path",
    "keyed_rng",
    "lanes_per_worker",
    "linear_decay",
    "load_init_from",
    "load_weights",
    "log",
    "mean_metrics",
    "min_across_ranks",
    "parse",
    "pick_options",
    "print_next_command",
    "raise_if_preempted",
    "require_unused",
    "run_while_others_wait",
    "scheduled_lr",
    "set_lr",
    "set_up",
    "skip_if_nonfinite",
    "to_float_images",
]
