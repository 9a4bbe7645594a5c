from pathlib import Path

import pytest

from common.errors import UserError
from tests.support.running import options
from training.options import options_as_dict
from training.run_folder import run_folder, write_config


def parse(*flags):
    return options("train_vae", *flags)


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    file = tmp_path / "sweep.yaml"
    file.write_text("preset: paper\nlr: 3e-4\nbatch-size: 8\nsize: [32, 48]\npredict_change: yes\n")
    cfg = parse("--config", file, "--batch_size", 2)
    assert (cfg.width, cfg.lr, cfg.batch_size) == (64, 3e-4, 2)
    assert (cfg.size, cfg.predict_change) == ((32, 48), True)
    assert parse("--config", file, "--no-predict-change").predict_change is False


def test_a_length_replaces_the_presets_in_either_unit():
    assert (parse("--epochs", 2).steps, parse("--preset", "paper", "--steps", 2).epochs) == (
        None,
    ) * 2
    with pytest.raises(UserError, match="either --steps or --epochs"):
        parse("--steps", 2, "--epochs", 2)


def test_a_runs_config_repeats_its_options_but_not_its_folder(tmp_path):
    flags = ["--preset", "paper", "--data", "my [clips]: é", "--fine-latents", 3, 2, "--lr", 1e-5]
    write_config(tmp_path, parse(*flags, "--out", tmp_path, "--stop-at", 3))
    file = tmp_path / "config.yaml"
    assert options_as_dict(parse("--config", file)) == options_as_dict(parse(*flags)) | {
        "config": str(file)
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batch_sise: 3", "no option batch_sise. Did you mean batch_size"),
        ("steps: many", "comes from .*bad.yaml"),
        ("loss: l3", "comes from .*bad.yaml"),
        ("steps: [1\nlr: 2", "not valid YAML at line 2"),
        ("- steps", "option: value"),
        ("format_version: 99\ntask: vae", "format version 99"),
        ("format_version: 1\ntask: gan", "a gan run"),
        ("steps: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_named(content, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        parse("--config", tmp_path / "bad.yaml")


@pytest.mark.parametrize("flags", ["--steps 0", "--lr nan", "--beta -1", "--fine-latents 4 0"])
def test_values_out_of_range_are_refused(flags):
    with pytest.raises(UserError, match=f"{flags.split()[0]} is .* or more"):
        parse(*flags.split())


def test_the_default_folder_follows_only_what_shapes_the_result():
    folder = run_folder(parse("--data", "clips"))
    assert folder.parent == Path("runs").absolute()
    assert folder.name.startswith("vae-small-clips-")
    free = "--workers 2 --grad-accum 2 --stop-at 5 --val-samples 3 --samples 9 --log-with none"
    assert run_folder(parse("--data", "./clips/", *free.split())) == folder
    for flags in ["--lr 1", "--seed 1", "--steps 7", "--beta 2", "--levels 1"]:
        assert run_folder(parse("--data", "clips", *flags.split())) != folder
