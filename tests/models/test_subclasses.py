"""A subclass of `Pretrained` may use torch's usual idioms."""

import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from torch import nn

from common.errors import UserError
from models import VRNN
from models.pretrained import Pretrained
from tests.support.running import call


@dataclass(frozen=True)
class MineConfig:
    width: int = 3
    table: int = 3
    reads_values: bool = False


class Mine(Pretrained):
    task, config_class = "mine", MineConfig

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.first, self.tied = (nn.Linear(config.width, config.width) for _ in range(2))
        self.tied.weight = self.first.weight
        self.again = self.first
        self.register_buffer("std", torch.linspace(1, 2, config.table), persistent=False)
        self.offset = torch.arange(3.0)
        self.unused = random.random(), np.random.rand()
        self.rates = torch.linspace(0, 1, 3).tolist() if config.reads_values else None

    def forward(self, x):
        return self.again(self.tied(self.first(x / self.std + self.offset)))


def save_as_accelerate_does(model, folder):
    Accelerator(cpu=True).save(model.state_dict(), folder / "model.safetensors", True)


@pytest.mark.parametrize("reads_values", [False, True])
@pytest.mark.parametrize(
    "save",
    [
        Mine.save_pretrained,
        lambda model, folder: safetensors.torch.save_model(model, folder / "model.safetensors"),
        save_as_accelerate_does,
    ],
    ids=["save_pretrained", "save_model", "accelerate"],
)
def test_buffers_attributes_and_tied_weights_come_back(save, reads_values, tmp_path):
    model, x = Mine(MineConfig(reads_values=reads_values)), torch.ones(1, 3)
    save(model, tmp_path)
    model.save_config(tmp_path)
    loaded = Mine.from_pretrained(tmp_path)
    assert torch.equal(loaded(x), model(x))
    assert loaded.again is loaded.first and loaded.tied.weight is loaded.first.weight


def test_loading_draws_no_global_random_number():
    weights, draws = Mine(MineConfig()).state_dict(), []
    for load in (False, True):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        if load:
            Mine.from_weights(MineConfig(), weights)
        draws.append((torch.rand(()).item(), np.random.rand(), random.random()))
    assert draws[0] == draws[1]


def test_a_missing_or_an_unknown_weight_is_refused():
    weights = Mine(MineConfig()).state_dict()
    with pytest.raises(RuntimeError, match="other is not part"):
        Mine.from_weights(MineConfig(), weights | {"other": torch.ones(1)})
    del weights["tied.bias"]
    with pytest.raises(RuntimeError, match=r"tied\.bias is missing"):
        Mine.from_weights(MineConfig(), weights)


def test_a_config_that_implies_a_huge_buffer_is_refused(tmp_path):
    Mine(MineConfig()).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    stored["config"]["table"] = 2**40
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"damaged.*far more than the weights"):
        Mine.from_pretrained(tmp_path)


def test_a_model_from_a_run_can_be_flattened_and_serialised(tmp_path):
    call("train_vae", "--steps", 1, "--out", tmp_path)
    model = VRNN.from_pretrained(tmp_path)
    nn.utils.parameters_to_vector(model.parameters())
    safetensors.torch.save(model.state_dict())
