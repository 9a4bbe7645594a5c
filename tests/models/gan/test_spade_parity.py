"""Parity with the original GAN and U-Net: imported weights must reproduce its recorded numbers."""

import sys
import types
from unittest import mock

import pytest
import torch
import yaml
from accelerate import Accelerator
from torch import nn

from common.errors import UserError
from common.sampling import Batch
from models.gan.convert import import_spade, load_discriminator
from models.segment.convert import import_unet
from tests.support.parity_cases import Case
from tests.support.running import options
from train_gan import generator_losses, hinge_loss, train_step
from train_segment import segmentation_loss
from training.loader import Step


def original_run(folder, *cases):
    """Write a run folder in the original's layout, with the first case's configuration."""
    state = {key: value for case in cases for key, value in case.state_dict().items()}
    for name, is_discriminator in [("model_gnet.pt", False), ("model_dnet.pt", True)]:
        part = {k: v for k, v in state.items() if k.startswith("module.disc_") == is_discriminator}
        if part:
            torch.save(part, folder / name)
    config = {key: cases[0].config[key] for key in ("model", "dataset")}
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    return folder


def layers(case):
    given = {k.removeprefix("input/"): x for k, x in case.tensors.items() if "input/" in k}
    found = {"valid": torch.ones_like(given["real"][:, 0], dtype=torch.bool)}
    found |= {name: given[name] / 255 for name in ("real", "fake") if name in given}
    found |= {"labels": given["seg"]} if "seg" in given else {}
    found |= {"dem": given["dem"].float()} if "dem" in given else {}
    return found | {"image": found["real"]}


def check(case, name, ours):
    expected = case.tensors[f"output/{name}"]
    torch.testing.assert_close(ours, expected, atol=case.tolerance["output_atol"], rtol=0)


def check_loss(case, name, ours):
    assert ours.item() == pytest.approx(case.scalars[name], rel=case.tolerance["loss_rtol"]), name


def check_gradients(case, prefix, parts):
    """Check every recorded gradient norm. `parts` maps the original's names to our modules."""
    expected = {k.split("/")[1]: v for k, v in case.scalars.items() if k.startswith(f"{prefix}/")}
    assert expected
    for name, norm in expected.items():
        gradients = [p.grad for p in nn.ModuleList(parts[name]).parameters()]
        ours = float(nn.utils.get_total_norm(gradients))
        assert ours == pytest.approx(norm, rel=case.tolerance["grad_norm_rtol"]), name


def parts_of(model):
    front = dict.fromkeys(["encoder", "init_conv"], (model.stem, model.encoder))
    return front | {
        "body": model.body,
        "head": model.body,
        "decoder": [model.decoder, model.to_image],
    }


@pytest.mark.parametrize(
    ("name", "variant"),
    [("fusion", "fusion"), ("seg", "labels"), ("concat", "concatenated"), ("raster", "rasters")],
)
def test_a_generator_matches_the_original(tmp_path, name, variant):
    case = Case(f"spade-{name}")
    model, batch = import_spade(original_run(tmp_path, case)), layers(case)
    assert model.config.variant == variant
    check(case, "eval", model(batch)[..., ::3, ::3])
    image = model.train()(batch)
    check(case, "train", image[..., ::3, ::3])
    check(case, "running_var_after", model.decoder[0].norm1.batch.running_var)
    check(case, "u_after", model.decoder[0].conv1.u)
    loss = (image - batch["real"]).square().mean()
    check_loss(case, "probe_loss", loss)
    loss.backward()
    check_gradients(case, "grad_norm", parts_of(model))


def test_the_discriminator_and_the_losses_match_the_original(tmp_path):
    case = Case("spade-discriminator")
    run, batch = original_run(tmp_path, Case("spade-fusion"), case), layers(case)
    model = load_discriminator(run, import_spade(run).config).eval()
    real, fake = model(batch, batch["real"]), model(batch, batch["fake"].requires_grad_())
    for scale in range(2):
        check(case, f"logits_real_{scale}", real.logits[scale])
        check(case, f"logits_fake_{scale}", fake.logits[scale])
        for j, features in enumerate(fake.features[4 * scale : 4 * scale + 4]):
            check(case, f"features_fake_{scale}_{j}", features[:, ::16, ::3, ::3])
    terms = generator_losses(fake, real)
    g_loss = terms["adversarial"] + case.config["lbda"] * terms["feature"]
    check_loss(case, "g_loss", g_loss)
    norm = torch.autograd.grad(g_loss, batch["fake"], retain_graph=True)[0].norm().item()
    expected = case.scalars["g_loss_grad_norm/fake"]
    assert norm == pytest.approx(expected, rel=case.tolerance["grad_norm_rtol"])
    d_loss = hinge_loss(real, fake)
    check_loss(case, "d_loss", d_loss)
    d_loss.backward()
    check_gradients(case, "d_loss_grad_norm", {f"disc_{s}": [model.scales[s]] for s in range(2)})


