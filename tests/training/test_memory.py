"""Activation checkpointing, the advice when memory runs out, and what stays float32 in bf16."""

import importlib

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from torch.overrides import TorchFunctionMode

import train_vae
from common.errors import UserError
from tests.support.running import call
from training import validation

RECOMPUTING = [
    ("train_vae",),
    ("train_views", "--layers", 8),
    ("train_views", "--layers", 8, "--shared-core"),
    ("train_views", "--layers", 8, "--no-shared-core"),
    ("train_views", "--layers", 8, "--arch", "jump"),
    ("train_objects", "--targets", 3),
    ("train_objects", "--arch", "iodine"),
]


class Enough(Exception):
    pass


def first_step(monkeypatch, tmp_path, script, *flags):
    """The gradients of a script's first step, and the bytes that autograd kept for them."""
    module, kept, gradients = importlib.import_module(script), {}, {}
    original = module.train_step

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def train_step(accelerator, model, optimizer, *rest):
        generator = torch.Generator().manual_seed(0)
        for name, p in model.named_parameters():
            p.data += 0.02 * torch.randn(p.shape, generator=generator)  # some start at zero
            p.register_post_accumulate_grad_hook(
                lambda p, name=name: gradients.update({name: p.grad.clone()})
            )
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            original(accelerator, model, optimizer, *rest)
        for p in model.parameters():
            kept.pop(p.untyped_storage().data_ptr(), None)
        raise Enough

    with monkeypatch.context() as patch, pytest.raises(Enough):
        patch.setattr(module, "train_step", train_step)
        call(script, *flags, "--out", tmp_path)
    return gradients, sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize("words", RECOMPUTING, ids=lambda words: " ".join(map(str, words)))
def test_checkpointing_gives_the_same_gradients_and_keeps_less(words, monkeypatch, tmp_path):
    plain, much = first_step(monkeypatch, tmp_path, *words)
    again, little = first_step(monkeypatch, tmp_path, *words, "--activation-checkpointing")
    assert plain.keys() == again.keys()
    scale = max(gradient.norm() for gradient in plain.values())
    for name, gradient in plain.items():
        assert (again[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-7 * scale, name
    assert little < 0.7 * much


def exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_suggests_both_cures(tmp_path, monkeypatch):
    monkeypatch.setattr(train_vae, "kl_weight", exhaust)
    with pytest.raises(UserError, match=r"out of memory.*--grad-accum.*--activation-checkpointing"):
        call("train_vae", "--out", tmp_path)


def test_running_out_of_gpu_memory_in_an_evaluation_suggests_a_smaller_one(tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(validation._HeldOutReader, "read", fail)
    with pytest.raises(UserError, match="lower --eval-batch-size"):
        call("train_vae", "--out", tmp_path, "--steps", 1)


class Dtypes(TorchFunctionMode):
    """The types that each torch function was given."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        floats = (x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point())
        name = getattr(function, "__name__", "")
        self.seen.setdefault(name, set()).update(x.dtype for x in floats)
        return function(*args, **kwargs or {})


FLOAT32 = {
    # The losses, from the variances on.
    "train_vae": ["binary_cross_entropy_with_logits", "softplus", "exp"],
    # The warp's grid and frames.
    "train_superres": ["grid_sample"],
    # The ranking of neighbours, and the eight-point fit.
    "train_matching": ["topk", "linalg_eigh"],
    # The spectral norm's power iteration.
    "train_gan": ["normalize"],
    # The cells' gates, and the KL.
    "train_views": ["sigmoid", "exp"],
    # The likelihood, the KL, and the gradient that the refiner is shown.
    "train_objects": ["logsumexp", "softmax", "exp", "std"],
}


@pytest.mark.parametrize("script", FLOAT32)
def test_under_bf16_the_delicate_parts_get_float32(script, monkeypatch, tmp_path):
    module, dtypes = importlib.import_module(script), Dtypes()
    original = module.train_step

    def train_step(accelerator, model, *rest):
        # As Accelerate prepares a model for bf16, which it allows once in a process.
        model.forward = convert_outputs_to_fp32(
            torch.autocast("cpu", torch.bfloat16)(model.forward)
        )
        with dtypes:
            original(accelerator, model, *rest)
        raise Enough

    monkeypatch.setattr(module, "train_step", train_step)
    with pytest.raises(Enough):
        call(script, "--out", tmp_path)
    assert torch.bfloat16 in set().union(*dtypes.seen.values())
    for name in FLOAT32[script]:
        assert dtypes.seen[name] <= {torch.float32, torch.float64}, name
