"""Images that are drawn when they are asked for. Each depends only on the secret and its number."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from certmark.data.images import Images, Indices, Shape, to_levels
from certmark.randomness import derive_seed


@dataclass(frozen=True)
class Procedural:
    """Overlapping shapes and strokes. Unlike fine textures, they are still there under noise."""

    count: int
    image_shape: Shape
    secret: bytes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.image_shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels = np.empty((len(rows), *self.image_shape), np.uint8)
        for place, row in enumerate(rows):
            pixels[place] = self._draw(np.random.default_rng(derive_seed(self.secret, int(row))))
        return pixels

    def _draw(self, random: np.random.Generator) -> NDArray[np.uint8]:
        channels, height, width = self.image_shape
        size = np.array([2 * width, 2 * height])  # drawn large and shrunk, for soft edges

        def colour() -> tuple[int, ...]:
            grey = random.uniform(-0.2, 1.2) + random.normal(0, 0.15 * (channels > 1), 3)
            return tuple((255 * grey.clip(0, 1)).astype(int).tolist())

        canvas = Image.new("RGB", (2 * width, 2 * height), colour() if random.random() < 0.5 else 0)
        pen = ImageDraw.Draw(canvas)
        for _ in range(random.integers(1, 9)):
            spread = random.uniform(0.08, 0.3) * size
            points = random.normal(
                random.normal(0.5, 0.13, 2) * size, spread, (random.integers(2, 7), 2)
            )
            box = [*points.min(0).tolist(), *points.max(0).tolist()]
            stroke = max(1, round(random.uniform(0.03, 0.14) * size.min()))
            match random.integers(5):
                case 0:
                    pen.ellipse(box, colour())
                case 1:
                    pen.rectangle(box, colour())
                case 2:
                    pen.polygon(points.ravel().tolist(), colour())
                case 3:
                    pen.line(points[:4].ravel().tolist(), colour(), stroke, joint="curve")
                case _:
                    start = random.uniform(0, 360)
                    pen.arc(box, start, start + random.uniform(120, 360), colour(), stroke)
        blurred = canvas.filter(
            ImageFilter.GaussianBlur(random.uniform(0, 0.04) * min(width, height))
        )
        planes = np.asarray(blurred.reduce(2)).transpose(2, 0, 1)
        return planes[np.arange(channels) % 3]


@dataclass(frozen=True)
class WithVariants:
    """Real images, followed by shifted, mirrored and blended versions of them."""

    real: Images
    count: int
    secret: bytes
    held_out: int = 0
    """No variant is made from the first so many images."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.real.shape

    def __getitem__(self, rows: Indices) -> NDArray[np.uint8]:
        pixels = np.empty((len(rows), *self.real.shape), np.uint8)
        is_real = rows < len(self.real)
        pixels[is_real] = to_levels(self.real.batch(rows[is_real]))
        for place in np.flatnonzero(~is_real):
            pixels[place] = self._vary(int(rows[place]))
        return pixels

    def _vary(self, row: int) -> NDArray[np.uint8]:
        random = np.random.default_rng(derive_seed(self.secret, row))
        count = len(self.real) - self.held_out
        pair = self.held_out + np.array([row % count, random.integers(count)])
        image, other = self.real.batch(pair)
        if random.random() < 0.5:
            image = image[:, :, ::-1]
        for axis in (1, 2):
            length = image.shape[axis]
            shift = random.integers(-(length // 10), length // 10 + 1)
            image = image.take(np.arange(length) + shift, axis, mode="clip")
        blend = np.float32(random.uniform(0, 0.5))
        return to_levels((1 - blend) * image + blend * other)
