"""Images and video as people store them: bit depths, profiles, splits and copies."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from common.flags import ReadingOptions, set_reading_options
from common.sampling import BlockShuffle
from data.images import read_image
from data.video.discover import find_videos, single_source
from data.video.sources import WindowSpec
from data.video.windows import WindowData
from tests.support.media import drifting, ramp, save_frames, save_video, swapped_profile

LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)


def deep(pixels, bits):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def frames_at(path):
    return np.stack(list(single_source(path).frames()))


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".npy"])
def test_values_are_scaled_by_their_own_bit_depth(tmp_path, caplog, bits, channels, suffix):
    clip = np.stack([LEVELS // 8, LEVELS, LEVELS])[..., :channels]  # the dark frame has that depth
    if suffix == ".npy":
        np.save(tmp_path / "clip.npy", deep(clip, bits))
    for number, frame in enumerate(clip if suffix != ".npy" else ()):
        cv2.imwrite(str(tmp_path / f"{number}{suffix}"), deep(frame, bits))
    assert np.array_equal(frames_at(tmp_path), clip)
    assert (f"read as {bits}-bit data" in caplog.text) == (bits < 16)


def test_the_flag_settles_the_bit_depth(tmp_path):
    cv2.imwrite(str(tmp_path / "dark.png"), deep(LEVELS // 32, 16))
    set_reading_options(ReadingOptions(bits=16))
    assert np.array_equal(read_image(tmp_path / "dark.png"), LEVELS // 32)
    set_reading_options(ReadingOptions(bits=10))
    with pytest.raises(UserError, match="too many for 10 bits"):
        read_image(tmp_path / "dark.png")


def test_a_colour_profile_is_applied(tmp_path):
    image = Image.new("RGB", (4, 4), (200, 90, 20))
    image.save(tmp_path / "a.png", icc_profile=swapped_profile())
    image.save(tmp_path / "broken.png", icc_profile=b"no profile")
    assert read_image(tmp_path / "a.png")[0, 0] == pytest.approx([20, 90, 200], abs=1)
    assert read_image(tmp_path / "broken.png")[0, 0].tolist() == [200, 90, 20]


def test_further_pages_and_interlacing_are_mentioned(tmp_path, caplog):
    page = Image.fromarray(LEVELS)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    read_image(tmp_path / "a.tif")
    assert "a.tif has several pages" in caplog.text
    frames_at(save_video(tmp_path / "plain.mp4", ramp(4)))
    assert "interlaced" not in caplog.text
    frames_at(save_video(tmp_path / "b.mp4", ramp(4), codec_options={"x264-params": "tff=1"}))
    assert "b.mp4 is interlaced" in caplog.text


def test_hdr_is_mentioned(tmp_path, caplog):
    hdr = {"x264-params": "transfer=smpte2084:colorprim=bt2020:colormatrix=bt2020nc"}
    assert len(frames_at(save_video(tmp_path / "a.mp4", ramp(4), codec_options=hdr))) == 4
    assert "a.mp4 is HDR (PQ)" in caplog.text


def windows(path):
    data = WindowData(str(path), None, WindowSpec(3), BlockShuffle(), 1)
    return [[video.name for video in split.videos] for split in (data.train, data.val)]


def test_a_colour_matrix_that_cannot_be_converted_is_named_and_skipped(tmp_path, caplog):
    for seed in range(2):
        save_video(tmp_path / f"{seed}.mp4", drifting(8, (40, 40), seed))
    save_video(tmp_path / "odd.mp4", ramp(8), codec_options={"x264-params": "colormatrix=bt2020c"})
    assert windows(tmp_path) == [[str(tmp_path / "0.mp4")], [str(tmp_path / "1.mp4")]]
    assert "odd.mp4 cannot be converted to RGB from its colour matrix" in caplog.text


def test_a_validation_video_that_copies_a_training_video_is_named(tmp_path, caplog):
    save_video(tmp_path / "train/a.mp4", drifting(8, (40, 40)))
    save_video(tmp_path / "val/b.mp4", drifting(8, (40, 40), 1))
    windows(tmp_path)
    assert "identical" not in caplog.text
    shutil.copy(tmp_path / "train/a.mp4", tmp_path / "val/c.mp4")
    windows(tmp_path)
    assert f"{tmp_path / 'val/c.mp4'} is a copy of {tmp_path / 'train/a.mp4'}" in caplog.text


def found(root):
    """The names of the training videos and of the validation videos."""
    loaders = find_videos(str(root), 64)
    splits = (load().sources if load else [] for load in loaders)
    return [[source.name.removeprefix(f"{root}/") for source in split] for split in splits]


@pytest.mark.parametrize(
    ("train", "val", "others"),
    [
        (["train_sharp/0"], ["val_sharp/0"], ["train_blur/0", "val_sharp_bicubic/X4/0"]),
        (["train/train_sharp/0"], ["val/val_sharp/0"], ["train/train_sharp_bicubic/X4/0"]),
        (["GT/city", "GT/walk"], [], ["BIx4/city", "BDx4/city"]),
        (["JPEGImages/480p/bear"], [], ["Annotations/480p/bear"]),
        (["motion_blur", "optical flow", "train_station"], [], []),
    ],
)
def test_official_splits_are_kept_and_copies_and_masks_are_no_videos(tmp_path, train, val, others):
    for name in train + val + others:
        save_frames(tmp_path / name, ramp(3, (4, 4)))
    assert found(tmp_path) == [train, val]


def test_vimeos_lists_give_its_split(tmp_path):
    names = [f"sequences/00001/000{i}" for i in range(4)]
    for name in names:
        save_frames(tmp_path / name, ramp(7, (4, 4)), "im{}.png", first=1)
    (tmp_path / "sep_trainlist.txt").write_bytes(b"00001/0001\r\n00001/0003\r\n\r\n")
    (tmp_path / "sep_testlist.txt").write_text("00001/0000")
    assert found(tmp_path) == [names[1::2], names[:1]]
