"""Builds a script's `Config` from a preset, then a YAML file, then the command line's flags."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import field, fields, is_dataclass, make_dataclass, replace
from decimal import Decimal
from keyword import iskeyword
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import tyro

from common.errors import UserError, did_you_mean
from common.flags import check_bounds, flag
from common.model_folder import find_model_folder
from common.safe_load import read_yaml
from training.distributed import refuse_sharding
from training.options import C, Options, declared_defaults, fields_by_group, options_as_dict
from training.run_folder import (
    CONFIG_FILE,
    is_run_folder,
    presets_version_of,
    read_config,
    stored_presets_version,
)

_PATH_OPTIONS = ("data", "val_data", "init_from", "out")
_LR_OPTIONS = ("lr_data", "val_lr_data")  # super-resolution's paths, which may also be "none"

_NULLS = ("null", "Null", "NULL", "~", "None")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse(presets: Mapping[str, C] | type[C] | C, argv: Sequence[str] | None = None) -> C:
    """Parse `argv`, by default the command line, into a script's `Config`.

    `presets` is that dataclass, or an instance of it, or a table of instances for `--preset`. In a
    table, a name such as `small/jump` replaces `small` when `--arch` is `jump`, and
    `small/encoder` does when `--encoder` is given.
    """
    argv = sys.argv[1:] if argv is None else argv
    presets = presets if isinstance(presets, Mapping) else {"small": _as_preset(presets)}
    small = presets["small"]
    if not hasattr(small, "task"):
        type(small).task = Path(sys.argv[0]).stem.removeprefix("train_").strip("-") or "run"
    given, is_recorded = _given_in(_parse_flags(small, argv), argv), False
    if given.get("config"):
        file = given["config"].expanduser()
        from_file = _from_file(small, file)
        if given.get("eval_only") and is_run_folder(file.parent):
            from_file.pop("val_samples", None)  # that limit was for evaluating during training
        is_recorded = is_run_folder(file.parent) and "workers" not in given
        given = _override(from_file, given)
    paths = [*_PATH_OPTIONS, *(key for key in _LR_OPTIONS if given.get(key) != "none")]
    for key in paths:
        if given.get(key) == "":
            raise UserError(f"{flag(key)} is empty.")
    given |= {key: _absolute(given[key]) for key in paths if given.get(key)}

    stored = _options_of_evaluated_run if given.get("eval_only") else _options_of_earlier_run
    values = _override(stored(small, given), given)
    preset = values.get("preset", "small")
    if preset not in presets:
        raise UserError(f"this script has no --preset {preset}. It has: {', '.join(presets)}.")
    variant = values.get("arch") or (values.get("encoder") and "encoder")
    base = presets.get(f"{preset}/{variant}", presets[preset])
    if is_recorded:  # a CPU run's count of workers must not keep a GPU from its own default
        given = {name: value for name, value in given.items() if name != "workers"}
    cfg = replace(base, **{**values, "preset": preset}, given=frozenset(given))
    check_bounds(cfg)
    refuse_sharding()  # here, since an `Accelerator` would fail on it less clearly
    if bool(cfg.steps) == bool(cfg.epochs):
        raise UserError("give the length of the run, above 0, as either --steps or --epochs.")
    return cfg


def for_arch(cfg: C, presets: Mapping[str, C], arch: str) -> C:
    """`cfg` as if it had been parsed with this `--arch`, which comes from a stored model."""
    own = vars(cfg)["arch"]
    if own == arch or "arch" in cfg.given:
        return cfg
    old, new = (vars(presets.get(f"{cfg.preset}/{a}", presets[cfg.preset])) for a in (own, arch))
    chosen = cfg.given | ({"steps", "epochs"} if cfg.given & {"steps", "epochs"} else set())
    return replace(
        cfg,
        **{k: new[k] for k, v in vars(cfg).items() if k not in chosen and v == old[k] != new[k]},
    )


def _as_preset(config: Any) -> Any:
    """An `Options` with the defaults of a dataclass, or the values of one of its instances."""
    cls = config if isinstance(config, type) else type(config)
    # Python would silently ignore either of these two slips.
    if not is_dataclass(cls) or (cls.__annotations__ and "__dataclass_fields__" not in vars(cls)):
        raise UserError(f"{cls.__name__} needs the @dataclass decorator.")
    for option in fields(Options):
        if option.name in vars(cls).keys() - cls.__annotations__.keys():
            raise UserError(f"{cls.__name__}.{option.name} needs a type annotation to take effect.")
    try:
        values = config if config is not cls else cls()
        if isinstance(values, Options):
            return values
        namespace = {"__module__": cls.__module__, "__doc__": cls.__doc__}
        return make_dataclass("Config", [], bases=(cls, Options), namespace=namespace)(
            **vars(values)
        )
    except TypeError as error:
        raise UserError(
            f"{cls.__name__} must not be frozen, and each field needs a default: {error}."
        ) from error


def _absolute(place: str | Path) -> str | Path:
    """An absolute path, so that a run is the same run from any working directory."""
    text = str(place)
    prefix = "hf:" if text.startswith("hf:") else ""
    path = os.path.expanduser(text.removeprefix(prefix))
    if prefix and not os.path.exists(path):
        return place  # a name on the Hub
    return type(place)(prefix + os.path.abspath(path))


def _override(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merge two sets of options, where `above` wins. `steps` and `epochs` replace each other."""
    length = {"steps": None, "epochs": None} if above.keys() & {"steps", "epochs"} else {}
    return below | length | above


