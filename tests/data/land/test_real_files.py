"""Land cover as people store it: void, palettes, bands, units, soft edges and layouts."""

import re
import shlex

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

import predict
from common.errors import UserError
from common.land import LandClass, LandEncoding, Scaling
from data.land.dataset import LandData, SceneOptions
from data.land.discover import find_in_folder
from data.land.drawing import add_legend
from data.land.raster import Box, gdal_env, open_raster
from data.land.scaling import check_raster, read_scaled
from inference.segment import segment_image
from models import UNet, UNetConfig
from tests.data.land.test_land_data import first, names, opened
from tests.inference.test_land import MAP, RGB, save_generator
from tests.support.rasters import (
    COLOURS,
    PLACE,
    classes,
    folders,
    looks,
    read,
    write,
    write_palette,
)
from tests.support.running import call, options, series

SEGMENT = ("image", "labels")
WHOLE = Box(0, 0, 48, 64)


@pytest.fixture(autouse=True)
def keep_caplog(monkeypatch):
    monkeypatch.setattr(predict, "print_messages", lambda: None)


def tagged(path, values, **tags):
    write(path, values, **PLACE)
    with gdal_env() as rasterio, rasterio.open(path, "r+") as file:
        for name, value in tags.items():
            setattr(file, name, value)
    return path


def with_void(root, void, dtype="int16"):
    """Masks of 0, 1 and 2, whose upper half is `void`."""
    for i in range(3):
        write(root / f"images/{i}.tif", looks(classes(i)))
        mask = classes(i).astype(dtype)
        mask[:24] = void
        write(root / f"masks/{i}.tif", mask)
    return root


def advised(message, flag):
    """The `SceneOptions` value of the flag that a message ends by advising."""
    words = shlex.split(re.search(rf"give (--{flag} .*?)\.?$", message, re.I | re.M)[1])
    return {flag: getattr(options("train_segment", *words), flag)}


@pytest.mark.parametrize(
    ("void", "flags"),
    [
        (255, {}),
        (-1, {}),
        (-100, {}),
        (9, {"ignore": ("9",)}),
        (9, {"classes": ("Unlabeled=9",)}),
        (9, {"classes": ("cloud=9",), "ignore": ("cloud",)}),
    ],
)
def test_void_is_left_out_of_the_loss_and_never_predicted(tmp_path, void, flags):
    encoding, train, _ = opened(with_void(tmp_path, void), SEGMENT, **flags)
    assert [encoding.classes[i].values for i in encoding.void_classes] == [(str(void),)]
    valid = first(train)["valid"]
    assert not valid[:24].any() and valid[24:].all()
    model = UNet(UNetConfig(encoding, ("image",)))
    model.to_classes.bias.data[encoding.void_classes] = 100
    result = segment_image(model, looks(classes()))
    assert result.classes == {0: "0", 1: "1", 2: "2"}
    assert result.labels.dtype == np.uint8 and result.labels.max() <= 2


def test_255_stays_a_class_in_a_binary_mask_or_if_it_is_named(tmp_path):
    binary = opened(folders(tmp_path / "a", values=(0, 255, 255)), SEGMENT)[0]
    named = opened(with_void(tmp_path / "b", 255), SEGMENT, classes=("snow=255",))[0]
    assert binary.void_classes == named.void_classes == []


def test_sparse_labels_give_a_full_map(tmp_path):
    flags = "--steps 40 --lr 0.02 --batch-size 4 --log-with none --eval-every 100 --ignore -100"
    data = with_void(tmp_path / "data", -100)
    call("train_segment", "--data", data, "--out", tmp_path / "run", *flags.split())
    assert series(tmp_path / "run", "val/miou")[-1] > 0.8
    assert (segment_image(tmp_path / "run", data / "images/0.tif").labels == classes()).mean() > 0.9


def test_only_void_is_refused(tmp_path):
    with pytest.raises(UserError, match="every pixel of the training label maps is void"):
        opened(folders(tmp_path), SEGMENT, ignore=("0", "4", "8"))


