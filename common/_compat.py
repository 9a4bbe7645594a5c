"""Keeps released import paths and names working. Importing this module turns it on.

To move or rename a public name, add a line to `MOVED`:

    "old.module": "new.module"                       every name that has no line of its own
    "old.module:old_name": "new.module:new_name"

A released helper that has no successor lives on at the end of this file.
"""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

MOVED = {
    "common.batch": "common.sampling",
    "common.files:is_hidden": "common.file_checks:is_hidden",
    "common.impostors": "common.file_checks",
    "common.land_pictures": "data.land.drawing",
    "common.land_sets": "common.land",
    "common.limits": "common.file_checks",
    "common.limits:CONFIG": "common.file_checks:YAML_LIMIT",
    "common.limits:FRAME": "common.file_checks:FRAME_LIMIT",
    "common.limits:JSON": "common.file_checks:JSON_LIMIT",
    "common.limits:MATCHES": "common.file_checks:MATCHES_LIMIT",
    "common.limits:MATCH_FILE": "common.file_checks:MATCH_FILE_LIMIT",
    "common.limits:NESTING": "common.file_checks:NESTING_LIMIT",
    "common.limits:RASTER": "common.file_checks:RASTER_LIMIT",
    "common.limits:RECORD": "common.file_checks:RECORD_LIMIT",
    "common.limits:SCENE": "common.file_checks:SCENE_LIMIT",
    "common.limits:VALUES": "common.file_checks:YAML_VALUES_LIMIT",
    "common.loading": "common.safe_load",
    "common.match_picture": "data.pairs.drawing",
    "common.messages": "common.logging",
    "common.pictures": "common.panels",
    "common.pose": "models.matching.pose",
    "common.precision:is_eager_cpu": "models.fast_paths:is_eager_cpu",
    "common.randomness": "common.sampling",
    "common.slot_pictures": "data.scenes.drawing",
    "common.text_files": "common.safe_load",
    "data.clip_arrays": "data.video.arrays",
    "data.clip_cache": "data.video.dataset",
    "data.clip_files": "data.video.discover",
    "data.clip_hub": "data.video.hub",
    "data.clip_places": "data.video.discover",
    "data.clip_windows": "data.video.dataset",
    "data.clips": "data.video.dataset",
    "data.cursor": "data.video.seek",
    "data.digits": "data.video.synthetic",
    "data.footage": "data.video.sources",
    "data.idx": "data.video.synthetic",
    "data.land_classes": "data.land.classes",
    "data.land_crops": "data.land.crops",
    "data.land_data": "data.land.dataset",
    "data.land_hub": "data.land.hub",
    "data.land_layouts": "data.land.discover",
    "data.land_places": "data.land.dataset",
    "data.land_reading": "data.land.scaling",
    "data.land_scaling": "data.land.scaling",
    "data.land_splits": "data.land.dataset",
    "data.landscapes": "data.land.synthetic",
    "data.levels": "data.images",
    "data.match_files": "data.pairs.match_files",
    "data.nerf": "data.scenes.photos",
    "data.oanet_scenes": "data.pairs.oanet",
    "data.pair_cache": "data.pairs.hdf5",
    "data.pair_choice": "data.pairs.pairing",
    "data.pair_data": "data.pairs.dataset",
    "data.pair_example": "data.pairs.dataset",
    "data.pair_hdf5": "data.pairs.hdf5",
    "data.pair_hub": "data.pairs.hub",
    "data.pair_records": "data.pairs.base",
    "data.pair_scenes": "data.pairs.discover",
    "data.pair_synthetic": "data.pairs.synthetic",
    "data.pair_training": "data.pairs.dataset",
    "data.pairs": "data.pairs.base",
    "data.photographs": "data.pairs.sift",
    "data.raster_forms": "data.land.raster",
    "data.raster_pool": "data.land.scan",
    "data.raster_survey": "data.land.scan",
    "data.raster_writer": "data.land.writer",
    "data.rasters": "data.land.raster",
    "data.ray_caster": "data.scenes.ray_caster",
    "data.scene_arrays": "data.scenes.base",
    "data.scene_clips": "data.scenes.video",
    "data.scene_data": "data.scenes.dataset",
    "data.scene_files": "data.scenes.torch_files",
    "data.scene_hdf5": "data.scenes.hdf5",
    "data.scene_hub": "data.scenes.hub",
    "data.scene_images": "data.scenes.images",
    "data.scene_kinds": "data.scenes.synthetic",
    "data.scene_lists": "data.scenes.npz",
    "data.scene_objects": "data.scenes.sampling",
    "data.scene_photographs": "data.scenes.photos",
    "data.scene_places": "data.scenes.discover",
    "data.scene_pool": "data.scenes.synthetic",
    "data.scene_records": "data.scenes.tfrecord",
    "data.scene_tabletops": "data.scenes.synthetic",
    "data.scene_views": "data.scenes.sampling",
    "data.scenes": "data.scenes.base",
    "data.textures": "data.video.synthetic",
    "data.tfrecords": "data.scenes.tfrecord",
    "data.video": "data.video.codec",
    "data.video_copy": "data.video.transcode",
    "data.video_index": "data.video.seek",
    "data.video_writer": "data.video.codec",
    "data.videos": "data.video.sources",
    "data.window_data": "data.video.windows",
    "data.windows": "data.video.sources",
    "data.windows:Windows": "data.video.windows:Windows",
    "data.worlds": "data.scenes.base",
    "evaluation.class_scores": "evaluation.class_metrics",
    "evaluation.disentanglement": "evaluation.object_metrics",
    "evaluation.image_scores": "evaluation.metrics",
    "evaluation.naming": "evaluation.metrics",
    "evaluation.pose_scores": "evaluation.matching",
    "evaluation.segmentation": "evaluation.object_metrics",
    "inference.animation": "inference.outputs",
    "inference.setting": "inference.outputs",
    "inference.tiling": "inference.land_inputs",
    "models.averaging": "models.layers",
    "models.batch_norm": "models.layers",
    "models.card": "models.pretrained",
    "models.context_norm": "models.matching.blocks",
    "models.convolution": "models.fast_paths",
    "models.flow": "models.superres.flow",
    "models.flownet": "models.superres.flownet",
    "models.gaussian": "models.layers",
    "models.gqn": "models.views.gqn",
    "models.importing": "models.pretrained",
    "models.iodine": "models.objects.iodine",
    "models.jump": "models.views.jump",
    "models.mulmon": "models.objects.mulmon",
    "models.objects_import": "models.objects.convert",
    "models.objects_init": "models.objects.initialisation",
    "models.recompute": "models.layers",
    "models.resampling": "models.superres.resampling",
    "models.sganet": "models.matching.sganet",
    "models.sganet_blocks": "models.matching.blocks",
    "models.sganet_import": "models.matching.convert",
    "models.sganet_pose": "models.matching.pose",
    "models.slot_layers": "models.objects.blocks",
    "models.slot_mixture": "models.objects.mixture",
    "models.slot_model": "models.objects.base",
    "models.spade": "models.gan.spade",
    "models.spade_blocks": "models.gan.blocks",
    "models.spade_discriminator": "models.gan.discriminator",
    "models.spade_import": "models.gan.convert",
    "models.spade_import:import_unet": "models.segment.convert:import_unet",
    "models.spade_import:load_unet": "models.segment.convert:load_unet",
    "models.uncompiled": "common.private_apis",
    "models.unet": "models.segment.unet",
    "models.view_encoders": "models.views.encoders",
    "models.view_model": "models.views.base",
    "models.views_import": "models.views.convert",
    "models.views_init": "models.views.initialisation",
    "models.vrnn": "models.vae.vrnn",
    "models.vrnn_blocks": "models.vae.blocks",
    "models.vrnn_import": "models.vae.convert",
    "models.vsrnet": "models.superres.vsrnet",
    "models.vsrnet_import": "models.superres.convert",
    "training.adam": "training.optim",
    "training.batches": "training.loader",
    "training.best": "training.validation",
    "training.command_line": "training.cli",
    "training.config_file": "training.run_folder",
    "training.config_file:as_flags": "training.cli:as_flags",
    "training.eval_only": "training.validation",
    "training.failures": "training.run",
    "training.failures:give_up": "training.checkpoints:give_up",
    "training.figures": "training.metrics",
    "training.guard": "training.optim",
    "training.inventory": "training.manifest",
    "training.launch": "training.distributed",
    "training.order": "training.loader",
    "training.process": "training.run",
    "training.resume": "training.run_folder",
    "training.resume:take_up": "training.checkpoints:take_up",
    "training.schedules": "training.optim",
    "training.scoring": "training.validation",
    "training.speed": "training.metrics",
    "training.stopping": "training.preemption",
    "training.together": "training.distributed",
    "training.transcript": "training.logs",
}

