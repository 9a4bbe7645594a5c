"""Paired folders, the benchmarks' layouts, shots, degradation, augmentation and the frame cache."""

import errno
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UserError
from common.sampling import BlockShuffle, keyed_rng
from data.video.degrade import Degradation
from data.video.seek import VideoCursor, key_frame_index
from data.video.sources import PairedWindow, Window, WindowSpec, video_source
from data.video.windows import WindowData
from evaluation import psnr
from tests.support.media import drifting, ramp, save_frames, save_video, tinted

CROP = WindowSpec(3, crop=(24, 24), flip=True, reverse=True, turn=True)
VID4 = ["calendar", "city", "foliage", "walk"]


def data_at(path, spec=CROP, val_data=None, **options):
    options = {"lr_data": None, "val_lr_data": None} | options
    options = {k: str(v) if isinstance(v, Path) else v for k, v in options.items()}
    return WindowData(str(path), val_data and str(val_data), spec, BlockShuffle(), 2, **options)


def samples(dataset, key=0):
    return [dataset.sample(i, keyed_rng(key, i)) for i in range(len(dataset))]


def save_pair(high, low, seed=0, scale=4, count=4):
    """Each LR pixel is the inverse of its HR block, which no downsampling would give."""
    small = drifting(count, (12, 14), seed)
    save_frames(high, small.repeat(scale, 1).repeat(scale, 2))
    save_frames(low, 255 - small)


def assert_paired(dataset, scale=4):
    for window in samples(dataset):
        expected = (255 - window.low_res).repeat_interleave(scale, 2).repeat_interleave(scale, 3)
        assert torch.equal(window.frames, expected)


def names(dataset):
    return ["/".join(Path(video.name).parts[-2:]) for video in dataset.videos]


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("pattern", ["{}", "{}_LR", "X{scale}/{}", "{}x{scale}"])
def test_pairs_share_their_crop_and_flips(scale, pattern, tmp_path):
    for seed in range(3):
        low = pattern.format(f"00{seed}", scale=scale)
        save_pair(tmp_path / f"big/00{seed}", tmp_path / "little" / low, seed, scale)
    spec = WindowSpec(3, crop=(6 * scale,) * 2, flip=True, reverse=True, turn=True, pan=2)
    data = data_at(tmp_path / "big", spec, lr_data=tmp_path / "little", scale=scale)
    assert len(data.train) == 4
    assert_paired(data.train, scale)


def test_a_video_pairs_with_frames_and_loses_only_its_odd_pixels(tmp_path):
    high = save_video(tmp_path / "a.mp4", tinted(8, (42, 50)))
    low = save_frames(tmp_path / "anything", tinted(8, (10, 12)))
    window = samples(data_at(high, WindowSpec(3), lr_data=low).val)[0]
    assert (window.frames.shape, window.low_res.shape) == ((3, 3, 40, 48), (3, 3, 10, 12))


@pytest.mark.parametrize("nested", [False, True])
def test_reds_has_its_split_and_its_lr_frames(nested, tmp_path):
    for seed, (split, clip) in enumerate([("train", "000"), ("train", "011"), ("val", "000")]):
        root = tmp_path / split if nested else tmp_path
        save_pair(root / f"{split}_sharp/{clip}", root / f"{split}_sharp_bicubic/X4/{clip}", seed)
        save_frames(root / f"{split}_blur_bicubic/X4/{clip}", ramp(4, (12, 14)))
    for data in (data_at(tmp_path), data_at(tmp_path, val_scenes=["011"])):
        assert_paired(data.train)
        assert_paired(data.val)
    assert names(data_at(tmp_path).val) == ["val_sharp/000"]
    assert (names(data.train), names(data.val)) == (["train_sharp/000"], ["train_sharp/011"])
    for options in [{"lr_data": "none"}, {"scale": 2}]:
        assert type(samples(data_at(tmp_path, **options).val)[0]) is Window


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("whole_clips", [False, True])
def test_val_crf_changes_the_validation_frames_alone(is_named, whole_clips, tmp_path):
    for seed, clip in enumerate("abc"):
        save_pair(tmp_path / "GT" / clip, tmp_path / "BIx4" / clip, seed)
    options = {"val_crf": 28, "whole_clips": whole_clips, "val_scenes": ["b"]}
    paths = (tmp_path / "GT", tmp_path / "BIx4") if is_named else (tmp_path, None)
    data = data_at(paths[0], lr_data=paths[1], **options)
    assert_paired(data.train)
    unpaired = data_at(paths[0], lr_data="none", **options)
    assert str(data.val) == str(unpaired.val)
    found, expected = (
        [*x.val.clips[0].low_res()] if whole_clips else samples(x.val) for x in (data, unpaired)
    )
    torch.testing.assert_close(found, expected)


