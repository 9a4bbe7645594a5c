"""The pieces that all four kinds of data share."""

import errno
import os
import pickle
from types import SimpleNamespace

import pytest

from common.errors import UserError
from common.files import walk
from data.cache import load_or_build, require_files
from data.files import OpenFiles, report_skipped
from data.hub import find_column, parse_columns
from data.land.synthetic import built_in_tiles
from data.scenes.base import ReadConfig
from data.scenes.photos import PhotographedScenes
from data.splits import ConcatIndex, SplitPolicy, as_splits, every_ninth
from tests.support import scenes


def test_a_cache_entry_is_built_once_and_again_if_a_part_is_purged(tmp_path):
    builds = []

    def build(staged):
        builds.append(staged)
        staged.mkdir()
        for name in "ab":
            (staged / name).touch()

    def load():
        return load_or_build(tmp_path / "entry", lambda path: require_files(path, "ab"), build)

    assert load() == load() == tmp_path / "entry" and len(builds) == 1
    (tmp_path / "entry/a").unlink()
    assert sorted(os.listdir(load())) == ["a", "b"] and len(builds) == 2


def test_a_failure_of_the_machine_does_not_delete_an_entry(tmp_path):
    def load(path):
        raise OSError(errno.EMFILE, "Too many open files")

    (tmp_path / "entry").write_text("good")
    with pytest.raises(UserError, match=r"cannot read the cache.*Too many open files"):
        load_or_build(tmp_path / "entry", load, lambda staged: staged.write_text("new"))
    assert (tmp_path / "entry").read_text() == "good"


def test_a_failed_build_leaves_no_entry(tmp_path):
    def build(staged):
        staged.write_text("half")
        raise UserError("bad input")

    with pytest.raises(UserError, match="bad input"):
        load_or_build(tmp_path / "entry", lambda path: path.read_text(), build)
    assert os.listdir(tmp_path) == ["entry.lock"]


def test_tiles_and_photographs_survive_a_half_purged_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONLOOPS_CACHE", str(tmp_path / "cache"))
    scenes.colmap_scene(tmp_path / "scene")

    def read():
        photos = PhotographedScenes([tmp_path / "scene"], ReadConfig((8, 8)))
        return built_in_tiles(32).scenes, photos.scene(0).images.tolist()

    before = read()
    for pattern in ("plain-tiles/*/3_image.tif", "photographs/*/pixels.npy"):
        next((tmp_path / "cache").glob(pattern)).unlink()
    assert read() == before


def test_every_skipped_input_is_named_and_then_counted(caplog):
    problems = [f"{number}.png is corrupt." for number in range(8)]
    report_skipped(problems, "8 images", remaining=1)
    assert caplog.messages == [*problems, "skipped 8 images"]
    with pytest.raises(UserError, match=r"^Nothing is left\. 0\.png is corrupt\.$"):
        report_skipped(problems, "8 images", remaining=0, failure="Nothing is left.")


def test_every_entry_of_columns_is_checked(caplog):
    assert parse_columns(["a=x=y"], "hf:set", ["a"], ["x=y"]) == [("a", "x=y")]
    features, roles = {"left": "video", "right": "video"}, {"video": lambda kind: kind == "video"}
    with pytest.raises(UserError, match=r"video=middle does not fit.* columns are left, right"):
        find_column("hf:set", features, roles, ["video=left", "video=middle"])
    assert find_column("hf:set", features, roles, ["video=right", "video=left"])[1] == "right"
    assert "only --columns video=right counts" in caplog.text


@pytest.mark.parametrize(("once", "found"), [(False, ["a/1", "b/1"]), (True, ["a/1"])])
def test_a_walk_follows_links_but_no_loop(once, found, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1").touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "b").symlink_to(tmp_path / "a")
    files = [path for path, entries in walk(tmp_path, once=once) if entries is None]
    assert files == [tmp_path / name for name in found]


def test_open_files_are_bounded_and_belong_to_one_process(monkeypatch):
    closed = []
    files = OpenFiles(2, closed.append)
    for key in "abac":
        assert files.get(key, key.upper) == key.upper()
    assert (list(files), closed) == (["A", "C"], ["B"])
    assert list(pickle.loads(pickle.dumps(files))) == []
    monkeypatch.setattr("data.files.os", SimpleNamespace(getpid=lambda: -1))
    assert files.get("a", lambda: "the worker's own") == "the worker's own" and closed == ["B"]


def test_an_index_into_joined_parts_passes_over_empty_ones():
    index = ConcatIndex([2, 0, 1])
    assert [index.locate(i) for i in range(len(index))] == [(0, 0), (0, 1), (2, 0)]


class Letters(SplitPolicy):
    def __init__(self, data, val_data=None):
        self.data, self.val_data = data, val_data

    def _find_data(self):
        return as_splits(*self.data)

    def _find_val_data(self):
        return self.val_data and as_splits(*self.val_data)

    def _open(self, source, training):
        return source

    def _divide(self, source):
        return as_splits(*("".join(source[i] for i in side) for side in every_ninth(len(source))))


@pytest.mark.parametrize(
    ("data", "val_data", "train", "val"),
    [
        (("abc", "d"), ("xy", "z"), "abc", "z"),
        (("abc", "d"), ("xy", ""), "abc", "xy"),
        (("abc", "d"), None, "abc", "d"),
        (("abcdefghij", ""), None, "abcdefghj", "i"),
    ],
)
def test_val_data_comes_before_the_datas_own_split_and_every_ninth(data, val_data, train, val):
    split = Letters(data, val_data)
    assert (split.train, split.val) == (train, val)


def test_scoring_on_val_data_does_not_look_for_the_training_data():
    assert Letters(None, ("xy", "")).val == "xy"
