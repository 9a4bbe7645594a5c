import torch
from torch import distributed, multiprocessing, nn

from models.batch_norm import SyncedBatchNorm

SHARES = [slice(0, 2), slice(2, 5)]  # of different sizes


def train(norm, share):
    """Two passes on a share of the batch: outputs, input gradients, and the layer's tensors."""
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(2, 5, 3, 4, 6, generator=generator)
    x = (x + 30)[share].requires_grad_()
    norm.weight.data, norm.bias.data = torch.randn(2, 3, generator=generator)
    norm(2 * x.detach())
    y = norm(x)
    (y * weights[share]).sum().backward()
    shared = {"weight": norm.weight.grad, "bias": norm.bias.grad}
    return {"y": y.detach(), "x": x.grad}, shared, dict(norm.named_buffers())


def one_of_two(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(train(SyncedBatchNorm(3), SHARES[rank]), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_normalise_as_one_does(tmp_path):
    multiprocessing.spawn(one_of_two, (tmp_path,), nprocs=2)
    by_sample, gradients, buffers = train(nn.BatchNorm2d(3), slice(None))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))

    close = {"atol": 1e-4, "rtol": 1e-5}
    joined = {name: torch.cat([first[0][name], second[0][name]]) for name in by_sample}
    torch.testing.assert_close(joined, by_sample, **close)
    torch.testing.assert_close(
        {k: first[1][k] + second[1][k] for k in gradients}, gradients, **close
    )
    torch.testing.assert_close(first[2], buffers, **close)
    torch.testing.assert_close(second[2], first[2], atol=0, rtol=0)
