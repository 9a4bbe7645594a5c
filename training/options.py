"""The options that every script takes.

Options come in groups, each a dataclass that `--help` shows under its own title. A script's
`Config` inherits from its own groups and from `Options`, so all of them read as `cfg.name`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, cast

from common.errors import UserError
from common.flags import NonNegativeFloat, NonNegativeInt, PositiveInt, flag


class MayChangeOnResume:
    """Marks a group of options that do not shape the weights, and so may change on a resume."""


@dataclass
class RunOptions(MayChangeOnResume):
    """What to run, and where it goes. The same command again continues the run."""

    preset: Literal["tiny", "small", "paper"] = "small"
    """tiny: seconds, for tests. small: about 5 minutes on 2 cores. paper: the original's sizes.
    The defaults shown here are those of small."""
    config: Path | None = None
    """A YAML file of options, such as a run's config.yaml. It overrides the preset, and flags
    override it."""
    out: Path | None = None
    """The run folder. By default under runs/, named after the options that shape the result."""
    stop_at: PositiveInt | None = None
    """Save and stop after this step, with the schedules of the full run."""
    max_minutes: NonNegativeFloat | None = None
    """Save and stop in time to end within so many minutes of the start."""
    accept_changed_data: bool = False
    """Resume although the data has changed, or with --out, has moved."""
    eval_only: bool = False
    """Score the run, or the model that --init-from names, and write the result under eval/."""


@dataclass
class DataOptions:
    """The layout is recognised, not declared."""

    data: str | None = None
    """A file, a folder or hf:NAME[:CONFIG]. Without it, built-in generated data."""
    columns: tuple[str, ...] = ()
    """ROLE=NAME, where an hf: data set leaves a column open, or land cover a folder."""


@dataclass
class TrainingOptions:
    """Length, batch and starting point."""

    steps: PositiveInt | None = None
    """Length of the run, in optimiser steps."""
    epochs: NonNegativeFloat | None = None
    """Length of the run in passes over the data, in place of --steps."""
    batch_size: PositiveInt = 16
    """The global batch: samples a step, over all processes."""
    lr: NonNegativeFloat = 1e-4
    """Learning rate."""
    seed: NonNegativeInt = 0
    """Decides the first weights, the order of the samples, and every random draw."""
    init_from: Path | None = None
    """Start from a model folder, a run folder, or a checkpoint file of the original."""


@dataclass
class EvaluationOptions(MayChangeOnResume):
    """The last step is always evaluated."""

    val_data: str | None = None
    """Held-out data. By default the data's own split, else every ninth clip, scene or image."""
    val_samples: NonNegativeInt | None = None
    """Score this many evenly spaced samples; 0 for all, None for ten batches.
    --eval-only scores all unless this is given."""
    eval_batch_size: PositiveInt = 4
    """Samples that a process scores at once."""
    eval_every: NonNegativeInt | None = None
    """Steps between evaluations; 0 for none before the end, None for once an epoch."""


@dataclass
class LoggingOptions(MayChangeOnResume):
    """The last step is always logged and saved."""

    log_every: NonNegativeInt = 100
    """Steps between lines of metrics.jsonl."""
    save_every: NonNegativeInt | None = None
    """Steps between checkpoints; 0 for none before the end, None for once an epoch."""
    save_minutes: NonNegativeFloat = 30.0
    """Also save when the last checkpoint is this old; 0 for never."""
    keep: PositiveInt = 2
    """Checkpoints kept."""
    log_with: tuple[str, ...] = ("tensorboard",)
    """Accelerate's trackers, such as tensorboard or wandb; none for none."""


@dataclass
class MachineOptions(MayChangeOnResume):
    """Processes and precision are the launcher's: see accelerate_configs/."""

    grad_accum: PositiveInt = 1
    """Micro-batches that each process cuts its share of the batch into."""
    workers: NonNegativeInt = 0
    """Loader processes for each training process."""
    threads: PositiveInt | None = None
    """CPU threads for each process. By default the cores divided by the local processes."""
    deterministic: bool = False
    """Repeatable GPU kernels, in place of cuDNN's fastest."""
    tf32: bool = True
    """On a GPU, round the inputs of float32 products to 10 bits, which its tensor cores take."""


@dataclass
class MemoryOptions(MayChangeOnResume):
    """For a batch that does not fit. See also --grad-accum."""

    activation_checkpointing: bool = False
    """Work activations out again in the backward pass, in place of keeping them."""


@dataclass
class Options(
    RunOptions, DataOptions, TrainingOptions, EvaluationOptions, LoggingOptions, MachineOptions
):
    """All the common groups."""

    task: ClassVar[str]
    """Names the run folder."""
    given: frozenset[str] = frozenset()
    """The options that the user set, by a flag or in a file."""


C = TypeVar("C", bound=Options)
T = TypeVar("T")


def option_groups(config_class: type[Options]) -> list[type]:
    """The groups that a script's options are made of, the common ones first."""
    found = [
        cls
        for cls in config_class.__mro__
        if "__dataclass_fields__" in vars(cls)
        and cls.__name__.endswith("Options")  # a group may inherit from a plain dataclass
        and not issubclass(cls, Options)
    ]
    return sorted(found, key=lambda cls: cls.__module__ != __name__)


def options_as_dict(cfg: Options, shaping_only: bool = False) -> dict[str, Any]:
    """The options as YAML and JSON hold them; if asked, only those that shape the result."""
    values = {}
    for group in option_groups(type(cfg)):
        if shaping_only and issubclass(group, MayChangeOnResume):
            continue
        for field in fields(group):
            value = getattr(cfg, field.name)
            value = list(value) if isinstance(value, tuple) else value
            values[field.name] = str(value) if isinstance(value, Path) else value
    return values


def adopt_options(cfg: C, stored: Mapping[str, Any], may_differ: Collection[str] = ()) -> C:
    """Take over the `--init-from` model's architecture, and refuse flags that contradict it."""
    for name in sorted(cfg.given.intersection(stored).difference(may_differ)):
        if getattr(cfg, name) != stored[name]:
            raise UserError(
                f"{flag(name)} is {getattr(cfg, name)}, but the model in {cfg.init_from} was "
                f"built with {stored[name]}. Leave the flag out."
            )
    return replace(cfg, **{k: v for k, v in stored.items() if k not in cfg.given})


def pick_options(config_class: type[T], cfg: Options, **others: Any) -> T:
    """A model's config, from the options of the same names and from `others`."""
    values = vars(cfg) | others
    return config_class(**{f.name: values[f.name] for f in fields(cast(Any, config_class))})
