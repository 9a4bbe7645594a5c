"""Parity with the original VRNN: imported weights must reproduce its recorded numbers."""

import numpy as np
import pytest
import torch

from data.video.synthetic import DigitPool, MovingDigits, sample_trajectory
from evaluation import psnr, ssim
from models.vae.convert import load_vrnn
from tests.support.parity_cases import Case

# The original's top-level modules, and ours that correspond to them.
PARTS = {
    "emb_net": ["encoder"],
    "render_nets": ["decoder", "to_frame"],
    "init_nets": ["decoder_starts"],
    "prior_nets": ["priors"],
    "posterior_nets": ["posteriors"],
    "prior_init_nets": ["prior_starts"],
    "posterior_init_nets": ["posterior_starts"],
}
# The part of each latent level's tensors that the parity cases store.
STORED = [np.s_[:], np.s_[:, :, ::8, ::2, ::2], np.s_[:, :, ::8, ::8, ::8]]


def replay(samples):
    """Make a noise source that returns the given samples in order."""
    samples = iter(samples)
    return lambda shape: next(samples).float().view(shape)


@pytest.mark.parametrize(("name", "prefix"), [("vrnn", "module."), ("vrnn-single", "")])
def test_the_training_pass_matches_the_original(name, prefix, tmp_path):
    case = Case(name)
    model = load_vrnn(case.checkpoint(tmp_path, prefix))
    levels = range(model.config.levels)
    clips = case.tensors["input/frames"] / 255
    features = {}
    for stage in (1, 5):
        model.encoder[stage].register_forward_hook(
            lambda _, __, x, s=stage: features.update({s: x})
        )

    out = model(clips, replay(case.tensors[f"noise/posterior_level{i}"] for i in levels))

    by_clip = {s: x.unflatten(0, (-1, len(clips))).transpose(0, 1) for s, x in features.items()}
    case.check("encoder_stage5", by_clip[5])
    case.check("encoder_stage1", by_clip[1][STORED[2]])
    case.check("reconstruction", out.frames[..., 1::3, ::3])
    for level in levels:
        for kind, gaussian in [("prior", out.priors[level]), ("posterior", out.posteriors[level])]:
            case.check(f"{kind}_mean_level{level}", gaussian.mean[STORED[level]])
            case.check(f"{kind}_logvar_level{level}", gaussian.log_var[STORED[level]])

    target = clips[:, case.config["n_ctx"] :]
    kl = out.kl(closed_form=False).mean(dim=0)
    ours = {f"rec_{loss}": out.error(target, loss).mean() for loss in ("l1", "l2", "bce")}
    ours |= {f"loss_kl_level{level}": kl[level] for level in levels}
    ours |= {"loss_rec": ours[f"rec_{case.config['rec_loss']}"], "loss_kl": kl.sum()}
    ours["loss"] = ours["loss_rec"] + case.config["beta"] * ours["loss_kl"]
    ours["loss"].backward()
    for part, modules in PARTS.items():
        gradients = [p.grad for m in modules for p in getattr(model, m).parameters()]
        ours[f"grad_norm/{part}"] = torch.nn.utils.get_total_norm(gradients)

    assert ours.keys() == case.scalars.keys()
    for key, expected in case.scalars.items():
        tolerance = case.tolerance["grad_norms_rtol" if "grad" in key else "losses_rtol"]
        assert ours[key].item() == pytest.approx(expected, rel=tolerance), key


@pytest.mark.parametrize("name", ["vrnn-sample", "vrnn-single"])
def test_rollouts_match_the_original(name, tmp_path):
    case = Case(name)
    model = load_vrnn(case.checkpoint(tmp_path))
    context = case.tensors["input/frames"][:, : case.config["n_ctx"]] / 255
    horizon = case.config["n_steps"]
    by_level = [case.tensors[f"noise/prior_level{i}"] for i in range(model.config.levels)]
    noise = replay(samples[:, step] for step in range(horizon) for samples in by_level)

    case.check("sample", model.sample(context, horizon, noise=noise)[:, 0, ..., 1::3, ::3])
    case.check("sample_mean", model.sample(context, horizon, temperature=0)[:, 0, ..., 1::3, ::3])


def test_moving_digits_match_the_original_generator():
    case = Case("vrnn-smmnist")
    randint = np.random.RandomState(7).randint
    paths = [[sample_trajectory(randint, 16, 20, (32, 32)) for _ in range(2)] for _ in range(2)]
    assert [[p.digit for p in clip] for clip in paths] == case.tensors[
        "output/digit_index"
    ].tolist()
    positions = [[p.positions for p in clip] for clip in paths]
    np.testing.assert_array_equal(positions, case.tensors["output/positions"].numpy())

    digits = MovingDigits(DigitPool("the case", case.tensors["input/digits"].numpy()), frames=20)
    randint = np.random.RandomState(7).randint
    clips = [digits.draw(randint) for _ in range(2)]
    np.testing.assert_array_equal(clips, case.tensors["output/frames"].numpy())


@pytest.mark.parametrize(("metric", "key"), [(psnr, "psnr"), (ssim, "ssim_gaussian11")])
def test_metrics_match_the_usual_protocol(metric, key):
    case = Case("vrnn-smmnist")
    clips = case.tensors["output/frames"] / 255
    expected = pytest.approx(case.scalars[f"copy_last_{key}"], abs=case.tolerance["scalars_atol"])
    assert metric(clips[:, 9:10], clips[:, 10:]).mean().item() == expected
