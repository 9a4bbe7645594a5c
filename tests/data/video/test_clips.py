import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch

import data.video.dataset
from common.errors import UserError
from common.sampling import keyed_rng
from data.video.dataset import ClipData
from tests.support.media import drifting, ramp, save_frames, save_idx, save_video
from tests.support.running import snapshot


def open_clips(path, val=None, **settings):
    settings = {"frames": 4, "size": (32, 32)} | settings
    return ClipData(path and str(path), val and str(val), **settings)


def values(clips, index=0, key=0):
    """The pixel value of each frame in a sample, for data made by `ramp`."""
    return clips.sample(index, keyed_rng(key))[:, 0, 16, 16].tolist()


def seen(clips):
    return {v for index in range(len(clips)) for k in range(100) for v in values(clips, index, k)}


def test_built_in_digits_depend_on_the_generator_alone():
    clips = open_clips(None, size=(32, 64), stride=2)
    a, b, c = (clips.val.sample(0, keyed_rng(key)) for key in (0, 0, 1))
    assert (a.shape, a.dtype) == ((4, 1, 32, 64), torch.uint8)
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert a.max() > 200
    assert not np.array_equal(clips.train.pool.images[:200], clips.val.pool.images)


def test_idx_files_give_training_and_test_digits(tmp_path):
    save_idx(tmp_path / "train-images-idx3-ubyte.gz", np.full((18, 28, 28), 50, np.uint8))
    save_idx(tmp_path / "t10k-images.idx3-ubyte", np.full((5, 28, 28), 70, np.uint8))
    clips = open_clips(tmp_path, digits=1)
    assert (len(clips.train), len(clips.val), clips.channels) == (18, 5, 1)
    assert [part.sample(0, keyed_rng(0)).max() for part in (clips.train, clips.val)] == [50, 70]
    alone = open_clips(tmp_path / "train-images-idx3-ubyte.gz")
    assert (len(alone.train), len(alone.val)) == (16, 2)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("length", [0, 10, 40])
def test_a_truncated_idx_file_is_named(suffix, length, tmp_path):
    path = save_idx(tmp_path / f"a-idx3-ubyte{suffix}", drifting(9)[..., 0])
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=path.name):
        _ = open_clips(path).train


@pytest.mark.parametrize("pattern", ["{}.png", "{:03d}.png"])
def test_bair_is_read_in_number_order(pattern, tmp_path):
    for k in range(1, 12):
        save_frames(tmp_path / "test" / "traj_0_to_255" / str(k), ramp(12, start=k), pattern)
    save_frames(tmp_path / "train" / "traj_256_to_511" / "1", ramp(30), pattern)
    clips = open_clips(tmp_path, frames=12)
    assert "BAIR" in str(clips.train)
    assert (len(clips.train), len(clips.val)) == (1, 11)
    assert [values(clips.val, k)[0] for k in range(11)] == list(range(1, 12))
    assert values(clips.val) == list(range(1, 49, 4))


def test_a_training_window_can_start_anywhere_and_fill_the_clip(tmp_path):
    for split in ("train", "test"):
        save_frames(tmp_path / split / "a", ramp(30, step=1))
    clips = open_clips(tmp_path, frames=28)
    assert {values(clips.train, key=key)[0] for key in range(50)} == {0, 1, 2}
    assert values(open_clips(tmp_path, frames=30).train) == list(range(30))
    assert values(open_clips(tmp_path, stride=3).val) == [0, 3, 6, 9]


def test_raw_cityscapes_is_cut_into_snippets_and_cropped(tmp_path):
    frames = ramp(30, (32, 64)).copy()
    frames[:, :, :16] = frames[:, :, 48:] = 255
    for split, sequence, first in [
        ("train", 0, 0),
        ("train", 0, 30),
        ("train", 0, 500),
        ("train", 1, 0),
        ("val", 0, 7),
    ]:
        city = tmp_path / "leftImg8bit_sequence" / split / "ulm"
        save_frames(city, frames, f"ulm_{sequence:06d}_{{:06d}}_leftImg8bit.png", first)
    clips = open_clips(tmp_path)
    assert "45,000 clips from 4 videos (120 frames) of Cityscapes" in str(clips.train)
    assert clips.train.sample(44_999, keyed_rng(0)).max() < 255
    assert clips.val.name(0).endswith("ulm_000000_000007_leftImg8bit.png at frame 0")


@pytest.mark.parametrize("side", [64, 128])
def test_prepared_cityscapes_is_read_at_the_size_asked_for(side, tmp_path):
    for name in ("train_64", "test_64", "train_128", "test_128"):
        stored = int(name.split("_")[1])
        save_frames(
            tmp_path / name / "ulm" / "000000", ramp(5, (stored,) * 2, stored), "{:06d}.jpg"
        )
    clips = open_clips(tmp_path, size=(side, side))
    assert (len(clips.train), len(clips.val), values(clips.val)[0]) == (45_000, 1, side)


