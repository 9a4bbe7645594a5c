"""Every model behaves as any `nn.Module` does, and is clear about inputs that it cannot take."""

import copy
import warnings
from functools import cache

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import models
from common.errors import UserError
from common.land import GEONRW, RAW_HEIGHTS, LandEncoding
from common.viewpoints import POSE_ENTRIES, Views
from models import fast_paths
from models.gan import Discriminator
from models.matching import fast_paths as matching_fast_paths
from models.pretrained import Pretrained

LAND = LandEncoding(GEONRW.classes[:3], (*GEONRW.scalings, RAW_HEIGHTS))
FUSION = models.SPADEConfig(
    LAND, ("labels", "sar"), width=4, levels=1, label_width=4, body_blocks=1
)
VIEWS = {"size": (8, 8), "layers": 3, "width": 4, "inference_width": 4, "canvas_width": 4}
VIEWS |= {"kernel": 3, "encoder_widths": (4, 4, 4), "encoder_strides": (2,), "stride": 4}
SLOTS = {"size": (8, 8), "slots": 2, "iterations": 2, "latent": 2, "refiner_widths": (4,)}
SLOTS |= {"decoder_width": 4, "decoder_layers": 2, "lstm_width": 4}


def noise(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def views():
    return Views(torch.rand(1, 2, 3, 8, 8), torch.randn(1, 2, POSE_ENTRIES))


def layers():
    return {"labels": torch.randint(3, (2, 8, 8)), "sar": torch.rand(2, 1, 8, 8)}


def build(name, **options):
    return getattr(models, name)(getattr(models, f"{name}Config")(**options))


CASES = {
    "vrnn": lambda: (
        build("VRNN", size=(16, 16), width=8, width_factors=(1, 1, 1, 1, 4, 4), context=1),
        (torch.rand(1, 3, 3, 16, 16), noise),
    ),
    "vsrnet": lambda: (build("VSRNet", widths=(4, 4)), (torch.rand(2, 3, 3, 4, 4),)),
    "recurrent": lambda: (build("RecurrentVSR", width=4, blocks=1), (torch.rand(2, 3, 3, 4, 4),)),
    "sganet": lambda: (build("SGANet", width=8, depth=1, clusters=4), (torch.randn(2, 48, 4),)),
    "spade": lambda: (models.SPADE(FUSION), (layers(),)),
    "discriminator": lambda: (Discriminator(FUSION, 4, 1), (layers(), torch.rand(2, 3, 8, 8))),
    "unet": lambda: (build("UNet", encoding=LAND, inputs=("sar",), width=2, levels=1), (layers(),)),
    "gqn": lambda: (build("GQN", **VIEWS, tile=True), (views(), views(), noise)),
    "gqn-shared": lambda: (build("GQN", **VIEWS, shared_core=True), (views(), views(), noise)),
    "jump": lambda: (
        build("JUMP", **VIEWS | {"stride": 8}, scene_width=4, read_width=4),
        (views(), views(), noise),
    ),
    "mulmon": lambda: (build("MulMON", **SLOTS), (views(), views(), noise)),
    "iodine": lambda: (build("IODINE", **SLOTS), (torch.rand(2, 3, 8, 8), noise)),
}
every_model = pytest.mark.parametrize("name", CASES)


@cache
def _case(name):
    torch.manual_seed(0)
    model, inputs = CASES[name]()
    with torch.no_grad():
        for parameter in model.parameters():  # zeros would hide the layers before them
            parameter += 0.1 * torch.randn_like(parameter)
    return model, inputs


def case(name):
    """A new model, and the arguments of its forward pass."""
    return copy.deepcopy(_case(name))


def floats(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.is_floating_point()]


def callable_layers(model):
    """The submodules, but for lists and for the `out_proj` that torch's attention never calls."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if name and not isinstance(layer, nn.ModuleList) and not name.endswith("out_proj")
    }


@pytest.fixture
def fast_paths_everywhere(monkeypatch):
    monkeypatch.setattr(fast_paths, "_MATMUL_MIN_WEIGHTS", 0)


@every_model
def test_weights_can_be_flattened_and_serialised_when_built_trained_or_loaded(name, tmp_path):
    model, inputs = case(name)
    sum(x.sum() for x in floats(model(*inputs))).backward()
    torch.optim.SGD(model.parameters(), 1e-6).step()
    nn.utils.parameters_to_vector(p.grad for p in model.parameters() if p.grad is not None)
    networks = [case(name)[0], model]
    if isinstance(model, Pretrained):
        model.save_pretrained(tmp_path)
        networks.append(type(model).from_pretrained(tmp_path))
    for network in networks:
        nn.utils.parameters_to_vector(network.parameters())
        state = network.state_dict()
        safetensors.torch.save(state)
        assert all(state[key].data_ptr() == p.data_ptr() for key, p in network.named_parameters())


@every_model
def test_channels_last_weights_change_no_result(name, fast_paths_everywhere):
    results = []
    for lay_out in (lambda model: None, fast_paths.use_channels_last):
        model, inputs = case(name)
        lay_out(model)
        outputs = floats(model(*inputs))
        sum(x.sum() for x in outputs).backward()
        results.append((outputs, {key: p.grad for key, p in model.named_parameters()}))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_loop_copies_a_weight_once_and_keeps_no_copy():
    conv = fast_paths.Conv2d(2, 2, 3)
    with fast_paths.weights_copied_once(conv):
        assert conv.channels_last_weight() is conv.channels_last_weight()
    fast_paths.use_channels_last(conv)
    assert conv.channels_last_weight() is conv.weight
    with fast_paths.weights_copied_once(conv):
        assert [*conv.state_dict()] == ["weight", "bias"]


@every_model
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
def test_hooks_fire_on_every_layer_and_change_no_result(name, training):
    model, inputs = case(name)
    expected = floats(copy.deepcopy(model).train(training)(*inputs))
    before, after = set(), set()
    for key, layer in callable_layers(model).items():
        layer.register_forward_pre_hook(lambda *_, key=key: before.add(key))
        layer.register_forward_hook(lambda *_, key=key: after.add(key))
    outputs = floats(model.train(training)(*inputs))
    assert before == after == {*callable_layers(model)}
    torch.testing.assert_close(outputs, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("vrnn", "decoder.0.lstm.from_hidden.0"),
        ("vsrnet", "fuse"),
        ("spade", "body.0.norm1.modulation"),
        ("spade", "body.0.norm1.modulation.2"),
        *[("sganet", f"first.attention.{x}") for x in ("edge", "edge_norm", "summary", "widen.1")],
        *[("sganet", x) for x in ("first.annular.within.0", "first.context.layer.linear1")],
        *[("gqn", x) for x in ("generator.0.paint", "inference.1.read_canvas", "to_image")],
        *[("gqn", x) for x in ("encoder.from_viewpoint", "generator.0.from_scene")],
        *[("jump", f"renderer.{x}") for x in ("paint", "read", "from_canvas", "from_viewpoint")],
        *[("iodine", f"decoder.{x}") for x in ("from_latent", "layers.0")],
    ],
)
def test_a_lone_hook_on_a_layer_with_a_fast_path_can_replace_its_output(name, key):
    model, inputs = case(name)
    # The reference has a hook on every layer, so it takes the plain form everywhere.
    reference, unhooked = copy.deepcopy(model), copy.deepcopy(model)
    for layer in reference.modules():
        layer.register_forward_hook(lambda *_: None)
    for network in (model, reference):
        network.get_submodule(key).register_forward_hook(lambda layer, x, y: 0.5 - y)
    outputs = floats(model(*inputs))
    torch.testing.assert_close(outputs, floats(reference(*inputs)), rtol=1e-3, atol=1e-3)
    assert not all(map(torch.allclose, outputs, floats(unhooked(*inputs))))


def penalty_gradients(name, plain):
    """The gradients of a gradient penalty, with respect to the inputs and the parameters."""
    model, inputs = case(name)
    inputs = tree_map_only(torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()), inputs)
    if plain:
        for layer in model.modules():
            layer.register_forward_hook(lambda *_: None)
    loss = sum(x.sin().mean() for x in floats(model(*inputs)))
    sources = [*floats(inputs), *model.parameters()]
    slopes = torch.autograd.grad(loss, sources, create_graph=True, materialize_grads=True)
    assert any(x.any() for x in slopes[: len(floats(inputs))])
    (loss + sum(x.square().sum() for x in slopes)).backward()
    return torch.cat([x.grad.flatten() for x in sources if x.grad is not None])


@every_model
def test_a_gradient_penalty_equals_that_of_the_plain_form(name, fast_paths_everywhere, monkeypatch):
    fast = penalty_gradients(name, plain=False)
    for module in (fast_paths, matching_fast_paths):
        monkeypatch.setattr(module, "is_eager_cpu", lambda x: False)
    plain = penalty_gradients(name, plain=True)
    assert (fast - plain).norm() < 2e-3 * plain.norm()


def test_vsrnets_gradient_reaches_every_frame_of_a_window():
    model, (windows,) = case("vsrnet")
    model(windows.requires_grad_()).luma.square().sum().backward()
    assert windows.grad.abs().sum(dim=(0, 2, 3, 4)).all()


def entry_points(name):
    """A model, and the arguments of each of its public methods."""
    model, inputs = case(name)
    first, latents = inputs[0], torch.randn(1, 2, 2, 2)
    calls = {"forward": inputs}
    if name == "vrnn":
        calls["sample"] = (first, 1)
    elif name == "vsrnet":
        calls |= dict.fromkeys(["upscale", "upscale_luma", "align"], inputs)
        calls["in_colour"] = (first, torch.rand(2, 1, 16, 16))
    elif name == "sganet":
        calls["estimate"] = (first[0], torch.rand(48), torch.ones(48), torch.ones(2, 2))
    elif name == "iodine":
        calls |= {"infer": (first,), "render": (latents,)}
    elif name == "mulmon":
        calls |= {"infer": (first,), "render": (latents, first.cameras)}
        calls["query"] = (model.first_posterior(1), first.cameras)
    elif isinstance(first, Views):
        calls |= {"sample": (first, first.cameras), "represent": (first,)}
        calls["viewpoints"] = (first.cameras,)
    return model, calls


@every_model
def test_a_numpy_array_in_any_argument_is_refused_with_the_remedy(name):
    model, calls = entry_points(name)
    for method, inputs in calls.items():
        for tensor in filter(torch.is_tensor, tree_leaves(inputs[method == "query" :])):
            if name == "unet" and tensor is inputs[0]["labels"]:  # which it does not read
                continue
            given = tree_map(lambda x, tensor=tensor: x.numpy() if x is tensor else x, inputs)
            with pytest.raises(UserError, match=r"of shape \(.*NumPy.*torch\.from_numpy"):
                getattr(model, method)(*given)


@pytest.mark.parametrize("name", ["unet", "gqn", "mulmon"])
def test_a_bare_array_in_place_of_views_or_layers_is_refused(name):
    model, (_, *others) = case(name)
    with pytest.raises(UserError, match=r"must be (Views|a dict).*from_numpy"):
        model(torch.rand(2, 3, 8, 8).numpy(), *others)


def scaled(inputs, convert):
    """`inputs` with each image converted."""
    return tree_map_only(torch.Tensor, lambda x: convert(x) if x.ndim > 3 else x, inputs)


with_images = pytest.mark.parametrize("name", [name for name in CASES if name != "sganet"])


@with_images
def test_uint8_images_are_refused_except_in_views(name):
    model, inputs = case(name)
    inputs = scaled(inputs, lambda x: (255 * x).byte())
    if isinstance(inputs[0], Views):
        model(*inputs)
        return
    with pytest.raises(UserError, match=r"floats in 0\.\.1.*uint8.*Divide it by 255"):
        model(*inputs)


@with_images
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
def test_floats_up_to_255_get_one_warning(name, training):
    model, inputs = case(name)
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        if not training:
            model.eval()(*inputs)
        for _ in range(2):
            model(*scaled(inputs, lambda x: 255 * x))
    assert ["divide them by 255" in str(warning.message) for warning in caught] == [True]


def test_heights_and_the_meta_device_get_no_warning():
    model = build("UNet", encoding=LAND, inputs=("sar", "dem"), width=2, levels=1).eval()
    given = layers() | {"dem": torch.full((2, 1, 8, 8), 900.0)}
    with warnings.catch_warnings(action="error"):
        model(given)
        model.to("meta")({name: x.to("meta") for name, x in given.items()})


def test_the_range_check_does_not_get_in_the_way_of_vmap():
    model, (windows,) = case("vsrnet")
    torch.vmap(model.eval().in_colour)(windows[None], torch.rand(1, 2, 1, 16, 16))
