"""Generated videos: moving digits for video prediction, and moving textures for super-resolution.

The digits follow Stochastic Moving MNIST (Denton and Fergus, 2018). They are read from MNIST's idx
files or rendered from a font.
"""

import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from common.errors import UserError
from common.file_checks import check_file_type, read_error
from common.files import cache_root, save_array
from common.logging import counted
from common.safe_load import read_arrays, read_decompressed
from common.sampling import keyed_rng, keyed_seed
from data.cache import load_or_build
from data.video.sources import Window, WindowSpec

_MAX_DIGIT_SPEED = 4  # pixels per frame

_IDX_HEADER = struct.Struct(">4I")  # magic number, image count, height, width
_IDX_IMAGES_MAGIC = 2051

_NUM_TEXTURES = 12
_TILE_SIDE = 256  # of a generated texture, in pixels
_MAX_DRIFT_SPEED = 2.5  # pixels per frame
_NUM_SHAPES = 2  # foreground shapes in a window

RandInt = Callable[[int, int], Any]
"""A function that samples an integer from `low` (inclusive) to `high` (exclusive)."""


@dataclass
class DigitPool:
    """Digit images as uint8, (count, height, width), and where they come from."""

    origin: str
    images: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a file of the cache, which spawned loader workers map and do not copy."""
        images = np.ascontiguousarray(self.images)
        key = keyed_seed(xxhash.xxh3_64_hexdigest(images.data), *images.shape, images.dtype.name)
        entry = cache_root() / "digits" / f"{key:016x}.npy"
        load_or_build(entry, partial(_map_digits, ""), lambda staged: save_array(staged, images))
        return _map_digits, (self.origin, entry)


def _map_digits(origin: str, path: Path) -> DigitPool:
    return DigitPool(origin, np.asarray(read_arrays(path, mapped=True)))


def font_digits(count: int, split: str) -> DigitPool:
    """Render 28x28 digits in Pillow's default font, with random size, weight and rotation."""
    rng = keyed_rng("font digits", split)
    fonts = [ImageFont.load_default(size) for size in range(44, 56)]
    images = []
    for index in range(count):
        canvas = Image.new("L", (56, 56))
        font, stroke = fonts[rng.integers(len(fonts))], int(rng.integers(1, 3))
        ImageDraw.Draw(canvas).text(
            (28, 28), str(index % 10), fill=255, font=font, anchor="mm", stroke_width=stroke
        )
        slanted = canvas.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR)
        images.append(np.asarray(slanted.reduce(2)))
    return DigitPool("the built-in font", np.stack(images))


def is_idx_images(path: Path) -> bool:
    """Whether `path` is a file that is named like MNIST's image files."""
    return re.search(r"idx3[-.]ubyte(\.gz)?$", path.name.lower()) is not None and path.is_file()