def test_reds_validation_clips_never_get_the_training_clips_of_the_same_number(tmp_path):
    save_pair(tmp_path / "train_sharp/000", tmp_path / "train_sharp_bicubic/X4/000")
    save_frames(tmp_path / "val_sharp/000", drifting(4, (48, 56)))
    data = data_at(tmp_path, lr_data=tmp_path / "train_sharp_bicubic/X4")
    assert_paired(data.train)
    with pytest.raises(UserError, match=r"val_sharp.000 has no LR copy"):
        _ = data.val


@pytest.mark.parametrize(("high", "low"), [("sequences", "sequences_matlabLRx4"), ("GT", "BIx4")])
def test_vimeo_has_its_lists_and_is_scored_on_the_middle_frame(high, low, tmp_path):
    clips = ["00001/0001", "00002/0001", "00002/0002"]
    for seed, clip in enumerate(clips):
        save_pair(tmp_path / high / clip, tmp_path / low / clip, seed, count=7)
    (tmp_path / "sep_trainlist.txt").write_text("\n".join(clips[::2]))
    (tmp_path / "sep_testlist.txt").write_text(clips[1])
    data = data_at(tmp_path)
    assert (names(data.train), names(data.val)) == (clips[::2], clips[1:2])
    assert_paired(data.train)
    assert_paired(data.val)
    assert [clip.scored for clip in data_at(tmp_path, whole_clips=True).val.clips] == [range(3, 4)]


def test_vid4_is_scored_whole_and_warns_of_training(tmp_path, caplog):
    for seed, clip in enumerate(VID4):
        save_pair(tmp_path / "GT" / clip, tmp_path / "BIx4" / clip, seed)
        save_frames(tmp_path / "BDx4" / clip, ramp(4, (12, 14)))
    val = data_at(tmp_path, is_test=True).val
    assert names(val) == [f"GT/{clip}" for clip in VID4]
    assert_paired(val)
    assert len(data_at(tmp_path).train) and "Vid4 is a test set" in caplog.text


@pytest.mark.parametrize(
    ("low", "message"),
    [(ramp(3, (12, 14)), "has 4 readable frames and .* has 3"), (ramp(4, (24, 28)), "--scale 2")],
)
def test_a_copy_that_does_not_fit_is_named(low, message, tmp_path, caplog):
    save_frames(tmp_path / "big/a", drifting(4, (48, 56)))
    save_frames(tmp_path / "little/a", low)
    with pytest.raises(UserError, match=message):
        _ = data_at(tmp_path / "big", lr_data=tmp_path / "little").train
    for clip in "bc":
        save_pair(tmp_path / "big" / clip, tmp_path / "little" / clip)
    save_frames(tmp_path / "big/d", drifting(4, (48, 56)))
    assert names(data_at(tmp_path / "big", lr_data=tmp_path / "little").train) == ["big/b"]
    assert "1 video whose LR copy does not fit" in caplog.text
    assert "1 video without an LR copy" in caplog.text


