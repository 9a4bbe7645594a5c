"""Built-in sharp video: a drifting texture, and textured shapes that move across it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image, ImageDraw

from common.messages import counted
from common.randomness import keyed_rng
from data.windows import Cut, Window

_TEXTURES = 12
_TILE = 256  # pixels a side of a drawn texture
_SPEED = 2.5  # pixels a frame, at most
_SHAPES = 2


@dataclass
class MovingTextures:
    """Windows that are made on demand. A video is one of the textures, as the background."""

    split: str
    count: int
    cut: Cut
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
        frames = self._drift(video, self.size, rng.uniform(-_SPEED, _SPEED, 2), rng)
        for _ in range(_SHAPES):
            velocity = rng.uniform(-_SPEED, _SPEED, 2)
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
        reach = max(self.size) + 2 * _SPEED * self._times[-1] + 2
        repeats = 1 + int(np.ceil(reach / _TILE))
        tiles = (_dead_leaves(keyed_rng("textures", self.split, n)) for n in range(_TEXTURES))
        return [Image.fromarray(np.tile(tile, (repeats, repeats, 1))) for tile in tiles]

    def _drift(
        self, texture: int, size: tuple[int, int], velocity: np.ndarray, rng: np.random.Generator
    ) -> list[Image.Image]:
        start = rng.uniform(0, _TILE, 2) + _SPEED * self._times[-1]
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
