"""Seeded fuzzing of our own parsers: a corrupt file may raise `UserError`, but nothing else."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import yaml

from common.errors import UserError
from data.colmap import read_reconstruction
from data.scenes.tfrecord import TFRecordScenes
from data.video.synthetic import read_idx_images
from models.gan.convert import import_spade
from models.matching.convert import import_sganet
from models.objects.convert import import_iodine, import_mulmon
from models.pretrained import Pretrained, read_state_dict
from models.segment.convert import import_unet
from models.superres.convert import import_vsrnet
from models.vae.convert import import_vrnn
from models.views.convert import import_gqn, import_jump
from tests.support import media, posed, scenes
from tests.support.parity_cases import Case


def damaged(content, count):
    """Yield corrupt copies: truncated, with bytes changed or dropped, or with odd text inserted."""
    rng = random.Random(len(content))
    for number in range(count):
        at = rng.randrange(len(content) if number % 8 < 4 else min(len(content), 120))
        before, after = content[:at], content[at + rng.choice([1, 1, 4, 8]) :]
        middle = rng.randbytes(len(content) - len(before) - len(after))
        odd = rng.choice([b"\xff" * len(middle), b"1e999", b"nan", b"-", b"9" * 30, b"\0"])
        yield [before, before + middle + after, before + after, before + odd + after][number % 4]


def refusals(path, contents, read):
    """Count how many of `contents` are rejected. Each error must name the file or its folder."""
    count = 0
    for content in contents:
        path.write_bytes(content)
        try:
            read()
        except UserError as error:
            assert str(path.parent) in str(error)
            count += 1
    return count


@pytest.mark.parametrize("name", ["a-idx3-ubyte", "a-idx3-ubyte.gz"])
def test_idx(name, tmp_path):
    path = media.save_idx(tmp_path / name, media.drifting(2, (4, 4))[..., 0])
    assert refusals(path, damaged(path.read_bytes(), 400), partial(read_idx_images, path)) > 200


@pytest.mark.parametrize("name", ["cameras.txt", "images.txt", "cameras.bin", "images.bin"])
def test_colmap(name, tmp_path):
    binary = name.endswith("bin")
    scenes.write_model(tmp_path, ["a.png", "b.png"], binary=binary, points=[[1, 2], [2]])
    contents = damaged((tmp_path / name).read_bytes(), 400)
    assert refusals(tmp_path / name, contents, partial(read_reconstruction, tmp_path)) > 100


@pytest.mark.parametrize("checksums_hold", [False, True])
def test_tfrecords(checksums_hold, tmp_path):
    example = posed.example([posed.encoded(x) for x in media.drifting(2, (4, 4))], np.ones((2, 5)))
    contents = damaged(posed.record(example), 200)
    if checksums_hold:  # so that the corruption reaches the protobuf parser
        contents = map(posed.record, damaged(example, 200))
    count = 0
    for number, content in enumerate(contents):
        path = tmp_path / f"{number}.tfrecord"
        count += refusals(path, [content], lambda p=path: TFRecordScenes([p]).scene(0).images[1])
    assert count > 100


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
def test_the_bytes_of_a_checkpoint(zipped, tmp_path):
    stored = {"epoch": 3, "state_dict": {"a.weight": torch.ones(3, 2), "a.bias": torch.ones(3)}}
    content, path = posed.saved(stored, _use_new_zipfile_serialization=zipped), tmp_path / "a.pth"
    assert refusals(path, damaged(content, 300), partial(read_state_dict, path)) > 150


IMPORTERS = {
    "vrnn-single": import_vrnn,
    "vsrnet": import_vsrnet,
    "sganet": import_sganet,
    "spade-seg": import_spade,
    "spade-unet": import_unet,
    "gqn-pool": partial(import_gqn, encoder="pool", layers=2),
    "jump": import_jump,
    "mulmon": import_mulmon,
    "mulmon-iodine": import_iodine,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IMPORTERS)
def test_the_tensors_of_a_checkpoint(name, tmp_path, monkeypatch):
    case, rng = Case(name), random.Random(0)
    shapes = {key: shape for key, (shape, _, _) in case.manifest["weights"].items()}
    dataset = case.config.get("dataset") if name == "spade-seg" else {"name": "nrw"}
    (tmp_path / "config.yml").write_text(yaml.safe_dump({"dataset": dataset}))
    # Skip building a model that passes every check, which is slow at the papers' sizes.
    monkeypatch.setattr(Pretrained, "from_weights", lambda *_: None)

    def file(shapes):
        return posed.saved({key: torch.zeros(()).expand(shape) for key, shape in shapes.items()})

    def altered():
        keys = list(shapes)
        for key in [*keys[:2], *keys[-2:], *rng.sample(keys, 4)]:
            shape = rng.choice([[], [0], [1, *shapes[key]], [n + 1 for n in shapes[key]]])
            yield file(shapes | {key: shape})
        yield file({key: shapes[key] for key in keys[: len(keys) // 2]})
        for change in (lambda shape: [], lambda shape: [0] * len(shape), lambda s: s[::-1]):
            yield file({key: change(shape) for key, shape in shapes.items()})

    path = tmp_path / "weights.pt"
    read = partial(IMPORTERS[name], path)
    assert refusals(path, [file(shapes)], read) == 0
    assert refusals(path, altered(), read) >= 8
