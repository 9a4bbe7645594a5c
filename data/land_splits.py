"""Which scenes of land cover are held out."""

from collections.abc import Sequence
from pathlib import Path

from common.errors import UserError, did_you_mean
from common.land_sets import DFC2020
from data.land_crops import Place
from data.land_layouts import Collection, Scene
from data.splits import every_ninth, split_by_name


def hold_out(
    collection: Collection, names: Sequence[str], given: Collection | None
) -> tuple[list[Scene], list[Scene]]:
    """By `--val-data`, by `names`, by the data's own split, or else every ninth scene.

    It does not depend on the layers in use, so a U-Net and a generator hold out the same scenes.
    """
    train, held_out = split_by_name(collection.scenes)
    if all(len(scene.files) < 2 for scene in held_out):  # a contest's test images, without labels
        held_out = []
    if names:
        named = {scene.name for name in names for scene in _called(name, collection)}
        # DFC2020's own split goes by patch, and one by place replaces it.
        pool = collection.scenes if collection.known == DFC2020 else train
        train = [scene for scene in pool if scene.name not in named]
        held_out = [scene for scene in collection.scenes if scene.name in named]
    if given:
        taken = set().union(*map(_real_files, given.scenes))
        train, held_out = [s for s in train if taken.isdisjoint(_real_files(s))], given.scenes
    paired = [scene for scene in train if len(scene.files) > 1]
    if held_out or len(paired) < 2:
        return train, held_out
    held_out = [paired[i] for i in every_ninth(len(paired))[1]]
    apart = set(map(id, held_out))
    return [scene for scene in train if id(scene) not in apart], held_out


def split_place(place: Place, crop: tuple[int, int]) -> tuple[Place, Place]:
    """A single scene's training part, and the last ninth of its rows or, if need be, columns."""
    for start, side, least in [("top", "height", crop[0]), ("left", "width", crop[1])]:
        whole = getattr(place.box, side)
        if (kept := whole - max(least, whole // 9)) >= least:
            strip = place.box._replace(**{start: kept, side: whole - kept})
            return place._replace(box=place.box._replace(**{side: kept})), place._replace(box=strip)
    raise UserError(
        f"{place.name} is the only scene, and has no room for a training crop beside a held-out "
        "one. Give a smaller --crop, or --val-data."
    )


def _real_files(scene: Scene) -> set[Path]:
    return {path.resolve() for paths in scene.files.values() for path in paths}


def _called(name: str, collection: Collection) -> list[Scene]:
    if not (found := [s for s in collection.scenes if f"/{name.strip('/')}/" in f"/{s.name}/"]):
        parts = {part for scene in collection.scenes for part in scene.name.split("/")}
        raise UserError(
            f"--val-scenes {name} is not in {collection.origin}, whose scenes have names such as "
            f"{collection.scenes[0].name}.{did_you_mean(name, parts)}"
        )
    return found
