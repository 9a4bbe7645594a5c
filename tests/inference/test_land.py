"""Tests of `predict.py` with a SPADE generator and with a U-Net."""

import numpy as np
import pytest
import torch
from PIL import Image

import predict
from common.errors import UserError
from common.land import DFC2020, LandClass, LandEncoding, Scaling
from data.land.raster import gdal_env
from inference.tiles import apply_in_tiles
from models import SPADE, SPADEConfig, UNet, UNetConfig
from tests.support.rasters import COLOURS, PLACE, classes, looks, read, write, write_palette

HEX = ["#" + bytes(colour).hex().upper() for colour in COLOURS]
BY_NUMBER = tuple(LandClass(str(4 * i), (str(4 * i),), colour) for i, colour in enumerate(HEX))
BY_COLOUR = tuple(LandClass(colour[1:], (colour,), colour) for colour in HEX)
RGB = Scaling("image", (0,) * 3, (255,) * 3)
RELIEF = Scaling("dem", (0,), (5,), "float32", "relief", 17)
MAP = classes(height=101, width=150)


def save_generator(folder, legend=BY_NUMBER, output=RGB, inputs=("labels",), **settings):
    """Save a tiny untrained generator in `folder`, and return its model folder."""
    torch.manual_seed(0)
    encoding = LandEncoding(legend, (output, RELIEF))
    model = SPADE(SPADEConfig(encoding, inputs, output.layer, False, 4, 2, 4, 1, **settings))
    for _ in range(20):  # warm up the running statistics of the norm layers
        model({"labels": torch.from_numpy(MAP[None, :32, :32]), "dem": torch.randn(1, 1, 32, 32)})
    model.save_pretrained(folder / "model")
    return folder / "model"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a function that runs `predict.py` and reads the raster that it writes."""
    monkeypatch.setattr(predict, "print_messages", lambda: None)

    def run(*args, out="out.tif"):
        predict.main([*map(str, [*args, "--out", tmp_path / out, "--overwrite"])])
        return read(tmp_path / out)

    return run


def test_an_image_keeps_the_georeferencing_and_nodata_of_its_inputs_and_has_no_seams(run, tmp_path):
    labels, heights = MAP * 4, np.random.default_rng(0).normal(700, 3, MAP.shape).astype("float32")
    labels[:20, :30], heights[90:] = 99, np.nan
    args = [
        write(tmp_path / "l.tif", labels, nodata=99, **PLACE),
        "--dem",
        write(tmp_path / "d.tif", heights),
    ]
    model = save_generator(
        tmp_path,
        output=Scaling("image", (100,) * 4, (9000,) * 4, "uint16"),
        inputs=("dem", "labels"),
        noise=2,
    )
    whole, mask, profile = run(model, *args)
    assert (whole.shape, whole.dtype) == ((4, 101, 150), "uint16")
    assert (profile["crs"], tuple(profile["transform"])[:6]) == tuple(PLACE.values())
    assert mask.tolist() == ((labels != 99) & np.isfinite(heights)).tolist()
    assert whole[:, mask].min() >= 100 and whole[:, mask].std() > 100
    assert np.abs(run(model, *args, "--tile", 30)[0].astype(int) - whole).max() <= 1
    assert not np.array_equal(run(model, *args, "--seed", 1)[0], whole)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "d.tif",
        "l.tif",
        "model",
        "out.tif",
    ]


@pytest.mark.parametrize(("height", "width"), [(5, 3), (64, 130), (150, 65), (96, 96)])
def test_tiles_cover_any_size_once_and_fade_into_each_other(height, width):
    def stitched(run):
        canvas = np.zeros((height, width))
        for box, values in apply_in_tiles(run, height, width, 64, 8):
            canvas[box.top : box.top + box.height, box.left : box.left + box.width] += values[0]
        return canvas

    assert stitched(lambda box: np.ones((1, *box[2:]))) == pytest.approx(1)
    levels = iter(np.random.default_rng(0).random(99))  # each tile has a different constant value
    canvas = stitched(lambda box: np.full((1, *box[2:]), next(levels)))
    assert max(np.abs(np.diff(canvas, axis=axis)).max() for axis in (0, 1)) <= 1 / 32


@pytest.mark.parametrize("legend", [BY_NUMBER, BY_COLOUR], ids=["numbers", "colours"])
def test_a_painted_map_is_read_by_its_colours_even_with_soft_edges(run, tmp_path, legend, caplog):
    model = save_generator(tmp_path, legend)
    expected = run(model, write(tmp_path / "a.png", COLOURS.T[:, MAP]))[0]
    assert np.array_equal(
        run(model, write_palette(tmp_path / "b.png", MAP, (2, 0, 1)))[0], expected
    )
    table = {4 * i: tuple(colour) for i, colour in enumerate(COLOURS.tolist())}
    assert np.array_equal(run(model, write(tmp_path / "c.tif", MAP * 4, table))[0], expected)
    assert "assigned to that class" not in caplog.text

    painted = COLOURS[MAP] + np.uint8(3)
    painted[4] = COLOURS[0] // 2 + COLOURS[1] // 2
    Image.fromarray(painted).convert("RGBA").save(tmp_path / "d.png")
    assert np.array_equal(run(model, tmp_path / "d.png", out="out.png")[0], expected)
    assert "assigned to that class" in caplog.text
    painted[40:42] = (10, 200, 10)
    Image.fromarray(painted).save(tmp_path / "d.png")
    with pytest.raises(UserError, match=r"d\.png has the value #0AC80A"):
        run(model, tmp_path / "d.png")


def test_an_imported_models_negative_values_are_clipped_to_black(run, tmp_path):
    model = SPADE.from_pretrained(save_generator(tmp_path, original_range=True))
    model.to_image.bias.data.fill_(-20)
    model.save_pretrained(tmp_path / "model")
    assert not run(tmp_path / "model", write(tmp_path / "l.tif", MAP * 4))[0].any()


def test_radar_is_written_in_decibels_with_nan_for_gaps_and_can_be_viewed(run, tmp_path):
    model = save_generator(tmp_path, output=DFC2020.by_layer["sar"])
    labels = write(tmp_path / "l.tif", MAP * 4, nodata=0)
    values, mask, _ = run(model, labels)
    assert mask.tolist() == (MAP > 0).tolist() and np.isnan(values[:, ~mask]).all()
    assert -20 <= values[:, mask].min() < values[:, mask].max() <= 5
    assert run(model, labels, out="out.png")[0].shape == (3, 101, 150)
    assert not list(tmp_path.rglob(".partial*"))


@pytest.mark.parametrize(("legend", "values"), [(BY_NUMBER, [0, 4, 8]), (BY_COLOUR, [0, 1, 2])])
def test_a_unet_writes_a_label_map_that_a_generator_reads(run, tmp_path, legend, values):
    torch.manual_seed(0)
    model = UNet(UNetConfig(LandEncoding(legend, (RGB,)), width=8, levels=2, batch_norm=True))
    image = looks(MAP)
    image[:, :7] = 0
    for _ in range(40):
        model({"image": torch.from_numpy(image[None, :, 32:64, :32]) / 255})
    model.save_pretrained(tmp_path / "unet")
    args = (tmp_path / "unet", write(tmp_path / "i.tif", image, nodata=0, **PLACE))
    labels, mask, profile = run(*args, out="labels.tif")
    assert np.unique(labels[0, mask]).tolist() == values and profile["crs"] == PLACE["crs"]
    assert mask.all(axis=1).tolist() == [False] * 7 + [True] * 94
    assert (run(*args, "--tile", 32)[0] == labels).mean() > 0.999
    with gdal_env() as rasterio, rasterio.open(tmp_path / "labels.tif") as file:
        assert [list(file.colormap(1)[value][:3]) for value in values] == COLOURS.tolist()
    run(*args, out="labels.png")
    images = [
        run(save_generator(tmp_path, legend), tmp_path / f"labels.{x}") for x in ("tif", "png")
    ]
    assert np.array_equal(images[0][0], images[1][0]) and images[1][1].tolist() == mask.tolist()


def test_other_units_another_scale_and_stale_overviews_give_warnings(run, tmp_path, caplog):
    encoding = LandEncoding(BY_NUMBER, (Scaling("image", (0,), (1,), "float32"),), zoom=0.5)
    UNet(UNetConfig(encoding, width=2, levels=1)).save_pretrained(tmp_path / "unet")
    (tmp_path / "out.tif.ovr").touch()
    run(tmp_path / "unet", write(tmp_path / "i.tif", MAP + np.uint16(900)))
    expected = ["in other units?", "resized by 0.5", "out.tif.ovr belongs to an earlier file"]
    assert [text for text in expected if text not in caplog.text] == []


def test_bad_input_is_named_and_leaves_nothing(run, tmp_path):
    model, labels = save_generator(tmp_path, inputs=("dem", "labels")), MAP * 4
    good, heights = write(tmp_path / "l.tif", labels), write(tmp_path / "d.tif", labels * 1.0)
    labels[-1, -1] = 7
    (tmp_path / "text.tif").write_text("no raster")
    for args, message in [
        ([good], "predict.py MODEL LABELS --dem DEM"),
        (
            [write(tmp_path / "new.tif", labels), "--dem", heights, "--tile", 32],
            "new.tif has the value 7",
        ),
        ([good, "--dem", write(tmp_path / "small.tif", labels[1:])], "small.tif is 150x100"),
        ([good, "--dem", write(tmp_path / "rgb.tif", looks(MAP))], "rgb.tif has 3 bands"),
        ([good, "--dem", tmp_path / "text.tif"], "cannot read"),
    ]:
        with pytest.raises(UserError, match=message):
            run(model, *args)
    assert not list(tmp_path.glob("*out*"))
    with pytest.raises(UserError, match="also an input"):
        run(model, good, "--dem", heights, out="d.tif")
