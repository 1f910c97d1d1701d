"""Runs a projector on the built-in images, for its error and for the range of its activations."""

import math
from collections.abc import Iterator

from torch import Tensor

from ggufsmith.arch.projectors.registry import vision_tower
from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import progress
from ggufsmith.data.built_in.drawings import built_in_images
from ggufsmith.data.images import pixels_of
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.loader import Hooks
from ggufsmith.runtime.layers.vision import VisionTower


def _built_in_pixels(projector: WeightSource, title: str) -> Iterator[Floats]:
    """Each built-in image's view of the whole, as the tower takes it."""
    tower = vision_tower(projector)
    settings = tower.check(projector)
    images = built_in_images()
    with progress(title, len(images)) as advance:
        for image in images:
            yield pixels_of(image, tower.sizing.views(settings, image.size)[-1], tower)
            advance(1)


def projector_error(copy: WeightSource, original: WeightSource, ops: Ops) -> float:
    """The root mean square by which a copy's embeddings differ from the original's, relative to those."""
    errors = 0.0
    squares = 0.0
    for pixels in _built_in_pixels(original, "Checking the projector"):
        found = VisionTower(copy, ops)(pixels).cpu().double()
        exact = VisionTower(original, ops)(pixels).cpu().double()
        errors += float((found - exact).square().sum())
        squares += float(exact.square().sum())
    return math.sqrt(errors / squares) if errors else 0.0


def input_ranges(projector: WeightSource, threads: int) -> dict[str, float]:
    """The largest magnitude among each matrix's inputs. The tower runs on the CPU, so that every machine
    chooses the same types."""
    amax: dict[str, float] = {}

    def observe(name: str, x: Tensor, route: object, y: object) -> None:
        amax[name] = max(amax.get(name, 0), float(x.abs().max()))

    tower = VisionTower(projector, CpuOps(threads, round_activations=False), Hooks(matmul=observe))
    for pixels in _built_in_pixels(projector, "Calibrating the projector"):
        tower(pixels)
    return amax