def test_a_folder_of_stills_is_scored_image_by_image(tmp_path):
    for folder, stems in [("named", ["baby", "bird"]), ("numbered", ["img_1", "img_2", "img_3"])]:
        (tmp_path / folder).mkdir()
        for stem, side in zip(stems, (40, 40, 48), strict=False):
            Image.fromarray(drifting(1, (side, side))[0]).save(tmp_path / folder / f"{stem}.png")
    for folder, count in [("named", 2), ("numbered", 3), ("named/baby.png", 1)]:
        val = data_at(tmp_path / folder, whole_clips=True, is_test=True).val
        assert [clip.length for clip in val.clips] == [1] * count


@pytest.mark.parametrize("as_video", [True, False])
def test_no_training_window_spans_a_cut(as_video, tmp_path):
    frames = np.concatenate([drifting(n, (48, 64), seed) for seed, n in enumerate([9, 2, 7])])
    path = (
        save_video(tmp_path / "a.mp4", frames) if as_video else save_frames(tmp_path / "a", frames)
    )
    data = data_at(path, WindowSpec(3, within_shots=True), val_data=path)
    assert [window.first for window in samples(data.train)] == [*range(7), *range(11, 16)]
    assert len(data.val) == 16


def test_fast_motion_and_repeated_frames_are_no_cuts(tmp_path):
    frames = drifting(120, (48, 64))[::6].repeat(2, axis=0)
    assert key_frame_index(video_source(save_video(tmp_path / "a.mp4", frames))).cuts == []


def test_the_cuts_of_a_real_film_are_found(real_data):
    cuts = key_frame_index(video_source(real_data / "video/train/tears-of-steel.webm")).cuts
    assert {52, 122, 158, 221, 309, 715, 788, 872, 901, 987, 1127, 1157, 1203} <= {*cuts}
    assert len(cuts) < 30


def test_degradation_is_seeded_and_a_higher_crf_loses_more():
    frames = torch.from_numpy(
        np.random.default_rng(0).integers(256, size=(1, 3, 22, 30), dtype=np.uint8)
    )
    frames = frames[:, :1].repeat_interleave(6, 2).repeat_interleave(6, 3).expand(4, 3, -1, -1)
    degrade = Degradation(4, blur=0.5, noise=5, crf=(18, 32))
    first, again, other = (degrade(frames, keyed_rng(key)) for key in (0, 0, 1))
    assert first.shape == (4, 3, 33, 45) and first.dtype == torch.uint8
    assert torch.equal(first, again) and not torch.equal(first, other)
    clean = Degradation(4)(frames, keyed_rng(0))
    assert torch.equal(clean, torch.stack([*Degradation(4).stream(frames)]))
    lossy = (Degradation(4, crf=(crf,))(frames, keyed_rng(0)) for crf in (0, 20, 40))
    scores = [psnr(x / 255, clean / 255).mean() for x in lossy]
    assert scores[0] > 45 and scores[0] > scores[1] + 3 > scores[2] + 6


@pytest.mark.parametrize("options", [{"blur": 1.0}, {"noise": 9.0}])
def test_blur_and_noise_reach_about_half_of_the_windows(options):
    frames = torch.from_numpy(drifting(2, (16, 16))).permute(0, 3, 1, 2)
    clean, degrade = Degradation(4)(frames, keyed_rng(0)), Degradation(4, **options)
    assert 25 < sum(not torch.equal(degrade(frames, keyed_rng(k)), clean) for k in range(100)) < 65


def test_degraded_windows_pickle_and_validation_is_compressed_only_on_request(tmp_path):
    path = save_frames(tmp_path / "a", drifting(8, (48, 56)))
    data = data_at(path, degradation=Degradation(4, crf=(20, 30)))
    found = samples(pickle.loads(pickle.dumps(data.train)))
    torch.testing.assert_close(found, samples(data.train))
    assert (type(found[0]), type(samples(data.val)[0])) == (PairedWindow, Window)
    assert type(samples(data_at(path, val_crf=28).val)[0]) is PairedWindow


