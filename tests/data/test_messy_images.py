"""Images, masks and arrays in the many forms that other programs save them in."""

import h5py
import numpy as np
import pytest
from PIL import Image, ImageDraw

from common.errors import UserError
from data.images import read_image
from data.land.dataset import LandData, SceneOptions
from data.land.raster import Box, open_raster
from data.scenes.base import ReadConfig
from data.scenes.discover import find_scenes
from data.scenes.images import read_labels, renumber_labels
from data.scenes.sampling import ViewFormat
from data.soft_edges import sharpen_mask
from data.video.discover import single_source
from tests.support import media, posed, rasters

RGB = rasters.COLOURS[rasters.classes()]
GREY = RGB[..., 0]


def turned(image, path, **how):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, **how)


def animated(image, path):
    image.save(path, save_all=True, append_images=[Image.new("RGB", image.size)], lossless=True)


BEST_JPEG = {"quality": 100, "subsampling": 0}
FORMS = {
    "palette.png": lambda image, path: image.quantize(3).save(path),
    "rgba.png": lambda image, path: image.convert("RGBA").save(path),
    "cmyk.jpg": lambda image, path: image.convert("CMYK").save(path, **BEST_JPEG),
    "cmyk.tif": lambda image, path: image.convert("CMYK").save(path),
    "turned.jpg": lambda image, path: turned(image, path, **BEST_JPEG),
    "turned.png": turned,
    "turned.tif": turned,
    "turned.webp": lambda image, path: turned(image, path, lossless=True),
    "plain.WEBP": lambda image, path: image.save(path, lossless=True),
    "animated.gif": animated,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_an_image_gives_its_pixels_as_an_image_and_as_a_raster(name, tmp_path):
    path = tmp_path / name
    FORMS[name](Image.fromarray(RGB), path)
    np.testing.assert_allclose(read_image(path), RGB.astype(int), atol=2)
    with open_raster(path) as file:
        values, valid = file.read(Box(0, 0, *file.dataset.shape))
    np.testing.assert_allclose(np.moveaxis(values, 0, -1), RGB.astype(int), atol=2)
    assert valid.all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("8.png", GREY),
        ("16.png", GREY.astype(np.uint16) * 257),
        ("32.tif", GREY.astype(np.int32)),
        ("unit.tif", GREY.astype(np.float32) / 255),
        ("levels.tif", GREY.astype(np.float32)),
    ],
)
def test_grey_of_any_depth_gives_the_same_levels(name, values, tmp_path):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), GREY[..., None])


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png"])
def test_an_animation_in_place_of_an_image_is_named(suffix, tmp_path, caplog):
    path = tmp_path / f"a{suffix}"
    animated(Image.fromarray(RGB), path)
    assert np.array_equal(read_image(path), RGB)
    assert "is animated: its first frame is taken" in caplog.text


def test_an_animated_gif_is_a_clip(tmp_path):
    animated(Image.fromarray(RGB), tmp_path / "a.gif")
    assert np.array_equal([*single_source(tmp_path / "a.gif").frames()], [RGB, 0 * RGB])


def test_images_of_mixed_sizes_and_kinds_are_fitted(tmp_path):
    flat = Image.new("RGB", (16, 16), (90, 90, 90))
    for name, size, mode in [("a.png", (40, 20), "L"), ("b.gif", (9, 30), "RGB")]:
        flat.resize(size).convert(mode).save(tmp_path / name)
    found, form = find_scenes(str(tmp_path), ReadConfig((8, 8), posed=False)).train(), (8, 8)
    for number in (0, 1):
        images = ViewFormat(form, 3, 3, 0).views(found.scene(number), [0]).images
        assert np.array_equal(images, np.full((1, 8, 8, 3), 90))


def drawn(colours, shift=0, scale=1):
    """A mask of a disc and a triangle. A `scale` over 1 supersamples it, softening the edges."""
    image = Image.new(
        "RGB" if isinstance(colours[0], tuple) else "L", (96 * scale,) * 2, colours[0]
    )
    draw = ImageDraw.Draw(image)
    draw.ellipse([scale * (x + shift) for x in (8, 8, 56, 56)], fill=colours[1])
    draw.polygon([scale * x for x in (40, 30, 92, 50, 30, 90)], fill=colours[2])
    return image.resize((96, 96), Image.Resampling.LANCZOS)


