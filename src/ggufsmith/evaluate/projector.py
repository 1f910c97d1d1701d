"""How far a projector's embeddings are from the original's."""

import math

from ggufsmith.arch.projectors.registry import vision_tower
from ggufsmith.base.progress import progress
from ggufsmith.data.built_in.drawings import built_in_pictures
from ggufsmith.data.pictures import pixels_of
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.vision import VisionTower


def projector_error(copy: WeightSource, original: WeightSource, ops: Ops) -> float:
    """The relative root mean square, over each built-in picture's view of the whole."""
    tower, pictures, errors, squares = vision_tower(original), built_in_pictures(), 0.0, 0.0
    with progress("Checking projector", len(pictures)) as advance:
        for picture in pictures:
            pixels = pixels_of(picture, tower.sizing.views(tower.check(original), picture.size)[-1], tower)
            found, exact = (VisionTower(each, ops)(pixels).cpu().double() for each in (copy, original))
            errors, squares = (
                errors + float((found - exact).square().sum()),
                squares + float(exact.square().sum()),
            )
            advance(1)
    return math.sqrt(errors / squares) if errors else 0.0
