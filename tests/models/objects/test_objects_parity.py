"""MulMON and IODINE reproduce the originals' outputs from the originals' checkpoints."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from common.viewpoints import Views
from evaluation import colour_rmse, object_metrics
from models import MulMON
from models.objects.convert import import_iodine, import_mulmon
from tests.support.parity_cases import Case
from tests.support.running import options
from train_objects import iodine_loss, mulmon_loss

MODULES = {"lmbda0": "start", "decoder": "decoder", "refine_net": "refiner", "total": ""}
MODULES |= {"view_encoder": "view_encoder", "projector": "projector"}


def original_file(case, folder):
    weights = {f"module.{name}": tensor for name, tensor in case.state_dict().items()}
    torch.save({"epoch": 10, "model": weights, "optimizer": {}}, folder / "checkpoint-epoch10.pth")
    return folder / "checkpoint-epoch10.pth"


def mulmon(case, folder):
    """Import a case's model. The cases hold encoded viewpoints, so its cameras are set to raw."""
    model, c = import_mulmon(original_file(case, folder)), case.config
    assert model.config.viewpoint == {3: "azimuth", 7: "cos-sin"}[c["view_dim"]]
    changes = {"slots": c["slots"], "sigma": c["pixel_sigma"], "nll_weight": c["exp_nll"]}
    changes |= {"beta": c["kl_latent"], "viewpoint": "raw", "camera_entries": c["view_dim"]}
    return MulMON.from_weights(replace(model.config, **changes), model.state_dict())


def replay(*recorded):
    """A noise source that returns the recorded samples in order."""
    waiting = [eps.transpose(0, 1) for eps in recorded]

    def noise(shape):
        assert waiting[0].shape == shape
        return waiting.pop(0)

    return noise


def calls(module):
    """A list that collects the (inputs, output) of every call of `module`."""
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.append((inputs, output)))
    return seen


def check_scalar(case, name, ours):
    limits = {"rel": case.tolerance["scalars_rtol"], "abs": case.tolerance["scalars_atol"]}
    assert ours.mean().item() == pytest.approx(case.scalars[name], **limits), name


def check_gradients(case, model, modules):
    for theirs, ours in modules.items():
        gradients = [p.grad.flatten() for n, p in model.named_parameters() if n.startswith(ours)]
        expected = pytest.approx(
            case.scalars[f"grad_norm/{theirs}"], case.tolerance["grad_norm_rtol"]
        )
        assert torch.cat(gradients).double().norm().item() == expected, theirs


@pytest.mark.parametrize("name", ["mulmon", "mulmon-jaco"])
def test_a_training_step_of_mulmon_matches_the_original(name, tmp_path):
    case = Case(name)
    model, t, c = mulmon(case, tmp_path), case.tensors, case.config
    assert sum(p.numel() for p in model.parameters()) == 471_671 or name == "mulmon-jaco"
    views = Views(t["input/images"], t["input/viewpoints"] + 0.015 * t["noise/viewpoint"])
    decodes, updates = calls(model.decoder), calls(model.refiner)
    noise = replay(*t["noise/refine"], t["noise/query"])
    out = model(views.take(c["observed"]), views.take(c["query"]), noise)

    step = 8 if name == "mulmon" else 4
    case.check("first_decode", decodes[0][1][..., ::step, ::step])
    case.check("query_decode", decodes[-1][1].transpose(0, 1)[..., ::step, ::step])
    case.check("refine_vector", torch.stack([inputs[1] for inputs, _ in updates[:2]]))
    expected = t["output/refine_image"][:, :, :15]  # without the coordinates
    evidence = updates[1][0][0][..., 3::8, 3::8]
    torch.testing.assert_close(evidence, expected, atol=case.tolerance["outputs_atol"], rtol=0)
    after = [inputs[1].chunk(2, -1)[0] + output[0] for inputs, output in updates[3::4]]
    case.check("posterior", torch.stack(after))
    for view, iteration in np.ndindex(out.nll.shape[1:]):
        check_scalar(case, f"nll/view{view}/iter{iteration}", out.nll[:, view, iteration])
        check_scalar(case, f"kl/view{view}/iter{iteration}", out.kl[:, view, iteration])

    flags = ("--nll-weight", c["exp_nll"], "--beta", c["kl_latent"])
    terms = mulmon_loss(out, options("train_objects", *flags, "--target-weight", c["query_nll"]))
    for term, value in terms.items():
        check_scalar(case, term, value)
    sum(terms.values()).backward()
    check_gradients(case, model, MODULES)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_prediction_of_mulmon_matches_the_original_with_frozen_weights(mode, tmp_path):
    case = Case("mulmon-predict")
    model, t = mulmon(case, tmp_path).requires_grad_(False), case.tensors
    views = Views(t["input/images"], t["input/viewpoints"])
    observed, queried = (views.take(case.config[role]) for role in ("observed", "query"))
    with mode():
        seen = model.infer(observed, noise=replay(*t["noise/refine"]))
        posterior, projections = seen[-1].posterior, calls(model.projector)
        novel = model.query(posterior, queried.cameras, replay(t["noise/query"]))
        again = queried.cameras[:, :1].expand(-1, 4, -1)
        samples = model.query(posterior, again, replay(t["noise/uncertainty"])).image

    given = zip(*(view.slots for view in seen), strict=True)
    slots = type(novel)(
        *(torch.cat([torch.stack(a, 1), b], 1) for a, b in zip(given, novel, strict=True))
    )
    case.check("posterior", torch.cat(posterior, dim=-1))
    case.check("image", slots.image[..., ::4, ::4])
    case.check("masks", slots.masks[..., 0, ::4, ::4])
    case.check("components", (slots.logits.sigmoid() * slots.colours)[..., ::8, ::8])
    case.check("projected", projections[0][1])
    case.check("uncertainty", samples.var(dim=1).sum(dim=1)[..., ::4, ::4])
    predictions = [("rec", slots.image[:, :2], observed), ("qry", novel.image, queried)]
    for name, images, truth in predictions:
        check_scalar(case, f"rmse_{name}", colour_rmse(images, truth.pixels, torch.ones(2, 2)))


