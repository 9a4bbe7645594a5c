"""The training and validation sets for super-resolution, and where their LR frames come from."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from common.errors import UserError, did_you_mean
from common.flags import reading_options
from common.logging import log
from common.sampling import BlockShuffle, SeededDataset, keyed_seed
from data.array_cache import ArrayCache
from data.splits import Divided, SplitPolicy, Splits
from data.video.degrade import Degradation, DegradedWindows, check_crf
from data.video.discover import find_videos, still_images
from data.video.paired import PairedCollection, is_vid4, matching_pairs, official_low_res, pair_up
from data.video.seek import scan_videos
from data.video.sources import (
    UsableVideo,
    VideoCollection,
    WindowSpec,
    readable_videos,
    split_videos,
)
from data.video.synthetic import DigitPool, MovingTextures
from data.video.whole_clips import are_stills, clips_of_textures, clips_of_videos
from data.video.window_dataset import WindowDataset

_BUILT_IN_SIZE = (128, 128)
_BUILT_IN_CLIP = 12  # frames of a whole built-in clip, and the number of such clips
_Source = VideoCollection | None  # None stands for the built-in textures


class FullFrameWindows(WindowDataset):
    """Uncropped windows for validation. They may differ in size, so a batch is a list."""

    def collate(self, samples: list[Any]) -> list[Any]:
        """Return the samples as a list, without stacking them."""
        return samples


class FullFrameTextures(MovingTextures):
    """The built-in validation windows, batched as a list like `FullFrameWindows`."""

    collate = FullFrameWindows.collate


@dataclass
class WindowData(SplitPolicy[_Source, SeededDataset]):
    """Training and validation windows for super-resolution. `train` and `val` open on first use.

    Validation windows are never cropped or augmented. A sample is a `Window` of HR frames, or a
    `PairedWindow` if it has LR copies or is degraded.
    """

    data: str | None
    """A file, a folder or `hf:NAME`. None selects the built-in moving textures."""
    val_data: str | None
    cut: WindowSpec
    runs: BlockShuffle
    """The training order, which keeps runs of consecutive windows together."""
    cursors: int
    """Number of runs of windows that one loader process reads side by side."""
    columns: Sequence[str] = ()
    _: KW_ONLY
    scale: int = 4
    lr_data: str | None = "none"
    """The folder of the LR copies of `data`. None takes a benchmark's own, and "none" none."""
    val_lr_data: str | None = "none"
    """The same for `val_data`."""
    val_scenes: Sequence[str] = ()
    """Names of the clips of `data` to hold out, in place of its own validation split."""
    degradation: Degradation | None = None
    """Makes the LR frames of training windows that have no LR copies."""
    val_crf: int | None = None
    """Make the LR validation frames by downsampling and compression, in place of any copies."""
    whole_clips: bool = False
    """Validate on `WholeClip`s instead of windows. A folder of still images will do too."""
    is_test: bool = False
    """Whether `data` is only to be scored, so that a test set such as Vid4 is not divided."""
    cache_bytes: float = 0
    """How much of the disk the training set's decoded frames may take."""

    def __post_init__(self) -> None:
        check_crf("--val-crf", [self.val_crf or 0])
        if self.cut.resize and not (self.data or self.val_data):
            raise UserError(
                "--resize goes with --data: the built-in frames are generated at the crop size."
            )
        if self.val_scenes and (self.val_data or not self.data):
            raise UserError("--val-scenes names clips of --data, and does not go with --val-data.")
        for prefix, folder, data, is_made in [
            ("", self.lr_data, self.data, self.degradation),
            ("val-", self.val_lr_data, self.val_data, self.val_crf is not None),
        ]:
            if folder not in (None, "none") and not data:
                raise UserError(f"--{prefix}lr-data needs the HR videos too, as --{prefix}data.")
            if folder not in (None, "none") and (is_made or self.cut.resize):
                raise UserError(
                    f"--{prefix}lr-data gives the LR frames as they are, so it does not go with "
                    f"--resize or {'--val-crf' if prefix else '--degrade'}."
                )

    def with_cached_flow(
        self, flow_of: Callable[[Any], Tensor], key: str
    ) -> Callable[[Any], Tensor]:
        """Keep the (T-1, 2, H, W) flow of each training window on the disk, if windows recur."""
        cut = self.cut
        is_random = cut.crop and (cut.crop_at == "random" or cut.zoom or cut.pan)
        if is_random or self.degradation or not self.data:
            return flow_of
        cache = ArrayCache(keyed_seed("flow", self.data, str(cut), key), self.cache_bytes)
        return partial(_cached_flow, flow_of, cache)

    def _find_data(self) -> Splits[_Source]:
        if self.data is None:
            return lambda: None, lambda: None
        train, val = self._find(self.data, self.lr_data)
        if self.val_scenes:
            collection = train()
            train, val = (partial(self._named, collection, wanted) for wanted in (False, True))
        return train, val

    def _find_val_data(self) -> Splits[_Source] | None:
        return self._find(self.val_data, self.val_lr_data) if self.val_data else None

    def _find(self, spec: str, lr_data: str | None) -> Splits[VideoCollection]:
        stills = still_images(Path(spec).expanduser()) if self.whole_clips else []
        train, val = (
            (partial(VideoCollection, spec, stills), None)
            if stills
            else find_videos(spec, side=128, columns=self.columns)
        )
        load = partial(self._load, Path(spec).expanduser(), lr_data)
        return partial(load, train), partial(load, val) if val else None

    def _load(
        self, root: Path, lr_data: str | None, load: Callable[[], VideoCollection | DigitPool]
    ) -> VideoCollection:
        """List one split's videos, with their LR copies if there are any."""
        found = load()
        if isinstance(found, DigitPool):
            raise UserError(
                f"{found.origin} holds digits. Super-resolution needs videos or frames."
            )
        folder = Path(lr_data).expanduser() if lr_data and lr_data != "none" else None
        are_made = self.degradation or self.cut.resize
        if lr_data is None and not (are_made or self.lr_data == "none" or reading_options().legacy):
            folder = official_low_res(root, found, self.scale)
        return pair_up(found, folder, self.scale) if folder else found

    def _named(self, collection: VideoCollection, wanted: bool) -> VideoCollection:
        """The videos that `val_scenes` names or, if they are not `wanted`, the others."""
        paths = [Path(source.name) for source in collection.sources]
        names = [{path.name, path.stem, "/".join(path.parts[-2:])} for path in paths]
        for name in set(self.val_scenes).difference(*names):
            hint = did_you_mean(name, [path.stem for path in paths])
            raise UserError(f"--val-scenes names {name}, but {self.data} has no such clip.{hint}")
        kept = [i for i, x in enumerate(names) if x.isdisjoint(self.val_scenes) != wanted]
        if not kept:
            raise UserError(f"--val-scenes names every clip of {self.data}: leave one to train on.")
        lists = [name for name in ("sources", "low_res") if hasattr(collection, name)]
        chosen: dict[str, Any] = {x: [getattr(collection, x)[i] for i in kept] for x in lists}
        return replace(collection, **chosen)

    def _open(self, source: _Source, training: bool) -> SeededDataset:
        if source is not None:
            make_samples = self._training_windows if training else self._val_samples
            return make_samples(source, _usable_videos(source))
        if training:
            size = self.cut.crop or _BUILT_IN_SIZE
            return _degraded(MovingTextures("train", 4096, self.cut, size), self.degradation)
        if self.whole_clips:
            spec = WindowSpec(_BUILT_IN_CLIP)
            textures = MovingTextures("val", _BUILT_IN_CLIP, spec, _BUILT_IN_SIZE)
            return clips_of_textures(textures, self._val_degradation)
        return self._compressed(FullFrameTextures("val", 240, self._val_spec, _BUILT_IN_SIZE))

    def _divide(self, source: _Source) -> Divided[SeededDataset]:
        assert source is not None  # the built-in textures have both splits
        videos = _usable_videos(source)
        train, val = split_videos(videos)
        only_stills = all(are_stills(source.sources[x.source], x) for x in videos)
        if self.is_test and (is_vid4(source.sources) or (self.whole_clips and only_stills)):
            val = videos
        return partial(self._training_windows, source, train), partial(
            self._val_samples, source, val
        )

    def _files(self, dataset: SeededDataset) -> list[Path]:
        return getattr(dataset, "files", [])

    def _training_windows(
        self, collection: VideoCollection, videos: list[UsableVideo]
    ) -> SeededDataset:
        if is_vid4(collection.sources):
            log.warning("Vid4 is a test set: after training on it, its scores mean nothing")
        spec = replace(self.cut, within_shots=False) if reading_options().legacy else self.cut
        windows = WindowDataset(collection, videos, spec, self.runs, self.cursors, self.cache_bytes)
        sizes = sorted(windows.sizes())
        if len(sizes) > 1:
            listed = ", ".join(f"{width}x{height}" for height, width in sizes[:5])
            raise UserError(
                f"{collection.origin} has frames of {listed}. Give a --crop or a --resize."
            )
        is_paired = isinstance(collection, PairedCollection)
        return windows if is_paired else _degraded(windows, self.degradation)

    def _val_samples(self, collection: VideoCollection, videos: list[UsableVideo]) -> SeededDataset:
        if isinstance(collection, PairedCollection) and self.val_crf is not None:
            collection = collection.without_copies()
        if self.whole_clips:
            return clips_of_videos(collection, videos, self.cut, self._val_degradation)
        return self._compressed(
            FullFrameWindows(collection, videos, self._val_spec, BlockShuffle())
        )

    def _compressed(self, windows: SeededDataset) -> SeededDataset:
        return _degraded(windows, None if self.val_crf is None else self._val_degradation)

    @property
    def _val_degradation(self) -> Degradation:
        return Degradation(self.scale, crf=() if self.val_crf is None else (self.val_crf,))

    @property
    def _val_spec(self) -> WindowSpec:
        return WindowSpec(self.cut.frames, self.cut.stride, self.cut.step, self.cut.resize)


def _cached_flow(flow_of: Callable[[Any], Tensor], cache: ArrayCache, window: Any) -> Tensor:
    count, _, height, width = window.frames.shape
    digest = xxhash.xxh3_128()
    for frames in filter(torch.is_tensor, window):
        digest.update(frames.contiguous().numpy().data)
    flow = torch.empty(count - 1, 2, height, width)
    if not cache.read(digest.hexdigest(), flow.flatten(0, 1).numpy(), height):
        flow = flow_of(window)
        cache.write(digest.hexdigest(), flow.numpy())
    return flow


def _usable_videos(collection: VideoCollection) -> list[UsableVideo]:
    videos = readable_videos(collection, scan_videos(collection))
    return (
        matching_pairs(collection, videos) if isinstance(collection, PairedCollection) else videos
    )


def _degraded(windows: SeededDataset, degradation: Degradation | None) -> SeededDataset:
    return DegradedWindows(windows, degradation) if degradation else windows