def _options_of_earlier_run(small: Options, given: dict[str, Any]) -> dict[str, Any]:
    """The stored options of the run in `--out`, if the presets have changed since it started."""
    out = given.get("out")
    if not out or stored_presets_version(out, small) >= small.presets_version:
        return {}
    stored = _from_file(small, out / CONFIG_FILE)
    return stored if given.get("preset", stored.get("preset")) == stored.get("preset") else {}


def _options_of_evaluated_run(small: Options, given: dict[str, Any]) -> dict[str, Any]:
    """The stored options of the run that `--eval-only` names, with `out` and `init_from` set."""
    out, model = given.pop("out", None), given.pop("init_from", None)
    stored: dict[str, Any] = {}
    trained = read_config(out / CONFIG_FILE, small.task) if out and is_run_folder(out) else {}
    # The command that trained a run may have had an --init-from: that is not the model to score.
    if model is None or str(model) == trained.get("init_from"):
        model = out
    if model is not None and not model.is_file():
        try:
            model = find_model_folder(model)
        except UserError:
            if model == out:  # any other may be an original's run folder, for the script to import
                raise
        run = next(filter(is_run_folder, model.parents[:2]), None)
        if run:
            stored = _from_file(small, run / CONFIG_FILE)
            out = run if out in (None, model) else out
    if "data" in given and given["data"] != stored.get("data"):
        of_old_data = ("val_data", "val_scenes", *_LR_OPTIONS)
        stored = {k: v for k, v in stored.items() if k not in of_old_data}
    if given.get("val_data", stored.get("val_data")) != stored.get("val_data"):
        stored.pop("val_lr_data", None)
    if "val_scenes" in given:
        stored.pop("val_data", None)
    return stored | {"out": out, "init_from": model, "val_samples": 0}


def _from_file(small: Options, path: Path) -> dict[str, Any]:
    """The options in a YAML file, checked and converted just as flags are."""
    known, hints = options_as_dict(small), get_type_hints(type(small))
    argv, unset = [], dict[str, Any]()
    if presets_version_of(path, small) < small.presets_version:
        # The options that its run does not know get the behaviour from before they were added.
        new = known.keys() - read_yaml(path).keys()
        unset = {name: value for name, value in declared_defaults(small).items() if name in new}
    for name, value in read_config(path, small.task, as_text=True).items():
        if name not in known:
            raise UserError(f"{path}: there is no option {name}.{did_you_mean(name, known)}")
        words = as_flags(path, name, value, hints[name])
        if words is None:
            unset[name] = None
        argv += words or []
    try:
        return _given_in(_parse_flags(small, argv), argv) | unset
    except SystemExit:
        raise UserError(f"the option named above comes from {path}.") from None