@pytest.mark.parametrize("values", [(-3, 0, 7), (10, 300, 20), (0, 70000, 1)])
def test_a_predicted_map_has_the_masks_own_values(tmp_path, values):
    legend = tuple(LandClass(str(x), (str(x),), f"#00000{i}") for i, x in enumerate(values))
    model = UNet(UNetConfig(LandEncoding(legend, (RGB,)), ("image",)))
    image = write(tmp_path / "a.tif", looks(classes()))
    for index, value in enumerate(values):
        model.to_classes.bias.data = 100 * torch.eye(3)[index]
        model.save_pretrained(tmp_path / "model")
        predict.main([str(tmp_path / "model"), str(image), "--out", str(tmp_path / f"{index}.tif")])
        written, valid, _ = read(tmp_path / f"{index}.tif")
        assert (written == value).all() and valid.all()


def test_indexed_masks_go_by_index_and_come_back_with_their_palette(tmp_path):
    for i in range(3):
        write(tmp_path / f"data/images/{i}.tif", looks(classes(i)))
        write_palette(tmp_path / f"data/masks/{i}.png", classes(i))
    encoding, train, _ = opened(tmp_path / "data", SEGMENT)
    assert [land.values for land in encoding.classes] == [("0",), ("1",), ("2",)]
    assert first(train)["labels"].tolist() == classes().tolist()
    UNet(UNetConfig(encoding, ("image",))).save_pretrained(tmp_path / "model")
    paths = tmp_path / "model", tmp_path / "data/images/0.tif", "--out", tmp_path / "out.png"
    predict.main([*map(str, paths)])
    with Image.open(tmp_path / "out.png") as image:
        assert image.getpalette()[:9] == COLOURS.ravel().tolist()


def test_reordered_palettes_go_by_colour_unless_the_flag_says_index(tmp_path, caplog):
    for i in range(3):
        write(tmp_path / f"images/{i}.tif", looks(classes()))
        write_palette(tmp_path / f"masks/{i}.png", classes(), np.roll([0, 1, 2], i))
    train = opened(tmp_path, SEGMENT)[1]
    assert first(train, 0)["labels"].tolist() == first(train, 1)["labels"].tolist()
    assert "Give --palette index" in caplog.text
    train = opened(tmp_path, SEGMENT, palette="index")[1]
    assert first(train, 1)["labels"].tolist() == ((classes() + 1) % 3).tolist()


def scaled(path, scaling):
    with open_raster(path) as file:
        check_raster(path, file.header, scaling, file.tags)
        return read_scaled(file, WHOLE, scaling)[0]


BGRN = looks(classes(), 4).astype("uint16") * 10 + np.arange(64, dtype="uint16")
NAMES = np.array(["blue", "green", "red", "nir"])


def trained_scaling(root, values=BGRN, flags=None, **tags):
    for i in range(3):
        tagged(root / f"images/{i}.tif", np.roll(values, i, 1), **tags)
        write(root / f"masks/{i}.tif", classes(i), **PLACE)
    return opened(root, SEGMENT, **(flags or {}))[0].by_layer["image"]


@pytest.mark.parametrize("order", [[2, 1, 0], [0, 1, 2], [3, 0, 2, 1]])
def test_bands_are_found_by_their_names(tmp_path, order):
    scaling = trained_scaling(tmp_path, flags={"bands": (3, 2, 1)}, descriptions=tuple(NAMES))
    other = tagged(tmp_path / "b.tif", BGRN[order], descriptions=tuple(np.char.upper(NAMES[order])))
    assert np.array_equal(scaled(other, scaling), scaled(tmp_path / "images/0.tif", scaling))
    lacking = tagged(tmp_path / "c.tif", BGRN[1:], descriptions=tuple(NAMES[1:]))
    with pytest.raises(UserError, match="also needs blue"):
        scaled(lacking, scaling)


def test_a_file_of_only_the_chosen_bands_is_not_reordered_again(tmp_path, caplog):
    scaling = trained_scaling(tmp_path, flags={"bands": (3, 2, 1)})
    rgb = write(tmp_path / "rgb.tif", BGRN[[2, 1, 0]])
    assert np.array_equal(scaled(rgb, scaling), scaled(tmp_path / "images/0.tif", scaling))
    assert "has 3 bands, and the training files had 4" in caplog.text


