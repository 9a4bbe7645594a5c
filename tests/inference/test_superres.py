"""Tests of `predict.py` with VSRNet: video timing, colour, audio and bad input."""

from itertools import accumulate

import av
import numpy as np
import pytest
import torch
from PIL import Image

import predict
from common.errors import UserError
from data.video.codec import read_video
from inference.superres import Options, _upscale_frames
from models import VSRNet, VSRNetConfig
from tests.support.media import ramp, save_frames, save_video, swapped_profile, tinted
from tests.support.running import snapshot

FRAMES = tinted(12)


@pytest.fixture
def run(tmp_path):
    """Return a run folder with an untrained model, which does bicubic upscaling."""
    VSRNet(VSRNetConfig(widths=(2, 2))).save_pretrained(tmp_path / "run" / "final")
    return tmp_path / "run"


def main(*args):
    predict.main([str(arg) for arg in args])


def error(path, expected=FRAMES):
    """Return the mean absolute error between an upscaled video's 4x4 block means and its input."""
    hr = np.stack(list(read_video(path)))
    count, height, width, _ = expected.shape
    assert hr.shape == (count, 4 * height, 4 * width, 3)
    return np.abs(hr.reshape(count, height, 4, width, 4, 3).mean(axis=(2, 4)) - expected).mean()


def decoded(path, **stream):
    with av.open(str(path)) as container:
        return list(container.decode(**stream))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm"])
@pytest.mark.parametrize(
    ("name", "times"),
    [("late.ts", range(250, 262)), ("uneven.mp4", list(accumulate([1, 1, 3, 1, 5, 2] * 2)))],
)
def test_every_frame_keeps_its_time(name, times, suffix, run, tmp_path):
    lr, hr = save_video(tmp_path / name, FRAMES, times=times), tmp_path / f"large{suffix}"
    main(run, lr, "--out", hr, "--tile", 20)
    assert error(hr) < 4
    before, after = ([frame.time for frame in decoded(path, video=0)] for path in (lr, hr))
    assert after == pytest.approx(before, abs=1e-3)


def test_rotated_and_odd_sized_videos_come_out_upright_and_exact(run, tmp_path):
    turned = save_video(tmp_path / "a.mov", np.rot90(FRAMES, axes=(1, 2)), rotation=-90)
    odd = save_video(tmp_path / "b.webm", FRAMES[:, :31, :45], "libvpx-vp9")
    main(run, turned, odd, "--out", tmp_path / "large")
    assert error(tmp_path / "large" / "a.mp4") < 4
    assert decoded(tmp_path / "large" / "a.mp4", video=0)[0].rotation == 0
    assert error(tmp_path / "large" / "b.mp4", FRAMES[:, :31, :45]) < 4


@pytest.mark.parametrize(("full_709", "matrix"), [(True, 1), (False, 6)])
def test_the_colours_are_tagged_as_they_were_encoded(full_709, matrix, run, tmp_path):
    main(
        run, save_video(tmp_path / "a.mp4", FRAMES, full_709=full_709), "--out", tmp_path / "b.mp4"
    )
    frame = decoded(tmp_path / "b.mp4", video=0)[0]
    assert (frame.colorspace, frame.color_range) == (matrix, 1)
    assert error(tmp_path / "b.mp4") < 4


