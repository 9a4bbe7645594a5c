import pickle
from itertools import accumulate, cycle, islice

import av
import numpy as np
import pytest
import torch

import benchmark_loader
import data.video.codec
from common.errors import UserError
from common.sampling import BlockShuffle, keyed_rng, sample_at
from data.video.sources import WindowSpec
from data.video.windows import WindowData
from tests.support.media import drifting, ramp, save_frames, save_video, spoil_packet, tinted

FRAMES = tinted(30, (40, 56))
GROUPS = {"g": "8", "bf": "2"}
AWKWARD = {
    "b-frames.mp4": {"codec_options": GROUPS},
    "open-groups.mkv": {"codec_options": GROUPS | {"x264-params": "open-gop=1:scenecut=0"}},
    "late-start.ts": {"codec_options": GROUPS, "times": range(250, 280)},
    "variable-rate.mp4": {
        "codec_options": GROUPS,
        "times": list(accumulate(islice(cycle([1, 1, 3, 1, 5, 2]), 30))),
    },
    "hevc-10bit-full709.mp4": {
        "codec": "libx265",
        "pix_fmt": "yuv420p10le",
        "full_709": True,
        "codec_options": {"x265-params": "keyint=8:log-level=none"},
    },
    "b-frames.avi": {"codec": "mpeg4", "codec_options": GROUPS},
    "no-timestamps.h264": {"codec_options": GROUPS},
    "vp9.webm": {"codec": "libvpx-vp9", "codec_options": {"g": "8"}},
}


def windows_of(path, cut=None, runs=BlockShuffle(), cursors=1):
    """A training dataset of all the windows at `path`."""
    return WindowData(str(path), str(path), cut or WindowSpec(1), runs, cursors).train


def pixels(windows, index, key=0):
    return windows.sample(index, keyed_rng(key)).frames.permute(0, 2, 3, 1).numpy()


def values(windows, index, key=0):
    return pixels(windows, index, key)[:, 0, 0, 0].tolist()


def check_random_access(path):
    """Check that backward and random access match sequential decoding, and return the frames."""
    in_order = [f for f in data.video.codec.read_video(path) if not isinstance(f, UserError)]
    windows = windows_of(path)
    assert len(windows) == len(in_order)
    for index in [*reversed(range(len(windows))), *keyed_rng(0).permutation(len(windows))][:96]:
        np.testing.assert_array_equal(pixels(windows, index)[0], in_order[index], f"{path} {index}")
    return np.stack(in_order)


@pytest.mark.parametrize("name", AWKWARD)
def test_random_access_gives_the_frames_that_reading_in_order_does(name, tmp_path):
    frames = check_random_access(save_video(tmp_path / name, FRAMES, **AWKWARD[name]))
    assert np.abs(frames.astype(int) - FRAMES).mean() < 3


def test_rotated_and_odd_sized_videos_are_upright_and_whole(tmp_path):
    turned = save_video(tmp_path / "a.mov", np.rot90(FRAMES, axes=(1, 2)), rotation=-90)
    assert np.abs(check_random_access(turned).astype(int) - FRAMES).mean() < 3
    assert windows_of(turned).sizes() == {(40, 56)}
    odd = save_video(tmp_path / "a.webm", FRAMES[:, :39, :53], "libvpx-vp9")
    assert check_random_access(odd).shape == (30, 39, 53, 3)


