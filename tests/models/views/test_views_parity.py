"""GQN and JUMP reproduce the originals' outputs from the originals' checkpoints."""

import pytest
import torch

from common.errors import UserError
from common.viewpoints import Views
from models.views.base import gaussian_nll
from models.views.convert import import_gqn, import_jump, load_view_model
from tests.support.parity_cases import Case

pytestmark = pytest.mark.xdist_group("views_parity")  # an unshared GQN takes a gigabyte

GQN_MODULES = {"phi": "encoder", "inference_core": "inference", "generation_core": "generator"}
GQN_MODULES |= {"eta_pi": "prior", "eta_e": "posterior", "eta_g": "to_image"}
JUMP_MODULES = {"m_theta": "encoder", "prior": "prior", "posterior": "posterior"}
JUMP_MODULES |= {"m_gamma": "renderer", "transconv": "to_image"}


def replay(case, name):
    """A noise source that returns the case's recorded samples."""

    def noise(shape):
        eps = case.tensors[f"noise/{name}"].transpose(0, 1)
        assert eps.shape == shape
        return eps

    return noise


def check(case, name, ours):
    limits = {key: case.tolerance[key] for key in ("rtol", "atol")}
    torch.testing.assert_close(ours, case.tensors[f"output/{name}"], **limits)


def check_pass(case, out):
    for name, layers in [("prior_stats", out.priors), ("posterior_stats", out.posteriors)]:
        check(case, name, torch.stack([torch.cat(x, dim=-1) for x in layers]).movedim(-1, 2))
    check(case, "kl", out.kl())


def check_gradients(case, model, modules, prefix):
    for theirs, ours in modules.items():
        squares = sum(p.grad.double().square().sum() for p in getattr(model, ours).parameters())
        expected = case.scalars[f"{prefix}/{theirs}"]
        assert squares.sqrt().item() == pytest.approx(
            expected, rel=case.tolerance["grad_norm_rtol"]
        )


@pytest.mark.parametrize("name", ["gqn-tower", "gqn-pool", "gqn-pyramid"])
def test_gqn_matches_the_original(name, tmp_path):
    case = Case(name)
    file = case.checkpoint(tmp_path, prefix="module.")
    model = import_gqn(file, case.config["representation"], case.config["L"])
    file.unlink()
    given = {key.removeprefix("input/"): x for key, x in case.tensors.items()}
    context = Views(given["context_frames"], given["context_cameras"])
    query = Views(given["query_frame"][:, None], given["query_camera"][:, None])
    torch.testing.assert_close(model.viewpoints(context.cameras), given["context_viewpoints"])

    scene = model.represent(context).movedim(-1, 1)
    check(case, "r", scene[..., 1::5, 1::5] if name == "gqn-tower" else scene)
    out = model(context, query, replay(case, "posterior"))
    check_pass(case, out)
    check(case, "mean", out.images[:, 0, :, ::3, ::3])
    check(case, "sse", out.squared_error(query))
    nll = gaussian_nll(out.squared_error(query), 3 * 64 * 64, case.config["sigma"])
    check(case, "elbo", -nll - out.kl())
    (nll + out.kl()).mean().backward()
    check_gradients(case, model, GQN_MODULES, "grad_norm")
    sampled = model.sample(context, query.cameras, noise=replay(case, "prior"))
    check(case, "generate", sampled[:, 0, :, ::3, ::3])


def test_jump_matches_the_original(tmp_path):
    case = Case("jump")
    model = import_jump(case.checkpoint(tmp_path))
    assert sum(p.numel() for p in model.parameters()) == 10_251_111
    views = Views(case.tensors["input/frames"], case.tensors["input/cameras"])
    context, targets = (
        views.take(case.tensors[f"input/{role}_index"].tolist()) for role in ("context", "target")
    )
    for name, some in [("r_context", context), ("r_target", targets)]:
        check(case, name, model.represent(some).movedim(-1, 1)[..., 1::4, 1::4])

    out, variance = model(context, targets, replay(case, "posterior")), case.config["pixel_var"]
    check_pass(case, out)
    check(case, "mean", out.images[..., ::5, ::5])
    noisy = out._replace(images=out.images + variance**0.5 * case.tensors["noise/pixel"].float())
    for suffix, result in [("", noisy), ("_noiseless", out)]:
        loss = result.kl() + result.squared_error(targets) / variance
        check(case, f"loss{suffix}", loss)
        model.zero_grad()
        loss.mean().backward(retain_graph=True)
        check_gradients(case, model, JUMP_MODULES, f"grad_norm{suffix}")

    for name, given, cameras in [("generate", context, targets), ("reconstruct", views, views)]:
        sampled = model.sample(given, cameras.cameras, noise=replay(case, f"prior_{name}"))
        check(case, name, sampled[..., ::5, ::5])


def test_what_a_checkpoint_does_not_say_is_asked_for(tmp_path):
    names = ["eta_g.weight", "phi.conv1.weight", "generation_core.core.forget.weight"]
    file = tmp_path / "model-final.pt"
    torch.save(dict.fromkeys(names, torch.zeros(1)), file)
    with pytest.raises(UserError, match="add --encoder tower or --encoder pool"):
        load_view_model(file)
    with pytest.raises(UserError, match="add --layers"):
        load_view_model(file, "pool")
    with pytest.raises(UserError, match="not a checkpoint of the original GQN"):
        load_view_model(file, "pool", 12)


def test_a_checkpoint_of_the_sketch_fork_still_encodes_the_yaw_twice(tmp_path):
    # The fork has 1 image channel, 1 latent channel and a viewpoint of 8.
    narrower = {3: 1, 6: 2, 7: 8, 263: 264, 650: 649, 394: 393}
    weights = {
        name: torch.zeros(1).expand([narrower.get(n, n) for n in shape[:2]] + shape[2:])
        for name, (shape, _, _) in Case("gqn-pool").manifest["weights"].items()
    }
    stored = {"model_state_dict": weights, "optimizer_state_dict": {}, "time_step": 5, "sigma": 2.0}
    file = tmp_path / "20190101120000model-5.pt"
    torch.save(stored, file)
    model = import_gqn(file, "tower", 2)
    assert (model.config.channels, model.config.latent, model.config.camera_entries) == (1, 1, 6)
    a = torch.tensor(0.5)
    expected = torch.tensor([1, 2, 3, a.cos(), a.sin(), a.cos(), a.sin(), 2.7])
    torch.testing.assert_close(model.viewpoints(torch.tensor([1, 2, 3, a, 0.9, 2.7])), expected)