@pytest.mark.parametrize(
    ("name", "codec", "out"),
    [
        ("a.mp4", "aac", "b.mp4"),
        ("a.ts", "aac", "b.mov"),
        ("a.mp4", "aac", "b.webm"),
        ("a.mkv", "flac", "b.mp4"),
        ("a.mkv", "libopus", "b.mov"),
        ("a.mov", "pcm_s16le", "b.mp4"),
    ],
)
def test_the_audio_is_kept(name, codec, out, run, tmp_path):
    lr = save_video(tmp_path / name, FRAMES, sound=codec)
    main(run, lr, "--out", tmp_path / out)
    before, after = (decoded(path, audio=0) for path in (lr, tmp_path / out))
    assert after[0].time == pytest.approx(before[0].time, abs=0.05)
    assert sum(f.samples for f in after) == pytest.approx(sum(f.samples for f in before), abs=2500)
    assert np.abs(after[len(after) // 2].to_ndarray()).max() > 0.3


def test_b_frames_in_avi_come_out_evenly_timed(run, tmp_path):
    options = {"x264-params": "bframes=3:b-adapt=0"}
    main(
        run,
        save_video(tmp_path / "a.avi", FRAMES, codec_options=options),
        "--out",
        tmp_path / "b.mp4",
    )
    times = [frame.time for frame in decoded(tmp_path / "b.mp4", video=0)]
    assert np.diff(times) == pytest.approx([0.04] * 11)


def test_joined_recordings_keep_all_their_frames_and_audio(run, tmp_path):
    part = save_video(tmp_path / "part.ts", FRAMES, sound="aac")
    (tmp_path / "a.ts").write_bytes(2 * part.read_bytes())
    main(run, tmp_path / "a.ts", "--out", tmp_path / "b.mp4")
    assert len(decoded(tmp_path / "b.mp4", video=0)) == 24
    assert len(decoded(tmp_path / "b.mp4", audio=0)) >= 2 * len(decoded(part, audio=0)) - 2


def test_an_unreadable_frame_leaves_a_gap_in_the_numbers(run, tmp_path):
    (save_frames(tmp_path / "frames", FRAMES[:4]) / "2.png").write_bytes(b"")
    main(run, tmp_path / "frames", "--out", tmp_path / "large")
    assert sorted(int(path.stem) for path in (tmp_path / "large").iterdir()) == [0, 1, 3]


def test_the_brightness_is_kept(run, tmp_path):
    main(run, save_video(tmp_path / "a.mp4", FRAMES), "--out", tmp_path / "b.mp4")
    lr, hr = (decoded(tmp_path / name, video=0)[0] for name in ("a.mp4", "b.mp4"))
    means = [frame.to_ndarray()[: frame.height].mean() for frame in (lr, hr)]
    assert means[1] == pytest.approx(means[0], abs=0.3)


def test_frame_folders_and_single_images(run, tmp_path):
    folder = save_frames(tmp_path / "frames", FRAMES)
    main(run, folder, "--out", tmp_path / "large")
    main(run, folder, "--out", tmp_path / "large.mp4")
    main(run, folder / "10.png", "--out", tmp_path / "one.png")
    assert len(list((tmp_path / "large").iterdir())) == 12
    assert error(tmp_path / "large.mp4") < 3
    assert (tmp_path / "one.png").read_bytes() == (tmp_path / "large" / "10.png").read_bytes()

    Image.new("L", (5, 3), 90).save(tmp_path / "grey.jpg")
    main(run, tmp_path / "grey.jpg", "--out", tmp_path / "large.jpg")
    assert Image.open(tmp_path / "large.jpg").size == (20, 12)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_windows_repeat_the_ends_and_read_only_a_little_ahead(count, tmp_path):
    model, windows, read = VSRNet(VSRNetConfig(frames=5, widths=(1, 1))), [], []
    model.upscale = lambda lr, tile: windows.append(lr[0, :, 0, 0, 0] * 255) or lr[:, 2]
    frames = (read.append(1) or frame for frame in ramp(count, step=1))
    options = Options((), tmp_path, tile=64, batch_size=1)
    for number, _ in enumerate(_upscale_frames(model, options, "a clip", count, frames)):
        assert len(read) <= number + 3
    expected = (torch.arange(count)[:, None] + torch.arange(-2, 3)).clamp(0, count - 1)
    torch.testing.assert_close(torch.stack(windows), expected.float())


def test_a_truncated_video_gives_what_decodes_with_a_warning(run, tmp_path, capsys):
    lr = save_video(tmp_path / "a.mp4", tinted(60), movflags="faststart")
    lr.write_bytes(lr.read_bytes()[:-500])
    main(run, lr, "--out", tmp_path / "b.mp4")
    count = len(decoded(tmp_path / "b.mp4", video=0))
    assert f"warning: {lr} breaks off after {count} frames" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("mixed --out a.mp4", "changes its size at frame 8"),
        ("mixed --out large", "changes its size at frame 8"),
        ("broken.mp4 --out large", "is an HTML page"),
        ("mixed --out a.png", "not a single image"),
        ("mixed mixed/0.png --out a.mp4", "a folder as --out"),
        ("mixed --out a.webm --crf 70", "goes up to 51"),
        ("mixed --out a.avi", "should end in .mp4"),
    ],
)
def test_a_failure_leaves_no_output(args, message, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_frames(tmp_path / "mixed", [*FRAMES[:8], FRAMES[8, :16]])
    (tmp_path / "broken.mp4").write_text("<html>")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        main(run, *args.split())
    assert snapshot(tmp_path) == before


def test_frames_that_an_avi_dropped_keep_their_time(run, tmp_path):
    times = [0, 1, 2, 3, 4, 5, 16, 17, 18, 19, 20, 21]
    lr = save_video(tmp_path / "a.avi", FRAMES, "mpeg4", codec_options={"bf": "2"}, times=times)
    main(run, lr, "--out", tmp_path / "b.mp4")
    after = [25 * frame.time for frame in decoded(tmp_path / "b.mp4", video=0)]
    assert after == pytest.approx(times, abs=1e-3)


def test_an_image_keeps_its_transparency_and_colour_profile(run, tmp_path):
    image, profile = Image.new("RGBA", (16, 16), (0, 0, 0, 0)), swapped_profile()
    image.paste((200, 90, 20, 255), (4, 4, 12, 12))
    image.save(tmp_path / "a.png", icc_profile=profile)
    main(run, tmp_path / "a.png", "--out", tmp_path / "b.png")
    main(run, tmp_path / "a.png", "--out", tmp_path / "b.jpg")
    with Image.open(tmp_path / "b.png") as png, Image.open(tmp_path / "b.jpg") as jpeg:
        assert png.info["icc_profile"] == jpeg.info["icc_profile"] == profile
        assert png.getpixel((32, 32)) == pytest.approx((200, 90, 20, 255), abs=2)
        assert png.getpixel((0, 0))[3] == 0 and min(jpeg.getpixel((0, 0))) > 250


def test_frames_keep_their_file_names(run, tmp_path):
    lr = save_frames(tmp_path / "lr", FRAMES[:3], "shot_{:04d}.jpg", first=1001)
    main(run, lr, "--out", tmp_path / "hr")
    assert {x.name for x in (tmp_path / "hr").iterdir()} == {f"{x.stem}.png" for x in lr.iterdir()}


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_sound_keeps_its_language(run, tmp_path, suffix):
    lr = save_video(tmp_path / "a.mkv", FRAMES, sound="aac", language="fra")
    main(run, lr, "--out", tmp_path / f"b{suffix}")
    with av.open(str(tmp_path / f"b{suffix}")) as container:
        assert container.streams.audio[0].language == "fra"


def test_one_bad_input_costs_no_other_result(run, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(b"no video")
    good = save_video(tmp_path / "good.mp4", FRAMES)
    with pytest.raises(UserError, match=r"1 of 2 inputs could not be used: .*bad\.mp4"):
        main(run, good, tmp_path / "bad.mp4", "--out", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good.mp4"]
    assert error(tmp_path / "out/good.mp4") < 4
