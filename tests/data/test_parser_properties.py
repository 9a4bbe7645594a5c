"""Seeded properties of our text parsers: whatever is written in any dialect is read back, and a
damaged file raises nothing but a `UserError`. test_damaged_files.py has the binary formats."""

import json
import pickle
import random

import numpy as np
import pytest

from common.errors import UserError
from common.safe_load import read_json, read_yaml
from data.colmap import read_reconstruction
from data.pairs import oanet, pairing
from data.pairs.match_files import read_matches
from data.scenes.npz import ListedScenes
from data.scenes.tfrecord import parse_example
from data.transforms import read_frames, read_views
from data.video.discover import find_in_files
from inference.scene_inputs import _read_rows
from tests.data.test_damaged_files import damaged, refusals
from tests.support import media, posed, scenes

SEEDS = range(200)
POSE = ["x", "y", "z", "yaw", "pitch"]


def as_saved(rng, text):
    """The bytes of a text, with any line ending and encoding."""
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


def table_in_any_dialect(rng, titles, rows):
    separator = rng.choice([",", ";", "\t", " ", ", "])
    mark = rng.choice(".,") if separator in ";\t" else "."
    quote = rng.choice(['"{}"', "{}"])
    header, order = rng.choice(["none", "titles", "pandas"]), [*range(len(titles))]
    if header == "titles":
        rng.shuffle(order)
    lines = [[f"{row[i]:.4f}".replace(".", mark) for i in order] for row in rows]
    if header != "none":
        names = [rng.choice([str.upper, str.lower])(titles[i]) for i in order]
        lines.insert(0, names if header == "titles" else [*map(str, order)])
        if rng.random() < 0.5:  # with row numbers
            lines = [[str(n - 1) if n else "", *line] for n, line in enumerate(lines)]
    lines = [separator.join(map(quote.format, line)) for line in lines]
    lines[:0] = rng.choice([[], [], ["My results"], ["sep=;"], ["# a comment"]])
    lines.insert(rng.randrange(len(lines) + 1), "")
    return as_saved(rng, "\n".join(lines) + rng.choice(["", "\n"]))


@pytest.mark.parametrize(
    ("titles", "read"),
    [
        (["x1", "y1", "x2", "y2"], lambda path: read_matches(path).pixels),
        (POSE, lambda path: _read_rows(path, {5})),
    ],
    ids=["matches", "poses"],
)
def test_a_table_is_read_back_from_any_dialect(titles, read, tmp_path):
    for seed in SEEDS:
        rng, path = random.Random(seed), tmp_path / "a.csv"
        rows = [[rng.uniform(-500, 500) for _ in titles] for _ in range(rng.randrange(5, 12))]
        path.write_bytes(table_in_any_dialect(rng, titles, rows))
        assert read(path) == pytest.approx(np.array(rows), abs=1e-4), path.read_bytes()


