"""The VRNN's training pass, rollouts, blocks, model folder and importer."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from common.errors import UserError
from common.sampling import Noise
from models import VRNN, VRNNConfig
from models.layers import Gaussian, kl, kl_at_sample, log_softplus
from models.vae.blocks import LatentBranch, LSTMState, conv3x3
from models.vae.convert import load_vrnn
from tests.support.parity_cases import Case

TINY = VRNNConfig(size=(32, 32), width=4)


def noise(*keys):
    return Noise([(key,) for key in keys], torch.device("cpu"))


def perturbed(config=TINY):
    """Build a model with noise added to its weights, so that no layer is still zero-initialised."""
    torch.manual_seed(0)
    model = VRNN(config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def clips_for(config, batch=2, frames=4):
    generator = torch.Generator().manual_seed(1)
    return torch.rand(batch, frames, config.channels, *config.size, generator=generator)


@pytest.mark.parametrize(("levels", "original"), [(3, 207_890_619), (1, 151_423_931)])
def test_the_paper_model_is_the_original_without_its_unused_taps(levels, original):
    with torch.device("meta"):
        model = VRNN(VRNNConfig(levels=levels, conditioned_prior=False))
    assert sum(p.numel() for p in model.parameters()) == original - 58_884_096


@pytest.mark.parametrize(
    "changes",
    [
        {"size": (128, 128)},
        {"size": (16, 48), "levels": 1, "channels": 1},
        {"size": (48, 32), "fine_latents": (3, 2), "width_factors": (1, 1, 3, 3, 5, 16)},
        {"predict_change": True},
        {"predict_change": True, "context": 1, "channels": 1},
        {"conditioned_prior": False, "context": 3},
        {"patch": 2, "skips": True},
        {"patch": 2, "size": (64, 32), "predict_change": True},
        {"patch": 2, "warp": 2, "context": 1, "skips": True},
        {"size": (48, 32), "warp": 1, "levels": 1, "context": 3},
        {"patch": 2, "size": (32, 96), "warp": 4, "sprites": 2, "channels": 1, "context": 3},
        {"warp": 2, "sprites": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("loss", ["l1", "bce"])
def test_every_variant_trains_all_its_parameters_and_rolls_out(changes, loss):
    config = replace(TINY, **changes)
    model, clips = perturbed(config), clips_for(config, frames=config.context + 2)
    out = model(clips)
    (out.error(clips[:, config.context :], loss).sum() + out.kl().sum()).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    futures = model.sample(clips, 3, samples=2)
    assert futures.shape == (2, 2, 3, config.channels, *config.size)
    assert 0 <= futures.min() <= futures.max() <= 1


def test_a_new_model_starts_with_no_kl():
    assert VRNN(TINY)(clips_for(TINY)).kl().max() < 0.1


def test_a_new_change_model_copies_the_last_frame():
    clips = clips_for(TINY)
    futures = VRNN(replace(TINY, predict_change=True)).sample(clips, 2)
    assert torch.equal(futures[:, 0], clips[:, -1:].expand(-1, 2, -1, -1, -1))


def test_a_change_model_keeps_static_regions_exact():
    clips = clips_for(TINY, frames=2)
    clips[:, 1, :, :16] = clips[:, 0, :, :16]
    future = perturbed(replace(TINY, predict_change=True)).sample(clips, 1)[:, 0, 0]
    assert torch.equal(future[..., :14, :], clips[:, 1, :, :14])
    assert (future - clips[:, 1])[..., 16:, :].abs().mean() > 0.01


@pytest.mark.parametrize("conditioned", [True, False])
def test_only_the_conditioned_prior_sees_the_coarser_latents(conditioned):
    model = perturbed(replace(TINY, conditioned_prior=conditioned))
    first, second = (model(clips_for(TINY), noise(k, k + 1)).priors[2].mean for k in (0, 2))
    assert torch.equal(first, second) != conditioned


@pytest.mark.parametrize("predict_change", [False, True])
def test_a_rollout_is_the_training_pass_on_its_own_frames_and_latents(predict_change):
    model = perturbed(replace(TINY, predict_change=predict_change))
    context = clips_for(TINY, frames=2)
    prior_outputs = [[], [], []]
    hooks = [
        prior.register_forward_hook(lambda _, __, out, kept=kept: kept.append(out[0]))
        for prior, kept in zip(model.priors, prior_outputs, strict=True)
    ]
    future = model.sample(context, 3, temperature=0)[:, 0]
    for hook in hooks:
        hook.remove()
    for posterior, steps in zip(model.posteriors, prior_outputs, strict=True):
        same = Gaussian(*map(torch.cat, zip(*steps, strict=True)))
        posterior.register_forward_hook(lambda _, __, out, same=same: (same, out[1]))

    out = model(torch.cat([context, future], dim=1), torch.zeros)
    dropped = 1 / 255 if predict_change else 0
    torch.testing.assert_close(out.frames.clamp(0, 1), future, atol=1e-4 + dropped, rtol=0)
    assert out.kl().max() < 1e-3


def test_a_longer_rollout_keeps_the_earlier_frames():
    model, clips = perturbed(), clips_for(TINY)
    short, long = (model.sample(clips, steps, samples=2, noise=noise(0, 1)) for steps in (2, 4))
    assert torch.equal(long[:, :, :2], short)
    assert not torch.equal(short[:, 0], short[:, 1])


def test_futures_do_not_depend_on_the_rest_of_the_batch():
    model, clips = perturbed(), clips_for(TINY)
    together = model.sample(clips, 2, samples=3, noise=noise(0, 1))
    alone = model.sample(clips[1:], 2, samples=3, noise=noise(1))
    torch.testing.assert_close(together[1:], alone, atol=1e-3, rtol=0)


def test_a_rollout_costs_in_proportion_to_its_horizon():
    def gflop(horizon):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            model = VRNN(VRNNConfig()).requires_grad_(False)
            model.sample(torch.empty(1, 2, 3, 64, 64), horizon)
        return counter.get_total_flops() / 1e9

    one, two, all_28 = gflop(1), gflop(2), gflop(28)
    assert all_28 == pytest.approx(one + 27 * (two - one))
    assert all_28 < 22_108 / 20  # the original's GFLOP for 28 frames


def test_the_centre_tap_equals_the_padded_kernel_and_keeps_its_initialisation():
    layer, x = conv3x3(40, 24, top=True), torch.randn(3, 40, 1, 1)
    full = torch.randn(24, 40, 3, 3)
    full[:, :, 1:2, 1:2] = layer.weight
    torch.testing.assert_close(layer(x), F.conv2d(x, full, layer.bias, padding=1))
    assert 0.9 < layer.weight.abs().max() * (9 * 40) ** 0.5 <= 1


def test_projecting_before_upsampling_equals_the_concatenated_head():
    branch = LatentBranch(8, 4, [3, 5], top=False)
    torch.nn.init.ones_(branch.head_norm.weight)
    x, coarser = torch.randn(2, 8, 8, 12), [torch.randn(2, 3, 1, 1), torch.randn(2, 5, 2, 3)]
    ours, state = branch(x, coarser, LSTMState(x, x))

    joined = torch.cat([*(F.interpolate(z, size=(8, 12)) for z in coarser), state.hidden], dim=1)
    weight = torch.cat([layer.weight for layer in [*branch.head_coarser, branch.head]], dim=1)
    plain = branch.head_norm(F.conv2d(joined, weight, branch.head.bias))
    torch.testing.assert_close(ours.mean, plain[:, :4], atol=1e-5, rtol=0)


def test_both_forms_of_the_kl_agree_with_torch():
    torch.manual_seed(0)
    q, p = (Gaussian(torch.randn(5), torch.rand(5)) for _ in range(2))
    expected = kl_divergence(*(Normal(d.mean, (d.log_var / 2).exp()) for d in (q, p)))
    torch.testing.assert_close(kl(q, p), expected)
    estimate = kl_at_sample(q.draw(torch.randn(200_000, 5)), q, p).mean(dim=0)
    torch.testing.assert_close(estimate, expected, atol=0.02, rtol=0.02)


def test_saturation_leaves_losses_and_gradients_finite():
    raw = torch.tensor([-200.0, -15.0, 0.0, 200.0], requires_grad=True)
    log_softplus(raw).sum().backward()
    torch.testing.assert_close(log_softplus(raw), F.softplus(raw.double()).log().float())
    assert raw.grad[:2].tolist() == pytest.approx([1, 1])

    model, clips = VRNN(TINY), torch.zeros(1, 3, 3, 32, 32)
    torch.nn.init.constant_(model.to_frame.bias, 200.0)
    model(clips).error(clips[:, 2:], "bce").sum().backward()
    assert model.to_frame.bias.grad.tolist() == pytest.approx([32 * 32] * 3)


def test_a_model_folder_round_trips_and_keeps_other_files(tmp_path):
    model = perturbed(replace(TINY, fine_latents=(3, 2), frame_stride=2))
    VRNN(TINY).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "notes.txt").write_text("mine")
    model.save_pretrained(tmp_path / "model")
    loaded = VRNN.from_pretrained(str(tmp_path / "model"))
    assert loaded.config == model.config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert (tmp_path / "model" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format version 99"),
        ({"model": "GQN"}, "holds a GQN, not a VRNN"),
        ({"config": {"width": 8}}, "damaged"),
        ({"config": {"depth": 8}}, "damaged"),
    ],
)
def test_a_foreign_model_folder_is_refused(change, message, tmp_path):
    VRNN(TINY).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        VRNN.from_pretrained(tmp_path)


@pytest.mark.parametrize("clips", [torch.rand(1, 1, 3, 32, 32), torch.rand(2, 3, 32, 32)])
def test_clips_of_another_shape_are_refused(clips):
    with pytest.raises(UserError, match="2 or more frames, 3, 32, 32"):
        VRNN(TINY).sample(clips, 1)


def test_the_importer_runs_no_pickled_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "model.pth").write_bytes(pickle.dumps(Trap(), protocol=2))
    with pytest.raises(UserError, match="can run code"):
        load_vrnn(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_the_importer_explains_why_it_refuses_a_file(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    case = Case("vrnn-single")
    path = case.checkpoint(tmp_path / "checkpoints")
    whole = path.read_bytes()
    for content, message in [
        (torch.zeros(3), "not a state dict"),
        ({"fc.weight": torch.zeros(3)}, "not a checkpoint of the original"),
        (case.state_dict() | {"more": torch.zeros(3)}, "does not fit"),
    ]:
        torch.save(content, path)
        with pytest.raises(UserError, match=message):
            load_vrnn(path)
    path.write_bytes(whole[:5000])
    with pytest.raises(UserError, match="cannot read"):
        load_vrnn(path)
    (tmp_path / "config.json").write_text('{"dataset": "cityscapes128"}')
    with pytest.raises(UserError, match="128x128"):
        load_vrnn(path)