_PREFIX = __name__.removesuffix("common._compat")  # `visionloops.` once installed
_OLD_MODULES = {key.partition(":")[0] for key in MOVED}
_OLD_PACKAGES = {module.rpartition(".")[0] for module in _OLD_MODULES} - {""}
_FORWARDED = {_PREFIX + module for module in _OLD_MODULES | _OLD_PACKAGES}


def _lookup(target: str) -> Any:
    """The object that `module:name` refers to."""
    module, _, name = target.partition(":")
    return getattr(import_module(_PREFIX + module), name)


def _old_names(old: str) -> list[str]:
    """The names that `from old import *` has to supply beyond the module's own."""
    names = [key.partition(":")[2] for key in MOVED if key.startswith(f"{old}:")]
    if old in MOVED:
        names += [name for name in vars(import_module(_PREFIX + MOVED[old])) if name[0] != "_"]
    return names


class _Forwarding(ModuleType):
    """A module that looks up in `MOVED` the names that it does not have."""

    @property
    def __all__(self) -> list[str]:
        own = vars(self).get("__all__", [name for name in vars(self) if name[0] != "_"])
        return list(dict.fromkeys([*own, *_old_names(self.__name__.removeprefix(_PREFIX))]))

    def __getattr__(self, name: str) -> Any:
        old = self.__name__.removeprefix(_PREFIX)
        if f"{old}:{name}" in MOVED:
            return _lookup(MOVED[f"{old}:{name}"])
        if f"{old}.{name}" in _OLD_MODULES:
            return import_module(f"{self.__name__}.{name}")
        if old in MOVED and name[0] != "_" and not self._has_submodule(name):
            return _lookup(f"{MOVED[old]}:{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def _has_submodule(self, name: str) -> bool:
        """Whether `name` is a file of a package that took an old module's place."""
        folders = vars(self).get("__path__", [])
        return any(Path(folder, f"{name}.py").exists() for folder in folders)


class _Finder(Loader):
    """Imports an old module: the real one if it still exists, and otherwise an empty one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _FORWARDED:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is None:  # a script that is not there is no old module
            return ModuleSpec(name, self) if "." in name.removeprefix(_PREFIX) else None
        if spec.loader is not None:
            spec.loader.create_module = self.create_module
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Forwarding(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An old module has no code of its own."""


sys.meta_path.insert(0, _Finder())
for _name in _FORWARDED & sys.modules.keys():  # those that are importing this module just now
    sys.modules[_name].__class__ = _Forwarding
