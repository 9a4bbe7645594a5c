"""Land-cover data: layouts, classes, scalings, no-data and crops."""

import shutil
import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UserError
from common.land import as_floats
from data.land.dataset import LandData, SceneOptions
from data.land.discover import find_in_folder
from data.land.raster import gdal_env
from tests.support.rasters import COLOURS, PLACE, classes, folders, looks, write, write_palette
from tests.support.running import ROOT

BOTH = ("labels", "image")


def opened(data, layers=BOTH, val_data=None, columns=(), **options):
    options = SceneOptions(**{"crop": (48, 64), "val_crop": 0, "flip": False, **options})
    land = LandData(str(data), val_data and str(val_data), layers, options, columns)
    encoding = land.encoding()
    return encoding, land.train(encoding), land.val(encoding, None)


def first(crops, index=0, seed=0):
    return as_floats(crops.sample(index, np.random.default_rng(seed)))


def names(crops):
    return [place.name for place in crops.places]


MASKS = {
    "indices with gaps": lambda path, x, i: write(path.with_suffix(".tif"), x * np.int32(400) - 1),
    "floats": lambda path, x, i: write(path.with_suffix(".tif"), x.astype("float32") * 3),
    "grey": lambda path, x, i: write(path, np.stack([x * 127] * 3)),
    "numpy": lambda path, x, i: (
        path.parent.mkdir(exist_ok=True),
        np.save(path.with_suffix(".npy"), x),
    ),
    "colours and palettes": lambda path, x, i: (
        write_palette(path, 2 - x, np.roll([0, 1, 2], i)) if i else write(path, COLOURS.T[:, 2 - x])
    ),
}


@pytest.mark.parametrize("kind", MASKS)
def test_every_kind_of_mask_gives_the_same_classes(tmp_path, kind, caplog):
    for i in range(3):
        write(tmp_path / f"images/{i}.jpg", looks(classes(i)))
        MASKS[kind](tmp_path / f"masks/{i}.png", classes(i), i)
    encoding, train, val = opened(tmp_path)
    for i, sample in enumerate([first(train), first(train, 1), first(val)]):
        assert sample["labels"].tolist() == classes(i).tolist()
        assert sample["valid"].all()
    fractions = np.bincount(np.ravel([classes(0), classes(1)])) / (2 * 48 * 64)
    assert [land.share for land in encoding.classes] == pytest.approx(fractions)
    assert f"{fractions[1]:.2%}" in caplog.text
    assert len({land.colour for land in encoding.classes}) == 3


def test_black_and_white_masks_agree_in_any_depth(tmp_path):
    folders(tmp_path, values=(0, 255, 255))
    (tmp_path / "masks/1.tif").unlink()
    Image.fromarray(classes(1) > 0).save(tmp_path / "masks/1.png")
    encoding, train, _ = opened(tmp_path)
    assert [land.values for land in encoding.classes] == [("0",), ("255",)]
    assert first(train, 1)["labels"].tolist() == (classes(1) > 0).tolist()


def test_a_geotiffs_colour_table_is_kept_and_classes_can_be_named_and_merged(tmp_path):
    table = {0: (1, 2, 3), 1: (200, 0, 0), 2: (0, 99, 0)}
    for i in range(2):
        write(tmp_path / f"{i}_mask.tif", classes(i), table)
        write(tmp_path / f"{i}.tif", looks(classes(i)))
    found = opened(tmp_path, classes=("road=1", "unlabeled=0,2"))[0].classes
    expected = [("unlabelled", ("0", "2"), "#010203"), ("road", ("1",), "#C80000")]
    assert [(land.name, land.values, land.colour) for land in found] == expected
    with pytest.raises(UserError, match="from 0, 1, 2"):
        opened(tmp_path, classes=("road=7",))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a/images/x_1.tif", "a/masks/x_1.png"),
        ("Tile 1/img/image_part_1.jpg", "Tile 1/labels/image_part_1.png"),
        ("s2/a.tif", "landcover/a.tif"),
        ("2_Ortho_RGB/top_2_10_RGB.tif", "5_Labels_all/top_2_10_label.tif"),
        ("images/a.tif", "ground_truth/a.tif"),
        ("12_sat.jpg", "12_mask.png"),
        ("images/train/image1.tif", "annotations/train/mask1.tif"),
        ("train_images/1.tif", "train_masks/1_gt.tif"),
    ],
)
def test_files_are_paired_by_name(tmp_path, image, mask):
    for name in (image, mask):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (scene,) = find_in_folder(tmp_path).scenes
    assert scene.files == {"image": [tmp_path / image], "labels": [tmp_path / mask]}