@pytest.mark.parametrize("infrared", [0, 255])
def test_infrared_is_a_band_even_in_a_tile_where_it_looks_like_alpha(tmp_path, infrared):
    for i in range(3):
        image = looks(classes(i), 4)
        image[3] = infrared if i != 1 else image[3]
        write(tmp_path / f"images/{i}.tif", image)
        write(tmp_path / f"masks/{i}.tif", classes(i))
    _, train, val = opened(tmp_path, SEGMENT)
    for sample in first(train), first(val):
        assert sample["valid"].all() and (sample["image"][3] == infrared / 255).all()


def test_scale_and_offset_tags_are_applied(tmp_path):
    scaling = trained_scaling(tmp_path, BGRN + 1000, scales=[1e-4] * 4, offsets=[-0.1] * 4)
    expected = scaled(tmp_path / "images/0.tif", scaling)
    older = tagged(tmp_path / "older.tif", BGRN * 2, scales=[5e-5] * 4)
    reflectance = write(tmp_path / "float.tif", BGRN.astype("float32") / 10_000)
    for path in older, reflectance:
        assert np.allclose(scaled(path, scaling), expected, atol=1e-4)


def test_a_generated_image_has_the_training_files_band_tags(tmp_path):
    tags = {"names": ("a", "b"), "scales": (0.5, 2.0), "offsets": (-1.0, 0.0)}
    model = save_generator(tmp_path, output=Scaling("image", (0, 0), (9, 9), "uint16", **tags))
    labels = write(tmp_path / "l.tif", MAP * 4)
    predict.main([str(model), str(labels), "--out", str(tmp_path / "out.tif")])
    with gdal_env() as rasterio, rasterio.open(tmp_path / "out.tif") as file:
        assert (file.descriptions, file.scales, file.offsets) == tuple(tags.values())


@pytest.mark.parametrize(("dtype", "fill"), [("uint16", 65535), ("int16", -999), ("float32", 1e20)])
def test_an_untagged_fill_value_does_not_set_the_scaling(tmp_path, caplog, dtype, fill):
    values = BGRN.astype(dtype)
    values[..., :16] = fill
    scaling = trained_scaling(tmp_path, values)
    assert min(scaling.low) >= BGRN.min() and max(scaling.high) <= BGRN.max()
    valid = first(opened(tmp_path, SEGMENT, **advised(caplog.text, "nodata"))[1])["valid"]
    assert not valid[:, :16].any() and valid[:, 16:].all()


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("dark", [(0, 0, 0), (0, 90, 0)])
def test_soft_masks_take_the_nearest_named_value_as_the_error_advises(tmp_path, suffix, dark):
    truth = (np.indices((48, 64))[1] > 30).astype(int)
    soft = Image.fromarray(np.uint8([dark, (255, 255, 255)])[truth]).filter(
        ImageFilter.GaussianBlur(5)
    )
    (tmp_path / "masks").mkdir()
    for i in range(3):
        write(tmp_path / f"images/{i}.tif", looks(classes(i)))
        soft.save(tmp_path / f"masks/{i}{suffix}")
    if not any(dark):  # a blend of two colours can be repaired without their names
        with pytest.raises(UserError, match="--classes"):
            opened(tmp_path, SEGMENT)
    named = (f"land={bytes(dark).hex()}", "road=255")
    encoding, train, val = opened(tmp_path, SEGMENT, classes=named)
    road = [land.name for land in encoding.classes].index("road")
    assert len(encoding.classes) == 2
    for sample in first(train), first(val):
        assert ((sample["labels"].numpy() == road) == truth).mean() > 0.97