PALETTES = {"colours": [(0, 0, 0), (226, 169, 41), (132, 41, 246)], "greys": [0, 128, 255]}


def soft_mask(path, colours, shift=0):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".png":
        drawn(colours, shift, scale=8).save(path)
    else:
        drawn(colours, shift).save(path, quality=70 + 5 * shift)
    return path


def agreement(found, truth):
    """Pixel accuracy, after mapping each found class to its most common ground-truth class."""
    return sum(np.bincount(truth[found == n]).max() for n in np.unique(found)) / truth.size


def land(root, **options):
    for mask in (root / "masks").iterdir():
        posed.write(root / f"images/{mask.stem}.png", posed.encoded(np.zeros((96, 96, 3), "u1")))
    return LandData(str(root), None, ("labels", "image"), SceneOptions((96,), **options))


@pytest.mark.parametrize("palette", PALETTES)
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_soft_edges_leave_the_classes_that_were_drawn(palette, suffix, tmp_path, caplog):
    masks = [soft_mask(tmp_path / f"masks/{n}{suffix}", PALETTES[palette], n) for n in range(4)]
    assert len(Image.open(masks[0]).getcolors(2**16)) > 50
    truth = np.asarray(drawn([0, 1, 2]))

    objects = renumber_labels(read_labels(masks[0], "mask"), "mask")
    assert np.unique(objects).tolist() == [0, 1, 2]
    assert objects[0, 0] == 0 and agreement(objects, truth) > 0.97

    data = land(tmp_path, flip=False)
    encoding = data.encoding()
    labels = data.train(encoding).sample(0, np.random.default_rng(0))["labels"].numpy()
    assert len(encoding.classes) == 3 and labels.max() == 2 and agreement(labels, truth) > 0.97
    assert "had anti-aliased or JPEG-blurred edges" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "greys", "cause"),
    [(".png", [0, 10, 90], "only on edges"), (".jpg", [1, 2, 3], "JPEG")],
)
def test_soft_edges_between_close_values_are_refused_by_name(suffix, greys, cause, tmp_path):
    masks = [soft_mask(tmp_path / f"masks/{n}{suffix}", greys, n) for n in range(3)]
    with pytest.raises(UserError, match=cause):
        read_labels(masks[0], "mask")
    with pytest.raises(UserError, match=cause):
        land(tmp_path).encoding()


@pytest.mark.parametrize("greys", [(0, 3, 9), (0, 5, 12)])
def test_smoothly_resized_numbers_are_refused_unless_they_are_named(greys, tmp_path):
    for number in range(3):
        soft = drawn(greys, number).resize((150, 150)).resize((96, 96), Image.Resampling.BILINEAR)
        posed.write(tmp_path / f"masks/{number}.png", posed.encoded(np.minimum(soft, greys[2])))
    with pytest.raises(UserError, match="only on edges"):
        land(tmp_path).encoding()
    names = tuple(f"c{n}={n}" for n in range(greys[2] + 1))
    assert len(land(tmp_path, classes=names).encoding().classes) == len(names)


@pytest.mark.parametrize(("part", "grey"), [(np.s_[:3, 10:], 100), (np.s_[:24, 64:], 7)])
def test_a_jpeg_with_a_thin_or_a_faint_class_is_refused(part, grey, tmp_path):
    mask = np.array(drawn([0, 255, 255]))
    mask[part] = grey
    Image.fromarray(mask).save(tmp_path / "a.jpg", quality=95)
    with pytest.raises(UserError, match="beyond repair"):
        read_labels(tmp_path / "a.jpg", "mask")