def test_zoom_rescales_and_pan_moves_a_still_scene_as_far_as_the_frame_allows(tmp_path):
    slope = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None], (3, 64, 200, 3))
    path = save_frames(tmp_path / "a", slope.copy())

    def rows(**options):
        windows = data_at(path, WindowSpec(3, crop=(16, 16), **options), val_data=path).train
        return torch.stack([samples(windows, key)[0].frames[:, 0, 0].float() for key in range(20)])

    for zoom, step in [(0.5, 2), (0.01, 4)]:  # at most, a crop spans the frame's height
        assert rows(zoom=(zoom, zoom)).diff(dim=2).median() == step
    speeds = rows(pan=3.0)[..., 0].diff(dim=1)
    assert 1.5 < speeds.std() < 5 and speeds.diff(dim=1).abs().max() <= 1


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Opens windows that are cached; `.decoded` lists decoded frames, and `.files` cached ones."""
    monkeypatch.setenv("VISIONLOOPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**40))
    path, read = save_video(tmp_path / "a.mp4", drifting(10, (40, 56))), VideoCursor._read

    def open_data(limit=1e9, spec=CROP):
        return data_at(path, spec, val_data=path, cache_bytes=limit)

    open_data.decoded, open_data.path = [], path
    open_data.files = lambda: sorted(tmp_path.glob("cache/frames/*/*"))
    monkeypatch.setattr(VideoCursor, "_read", lambda *x: open_data.decoded.append(x[1]) or read(*x))
    return open_data


@pytest.mark.parametrize(
    "spec",
    [CROP, WindowSpec(2, 2, resize=(36,)), WindowSpec(3, crop=(16, 8), zoom=(0.5, 1), pan=1)],
)
def test_a_second_epoch_decodes_nothing_and_gives_the_same_samples(spec, cached):
    expected = samples(cached(0, spec).train)
    assert cached.files() == []
    torch.testing.assert_close(samples(cached(spec=spec).train), expected)
    cached.decoded.clear()
    torch.testing.assert_close(samples(cached(spec=spec).train), expected)
    assert cached.decoded == []


def test_a_truncated_or_deleted_frame_is_decoded_again_and_a_changed_video_anew(cached):
    windows = cached().train
    expected, files = samples(windows), cached.files()
    files[2].write_bytes(b"short")
    files[5].unlink()
    torch.testing.assert_close(samples(windows), expected)
    assert {file.stat().st_size for file in files} == {3 * 40 * 56}
    shutil.rmtree(files[0].parent)
    torch.testing.assert_close(samples(windows), expected)
    save_video(cached.path, ramp(10, (40, 56), step=0))
    assert not samples(cached().train)[0].frames.any()


def test_the_cache_keeps_to_its_limit_and_to_the_disks_room(cached, monkeypatch):
    expected = samples(cached(0).train)
    for _ in range(2):
        torch.testing.assert_close(samples(cached(4.5 * 3 * 40 * 56).train), expected)
        assert len(cached.files()) == 4
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**30))
    torch.testing.assert_close(samples(cached().train), expected)
    assert len(cached.files()) == 4


def test_a_quota_ends_the_caching_and_gives_the_room_back(cached, monkeypatch, caplog):
    expected, write = samples(cached(0).train), Path.write_bytes

    def limited(path, content):
        if len(cached.files()) == 3:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", limited)
    torch.testing.assert_close(samples(cached().train), expected)
    assert cached.files() == [] and "decoded each time" in caplog.text


def test_the_flow_of_windows_that_recur_is_computed_once(cached):
    calls = []

    def flow_of(window):
        calls.append(window.first)
        return window.frames[1:, :2].float()

    data = cached(spec=WindowSpec(3, crop=(16, 16), crop_at="centre"))
    for window in 2 * samples(data.train):
        assert torch.equal(
            data.with_cached_flow(flow_of, "")(window), window.frames[1:, :2].float()
        )
    assert calls == [*range(8)]
    assert cached().with_cached_flow(flow_of, "") is flow_of