CLIPS = np.stack([drifting(7, seed=seed) for seed in range(10)])  # (n, t, h, w, c)


@pytest.mark.parametrize(
    "stored",
    [
        CLIPS,
        CLIPS.swapaxes(0, 1),
        CLIPS.transpose(0, 1, 4, 2, 3),
        CLIPS.transpose(0, 4, 1, 2, 3),
        (CLIPS / 255).astype(np.float16),
        CLIPS.astype(np.float64),
        CLIPS.astype(np.int64),
        CLIPS.astype(np.uint16) * 257,
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_give_the_same_clips_however_they_are_laid_out(stored, tmp_path):
    np.save(tmp_path / "clips.npy", stored)
    clips = open_clips(tmp_path / "clips.npy")
    assert (len(clips.train), len(clips.val)) == (9, 1)
    np.testing.assert_array_equal(clips.val.sample(0, None).permute(0, 2, 3, 1), CLIPS[8, :4])


def test_moving_mnist_is_time_first_and_grey_unless_told_otherwise(tmp_path):
    np.save(tmp_path / "mnist_test_seq.npy", CLIPS[..., 0].swapaxes(0, 1))
    clips = open_clips(tmp_path)
    np.testing.assert_array_equal(clips.val.sample(0, None), CLIPS[8, :4, None, :, :, 0])
    assert len(open_clips(tmp_path, time_axis=1).train) == 6


def test_archives_of_arrays_declare_their_own_split(tmp_path):
    np.savez_compressed(
        tmp_path / "a.npz", x_train=CLIPS[:6], x_test=CLIPS[6:], y_train=np.zeros((6, 7, 4))
    )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n, clip in enumerate(CLIPS):
            file[f"{'train' if n < 6 else 'val'}/clip{n + 2}"] = clip
    for name in ("a.npz", "a.h5"):
        clips = open_clips(tmp_path / name)
        assert (len(clips.train), len(clips.val)) == (6, 4)
        np.testing.assert_array_equal(clips.val.sample(3, None).permute(0, 2, 3, 1), CLIPS[9, :4])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (CLIPS / 127.5 - 1, "Expected 0..1 or 0..255"),
        (CLIPS * np.nan, "from nan"),
        (np.zeros((5, 5)), "no array of frames"),
        (np.array([{}]), "cannot read"),
    ],
)
def test_other_arrays_are_refused(stored, message, tmp_path):
    np.save(tmp_path / "a.npy", stored)
    with pytest.raises(UserError, match=message):
        _ = open_clips(tmp_path / "a.npy").train


def test_videos_of_mixed_sizes_and_codecs_are_read_with_their_split(tmp_path):
    save_video(tmp_path / "train" / "a.mp4", ramp(40, (48, 96)))
    save_video(tmp_path / "train" / "deeper" / "b.WEBM", ramp(8, (35, 33)), "libvpx-vp9")
    save_video(tmp_path / "Valid" / "c.mkv", ramp(8, start=100))
    (tmp_path / "train" / "._a.mp4").write_text("system file")
    (tmp_path / "train" / "notes.txt").write_text("notes")
    clips = open_clips(tmp_path)
    assert (len(clips.train), clips.channels) == (11, 3)
    assert values(clips.val) == pytest.approx([100, 104, 108, 112], abs=2)


def test_without_a_split_every_ninth_clip_is_held_out_unless_val_data_is_given(tmp_path):
    for n in range(1, 20):
        save_frames(tmp_path / f"clip{n}", ramp(4, start=n))
    clips = open_clips(tmp_path)
    assert [values(clips.val, i)[0] for i in range(len(clips.val))] == [9, 18]
    assert len(clips.train) == 17
    assert len(open_clips(tmp_path, tmp_path / "clip1").train) == 19


def test_a_single_video_holds_out_its_end_whatever_the_window(tmp_path):
    np.save(tmp_path / "video.npy", ramp(100, step=1))
    clips = open_clips(tmp_path / "video.npy")
    assert seen(clips.train) == set(range(70))
    assert values(clips.val)[0] == values(open_clips(tmp_path, frames=20).val)[0] == 70
    assert clips.val.name(0).endswith("video.npy at frame 70")


def test_unreadable_and_short_files_are_named_counted_and_skipped(tmp_path, caplog):
    for name, frames in [("a", 8), ("short", 2), ("z", 8)]:
        save_video(tmp_path / f"{name}.mp4", ramp(frames))
    (tmp_path / "broken.mp4").write_text("<html>")
    (tmp_path / "broken.npy").write_text("")
    for _ in ("decoded", "cached"):
        caplog.clear()
        assert "from 1 video " in str(open_clips(tmp_path).train)
        for words in ["broken.mp4 is an HTML page", "broken.npy", "skipped 2 of 5", "short.mp4"]:
            assert words in caplog.text