def any_value(rng, depth=0):
    text = "".join(rng.choices(['"', "\\", "#", "//", "/*", "*/", " ", "é", "\n", "a"], k=4))
    plain = [text, rng.randrange(-9, 9), rng.random(), None, True]
    if depth == 3 or rng.random() < 0.5:
        return rng.choice(plain)
    items = [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice([items, {f"{text}{n}": item for n, item in enumerate(items)}])


def test_json_is_read_back_from_among_comments(tmp_path):
    for seed in SEEDS:
        rng, path = random.Random(seed), tmp_path / "a.json"
        content = {"a": any_value(rng), "b": any_value(rng)}
        comments = ["", ' // a "quote', " # a \\", ' /* "\n # */']
        lines = json.dumps(content, indent=1, ensure_ascii=False).split("\n")
        path.write_bytes(as_saved(rng, "\n".join(line + rng.choice(comments) for line in lines)))
        assert read_json(path) == content


def test_an_example_is_read_back():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        frames = [rng.bytes(rng.integers(300)) for _ in range(rng.integers(1, 5))]
        cameras = rng.normal(size=(len(frames), 5)).astype(np.float32)
        found = parse_example(posed.example(frames, cameras, packed=seed % 2))
        assert [*map(bytes, found["frames"])] == frames
        assert np.array_equal(found["cameras"], cameras.ravel())


def test_a_colmap_file_that_is_cut_anywhere_is_named_or_loses_no_image(tmp_path, caplog):
    scenes.write_model(tmp_path, ["a.png", "b.png", "c.png"], points=[[1, 2], [2], [1]])
    path = tmp_path / "images.txt"
    whole = "# Number of images: 3, mean observations per image: 1\n" + path.read_text()
    named = 0
    for length in range(len(whole) + 1):
        path.write_text(whole[:length])
        try:
            count = len(read_reconstruction(tmp_path))
        except UserError as error:
            assert "images.txt" in str(error)
            continue
        is_named = f"{path} has {count} image" in caplog.text and "header says 3" in caplog.text
        assert is_named == (count < 3)
        named += is_named
    assert named


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def matches(folder):
    text = "x1,y1,x2,y2,ratio\n" + "10.5,20,30,40,0.5\n" * 4
    return (path := written(folder / "a.csv", text)), lambda: read_matches(path)


def poses(folder):
    text = ";".join(POSE) + "\n" + "1,5;2;3;0,1;0\n" * 4
    return (path := written(folder / "a.csv", text)), lambda: _read_rows(path, {5, 7})


def transforms(folder):
    frames = [{"file_path": f"{n}.png", "transform_matrix": np.eye(4).tolist()} for n in (0, 1)]
    media.save_frames(folder, media.drifting(2))
    content = {"fl_x": 30, "w": 32, "h": 32, "frames": frames}
    path = written(folder / "transforms.json", json.dumps(content))
    return path, lambda: (read_frames(path), read_views(folder))


def scene_list(folder):
    posed.clevr_lists(folder, posed.rooms(1), "train")
    path = next(folder.rglob("*.json"))

    def read():
        try:
            listed = ListedScenes([path])
            return [listed.scene(index) for index in range(len(listed))]
        except UserError as error:  # it may name an archive that is elsewhere
            raise UserError(f"{path}: {error}") from error

    return path, read


def config(folder):
    path = written(folder / "a.yaml", "lr: 1e-4\nsize: [16, 16]\nlog_with:\n- none\nsteps: 10\n")
    return path, lambda: read_yaml(path, as_text=True) and read_yaml(path)


def pair_list(folder):
    scenes.colmap_scene(folder)
    views = read_reconstruction(folder / "sparse/0")
    text = "".join(f"{a.name} {b.name}\n" for a in views for b in views if a is not b)
    choice = pairing.PairSelection(10)
    return written(folder / "pairs.txt", text), lambda: pairing.colmap_pairing(
        folder / "sparse/0", choice
    )


def visibility(folder):
    path = written(folder / "a.txt", "0\n500\n20\n0.5\n")
    return path, lambda: oanet._read_visibility(path, 4)


def published_pairs(folder):
    path = written(folder / "a.pkl", pickle.dumps([(0, 1), (np.int64(2), 3)], 2))
    return path, lambda: oanet._read_published_pairs(path, 4)


def vimeo_list(folder):
    for name in ("00001/0001", "00001/0002"):
        media.save_frames(folder / "sequences" / name, media.drifting(3))
    path = written(folder / "sep_trainlist.txt", "00001/0001\n")
    return path, lambda: find_in_files(folder, 64, None)[0]()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        *(matches, poses, transforms, scene_list, config),
        *(pair_list, visibility, published_pairs, vimeo_list),
    ],
)
def test_a_damaged_file_is_read_or_refused_by_name(make, tmp_path, caplog):
    caplog.set_level("ERROR", "visionloops")  # pytest-xdist cannot pass on a damaged name
    path, read = make(tmp_path)
    assert refusals(path, [path.read_bytes()], read) == 0
    assert refusals(path, damaged(path.read_bytes(), 300), read) > 10