def test_a_value_that_a_model_never_saw_can_be_ignored_as_the_error_advises(tmp_path):
    stored = opened(folders(tmp_path / "a", values=(0, 1, 2)), SEGMENT)[0]
    data = str(with_void(tmp_path / "b", 7))
    with pytest.raises(UserError, match="never saw") as error:
        LandData(data, None, SEGMENT, SceneOptions()).encoding(stored)
    flags = SceneOptions(**advised(str(error.value), "ignore"))
    encoding = LandData(data, None, SEGMENT, flags).encoding(stored)
    assert [land.name for land in encoding.classes] == ["0", "1", "2"]


LAYOUTS = {
    "CamVid": ("{split}/0001TP_{i}.png", "{split}_labels/0001TP_{i}_L.png"),
    "SegNet's CamVid": ("{split}/0001TP_{i}.png", "{split}annot/0001TP_{i}.png"),
    "Cityscapes": (
        "leftImg8bit/{split}/ulm/ulm_{i}_000019_leftImg8bit.png",
        "gtFine/{split}/ulm/ulm_{i}_000019_gtFine_labelIds.png",
        "gtFine/{split}/ulm/ulm_{i}_000019_gtFine_color.png",
        "gtFine/{split}/ulm/ulm_{i}_000019_gtFine_instanceIds.png",
    ),
    "Sen1Floods11": (
        "HandLabeled/S2Hand/Ghana_{i}_S2Hand.tif",
        "HandLabeled/LabelHand/Ghana_{i}_LabelHand.tif",
        "HandLabeled/S1OtsuLabelHand/Ghana_{i}_S1OtsuLabelHand.tif",
        "HandLabeled/JRCWaterHand/Ghana_{i}_JRCWaterHand.tif",
    ),
    "patterns": ("{split}/x{i}-photo.png", "{split}/drawn_{i}.png"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_benchmark_layouts_and_patterns_pair_files_and_keep_the_split(tmp_path, layout):
    image, mask, *others = LAYOUTS[layout]
    for i, split in enumerate(["val", "train", "train"]):
        write(tmp_path / image.format(split=split, i=i), looks(classes(i)))
        write(tmp_path / mask.format(split=split, i=i), classes(i))
        for other in others:
            write(tmp_path / other.format(split=split, i=i), 9 + classes(i))
        with (tmp_path / f"flood_{split.replace('val', 'valid')}_data.csv").open("a") as file:
            file.write(f"Ghana_{i}_S1Hand.tif,Ghana_{i}_LabelHand.tif\r\n")
    columns = ("image=x*-photo.png", "labels=drawn_*.png") if layout == "patterns" else ()
    encoding, train, val = opened(tmp_path, SEGMENT, columns=columns)
    assert [land.name for land in encoding.classes] == ["0", "1", "2"]
    assert len(names(train)) == 2
    assert first(val)["labels"].tolist() == classes(0).tolist()
    assert np.array_equal((first(val)["image"] * 255).round(), looks(classes(0)))


def test_a_pattern_that_matches_nothing_is_named(tmp_path):
    with pytest.raises(UserError, match=r"labels=\*_x.png matches nothing"):
        find_in_folder(folders(tmp_path), ["labels=*_x.png"])


def test_a_validation_image_that_copies_a_training_image_is_named(tmp_path, caplog):
    opened(folders(tmp_path), SEGMENT)
    assert "identical" not in caplog.text
    write(tmp_path / "images/2.tif", looks(classes(0)))
    opened(tmp_path, SEGMENT)
    assert re.search(r"identical .*2.tif is a copy of .*0.tif", caplog.text)


def test_an_official_list_that_names_no_tile_is_refused(tmp_path):
    for name in LAYOUTS["Sen1Floods11"]:
        write(tmp_path / name.format(i=0), classes(0))
    (tmp_path / "flood_train_data.csv").write_text("image,label\n")
    with pytest.raises(UserError, match=r"flood_train_data\.csv names no tile"):
        find_in_folder(tmp_path)


def test_a_legend_shows_letters_beyond_ascii():
    def legend(name):
        land = LandClass(name, ("0",), "#000000")
        return add_legend(Image.new("RGB", (200, 1)), [land]).tobytes()

    names = ["Forêt", "Forét", "Foret", "Лес", "Дом", "Δάσος"]  # a missing letter is always one box
    assert len({*map(legend, names)}) == len(names)
