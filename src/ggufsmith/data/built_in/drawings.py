"""Generated images, with edges, gradients, writing and noise."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


def drawing(size: tuple[int, int], seed: int) -> "Image":
    from PIL import Image, ImageDraw

    random = np.random.default_rng(seed)
    corners = Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8))
    image = corners.resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for number in range(12):
        box = np.sort(random.integers(size, size=(2, 2)), 0).ravel().tolist()
        colour = tuple(random.integers(256, size=3).tolist())
        (draw.ellipse, draw.rectangle, draw.line)[number % 3](box, fill=colour)
        draw.text((box[0], box[1]), f"Figure {random.integers(1000)}", "black")
    grain = random.normal(0, 4, (*size[::-1], 3))
    return Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8))


def built_in_images() -> list["Image"]:
    """A square one and an oblong one."""
    return [drawing((384, 384), 0), drawing((480, 288), 1)]