def test_no_window_crosses_an_unreadable_frame(tmp_path, caplog):
    folder = save_frames(tmp_path / "clip", ramp(12, step=1))
    (folder / "5.png").write_bytes(b"")
    train = open_clips(folder, folder).train
    windows = {tuple(values(train, i, key)) for i in range(len(train)) for key in range(50)}
    assert windows == {tuple(range(first, first + 4)) for first in (0, 1, 6, 7, 8)}
    assert "5.png" in caplog.text


def test_data_that_cannot_be_trained_on_gets_a_message(tmp_path):
    def message(path):
        with pytest.raises(UserError) as caught:
            _ = open_clips(path).train
        return str(caught.value)

    assert "does not exist" in message(tmp_path / "nowhere")
    assert "is empty" in message(tmp_path)
    (tmp_path / "clips.zip").write_text("")
    assert "such as clips.zip" in message(tmp_path)
    (tmp_path / "a.mp4").write_text("")
    assert "a.mp4 cannot be read as a video" in message(tmp_path)
    save_video(tmp_path / "a.mp4", ramp(6))
    assert f"has 3 frames ({tmp_path}/a.mp4), and a sample spans 4" in message(tmp_path)


def test_links_that_form_a_loop_are_followed_once(tmp_path):
    for name in "ab":
        save_frames(tmp_path / name, ramp(4))
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert len(open_clips(tmp_path).train) == 1


def test_decoding_happens_once_for_each_state_of_the_files_and_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONLOOPS_CACHE", str(tmp_path / "cache"))
    builds, build = [], data.video.dataset._build
    monkeypatch.setattr(data.video.dataset, "_build", lambda *a: builds.append(build(*a)))
    folder = save_frames(tmp_path / "clip", ramp(8))
    before = snapshot(folder)

    with ThreadPoolExecutor(3) as pool:
        train, *_ = pool.map(lambda _: open_clips(folder).train, range(3))
    assert values(open_clips(folder, frames=2, stride=3).train) == [0, 12]
    assert (len(builds), snapshot(folder)) == (1, before)
    assert values(train) == [0, 4, 8, 12]
    assert len(pickle.dumps(train)) < 32 * 32 * 3  # a worker gets no copy of the frames

    _ = open_clips(folder, size=(16, 16)).train
    save_frames(folder, ramp(1, start=99))
    assert (values(open_clips(folder).train)[0], len(builds)) == (99, 3)

    for frames in (tmp_path / "cache").glob("clips/*/frames.u8"):
        frames.unlink()
    assert values(open_clips(folder).train)[0] == 99


def test_scoring_other_data_does_not_need_the_training_data(tmp_path):
    clip = save_frames(tmp_path / "clip", ramp(4))
    assert len(open_clips(tmp_path / "gone", clip, force_channels=3).val) == 1


def test_the_real_awkward_videos_are_read(real_data, tmp_path, caplog):
    shutil.copytree(real_data / "video" / "awkward", tmp_path / "clips")
    train = open_clips(tmp_path / "clips", tmp_path / "clips").train
    assert f"8 videos ({150 + 6 * 48 + 22} frames)" in str(train)
    assert "truncated.mp4 breaks off after 22 frames" in caplog.text
    assert "no-index.mp4 cannot be read" in caplog.text


def test_a_very_short_clip_is_never_the_whole_validation_split(tmp_path):
    for name, frames in [("a", 8), ("b", 8), ("z", 3)]:
        save_frames(tmp_path / name, ramp(frames))
    assert open_clips(tmp_path).val.name(0) == f"{tmp_path / 'b'} at frame 0"


def test_a_train_folder_without_val_is_not_a_split_and_run_folders_are_ignored(tmp_path, caplog):
    for name in ("boat", "car", "train", "runs/a/samples"):
        save_frames(tmp_path / name, ramp(4))
    for name in ("runs/a/config.yaml", "runs/a/train.log", "film.xyz"):
        (tmp_path / name).touch()
    assert len(open_clips(tmp_path).train) == 2
    assert "ignored 1 file of other kinds, such as" in caplog.text


@pytest.mark.parametrize(("frames", "time_axis"), [(4, None), (3, 1)])
def test_short_grey_clips_are_not_taken_for_colours(frames, time_axis, tmp_path):
    np.save(tmp_path / "a.npy", CLIPS[:, :frames, ..., 0])
    clips = open_clips(tmp_path / "a.npy", frames=3, time_axis=time_axis)
    assert (len(clips.train), clips.channels) == (9, 1)