def test_concatenated_recordings_whose_timestamps_restart_are_read_correctly(tmp_path):
    parts = [
        save_video(tmp_path / "part.ts", f, codec_options=GROUPS).read_bytes()
        for f in (FRAMES, FRAMES[::-1])
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert len(check_random_access(tmp_path / "joined.ts")) == 60


def test_damaged_videos_give_what_decodes_and_unreadable_ones_are_skipped(tmp_path, caplog):
    options = {"codec_options": {"g": "8", "bf": "0"}}
    corrupt = spoil_packet(save_video(tmp_path / "spoilt.mp4", FRAMES, **options), 11)
    cut = save_video(tmp_path / "cut.mp4", FRAMES, movflags="faststart", **options)
    cut.write_bytes(cut.read_bytes()[:-600])
    no_index = save_video(tmp_path / "no-index.mp4", FRAMES)
    no_index.write_bytes(no_index.read_bytes()[:1000])

    assert len(check_random_access(corrupt)) == 25
    kept = len(check_random_access(cut))
    assert 8 <= kept < 30
    assert len(windows_of(tmp_path, WindowSpec(3))) == (11 - 2) + (14 - 2) + (kept - 2)
    for words in ["cut.mp4 breaks off", "no-index.mp4 cannot be read", "skipped 1 of 3"]:
        assert words in caplog.text


@pytest.mark.slow
def test_the_real_awkward_videos_give_the_same_frames_by_random_access(real_data):
    counts = {"flower.webm": 150, "truncated.mp4": 22}
    for path in (real_data / "video" / "awkward").iterdir():
        if path.name != "no-index.mp4":
            assert len(check_random_access(path)) == counts.get(path.name, 48)


def test_each_scene_gives_every_window_with_its_video_and_first_frame(tmp_path):
    for scene in range(3):
        save_frames(
            tmp_path / f"scene{scene}", ramp(20, (40, 40), 20 * scene, step=1), "{:05d}.png", 1
        )
    windows = windows_of(tmp_path, WindowSpec(3))
    assert [values(windows, i)[0] for i in range(len(windows))] == [
        20 * scene + first for scene in range(3) for first in range(18)
    ]
    last = windows.sample(53, keyed_rng(0))
    assert (windows.videos[last.video].name, last.first) == (str(tmp_path / "scene2"), 17)
    assert windows.name(53) == f"{tmp_path / 'scene2'} at frame 17"


def test_stride_and_step(tmp_path):
    np.save(tmp_path / "a.npy", ramp(12, (40, 40), step=1))
    windows = windows_of(tmp_path / "a.npy", WindowSpec(3, stride=2, step=3))
    assert [values(windows, i) for i in range(len(windows))] == [[0, 2, 4], [3, 5, 7], [6, 8, 10]]


def test_crops_and_flips_hold_for_a_whole_window(tmp_path):
    frames = np.zeros((3, 40, 42, 3), np.uint8)  # red: the time; green: the row; blue: the column
    frames[..., 0], frames[..., 1], frames[..., 2] = np.indices((3, 40, 42))
    save_frames(tmp_path, frames)
    windows = windows_of(tmp_path, WindowSpec(3, crop=(38, 40), flip=True, reverse=True))
    seen = set()
    for key in range(400):
        window = pixels(windows, 0, key)
        assert (window[..., 1:] == window[:1, ..., 1:]).all()
        seen.add(tuple(window[0, 0, 0].tolist()))
    assert seen == {(t, y, x) for t in (0, 2) for y in range(3) for x in (0, 1, 2, 39, 40, 41)}
    centred = windows_of(tmp_path, WindowSpec(3, crop=(36, 36), crop_at="centre"))
    np.testing.assert_array_equal(pixels(centred, 0), frames[:, 2:38, 3:39])


def test_resizing_is_antialiased_and_comes_before_the_crop(tmp_path):
    stripes = np.zeros((2, 160, 240, 3), np.uint8)
    stripes[:, ::4] = 200
    save_frames(tmp_path, stripes)
    assert windows_of(tmp_path, WindowSpec(1, resize=(40,))).sizes() == {(40, 60)}
    window = pixels(
        windows_of(tmp_path, WindowSpec(1, resize=(40, 48), crop=(36, 48), crop_at="centre")), 0
    )
    assert (window.shape, np.unique(window).tolist()) == ((1, 36, 48, 3), [50])


def test_sizes_that_do_not_fit_are_named(tmp_path, caplog):
    save_frames(tmp_path / "large", ramp(3, (64, 80)))
    save_frames(tmp_path / "small", ramp(3, (40, 48)))
    assert len(windows_of(tmp_path, WindowSpec(3, crop=(64, 64)))) == 1
    assert f"{tmp_path / 'small'} is a video smaller than 64x64" in caplog.text
    with pytest.raises(UserError, match="has 80x64, and a sample needs 96x96"):
        windows_of(tmp_path, WindowSpec(3, crop=(96, 96)))
    with pytest.raises(UserError, match=r"48x40, 80x64\. Give a --crop"):
        windows_of(tmp_path, WindowSpec(3))


@pytest.mark.parametrize("stride", [1, 3])
def test_an_epoch_decodes_each_frame_a_few_times_with_one_key_frame(stride, tmp_path, monkeypatch):
    path = save_video(tmp_path / "a.mp4", drifting(200, (40, 40)), codec_options={"g": "999"})
    runs = BlockShuffle(50, lanes=4)
    windows = windows_of(path, WindowSpec(3, stride), runs, cursors=5)
    decoded, frames = [], data.video.codec.VideoFile.frames
    monkeypatch.setattr(
        data.video.codec.VideoFile,
        "frames",
        lambda self: (decoded.append(1) or f for f in frames(self)),
    )
    for position in range(len(windows)):
        pixels(windows, sample_at(position, len(windows), 0, runs))
    assert len(decoded) < 6 * 200  # at random, it would be 100 for each window


def test_open_files_and_kept_frames_do_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONLOOPS_CACHE", str(tmp_path / "cache"))
    for number in range(12):
        save_video(tmp_path / "videos" / f"{number}.mp4", FRAMES)
    windows = windows_of(tmp_path / "videos", WindowSpec(3), cursors=2)
    samples = [windows.sample(i, keyed_rng(0)) for i in range(0, len(windows), 5)]
    assert len({sample.video for sample in samples}) == 12
    assert [len(cursor._kept) for cursor in windows._reader._cursors] == [3, 3]
    assert sum(file.stat().st_size for file in tmp_path.glob("cache/*/*")) < 12 * 200

    copy = pickle.loads(pickle.dumps(windows))  # as a spawned worker gets it
    assert torch.equal(copy.sample(5, keyed_rng(0)).frames, samples[1].frames)
    monkeypatch.setattr(av, "open", None)  # a second start opens no video
    assert len(windows_of(tmp_path / "videos", WindowSpec(3))) == len(windows)


def test_validation_windows_are_uncropped_and_disjoint_from_training(tmp_path):
    np.save(tmp_path / "a.npy", ramp(100, (40, 48), step=1))
    split = WindowData(
        str(tmp_path), None, WindowSpec(3, crop=(16, 16), reverse=True), BlockShuffle(), 1
    )
    assert max(values(split.train, len(split.train) - 1)) == 69
    assert {tuple(values(split.val, 0, key)) for key in range(9)} == {(70, 71, 72)}
    assert pixels(split.val, 0).shape == (3, 40, 48, 3)


def test_a_hub_dataset_of_videos_gives_windows(tmp_path):
    for split in ("train", "test"):
        save_video(tmp_path / split / "a.mp4", FRAMES, codec_options=GROUPS)
    windows = WindowData(f"hf:{tmp_path}", None, WindowSpec(3), BlockShuffle(), 1).val
    assert np.abs(pixels(windows, 20).astype(int) - FRAMES[20:23]).mean() < 3


def test_built_in_windows_move_and_depend_on_their_key():
    windows = WindowData(
        None, None, WindowSpec(5, stride=2, crop=(32, 300)), BlockShuffle(), 1
    ).train
    first, again, other = (pixels(windows, 7, key) for key in (0, 0, 1))
    assert first.shape == (5, 32, 300, 3)
    assert (first == again).all() and (first != other).any() and (first[0] != first[1]).any()


def test_the_loader_benchmark_reports_videos_and_png_frames(tmp_path, capsys):
    path = save_video(tmp_path / "a.mp4", FRAMES)
    benchmark_loader.main(benchmark_loader.Options(tmp_path, windows=10, crop=16))
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["| videos", "| PNG"]
    assert list(tmp_path.iterdir()) == [path]
