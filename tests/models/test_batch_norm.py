"""Batch norm that is synchronised across two ranks must match one process with the whole batch."""

import time

import torch
from torch import distributed, multiprocessing, nn

from models.layers import SyncedBatchNorm
from models.matching.blocks import ContextNorm

SHARDS = [slice(0, 2), slice(2, 5)]  # of different sizes


def train(norm, shard):
    """Run two passes on a shard. Returns per-sample tensors, parameter gradients and buffers."""
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(2, 5, 3, 4, 6, generator=generator)
    x = (x + 30)[shard].requires_grad_()
    norm.weight.data, norm.bias.data = torch.randn(2, 3, generator=generator)
    norm(2 * x.detach())
    y = norm(x)
    (y * weights[shard]).sum().backward()
    gradients = {"weight": norm.weight.grad, "bias": norm.bias.grad}
    return {"y": y.detach(), "x": x.grad}, gradients, dict(norm.named_buffers())


class ImageContextNorm(ContextNorm):
    """Context norm for (B, C, H, W) images, whose pixels are the points."""

    def forward(self, x):
        return super().forward(x.permute(2, 3, 0, 1)).permute(2, 3, 0, 1)


def run_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = [train(kind(3), SHARDS[rank]) for kind in (SyncedBatchNorm, ImageContextNorm)]
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()
    time.sleep(0.5)  # wait before exiting, as training/start.py does


def test_two_processes_normalise_as_one_does(tmp_path):
    multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    ranks = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for reference, first, second in zip(
        (nn.BatchNorm2d(3), ImageContextNorm(3)), *ranks, strict=True
    ):
        by_sample, gradients, buffers = train(reference, slice(None))
        close = {"atol": 1e-4, "rtol": 1e-5}
        joined = {name: torch.cat([first[0][name], second[0][name]]) for name in by_sample}
        torch.testing.assert_close(joined, by_sample, **close)
        summed = {name: first[1][name] + second[1][name] for name in gradients}
        torch.testing.assert_close(summed, gradients, **close)
        torch.testing.assert_close(first[2], buffers, **close)
        torch.testing.assert_close(second[2], first[2], atol=0, rtol=0)
