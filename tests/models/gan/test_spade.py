"""The SPADE generator's padding, range and importer, and the EMA and metrics used with it."""

import pickle
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch
import yaml

from common.errors import UserError
from common.land import GEONRW, RAW_HEIGHTS, LandClass, LandEncoding
from evaluation.class_metrics import class_metrics, confusion_matrix
from evaluation.frechet import frechet_distance
from models import SPADE, SPADEConfig, UNet, UNetConfig
from models.gan.convert import import_spade
from models.layers import update_ema
from tests.models.gan.test_spade_parity import original_run
from tests.support.parity_cases import Case

ENCODING = LandEncoding(GEONRW.classes, (*GEONRW.scalings, RAW_HEIGHTS))
TINY = SPADEConfig(ENCODING, ("dem", "labels"), width=4, levels=2, label_width=4, body_blocks=1)


def build(**changes):
    torch.manual_seed(0)
    return SPADE(replace(TINY, **changes))


def layers(width=64):
    torch.manual_seed(1)
    rasters = {"dem": torch.randn(2, 1, 16, width), "image": torch.rand(2, 3, 16, width)}
    return rasters | {"labels": torch.randint(11, (2, 16, width))}


@pytest.mark.parametrize("original", [False, True])
def test_only_the_original_padding_ties_the_image_to_its_position_in_the_crop(original):
    model, whole = build(original_padding=original), layers(256)
    for _ in range(10):  # let batch norm's statistics and the power iteration settle
        model(whole)
    part = model.eval()({name: x[..., 32:] for name, x in whole.items()})
    assert torch.allclose(part[..., 48:], model(whole)[..., 80:], atol=1e-5) != original


@pytest.mark.parametrize("original", [False, True])
def test_only_the_original_padding_paints_a_border_on_a_single_class(original):
    model = build(inputs=("labels",), original_padding=original)
    image = model({"labels": torch.arange(2)[:, None, None].expand(2, 32, 32)})
    assert (image.std((2, 3)).max() > 1e-3) == original


@pytest.mark.parametrize(("original", "darkest"), [(False, 0), (True, -1)])
def test_a_new_model_spans_black_to_white_and_no_more(original, darkest):
    model = build(original_range=original)
    model.to_image.bias.data = torch.tensor([-50.0, 50, 50])
    assert model(layers())[0, :2, 0, 0].tolist() == [darkest, 1]


@pytest.mark.parametrize("inputs", [("labels",), ("dem", "labels"), None])
@pytest.mark.parametrize("levels", [1, 3])
def test_no_output_depends_on_a_pixel_beyond_the_receptive_field(inputs, levels):
    model = (
        build(inputs=inputs, levels=levels)
        if inputs
        else UNet(UNetConfig(ENCODING, width=8, levels=levels))
    )
    run = model if inputs else lambda x: model(x).logits
    before = layers(256)
    model.eval()
    after = {
        name: torch.cat([x[..., :129].flip(0), x[..., 129:]], -1) for name, x in before.items()
    }
    changed = (run(before) != run(after)).flatten(0, 2).any(0).nonzero()
    assert 128 < changed.max() <= 128 + model.config.reach


def test_a_model_can_be_pickled_copied_and_stored_with_its_encoding(tmp_path):
    model = build()
    model(layers()).sum().backward()
    model.eval().save_pretrained(tmp_path)
    for other in (
        pickle.loads(pickle.dumps(model)),
        deepcopy(model),
        SPADE.from_pretrained(tmp_path),
    ):
        assert other.config == model.config
        assert torch.equal(other(layers()), model(layers()))
    with pytest.raises(ValueError, match="multiples of 4"):
        model(layers(30))


def test_an_originals_config_may_say_concat_false_and_must_fit_the_weights(tmp_path):
    case = Case("spade-fusion")
    run, config = original_run(tmp_path, case), deepcopy(case.config)
    config["model"]["concat"] = False
    (run / "config.yml").write_text(yaml.safe_dump(config))
    assert import_spade(run / "model_gnet.pt").config.variant == "fusion"
    for text, message in [
        ("dataset: {name: nrw, input: [rgb, seg], output: sar}", "does not fit"),
        ("dataset: {name: nrw, input: [height], output: rgb}", "cannot use"),
        ("!!python/object:os.PathLike {}", "cannot use"),
    ]:
        (run / "config.yml").write_text(text)
        with pytest.raises(UserError, match=message):
            import_spade(run)


def test_the_ema_starts_at_the_model_and_then_lags():
    model, average = build(), build()
    for step, value, expected in [(1, 1.0, 1.0), (1000, 3.0, 1.2)]:
        model.stem.bias.data.fill_(value)
        update_ema(average, model, 0.9, step)
        assert average.stem.bias.tolist() == pytest.approx([expected] * 4)


def test_class_metrics_follow_the_paper_and_also_leave_out_what_is_absent_or_unlabelled():
    classes = [LandClass(name, (), "") for name in ("unlabelled", "a", "b", "absent")]
    reference = torch.tensor([[[0, 0, 1, 1, 1, 2, 255]]])
    predicted = torch.tensor([[[0, 1, 1, 1, 2, 2, 3]]])
    metrics = class_metrics(
        confusion_matrix(reference, predicted, reference < 255, 4)[0].numpy(), classes
    )
    expected = {"iou/a": 2 / 3, "iou/b": 1 / 2, "miou": 7 / 12, "accuracy": 3 / 4}
    expected |= {"accuracy/a": 2 / 3, "accuracy/b": 1, "miou_all": 1 / 3, "accuracy_all": 4 / 6}
    assert metrics == pytest.approx(expected)


def test_the_frechet_distance_is_the_textbooks_and_copes_with_few_samples():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(50, 6)), rng.normal(size=(40, 6)) @ rng.normal(size=(6, 6)) + 1
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    plain = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(np.cov(a.T) + np.cov(b.T) - 2 * root)
    assert frechet_distance(a, b) == pytest.approx(plain)
    few = rng.normal(size=(3, 960))
    assert frechet_distance(few, few + 0.5) == pytest.approx(960 / 4)
