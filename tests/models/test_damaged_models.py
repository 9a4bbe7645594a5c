"""A damaged or mistyped model folder is refused by name, for every model."""

import copy
import json
import shutil
from functools import reduce
from operator import getitem

import pytest
import torch
from safetensors.torch import load_file, save_file

import models
from common.errors import UserError
from common.model_folder import find_model_folder, load_weights
from tests.stored_runs import STORED

RUNS = sorted(path.parent.name for path in STORED.glob("v1/*/config.yaml"))


@pytest.fixture(params=RUNS)
def stored(request):
    """A model's class, and a run folder of it."""
    run = STORED / "v1" / request.param
    name = json.loads((find_model_folder(run) / "config.json").read_text())["model"]
    return getattr(models, name), run


@pytest.fixture
def saved(stored, tmp_path):
    kind, run = stored
    kind.from_pretrained(run).save_pretrained(tmp_path / "model")
    return kind, tmp_path / "model"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite(saved, value):
    kind, folder = saved
    model, weights = kind.from_pretrained(folder), load_file(folder / "model.safetensors")
    name = next(name for name, x in weights.items() if x.is_floating_point())
    weights = weights | {name: torch.full_like(weights[name], value)}
    save_file(weights, folder / "other.safetensors")
    (folder / "other.safetensors").replace(folder / "model.safetensors")
    for load in (kind.from_pretrained, lambda path: load_weights(model, path)):
        with pytest.raises(UserError, match=f"{folder}.*{name} holds NaN or infinity"):
            load(folder)


def test_a_bit_that_has_flipped_in_a_model_folder(saved):
    kind, folder = saved
    flip_a_bit(folder / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged.*checksum"):
        kind.from_pretrained(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_checkpoint_that_differs_from_its_checksums(stored, name, tmp_path):
    kind, run = stored
    folder = shutil.copytree(run / "checkpoints/step-00000002", tmp_path / "copy")
    if name == "config.json":
        (folder / name).write_text((folder / name).read_text() + " ")
    else:
        flip_a_bit(folder / name)
    with pytest.raises(UserError, match=f"{name} is damaged.*checksum"):
        kind.from_pretrained(folder)


def test_a_mask_of_infinities_is_no_damage(tmp_path):
    net = torch.nn.Linear(1, 1)
    net.register_buffer("mask", torch.tensor([-torch.inf, 0]))
    save_file(net.state_dict(), tmp_path / "a.safetensors")
    load_weights(net, tmp_path / "a.safetensors")
    assert net.mask[0] == -torch.inf


def places(value, path=()):
    """The path to each value of a config. Of a list, only the first item."""
    keys = value if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def test_a_value_of_the_wrong_kind_in_the_config(saved):
    kind, folder = saved
    original = json.loads((folder / "config.json").read_text())
    for *parents, key in places(original["config"], ("config",)):
        edited = copy.deepcopy(original)
        is_text = key == "name" or parents[-1] == "names"
        for value in [{"a": 1}, float("nan"), *["blue"] * (not is_text)]:
            reduce(getitem, parents, edited)[key] = value
            (folder / "config.json").write_text(json.dumps(edited))
            with pytest.raises(UserError, match=r"config\.json is damaged"):
                kind.from_pretrained(folder)


@pytest.mark.parametrize(
    ("stored", "path", "value", "told"),
    [
        ("vae", ["frame_stride"], 0, "frame_stride is 0, but must be 1 or more"),
        ("vae", ["widht"], 2, "the unknown key widht"),
        ("views-jump", ["size"], [16], r"size is \[16\], but must be tuple"),
        ("segment", ["encoding", "classes", 0, "colour"], "blue", "colour of water is blue"),
        ("segment", ["encoding", "classes", 0, "values"], [], "values of water"),
        ("gan", ["encoding", "scalings", 1, "high"], [255], "a value for each channel"),
        ("gan", ["encoding", "scalings", 1, "high"], [0, 0, 0], "an empty range"),
    ],
    indirect=["stored"],
)
def test_the_message_names_what_was_mistyped(saved, path, value, told):
    kind, folder = saved
    edited = json.loads((folder / "config.json").read_text())
    reduce(getitem, path[:-1], edited["config"])[path[-1]] = value
    (folder / "config.json").write_text(json.dumps(edited))
    with pytest.raises(UserError, match=told):
        kind.from_pretrained(folder)