def read_idx_images(path: Path) -> np.ndarray:
    """Read an idx file, gzipped or not, as uint8 images of shape (count, height, width)."""
    try:
        content = read_decompressed(path)  # a browser may have decompressed it and kept the .gz
        magic, count, height, width = _IDX_HEADER.unpack_from(content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise read_error(path, error, "MNIST images") from error
    if magic != _IDX_IMAGES_MAGIC:
        check_file_type(path)
        raise UserError(f"{path} is not an idx image file: it starts with {magic}, not 2051.")
    pixels = np.frombuffer(content, np.uint8, offset=_IDX_HEADER.size)
    if not pixels.size or pixels.size != count * height * width:
        raise UserError(
            f"{path} declares {count} images of {height}x{width} but holds {pixels.size} bytes "
            "of pixels. Download it again."
        )
    return pixels.reshape(count, height, width)


class Trajectory(NamedTuple):
    """One digit of a clip: its index in the pool, and its top-left (y, x) in each frame."""

    digit: int
    positions: list[tuple[int, int]]


def sample_trajectory(
    randint: RandInt, pool: int, frames: int, room: tuple[int, int]
) -> Trajectory:
    """Sample one of `pool` digits and its path, with (y, x) positions below `room`.

    The velocity is resampled whenever the digit hits a wall.
    """

    def sample_speed() -> int:
        return int(randint(-_MAX_DIGIT_SPEED, _MAX_DIGIT_SPEED + 1))

    digit, x, y = (int(randint(0, high)) for high in (pool, room[1], room[0]))
    vx, vy = sample_speed(), sample_speed()
    position, velocity = [y, x], [vy, vx]
    positions = []
    for _ in range(frames):
        for axis, limit in enumerate(room):
            if not 0 <= position[axis] < limit:
                low_wall = position[axis] < 0
                position[axis] = 0 if low_wall else limit - 1
                velocity[axis] = int(
                    randint(1, _MAX_DIGIT_SPEED + 1) if low_wall else randint(-_MAX_DIGIT_SPEED, 0)
                )
                velocity[1 - axis] = sample_speed()
        positions.append((position[0], position[1]))
        position = [p + v for p, v in zip(position, velocity, strict=True)]
    return Trajectory(digit, positions)


@dataclass
class MovingDigits:
    """A dataset of bouncing-digit clips, generated on demand. It is as long as the digit pool."""

    pool: DigitPool
    frames: int
    size: tuple[int, int] = (64, 64)
    digits: int = 2
    stride: int = 1
    channels: int = 1

    def __len__(self) -> int:
        return len(self.pool.images)

    def __str__(self) -> str:
        return f"{counted(len(self), 'clip')} of moving digits from {self.pool.origin}"

    def name(self, index: int) -> str:
        """Name a clip, for tables of per-sample metrics."""
        return f"moving digits {index}"

    def sample(self, index: int, rng: np.random.Generator) -> Tensor:
        """Generate a uint8 clip, (time, channels, height, width), that depends only on `rng`."""
        clip = torch.from_numpy(self.draw(rng.integers))
        return clip[:, None].expand(-1, self.channels, -1, -1)

    def draw(self, randint: RandInt) -> np.ndarray:
        """Render a uint8 clip, (time, height, width). A digit spans half of the shorter side."""
        side = min(self.size) // 2
        room = (self.size[0] - side, self.size[1] - side)
        clip = np.zeros((self.frames, *self.size), np.uint16)
        for _ in range(self.digits):
            trajectory = sample_trajectory(
                randint, len(self), (self.frames - 1) * self.stride + 1, room
            )
            image = Image.fromarray(self.pool.images[trajectory.digit])
            digit = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
            for frame, (y, x) in zip(clip, trajectory.positions[:: self.stride], strict=True):
                frame[y : y + side, x : x + side] += digit
        return clip.clip(max=255).astype(np.uint8)


def _dead_leaves(rng: np.random.Generator) -> np.ndarray:
    """Render a dead-leaves texture, which has the edges and the spectrum of natural images."""
    side = 2 * _TILE_SIDE  # drawn at twice the size, for antialiasing
    canvas = Image.new("RGB", (side, side), "grey")
    draw = ImageDraw.Draw(canvas)
    # The radii follow a power law, and the largest shapes are drawn first.
    for radius in np.sort(12 / rng.uniform(0.01, 1, 400) ** 0.6)[::-1]:
        x, y = rng.uniform(0, side, 2)
        colour = tuple((rng.uniform(0, 175) + rng.uniform(0, 80, 3)).astype(int).tolist())
        sides, angle = int(rng.choice([3, 4, 5, 32])), rng.uniform(0, 360)
        draw.regular_polygon((x, y, radius), sides, rotation=angle, fill=colour)
    return np.asarray(canvas.reduce(2))


@dataclass
class MovingTextures:
    """A dataset of generated windows, in which textured shapes drift over a moving background.

    Each background texture counts as one video.
    """

    split: str
    count: int
    cut: WindowSpec
    size: tuple[int, int]

    def __len__(self) -> int:
        return self.count

    def __str__(self) -> str:
        return f"{counted(len(self), 'window')} of built-in moving textures"

    def name(self, index: int) -> str:
        """Name a window, for tables of per-sample metrics."""
        return f"moving textures {index}"

    def sample(self, index: int, rng: np.random.Generator) -> Window:
        """Generate a window that depends only on `index` and `rng`."""
        video = index % _NUM_TEXTURES
        velocity = rng.uniform(-_MAX_DRIFT_SPEED, _MAX_DRIFT_SPEED, 2)
        frames = self._drift(video, self.size, velocity, rng)
        for _ in range(_NUM_SHAPES):
            velocity = rng.uniform(-_MAX_DRIFT_SPEED, _MAX_DRIFT_SPEED, 2)
            foreground = self._drift(int(rng.integers(_NUM_TEXTURES)), self.size, velocity, rng)
            centre = rng.uniform(0, self.size)
            radius = rng.uniform(0.1, 0.25) * min(self.size)
            norm_order = rng.choice([1, 2, np.inf])  # a diamond, a disc or a square
            for frame, texture, time in zip(frames, foreground, self._times, strict=True):
                offsets = np.indices(self.size) - (centre + time * velocity)[:, None, None]
                alpha = np.clip(radius - np.linalg.norm(offsets, norm_order, axis=0), 0, 1)
                frame.paste(texture, mask=Image.fromarray((255 * alpha).astype(np.uint8)))
        window = np.stack([np.asarray(frame) for frame in frames])
        return Window(torch.from_numpy(window).permute(0, 3, 1, 2), video, index // _NUM_TEXTURES)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_textures"}

    @property
    def _times(self) -> range:
        return range(0, self.cut.frames * self.cut.stride, self.cut.stride)

    @cached_property
    def _textures(self) -> list[Image.Image]:
        """The textures, tiled so that a window can start anywhere in the first tile and drift."""
        extent = max(self.size) + 2 * _MAX_DRIFT_SPEED * self._times[-1] + 2
        repeats = 1 + int(np.ceil(extent / _TILE_SIDE))
        tiles = (_dead_leaves(keyed_rng("textures", self.split, n)) for n in range(_NUM_TEXTURES))
        return [Image.fromarray(np.tile(tile, (repeats, repeats, 1))) for tile in tiles]

    def _drift(
        self, texture: int, size: tuple[int, int], velocity: np.ndarray, rng: np.random.Generator
    ) -> list[Image.Image]:
        """Render the frames of a texture that moves at a constant subpixel velocity."""
        start = rng.uniform(0, _TILE_SIDE, 2) + _MAX_DRIFT_SPEED * self._times[-1]
        corners = (start - time * velocity for time in self._times)
        boxes = ((x, y, x + size[1], y + size[0]) for y, x in corners)
        image = self._textures[texture]
        return [image.resize(size[::-1], Image.Resampling.BICUBIC, box) for box in boxes]
