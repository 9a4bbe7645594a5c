"""Stochastic Moving MNIST (Denton and Fergus, 2018), from real digits or from a font."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from common.messages import counted
from common.randomness import keyed_rng

_SPEED = 4  # pixels a frame, at most

RandInt = Callable[[int, int], Any]
"""Draws an integer from `low` up to, but without, `high`."""


@dataclass
class Digits:
    """A pool of uint8 pictures, (count, height, width), and where they came from."""

    origin: str
    images: np.ndarray


class Bounce(NamedTuple):
    """One digit of a clip: its index in the pool, and its top left (y, x) in each frame."""

    digit: int
    positions: list[tuple[int, int]]


def font_digits(count: int, split: str) -> Digits:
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
    return Digits("the built-in font", np.stack(images))


def bounce(randint: RandInt, pool: int, frames: int, room: tuple[int, int]) -> Bounce:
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
    return Bounce(digit, positions)


@dataclass
class MovingDigits:
    """Clips of bouncing digits, made on demand. An epoch has a clip for each digit of the pool."""

    pool: Digits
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
            path = bounce(randint, len(self), (self.frames - 1) * self.stride + 1, room)
            image = Image.fromarray(self.pool.images[path.digit])
            digit = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
            for frame, (y, x) in zip(clip, path.positions[:: self.stride], strict=True):
                frame[y : y + side, x : x + side] += digit
        return clip.clip(max=255).astype(np.uint8)