def test_scenes_are_held_out_by_rule_by_name_by_folder_or_by_val_data(tmp_path):
    for part in "ab":
        folders(tmp_path / "all" / part, 5)
    assert names(opened(tmp_path / "all")[2]) == ["b/3"]
    _, train, val = opened(tmp_path / "all", val_scenes=("a",))
    assert {name[0] for name in names(train)} == {"b"} and len(val.places) == 5
    assert names(opened(tmp_path / "all", val_data=tmp_path / "all/a")[1]) == names(train)
    (tmp_path / "all/a").rename(tmp_path / "all/val")
    assert names(opened(tmp_path / "all")[1]) == names(train)
    with pytest.raises(UserError, match="--val-scenes c is not in"):
        opened(tmp_path / "all", val_scenes=("c",))


def test_links_a_test_split_and_unlabelled_test_images_do_not_upset_the_split(tmp_path):
    for part in ("train", "val", "test"):
        folders(tmp_path / "all" / part)
    assert {name[:5] for name in names(opened(tmp_path / "all", val_scenes=("val",))[1])} == {
        "train"
    }
    (tmp_path / "linked").symlink_to(tmp_path / "all/val")
    with pytest.raises(UserError, match="no scene is left to train on"):
        opened(tmp_path / "all/val", val_data=tmp_path / "linked")
    for part in ("val", "test"):
        shutil.rmtree(tmp_path / "all" / part / "masks")
    assert names(opened(tmp_path / "all")[2]) == ["train/2"]


def test_a_folder_of_any_name_can_be_named_as_a_layer(tmp_path):
    (folders(tmp_path) / "masks").rename(tmp_path / "crops 2020")
    assert len(opened(tmp_path, columns=["labels=crops 2020"])[0].classes) == 3


def test_a_background_that_is_tagged_as_no_data_is_a_class_if_there_is_only_one_other(tmp_path):
    for values in [(0, 255, 255), (0, 1, 2)]:
        root = folders(tmp_path / str(values[1]))
        for i in range(3):
            write(root / f"masks/{i}.tif", np.array(values, np.uint8)[classes(i)], nodata=0)
        encoding, train, _ = opened(root)
        assert len(encoding.classes) == 2 and min(land.share for land in encoding.classes) > 0.2
        assert bool(first(train)["valid"].all()) == (values[1] == 255)


@pytest.mark.parametrize("infrared", [False, True])
def test_a_fourth_band_is_alpha_only_if_it_looks_like_a_mask(tmp_path, infrared):
    for i in range(3):
        image = looks(classes(i), 4)
        image[3] = image[3] if infrared else 255
        image[3, :8] = 0
        write(tmp_path / f"images/{i}.tif", image)
        write(tmp_path / f"masks/{i}.tif", classes(i))
    sample = first(opened(tmp_path)[1])
    assert (len(sample["image"]), bool(sample["valid"].all())) == (3 + infrared, infrared)


def test_a_scene_that_cannot_be_used_is_named_and_counted(tmp_path, caplog):
    folders(tmp_path, 10)
    (tmp_path / "masks/0.tif").unlink()
    write(tmp_path / "masks/1.tif", classes(width=65))
    (tmp_path / "images/2.tif").write_bytes((tmp_path / "images/2.tif").read_bytes()[:3000])
    write(tmp_path / "images/3.tif", looks(classes()), **PLACE)
    write(
        tmp_path / "masks/3.tif",
        classes(),
        crs=PLACE["crs"],
        transform=(10, 0, 465200, 0, -10, 5080000),
    )
    write(tmp_path / "masks/4.tif", classes() / 2)
    assert names(opened(tmp_path)[1]) == ["5", "6", "7", "8"]
    expected = ["0.tif has no labels file", "1.tif is 65x48", "cannot read", "lies 20 pixels from"]
    expected += ["4.tif has the value 0.5", "skipped 5 of the 9 scenes"]
    assert [words for words in expected if words not in caplog.text] == []
    with pytest.raises(UserError, match="no scene is left"):
        opened(tmp_path, crop=(128,))
    with pytest.raises(UserError, match="has no dem files; it has image, labels"):
        opened(tmp_path, ("dem", "image"))


def test_a_class_that_the_model_never_saw_is_named_with_its_file(tmp_path, caplog):
    write(folders(tmp_path) / "masks/2.tif", np.array([0, 4, 9], np.uint8)[classes(2)])
    encoding, _, val = opened(tmp_path)
    assert "2.tif has the value 9, which the model never saw" in caplog.text
    assert first(val)["valid"].tolist() == (classes(2) < 2).tolist()
    with pytest.raises(UserError, match=r"2\.tif has the value 9"):
        LandData(str(tmp_path), None, BOTH, SceneOptions((16,), 0, val_scenes=("0",))).encoding(
            encoding
        )


