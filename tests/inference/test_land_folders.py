"""`predict.py` on folders of rasters, and what its GeoTIFFs hold."""

from copy import deepcopy

import numpy as np
import pytest
import torch

import predict
from common.errors import UserError
from common.land import LandClass, LandEncoding
from data.land.raster import gdal_env
from inference.segment import segment_image
from models import ResNetUNet, ResNetUNetConfig, UNet, UNetConfig
from models.layers import SyncedBatchNorm, fold_batch_norm
from tests.inference.test_land import HEX, RGB, save_generator
from tests.support.rasters import PLACE, classes, folders, looks, read, write
from tests.support.running import snapshot

NAMES = ["water", "<forêt> & 'scrub'", "unlabelled"]
LEGEND = tuple(LandClass(name, (str(4 * i),), HEX[i]) for i, name in enumerate(NAMES))
ENCODING = LandEncoding(LEGEND, (RGB,), masks_void=True)


def untrained(resnet=False):
    torch.manual_seed(0)
    if resnet:
        model = ResNetUNet(ResNetUNetConfig(ENCODING, blocks=(1, 1), width=2))
    else:
        model = UNet(UNetConfig(ENCODING, width=4, levels=3, batch_norm=True))
    for _ in range(30):  # warm up the running statistics
        model({"image": torch.from_numpy(looks(classes()))[None] / 255})
    return model.eval()


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unet")
    untrained().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "print_messages", lambda: None)
    monkeypatch.chdir(tmp_path)


def run(*args):
    predict.main([*map(str, args)])


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in snapshot(folder))


def test_each_file_of_folders_and_lists_gets_the_map_that_it_gets_alone(unet, tmp_path):
    folders(tmp_path / "data/north", count=2)
    folders(tmp_path / "data/south", count=1)
    write(tmp_path / "2024.06.PNG", looks(classes(5)), driver="PNG")
    run(unet, "data", "2024.06.PNG", "2024.06.PNG", "--out", "maps.v2")
    assert files(tmp_path / "maps.v2") == [
        "2024.06.tif",
        "north/0.tif",
        "north/1.tif",
        "south/0.tif",
    ]
    run(unet, "data/north/images/1.tif", "--out", "alone.tif")
    assert (tmp_path / "alone.tif").read_bytes() == (tmp_path / "maps.v2/north/1.tif").read_bytes()
    run(unet, "data/north/images/1.tif", "--out", "one", "--format", "png")
    assert np.array_equal(read(tmp_path / "one/1.png")[0], read(tmp_path / "alone.tif")[0])


def test_a_generator_pairs_its_layers_by_name(tmp_path):
    model = save_generator(tmp_path, inputs=("labels", "dem"))
    for i, place in enumerate(["a/x", "b/x", "b/y"]):
        write(tmp_path / f"data/{place}_mask.tif", classes(i) * 4)
        write(tmp_path / f"data/{place}_dem.tif", classes(i + 5).astype("float32"))
    (tmp_path / "data/b/y_dem.tif").unlink()
    with pytest.raises(UserError, match=r"1 of 3 inputs .* no file with the name of data/b/y_mask"):
        run(model, "data", "--dem", "data", "--out", "images")
    assert files(tmp_path / "images") == ["a/x_mask.tif", "b/x_mask.tif"]
    run(model, "data/b/x_mask.tif", "--dem", "data/b/x_dem.tif", "--out", "alone.tif")
    assert np.array_equal(
        read(tmp_path / "alone.tif")[0], read(tmp_path / "images/b/x_mask.tif")[0]
    )


def test_a_bad_file_does_not_cost_the_others(unet, tmp_path):
    folders(tmp_path / "data")
    (tmp_path / "data/images/0.tif").write_text("no image")
    with pytest.raises(UserError, match=r"1 of 3 inputs could not be used: data/images/0\.tif"):
        run(unet, "data/images", "--out", "maps")
    assert files(tmp_path / "maps") == ["1.tif", "2.tif"]


