"""The baselines and the curves of video prediction."""

import pytest
import torch
from scipy.ndimage import gaussian_filter

from common.sampling import Batch
from evaluation import ssim
from evaluation.lpips import LPIPS
from evaluation.vae import RolloutScorer
from models import VRNN, VRNNConfig
from training import Best, UserError, as_seeded


def summary(clips, futures, /, **options):
    model = VRNN(VRNNConfig(channels=1, size=clips.shape[3:], width=4))
    model.sample = lambda *_, **__: futures
    scorer = RolloutScorer(model, "l1", futures.shape[1], **options)
    with torch.no_grad():
        rows = scorer.score(Batch(clips, None, [*range(len(clips))]))
    table = {name: column.double().numpy() for name, column in rows.items()}
    assert {"mse", "psnr", "ssim"} <= scorer.plots(table).keys()
    return scorer.summarise(table)


def test_the_strongest_baseline_is_chosen_for_each_step():
    last, mean = torch.zeros(32, 32), torch.rand(1, 32, 32)
    last[14:18, 13:19] = 1
    blurred = torch.from_numpy(gaussian_filter(last, 2))
    clips = torch.stack([last, last, last, blurred, blurred, 0 * last, mean[0]])[None, :, None]
    scores = summary(clips, torch.zeros(1, 2, 5, 1, 32, 32), clips=as_seeded([mean[None]]))
    assert scores["baseline/strongest_mse"] < 1e-9
    assert [scores[f"baseline/strongest_ssim_at_{t}"] for t in (1, 3, 5)] == pytest.approx(
        [1] * 3, abs=1e-3
    )
    assert scores["baseline/mse"] == pytest.approx((clips[:, 2:] - last).square().mean().item())
    copy, strongest = (f"{scores[f'baseline/{x}ssim']:.4g}" for x in ("", "strongest_"))
    line = Best("val/kl").summary(scores)
    assert f"val/ssim {scores['val/ssim']:.4g} (baseline {strongest})" in line and copy not in line


def test_the_samples_mean_and_their_variance():
    clips = torch.full((1, 4, 1, 16, 16), 0.5)
    futures = (
        torch.tensor([[0.3, 0.2], [0.7, 0.6]]).view(1, 2, 2, 1, 1, 1).expand(1, 2, 2, 1, 16, 16)
    )
    scores = summary(clips, futures)
    assert [scores[f"val/mse_of_mean_at_{t}"] for t in (1, 2)] == pytest.approx([0, 0.01], abs=1e-7)
    assert scores["val/sample_variance"] == pytest.approx(0.08)
    assert "val/sample_variance" not in summary(clips, futures[:, :1])


def test_lpips_picks_the_nearest_rollout_and_has_baselines(random_vgg):
    clips, lpips = torch.rand(2, 4, 1, 16, 16), LPIPS(random_vgg)
    truth = clips[:, 2:]
    futures = torch.stack([1 - truth, 0.9 * truth], dim=1)
    scores = summary(clips, futures, lpips=lpips)
    expected = lpips(0.9 * truth.flatten(0, 1), truth.flatten(0, 1)).mean().item()
    copy = lpips(clips[:, [1, 1]].flatten(0, 1), truth.flatten(0, 1)).mean().item()
    assert (scores["val/lpips"], scores["baseline/lpips"]) == pytest.approx(
        (expected, copy), rel=1e-3
    )
    assert scores["baseline/strongest_lpips"] <= scores["baseline/lpips"]
    assert scores["val/ssim"] == pytest.approx(ssim(0.9 * truth, truth).mean().item())


def test_the_mean_frame_sees_no_future_and_skips_bad_clips():
    class Clips:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            if index == 1:
                raise UserError("damaged")
            return torch.tensor([51 * index, 255]).byte().view(2, 1, 1, 1).expand(2, 1, 16, 16)

    clips = torch.tensor([1, 1, 0.2]).view(1, 3, 1, 1, 1).expand(1, 3, 1, 16, 16)
    scores = summary(clips, clips[:, None, 2:], clips=as_seeded(Clips()))
    assert scores["baseline/strongest_mse"] < 1e-12
