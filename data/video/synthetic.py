"""Stochastic Moving MNIST (Denton and Fergus, 2018), from real digits or from a font."""

import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from common.errors import UserError
from common.file_checks import check_file_type, read_error
from common.logging import counted
from common.safe_load import read_unpacked
from common.sampling import keyed_rng
from data.video.sources import Window, WindowSpec

_SPEED = 4  # pixels a frame, at most

RandInt = Callable[[int, int], Any]
"""Draws an integer from `low` up to, but without, `high`."""

_HEADER = struct.Struct(">4I")
_IMAGES_MAGIC = 2051

_TEXTURES = 12
_TILE = 256  # pixels a side of a drawn texture
_DRIFT_SPEED = 2.5  # pixels a frame, at most
_SHAPES = 2


@dataclass
class DigitPool:
    """A pool of uint8 pictures, (count, height, width), and where they came from."""

    origin: str
    images: np.ndarray


class Trajectory(NamedTuple):
    """One digit of a clip: its index in the pool, and its top left (y, x) in each frame."""

    digit: int
    positions: list[tuple[int, int]]


def font_digits(count: int, split: str) -> DigitPool:
    """28x28 digits in Pillow's own font, varied in size, weight and slant."""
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


def sample_trajectory(
    randint: RandInt, pool: int, frames: int, room: tuple[int, int]
) -> Trajectory:
    """Draw a digit and its path, with positions below `room`. A wall redraws the velocity."""

    def speed() -> int:
        return int(randint(-_SPEED, _SPEED + 1))

    digit, x, y = (int(randint(0, high)) for high in (pool, room[1], room[0]))
    vx, vy = speed(), speed()
    position, velocity = [y, x], [vy, vx]
    positions = []
    for _ in range(frames):
        for axis, limit in enumerate(room):
            if not 0 <= position[axis] < limit:
                low_wall = position[axis] < 0
                position[axis] = 0 if low_wall else limit - 1
                velocity[axis] = int(randint(1, _SPEED + 1) if low_wall else randint(-_SPEED, 0))
                velocity[1 - axis] = speed()
        positions.append((position[0], position[1]))
        position = [p + v for p, v in zip(position, velocity, strict=True)]
    return Trajectory(digit, positions)


@dataclass
class MovingDigits:
    """Clips of bouncing digits, made on demand. An epoch has a clip for each digit of the pool."""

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
        """What to call a clip in a table of scores."""
        return f"moving digits {index}"

    def sample(self, index: int, rng: np.random.Generator) -> Tensor:
        """A uint8 clip, (time, channels, height, width), that depends on `rng` alone."""
        clip = torch.from_numpy(self.draw(rng.integers))
        return clip[:, None].expand(-1, self.channels, -1, -1)

    def draw(self, randint: RandInt) -> np.ndarray:
        """A uint8 clip of shape (time, height, width). A digit spans half of the shorter side."""
        side = min(self.size) // 2
        room = (self.size[0] - side, self.size[1] - side)
        clip = np.zeros((self.frames, *self.size), np.uint16)
        for _ in range(self.digits):
            path = sample_trajectory(randint, len(self), (self.frames - 1) * self.stride + 1, room)
            image = Image.fromarray(self.pool.images[path.digit])
            digit = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
            for frame, (y, x) in zip(clip, path.positions[:: self.stride], strict=True):
                frame[y : y + side, x : x + side] += digit
        return clip.clip(max=255).astype(np.uint8)


def is_idx_images(path: Path) -> bool:
    """Whether a file is named as MNIST's image files are."""
    return re.search(r"idx3[-.]ubyte(\.gz)?$", path.name.lower()) is not None and path.is_file()