def test_nothing_is_replaced_unasked(unet, tmp_path):
    folders(tmp_path / "data", count=2)
    run(unet, "data/images", "--out", "data/images/maps")
    write(tmp_path / "other/0.png", looks(classes()))
    (tmp_path / "empty").mkdir()
    before = snapshot(tmp_path)
    for args, message in [
        (["data/images", "--out", "data/images/maps"], "already exists"),
        (["data/images", "--out", "data/images", "--overwrite"], "is also an input"),
        (["data/images/0.tif", "--out", "data/images", "--overwrite"], "would replace the input"),
        (["data/images/0.tif", "other", "--out", "maps"], "would both be written"),
        (["other", "--out", "maps.tif"], "need a folder"),
        (["empty", "--out", "maps"], "holds no raster"),
        (["other", "--out", "maps", "--format", "png", "--probabilities"], "PNG cannot hold"),
    ]:
        with pytest.raises(UserError, match=message):
            run(unet, *args)
    assert snapshot(tmp_path) == before
    run(unet, "data/images", "--out", "data/images/maps", "--overwrite")
    assert snapshot(tmp_path) == before  # and its own results are not taken for inputs


def test_a_geotiff_has_tiles_overviews_names_colours_or_probabilities(unet, tmp_path):
    image = looks(classes(height=300, width=1100))
    image[:, :20] = 0
    write(tmp_path / "a.tif", image, nodata=0, **PLACE)
    run(unet, "a.tif", "--out", "labels.tif")
    run(unet, "a.tif", "--out", "chances.tif", "--probabilities")
    assert files(tmp_path) == ["a.tif", "chances.tif", "labels.tif"]
    with gdal_env() as rasterio, rasterio.open("labels.tif") as file:
        assert (file.block_shapes, file.overviews(1)) == ([(256, 256)], [2, 4, 8])
        assert (file.tags()["CLASS_4_NAME"], file.tags()["CLASS_4_COLOUR"]) == (NAMES[1], HEX[1])
        labels = file.read(1)
        assert set(np.unique(file.read(1, out_shape=(75, 275)))) == {0, 4, 255}
    with gdal_env() as rasterio, rasterio.open("chances.tif") as file:
        assert ([*file.descriptions], file.overviews(2)) == (NAMES[:2], [2, 4, 8])
        chances = file.read()
    assert np.isnan(chances[:, :20]).all() and np.allclose(chances[:, 20:].sum(0), 1)
    assert np.array_equal(4 * chances[:, 20:].argmax(0), labels[20:])
    found = segment_image(unet, "a.tif", probabilities=True).labels
    np.testing.assert_allclose(np.moveaxis(found, -1, 0), chances, atol=1e-5)


def test_a_generated_images_overviews_keep_its_mask(tmp_path):
    labels = classes(height=40, width=600) * 4
    labels[:, :100] = 99
    run(save_generator(tmp_path), write(tmp_path / "a.tif", labels, nodata=99), "--out", "b.tif")
    with gdal_env() as rasterio, rasterio.open("b.tif", overview_level=0) as file:
        assert file.dataset_mask().all(axis=0).tolist() == [False] * 50 + [True] * 250


@pytest.mark.parametrize("resnet", [False, True])
def test_tiles_and_folded_batch_norm_give_the_plain_networks_result(resnet):
    model, image = untrained(resnet), np.random.default_rng(0).integers(256, size=(3, 200, 264))
    with torch.no_grad():
        expected = model({"image": torch.from_numpy(image)[None] / 255}).logits[0, :2].softmax(0)
    folded = deepcopy(model)
    fold_batch_norm(folded)
    assert not any(isinstance(x, SyncedBatchNorm) for x in folded.modules())
    found = segment_image(folded, image.astype("uint8"), probabilities=True, tile=48).labels
    np.testing.assert_allclose(np.moveaxis(found, -1, 0), expected, atol=1e-5)