def _given_in(values: dict[str, Any], argv: Sequence[str]) -> dict[str, Any]:
    """The entries of `values` that `argv` has a flag for."""
    flags = (re.match(r"--([\w-]+)", word) for word in argv)
    names = {match[1].replace("-", "_") for match in flags if match}
    names |= {name.removeprefix("no_") for name in names if name not in values}
    return {name: value for name, value in values.items() if name in names}


def _is_installed() -> bool:
    """Whether the running script is one that came with the package."""
    return (
        __name__.startswith("visionloops.")
        and Path(__file__).parents[1] == Path(sys.argv[0]).parent
    )


def _parse_flags(defaults: Options, argv: Sequence[str]) -> dict[str, Any]:
    """Every option's value after `argv`. tyro gets nested groups, so that `--help` has titles."""
    groups = fields_by_group(type(defaults))
    titled: dict[str, Any] = {}
    for cls, options in groups.items():
        title = (
            "script" if issubclass(cls, Options) else cls.__name__.removesuffix("Options").lower()
        )
        while title in titled or not title.isidentifier() or iskeyword(title):
            title += "_"
        titled[title] = _group(cls, {option.name for option in options}, defaults)
    nested = make_dataclass("Nested", [(title, type(group)) for title, group in titled.items()])
    parsed: Any = tyro.cli(
        nested,
        prog=f"visionloops train {defaults.task}" if _is_installed() else None,
        args=argv,
        default=nested(*titled.values()),
        description=type(defaults).__doc__,
        config=(tyro.conf.OmitArgPrefixes,),
        console_outputs=os.environ.get("RANK", "0") == "0",
    )
    return {
        option.name: getattr(getattr(parsed, title), option.name)
        for title, options in zip(titled, groups.values(), strict=True)
        for option in options
    }


def _group(cls: Any, own: set[str], defaults: Options) -> Any:
    """An instance of a group for tyro, in which any fields that belong to others are hidden."""
    values = {x.name: getattr(defaults, x.name) for x in fields(cls) if x.init}
    if own != values.keys():
        # A subclass, so that tyro still finds the docstrings of the fields.
        hidden = [
            (name, Annotated[Any, tyro.conf.Suppress], field(default=None))
            for name in values.keys() - own
        ]
        namespace = {"__doc__": cls.__doc__, "__post_init__": lambda self: None}
        cls = make_dataclass(cls.__name__, hidden, bases=(cls,), namespace=namespace)
    return cls(**{name: value for name, value in values.items() if name in own})


def as_flags(path: Path, name: str, value: Any, hint: Any) -> list[str] | None:
    """Turn an option's text in a YAML file into command-line words. None unsets the option."""
    kinds, words = _types_in(hint), value if isinstance(value, list) else [value]
    if not all(isinstance(word, str) for word in words):
        raise UserError(f"{path}: {name} takes a value or a list of them, and nothing nested.")
    is_sequence = bool(kinds & {tuple, list})
    if value == "" and not is_sequence:
        raise UserError(f"{path}: {name} has no value. Give one, or remove the line.")
    if value in _NULLS and type(None) in kinds:
        return None
    if bool in kinds and isinstance(value, str):
        if value.lower() not in _BOOLEANS:
            raise UserError(f"{path}: {name} is {value}, but takes true or false.")
        return [flag(name if _BOOLEANS[value.lower()] else f"no_{name}")]
    if not kinds & {str, Path}:  # so `64 64` is two numbers, and `1e4` an integer
        words = [_as_integer(w) if int in kinds else w for w in " ".join(words).split()]
    if is_sequence:
        return [flag(name), *(word for word in words if word not in ("", *_NULLS))]
    return [f"{flag(name)}={' '.join(words)}"]


def _types_in(hint: Any) -> set[Any]:
    """All the types that a type hint is made of."""
    return {get_origin(hint) or hint}.union(*map(_types_in, get_args(hint)))


def _as_integer(word: str) -> str:
    try:
        number = Decimal(word)
        return str(int(number)) if abs(number) < 2**64 and number == int(number) else word
    except ArithmeticError:
        return word