def test_a_blurred_mask_is_refused(tmp_path):
    for i in range(2):
        write(tmp_path / f"images/{i}.png", looks(classes(i)))
        write(
            tmp_path / f"masks/{i}.jpg",
            COLOURS.T[:, classes(i)[3:, 3:].repeat(2, 0).repeat(2, 1)[:48, :64]],
        )
    with pytest.raises(UserError, match="JPEG"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "gap", "nodata"),
    [("uint16", 0, 0), ("int16", -5, -5), ("int16", -9999, None), ("float32", np.nan, None)],
)
def test_high_bit_depth_images_are_scaled_by_valid_pixels_only(tmp_path, dtype, gap, nodata):
    images = [(looks(classes(i), 5).astype(dtype) * 20 + 1000) for i in range(3)]
    for i, image in enumerate(images):
        image[:, :10] = gap
        write(tmp_path / f"images/{i}.tif", image, nodata=nodata)
        write(tmp_path / f"masks/{i}.tif", classes(i))
    encoding, train, _ = opened(tmp_path)
    sample = first(train)
    assert sample["valid"].all(dim=1).tolist() == [False] * 10 + [True] * 38
    assert (sample["image"].min(), sample["image"].max()) == (0, 1)
    assert np.array_equal(
        encoding.scalings[0].decode(sample["image"].numpy())[:, 10:], images[0][:, 10:]
    )
    assert torch.equal(first(opened(tmp_path, bands=(5, 2))[1])["image"], sample["image"][[4, 1]])
    write(tmp_path / "images/2.tif", looks(classes(), 5))
    with pytest.raises(UserError, match=f"2.tif is uint8, but the model's image is {dtype}"):
        opened(tmp_path)


def test_heights_become_relief_that_is_the_same_at_any_altitude_and_in_any_crop(tmp_path):
    heights = np.random.default_rng(0).normal(0, 5, (48, 64)).astype("float32")
    for i in range(3):
        write(folders(tmp_path) / f"dem/{i}.tif", heights + 1000 * i)
    _, train, _ = opened(tmp_path, ("dem", "image"), crop=(16,))
    low, high = (train.read(place, 8, 8)["dem"] for place in train.places)
    torch.testing.assert_close(low, high, atol=1e-4, rtol=0)
    torch.testing.assert_close(train.read(train.places[0], 12, 8)["dem"][:, :12], low[:, 4:])
    assert 0.3 < low.std() < 0.7


def test_crops_reach_every_offset_and_treat_all_layers_alike(tmp_path):
    folders(tmp_path, height=17, width=34)
    _, train, _ = opened(tmp_path, crop=(16, 32), flip=True)
    samples = [first(train, seed=seed) for seed in range(100)]
    assert len({sample["labels"].numpy().tobytes() for sample in samples}) == 2 * 3 * 2
    for sample in samples:
        assert (255 * sample["image"]).round().tolist() == looks(sample["labels"].numpy()).tolist()
    small = first(opened(tmp_path, crop=(16, 32), resize=(8, 16))[1])
    assert {x.shape[-2:] for x in small.values()} == {(8, 16)} and small["valid"].all()


def test_a_single_scene_holds_out_a_strip_that_no_training_crop_touches(tmp_path):
    _, train, val = opened(folders(tmp_path, 1, height=180), crop=(16,))
    assert (train.places[0].box, val.places[0].box) == ((0, 0, 160, 64), (160, 0, 20, 64))


def test_geonrw_is_read_as_the_paper_does(tmp_path):
    image, amplitude = looks(classes(), 4), classes().astype("float32") * 1000
    image[3, :24] = 0  # infrared, which JPEG 2000 calls alpha
    for city in ("aachen", "herne", "zons"):
        stem = tmp_path / city / "288_5625"
        write(
            stem.with_name("288_5625_rgb.jp2"),
            image,
            driver="JP2OpenJPEG",
            quality=100,
            reversible=True,
            alpha=True,
        )
        write(stem.with_name("288_5625_seg.tif"), classes() * 5)
        write(stem.with_name("288_5625_sar.tif"), amplitude)
    encoding, train, val = opened(tmp_path)
    assert (names(train), names(val)) == (["aachen/288_5625", "zons/288_5625"], ["herne/288_5625"])
    assert (len(encoding.classes), encoding.classes[0].colour) == (11, "#000000")
    assert (
        first(train)["labels"].tolist() == (classes() * 5).tolist() and first(train)["valid"].all()
    )
    assert first(train)["image"].numpy() == pytest.approx(image[:3] / 255)
    radar = first(opened(tmp_path, ("sar", "labels"))[1])
    assert radar["valid"].tolist() == (classes() > 0).tolist()
    assert radar["sar"].unique().tolist() == pytest.approx([0, 0.6, 0.6602], abs=1e-4)