def test_slivers_in_the_tiles_of_a_soft_map_leave_no_classes(tmp_path):
    large = Image.new("L", (3840, 3840))
    ImageDraw.Draw(large).ellipse([750, 300, 3100, 3090], fill=255)
    tiles = np.asarray(large.resize((480, 480), Image.Resampling.LANCZOS)).reshape(5, 96, 5, 96)
    for number, tile in enumerate(tiles.swapaxes(1, 2).reshape(-1, 96, 96)):
        posed.write(tmp_path / f"masks/{number}.png", posed.encoded(tile))
    assert [kind.name for kind in land(tmp_path).encoding().classes] == ["0", "255"]


def test_a_mask_in_the_transparency_is_read_or_named(tmp_path):
    shape = np.asarray(drawn([0, 255, 255]))
    for number in range(2):
        white = np.dstack([*[np.full_like(shape, 255)] * 3, shape])
        posed.write(tmp_path / f"masks/{number}.png", posed.encoded(white))
    assert np.array_equal(read_labels(tmp_path / "masks/0.png", "mask"), shape)
    with pytest.raises(UserError, match="transparency"):
        land(tmp_path).encoding()


@pytest.mark.parametrize("odd", ["grey", "blank"])
def test_a_grey_or_a_blank_tile_fits_among_the_others(odd, tmp_path):
    rasters.folders(tmp_path)
    for number in range(3):
        (tmp_path / f"images/{number}.tif").unlink()
        other = RGB if odd == "grey" else np.random.default_rng(0).random(RGB.shape)
        own = GREY if odd == "grey" else 0.0 * RGB
        np.save(tmp_path / f"images/{number}.npy", other if number else own)
    data = LandData(str(tmp_path), None, ("labels", "image"), SceneOptions((48, 64), flip=False))
    image = data.train(data.encoding()).sample(0, np.random.default_rng(0))["image"]
    assert np.array_equal(image, [GREY * (odd == "grey")] * 3)


def test_many_small_objects_are_not_taken_for_blends(tmp_path):
    mask = np.zeros((64, 64), np.uint8)
    mask[56:] = 255
    for number in range(20):
        mask[50:54, 3 * number + 1 : 3 * number + 3] = number + 1
    Image.fromarray(mask).save(tmp_path / "a.png")
    assert np.array_equal(read_labels(tmp_path / "a.png", "mask"), mask)


def test_thin_and_small_classes_of_a_sharp_mask_stay():
    mask = np.array(drawn(PALETTES["greys"]))
    for number in range(8):
        mask[2, 60 + 4 * number :][:2] = mask[70 + 2 * number, 4:12] = 10 + 9 * number
    assert sharpen_mask(mask[..., None], lossy=False) is None
    assert (
        sharpen_mask(
            rasters.classes()[..., None] * 3 + np.eye(48, 64, dtype="u1")[..., None], False
        )
        is None
    )


ARRAYS = {
    "floats in 0..1": lambda x: x / np.float32(255),
    "floats in 0..255": lambda x: x.astype(np.float64),
    "channels first": lambda x: np.moveaxis(x, -1, -3),
    "both": lambda x: np.moveaxis(x, -1, -3) / 255,
}


@pytest.mark.parametrize("form", ARRAYS)
def test_an_array_gives_the_same_pixels_in_every_task(form, tmp_path):
    frames, change = media.drifting(6), ARRAYS[form]
    np.save(tmp_path / "clip.npy", change(frames))
    assert np.array_equal([*single_source(tmp_path / "clip.npy").frames()], frames)

    np.savez(tmp_path / "scene.npz", images=change(frames), cameras=np.ones((6, 5)))
    with h5py.File(tmp_path / "scenes.h5", "w") as file:
        file["images"], file["viewpoints"] = change(frames)[None], np.ones((1, 6, 5))
    for name in ("scene.npz", "scenes.h5"):
        scene = find_scenes(str(tmp_path / name), ReadConfig((32, 32))).train().scene(0)
        assert np.array_equal(scene.images, frames)

    np.save(tmp_path / "tile.npy", change(frames[0]))
    with open_raster(tmp_path / "tile.npy") as file:
        values = file.read(Box(0, 0, 32, 32))[0]
    assert values.dtype == np.uint8 and np.array_equal(np.moveaxis(values, 0, -1), frames[0])
