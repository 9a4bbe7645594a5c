"""Applies a land-cover model to each of the files and folders that a command names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.logging import counted, log, progress_bar
from data.land.discover import rasters_of_layer, scene_key
from inference import InputProblems, as_path
from inference.land_inputs import FILE_SUFFIXES, LandInputs, RasterOptions, inputs_by_layer


def write_each(config: Any, options: RasterOptions, write: Callable[[LandInputs], None]) -> None:
    """Call `write` for each scene in `options`, with its inputs open and its output checked.

    With a folder as `--out`, a bad scene is named, and ends the command only after the others.
    """
    out = options.out.expanduser().resolve()
    given = {
        layer: [*map(as_path, paths)]
        for layer, paths in inputs_by_layer(config.inputs, options).items()
    }
    main = next(iter(given))
    is_many = len(given[main]) > 1 or given[main][0].is_dir()
    if out.suffix.lower() in FILE_SUFFIXES and not out.is_dir() and is_many:
        raise UserError(f"several inputs need a folder as --out, but {out} names a file.")
    if not (is_many or out.is_dir() or not out.suffix):
        with ExitStack() as stack:
            write(LandInputs(stack, config, options))
        return log.info(f"wrote {out}")

    others = {
        layer: _by_scene(paths[0], layer, out) for layer, paths in given.items() if layer != main
    }
    targets = _output_paths([*_main_files(given[main], main, out)], out, options)
    problems = InputProblems([*targets])
    for path, target in progress_bar(targets.items(), "files", len(targets)):
        with problems.skipping(path), ExitStack() as stack:
            files: dict[str, Any] = {"dem": None, "image": None, "sar": None}
            for layer, by_scene in others.items():
                [source] = given[layer]
                is_own = source.is_file() and len(targets) == 1
                files[layer] = source if is_own else _partner(path, layer, source, by_scene)
            write(LandInputs(stack, config, replace(options, inputs=(path,), out=target, **files)))
    log.info(f"wrote {counted(len(problems.remaining), 'file')} in {out}")
    problems.raise_if_any()


def _files_in(path: Path, layer: str, out: Path) -> list[Path]:
    """A file itself, or a folder's rasters of `layer`, without earlier results in `out`."""
    if not path.is_dir():
        return [path]
    if out == path.resolve():
        raise UserError(f"--out {out} is also an input. Choose another folder.")
    is_inside = out.is_relative_to(path.resolve())
    found = rasters_of_layer(
        path, layer, lambda x: not (is_inside and x.resolve().is_relative_to(out))
    )
    if not found:
        raise UserError(f"{path} holds no raster that could be the model's {layer}.")
    return found


def _main_files(paths: Sequence[Path], layer: str, out: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each file, and its name below `out`. It keeps the subfolders that tell files apart."""
    for path in paths:
        files = _files_in(path, layer, out)
        folders = [file.parent.relative_to(path).parts if path.is_dir() else () for file in files]
        shared = set.intersection(*map(set, folders))  # such as images/
        for file, parts in zip(files, folders, strict=True):
            yield file, Path(*(part for part in parts if part not in shared), file.stem)


def _output_paths(
    files: Sequence[tuple[Path, Path]], out: Path, options: RasterOptions
) -> dict[Path, Path]:
    """Give each input its output, and refuse now any that would replace something."""
    if out.is_file():
        raise UserError(f"--out {out} is a file, but should be a folder.")
    targets, sources = dict[Path, Path](), dict[str, Path]()
    inputs = {file.resolve() for file, _ in files}
    for file, name in files:
        target = out / f"{name}.{options.format}"
        other = sources.setdefault(str(target).casefold(), file)
        if not other.samefile(file):
            raise UserError(
                f"{other} and {file} would both be written to {target}. "
                "Rename one, or predict them into different folders."
            )
        if target.resolve() in inputs:
            raise UserError(f"the result would replace the input {target}. Choose another --out.")
        if target.exists() and not options.overwrite:
            raise UserError(f"{target} already exists. Choose another --out, or add --overwrite.")
        targets[other] = target
    return targets


def _by_scene(source: Path, layer: str, out: Path) -> dict[str, list[Path]]:
    """A further layer's files, by their names without the words that name layers."""
    found: dict[str, list[Path]] = {}
    for file in _files_in(source, layer, out):
        found.setdefault(scene_key(file)[-1], []).append(file)
    return found


def _partner(path: Path, layer: str, source: Path, by_scene: dict[str, list[Path]]) -> Path:
    """The file of `layer` that has the name of `path` and, if several do, also its folders."""
    key = scene_key(path)
    found = by_scene.get(key[-1], [])
    for depth in range(2, len(key) + 1):
        if len(found) > 1:
            found = [x for x in found if scene_key(x)[-depth:] == key[-depth:]] or found
    if len(found) != 1:
        problem = "several files" if found else "no file"
        raise UserError(f"--{layer} {source} has {problem} with the name of {path}.")
    return found[0]