def test_dfc2020_is_paired_by_name_and_split_by_patch_or_by_place(tmp_path):
    for place, number in [("Mumbai", 1), ("Mumbai", 2), ("Mumbai", 19), ("Kippa", 1)]:
        radar = np.full((2, 48, 64), -20.0 + number)
        radar[0, 0, 0] = np.nan
        kinds = {"s1": radar, "dfc": classes() + np.uint8(1), "lc": looks(classes(), 4)}
        for kind in ["s1"] if (place, number) == ("Mumbai", 1) else kinds:
            name = f"ROIs0000_autumn/{kind}_{place}/ROIs0000_autumn_{kind}_{place}_p{number}.tif"
            write(tmp_path / name, kinds[kind])
    _, train, val = opened(tmp_path, ("labels", "sar"))
    assert names(val) == ["ROIs0000_autumn/Mumbai/p19"]
    sample = first(train, 1)
    assert sample["sar"][1, 5, 5] == pytest.approx(2 / 25) and sample["sar"].isfinite().all()
    assert sample["labels"].unique().tolist() == [1, 2, 3] and (~sample["valid"]).sum() == 1
    by_place = opened(tmp_path, ("labels", "sar"), val_scenes=("Mumbai",))
    assert names(by_place[1]) == ["ROIs0000_autumn/Kippa/p1"]


def test_the_real_dfc2020_patches_have_the_published_counts_and_means(real_data):
    _, train, val = opened(real_data / "landcover/dfc2020", ("labels", "image", "sar"), crop=(256,))
    expected = [
        ({9: 36, 10: 65500}, [0.220627, 0.301889, 0.346613, 0.043803, 0.000017]),
        (
            {1: 12781, 2: 955, 5: 25, 6: 399, 7: 27, 9: 51349},
            [0.171248, 0.203172, 0.235335, 0.310191, 0.123407],
        ),
    ]
    for sample, (counts, means) in zip([first(train), first(val)], expected, strict=True):
        assert dict(zip(*np.unique(sample["labels"], return_counts=True), strict=True)) == counts
        found = torch.cat([sample["image"], sample["sar"]]).double().mean((1, 2))
        assert found.tolist() == pytest.approx(means, abs=1e-6)


def test_a_hub_dataset_is_read_by_its_columns(tmp_path):
    rows = {
        "image": [Image.fromarray(np.moveaxis(looks(classes(i)), 0, -1)) for i in range(3)],
        "annotation": [Image.fromarray(classes(i)) for i in range(3)],
        "z": [classes(i).astype("float32") for i in range(3)],
    }
    types = dict.fromkeys(rows, datasets.Image()) | {"z": datasets.Array2D((48, 64), "float32")}
    datasets.Dataset.from_dict(rows, datasets.Features(types)).to_parquet(
        tmp_path / "train.parquet"
    )
    _, train, val = opened(f"hf:{tmp_path}", ("dem", *BOTH), columns=["dem=z"])
    assert (len(train), first(val)["labels"].tolist()) == (2, classes(2).tolist())
    assert first(val)["image"].numpy() == pytest.approx(looks(classes(2)) / 255)
    with pytest.raises(UserError, match="--columns dem=w does not fit"):
        opened(f"hf:{tmp_path}", columns=["dem=w"])


READ_A_HUGE_SCENE = """
import resource, sys, numpy as np, rasterio, scipy.ndimage
from data.land.dataset import LandData, SceneOptions
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
data = LandData(sys.argv[1], None, ("labels", "image"), SceneOptions())
train = data.train(data.encoding())
for index in range(len(train)):
    train.sample(index, np.random.default_rng(index))
print(len(train), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss is Linux's")
def test_a_scene_of_20000_pixels_a_side_is_never_loaded_whole(tmp_path):
    for name, values in [
        ("a.tif", looks(classes()).astype("uint16")),
        ("a_mask.tif", classes()[None]),
    ]:
        layout = {"dtype": values.dtype, "tiled": True, "sparse_ok": True}
        with (
            gdal_env() as rasterio,
            rasterio.open(
                tmp_path / name, "w", "GTiff", 20000, 20000, len(values), **layout
            ) as file,
        ):
            file.write(values, window=((0, 48), (0, 64)))
    command = [sys.executable, "-c", READ_A_HUGE_SCENE, tmp_path]
    crops, megabytes = map(int, subprocess.check_output(command, cwd=ROOT).split())
    assert crops == 356
    assert megabytes < 300  # the mask alone is 400 MB, and the image 2,400 MB