def read_idx_images(path: Path) -> np.ndarray:
    """uint8 images of shape (count, height, width)."""
    try:
        content = read_unpacked(path)  # browsers unpack these files and keep the suffix
        magic, count, height, width = _HEADER.unpack_from(content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise read_error(path, error, "MNIST images") from error
    if magic != _IMAGES_MAGIC:
        check_file_type(path)
        raise UserError(f"{path} is not an idx image file: it starts with {magic}, not 2051.")
    pixels = np.frombuffer(content, np.uint8, offset=_HEADER.size)
    if not pixels.size or pixels.size != count * height * width:
        raise UserError(
            f"{path} promises {count} images of {height}x{width} but holds {pixels.size} bytes "
            "of pixels. Download it again."
        )
    return pixels.reshape(count, height, width)


@dataclass
class MovingTextures:
    """Windows that are made on demand. A video is one of the textures, as the background."""

    split: str
    count: int
    cut: WindowSpec
    size: tuple[int, int]

    def __len__(self) -> int:
        return self.count

    def __str__(self) -> str:
        return f"{counted(len(self), 'window')} of built-in moving textures"

    def name(self, index: int) -> str:
        """What to call a window in a table of scores."""
        return f"moving textures {index}"

    def sample(self, index: int, rng: np.random.Generator) -> Window:
        """A window that depends on its arguments alone."""
        video = index % _TEXTURES
        frames = self._drift(video, self.size, rng.uniform(-_DRIFT_SPEED, _DRIFT_SPEED, 2), rng)
        for _ in range(_SHAPES):
            velocity = rng.uniform(-_DRIFT_SPEED, _DRIFT_SPEED, 2)
            filling = self._drift(int(rng.integers(_TEXTURES)), self.size, velocity, rng)
            centre, radius = rng.uniform(0, self.size), rng.uniform(0.1, 0.25) * min(self.size)
            order = rng.choice([1, 2, np.inf])  # a diamond, a disc or a square
            for frame, texture, time in zip(frames, filling, self._times, strict=True):
                offsets = np.indices(self.size) - (centre + time * velocity)[:, None, None]
                cover = np.clip(radius - np.linalg.norm(offsets, order, axis=0), 0, 1)
                frame.paste(texture, mask=Image.fromarray((255 * cover).astype(np.uint8)))
        window = np.stack([np.asarray(frame) for frame in frames])
        return Window(torch.from_numpy(window).permute(0, 3, 1, 2), video, index // _TEXTURES)

    @property
    def _times(self) -> range:
        return range(0, self.cut.frames * self.cut.stride, self.cut.stride)

    @cached_property
    def _textures(self) -> list[Image.Image]:
        """Repeated until a frame can start anywhere in the first tile and drift from there."""
        reach = max(self.size) + 2 * _DRIFT_SPEED * self._times[-1] + 2
        repeats = 1 + int(np.ceil(reach / _TILE))
        tiles = (_dead_leaves(keyed_rng("textures", self.split, n)) for n in range(_TEXTURES))
        return [Image.fromarray(np.tile(tile, (repeats, repeats, 1))) for tile in tiles]

    def _drift(
        self, texture: int, size: tuple[int, int], velocity: np.ndarray, rng: np.random.Generator
    ) -> list[Image.Image]:
        start = rng.uniform(0, _TILE, 2) + _DRIFT_SPEED * self._times[-1]
        corners = (start - time * velocity for time in self._times)
        boxes = ((x, y, x + size[1], y + size[0]) for y, x in corners)
        picture = self._textures[texture]
        return [picture.resize(size[::-1], Image.Resampling.BICUBIC, box) for box in boxes]


def _dead_leaves(rng: np.random.Generator) -> np.ndarray:
    """Overlapping shapes of every size, which have the edges and the spectrum of photographs."""
    side = 2 * _TILE  # drawn at twice the size, to smooth the edges
    canvas = Image.new("RGB", (side, side), "grey")
    draw = ImageDraw.Draw(canvas)
    for radius in np.sort(12 / rng.uniform(0.01, 1, 400) ** 0.6)[::-1]:
        x, y = rng.uniform(0, side, 2)
        colour = tuple((rng.uniform(0, 175) + rng.uniform(0, 80, 3)).astype(int).tolist())
        sides, turn = int(rng.choice([3, 4, 5, 32])), rng.uniform(0, 360)
        draw.regular_polygon((x, y, radius), sides, rotation=turn, fill=colour)
    return np.asarray(canvas.reduce(2))
