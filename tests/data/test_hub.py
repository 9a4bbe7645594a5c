"""Reading `hf:` datasets: splits, columns and error messages."""

import datasets
import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from data.video.dataset import ClipData
from tests.support.media import ramp, save_video
from tests.support.running import snapshot


def open_hub(folder, **settings):
    return ClipData(f"hf:{folder}", None, frames=4, size=(32, 32), **settings)


def write_parquet(folder, split, columns, features):
    rows = datasets.Dataset.from_dict(columns, datasets.Features(features))
    rows.to_parquet(folder / "data" / f"{split}-00000-of-00001.parquet")


def first_values(clips):
    return clips.sample(0, np.random.default_rng(0))[:, 0, 9, 9].tolist()


def test_mnist_as_the_hub_holds_it_gives_moving_digits(tmp_path):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=10)}
    for split, count in [("train", 6), ("test", 3)]:
        images = [Image.new("L", (28, 28), 10 * count)] * count
        write_parquet(tmp_path, split, {"image": images, "label": [0] * count}, features)
    clips = open_hub(tmp_path, digits=1)
    assert (len(clips.train), len(clips.val), clips.channels) == (6, 3, 1)
    assert clips.val.sample(0, np.random.default_rng(0)).max() == 30


def test_a_video_folder_is_read_without_torchcodec(tmp_path):
    for name, start in [("train/a", 0), ("train/b", 0), ("validation/c", 100)]:
        save_video(tmp_path / f"{name}.mp4", ramp(6, start=start))
    clips = open_hub(tmp_path)
    assert len(clips.train) == 2
    assert first_values(clips.val) == pytest.approx([100, 104, 108, 112], abs=2)


def test_embedded_videos_are_read_and_columns_can_be_chosen(tmp_path, caplog):
    def cells(start):
        content = save_video(tmp_path / "clip.mp4", ramp(6, start=start)).read_bytes()
        return [{"bytes": data, "path": None} for data in (content, b"broken", content)]

    features = {"left": datasets.Video(), "right": datasets.Video()}
    write_parquet(tmp_path / "set", "train", {"left": cells(0), "right": cells(100)}, features)
    with pytest.raises(UserError, match="--columns video=left"):
        _ = open_hub(tmp_path / "set").train
    with pytest.raises(UserError, match="its columns are left, right"):
        _ = open_hub(tmp_path / "set", columns=["video=middle"]).train
    clips = open_hub(tmp_path / "set", columns=["video=right"])
    assert first_values(clips.val)[0] == pytest.approx(100, abs=2)
    assert "row 1 cannot be read as a video" in caplog.text


def test_lists_of_frames_saved_to_disk_are_read(tmp_path):
    clip = [Image.fromarray(frame) for frame in ramp(5)]
    features = datasets.Features({"steps": datasets.List(datasets.Image())})
    datasets.Dataset.from_dict({"steps": [clip, clip]}, features).save_to_disk(tmp_path)
    before = snapshot(tmp_path)
    assert first_values(open_hub(tmp_path).val) == [0, 4, 8, 12]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("column", "feature", "message"),
    [
        (["a"], datasets.Value("string"), "no video or frames or image column"),
        ([Image.new("RGB", (99, 80))], datasets.Image(), "still images of 99x80"),
    ],
)
def test_a_dataset_without_clips_is_refused(column, feature, message, tmp_path):
    write_parquet(tmp_path, "train", {"x": column}, {"x": feature})
    with pytest.raises(UserError, match=message):
        _ = open_hub(tmp_path).train


def test_a_dataset_that_does_not_open_is_named(tmp_path):
    for place, message in [(tmp_path, "cannot open hf:"), (tmp_path / "no", "does not exist")]:
        with pytest.raises(UserError, match=message):
            _ = open_hub(place).train