def test_the_scripts_step_is_the_originals(tmp_path):
    case, cfg = Case("spade-step"), options("train_gan", "--preset", "paper")
    generator = import_spade(original_run(tmp_path, case)).train()
    discriminator, checked = load_discriminator(tmp_path, generator.config), []
    adams = [torch.optim.Adam(m.parameters(), betas=(0.0, 0.9)) for m in (generator, discriminator)]
    parts = parts_of(generator) | {f"disc_{s}": [discriminator.scales[s]] for s in range(2)}
    for adam, name in zip(adams, ("g_grad_norm", "d_grad_norm"), strict=True):
        adam.register_step_pre_hook(
            lambda *_, name=name: (
                None if len(checked) > 1 else checked.append(check_gradients(case, name, parts))
            )
        )
    accelerator, batches = Accelerator(cpu=True), [Batch(layers(case), None, [])]
    first, second = (
        train_step(accelerator, generator, discriminator, adams, Step(n, 9, 9, 0, batches), cfg)
        for n in (1, 2)
    )
    assert len(checked) == 2
    check_loss(case, "g_loss", first["g_loss"])
    check_loss(case, "d_loss", first["d_loss"])
    check_loss(case, "g_loss_next", second["g_loss"])
    assert first["loss"] == first["g_loss"] + first["d_loss"]


def pickled_unet(folder, state, zipped=True):
    """Pickle a whole module as the original does, under a class that cannot be imported later."""
    module = types.ModuleType("models.unet")  # where the original defines its U-Net
    theirs = types.new_class("UNet", (nn.Module,))
    theirs.__module__ = module.__name__
    net = theirs()
    for key, tensor in state.items():
        *path, kind = key.split(".")
        owner = net
        for depth, name in enumerate(path, 1):
            if not hasattr(owner, name):
                owner.add_module(
                    name, nn.Conv2d(1, 1, 1) if depth == len(path) else nn.Sequential()
                )
            owner = getattr(owner, name)
        setattr(owner, kind, nn.Parameter(tensor))
    net.pool, net.relu = nn.MaxPool2d(2), nn.ReLU()
    module.UNet = theirs
    with mock.patch.dict(sys.modules, {module.__name__: module}):
        torch.save(net, folder / "nrw_unet.pt", _use_new_zipfile_serialization=zipped)
    (folder / "config.yml").write_text("dataset: {name: nrw, input: rgb}")
    return folder


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
def test_a_unet_in_torchs_old_format_is_refused_and_its_state_dict_is_not(tmp_path):
    state = Case("spade-unet").state_dict()
    with pytest.raises(UserError, match=r"save the model's state_dict\(\)"):
        import_unet(pickled_unet(tmp_path, state, zipped=False))
    torch.save(state, tmp_path / "nrw_unet.pt")
    assert import_unet(tmp_path).config.width == 64


def test_the_unet_matches_the_original(tmp_path):
    case = Case("spade-unet")
    model, batch = import_unet(pickled_unet(tmp_path, case.state_dict())), layers(case)
    logits, features = model(batch)
    check(case, "logits", logits[..., ::3, ::3])
    check(case, "fid_features", features)
    truth, predicted = model.config.encoding.one_hot(batch["labels"]) > 0, logits > 0
    iou = ((truth & predicted).sum((0, 2, 3)) / ((truth | predicted).sum((0, 2, 3)) + 1e-7)).mean()
    assert iou.item() == pytest.approx(case.scalars["threshold_iou"], abs=1e-4)
    loss = segmentation_loss(logits, batch["labels"], batch["valid"], "sigmoid")
    check_loss(case, "bce", loss)
    loss.backward()
    parts = {"down_path": model.encoder, "body": model.body, "upsamplers": model.enlarge}
    check_gradients(
        case, "grad_norm", parts | {"up_path": model.decoder, "last": [model.to_classes]}
    )