def test_a_training_step_of_iodine_matches_the_port(tmp_path):
    case = Case("mulmon-iodine")
    model, t = import_iodine(original_file(case, tmp_path)), case.tensors
    updates = calls(model.refiner)
    out = model(t["input/images"] / 255, replay(t["noise/refine"]))
    case.check("posterior", torch.cat(out.posterior, dim=-1))
    case.check("means", out.slots.colours[..., ::4, ::4])
    case.check("masks", out.slots.masks[..., 0, ::4, ::4])

    # The port's gradients have the opposite sign, and its channels a different order.
    evidence, vector, _ = updates[1][0]
    case.check("refine_vector", vector * torch.tensor([1, -1]).repeat_interleave(32))
    theirs = torch.cat([evidence[:, :, :8], evidence[:, :, 12:13], -evidence[:, :, 8:12]], dim=2)
    theirs = torch.cat([theirs, evidence[:, :, 13:]], dim=2)[..., 3::8, 3::8]
    expected = t["output/refine_image"][:, :, :15]
    torch.testing.assert_close(theirs, expected, atol=case.tolerance["outputs_atol"], rtol=0)

    for iteration in range(6):
        check_scalar(case, f"nll/iter{iteration}", out.nll[:, iteration])
        check_scalar(case, f"kl/iter{iteration}", out.kl[:, iteration])
    loss = iodine_loss(out, options("train_objects", "--beta", 1))["neg_elbo"]
    check_scalar(case, "loss", loss)
    loss.backward()
    modules = {"refine": "refiner", "decoder": "decoder", "posterior": "start", "total": ""}
    check_gradients(case, model, modules)
    tested = model.infer(t["input/images"] / 255, noise=replay(t["noise/refine"]))
    case.check("masks", tested.slots.masks[..., 0, ::4, ::4])


def test_the_segmentation_scores_match_the_originals_and_the_libraries():
    case = Case("mulmon-metrics")
    scenes = zip(
        *(case.tensors[f"input/{x}"] for x in ("true", "predicted", "components")), strict=True
    )
    tables = [
        object_metrics.overlap_table(true, ours, int(count), 7) for true, ours, count in scenes
    ]
    rules = {
        "miou_original": object_metrics.original_miou,
        "miou_hungarian": object_metrics.matched_miou,
    }
    rules |= {"ari": object_metrics.ari, "ari_foreground": object_metrics.foreground_ari}
    for name, rule in rules.items():
        ours = torch.tensor(np.stack([*map(rule, tables)]))
        case.check(name, ours.to(case.tensors[f"output/{name}"]))
