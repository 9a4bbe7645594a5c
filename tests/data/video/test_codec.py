from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data.images import crop_and_resize, read_image
from data.video.codec import read_video, write_video
from tests.support.media import drifting, save_video, spoil_packet, tinted

FRAMES = tinted(24)


def error(frames, expected):
    return np.abs(np.stack(list(frames)).astype(float) - expected).mean()


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.ts", "libx264", "yuv420p"),
        ("a.mkv", "libx264", "yuvj420p"),
        ("a.mp4", "libx264", "yuv420p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.avi", "mpeg4", "yuv420p"),
    ],
)
def test_every_frame_comes_in_order_and_in_its_colours(name, codec, pix_fmt, tmp_path):
    assert error(read_video(save_video(tmp_path / name, FRAMES, codec, pix_fmt)), FRAMES) < 3


@pytest.mark.parametrize("turns", [1, 2, -1])
def test_a_rotated_video_comes_upright(turns, tmp_path):
    stored = np.rot90(FRAMES, -turns, axes=(1, 2))
    assert (
        error(read_video(save_video(tmp_path / "a.mov", stored, rotation=90 * turns)), FRAMES) < 3
    )


@pytest.mark.parametrize("turns", [0, 1, 2])
def test_a_mirrored_video_is_shown_as_its_tag_says(turns, tmp_path):
    stored = np.rot90(FRAMES[:, :, ::-1], -turns, axes=(1, 2))
    path = save_video(tmp_path / "a.mov", stored, rotation=90 * turns, mirrored=True)
    assert error(read_video(path), FRAMES) < 3


def test_a_truncated_video_gives_its_readable_frames_and_then_an_error(tmp_path):
    path = save_video(tmp_path / "a.mp4", drifting(60, (64, 64)), movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    *frames, problem = read_video(path)
    assert 0 < len(frames) < 60
    assert f"breaks off after {len(frames)} frames" in str(problem)


def test_reading_resumes_at_the_key_frame_after_a_bad_packet(tmp_path):
    path = spoil_packet(
        save_video(tmp_path / "a.mp4", FRAMES, codec_options={"g": "8", "bf": "0"}), 11
    )
    frames = list(read_video(path))
    assert "breaks off after 11 frames" in str(frames.pop(11))
    assert error(frames, np.concatenate([FRAMES[:11], FRAMES[16:]])) < 3


def test_a_written_video_reads_back_even_if_its_name_looks_like_a_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(Path("12:30.mp4"), FRAMES[:, :31, :47], fps=4)
    assert error((f[:31, :47] for f in read_video(Path("12:30.mp4"))), FRAMES[:, :31, :47]) < 4


def test_the_real_awkward_videos_show_the_same_frames(real_data):
    folder = real_data / "video" / "awkward"
    reference = np.stack(list(read_video(folder / "variable-rate.mp4")))[:, :179, :317]
    for name in ["rotated.mov", "late-start.ts", "hevc-10bit-full709.mp4", "odd-size.webm"]:
        assert error((f[:179, :317] for f in read_video(folder / name)), reference) < 5, name


def test_images_come_upright_and_in_8_bits(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # shown after a quarter turn clockwise
    Image.fromarray(np.rot90(FRAMES[0])).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), FRAMES[0])
    Image.fromarray(FRAMES[0, ..., 0].astype(np.uint16) * 257).save(tmp_path / "b.png")
    np.testing.assert_array_equal(read_image(tmp_path / "b.png"), FRAMES[0, ..., :1])


def test_crop_and_resize_takes_the_centre_and_can_skip_antialiasing():
    stripes = np.zeros((64, 128, 1), np.uint8)
    stripes[:, :32] = stripes[:, 96:] = stripes[::4] = 200
    assert np.unique(crop_and_resize(stripes, (16, 16), 3)[1:-1]).tolist() == [50]
    assert np.unique(crop_and_resize(stripes, (16, 16), 3, antialias=False)).tolist() == [0]
