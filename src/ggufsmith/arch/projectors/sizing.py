"""How an image is scaled and cut before it enters a tower, as the model's processor does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.projectors.steps import TowerSettings
from ggufsmith.formats.original import Difference

Size = tuple[int, int]  # width and height

_LEAST = "image_min_pixels"
_MOST = "image_max_pixels"
_EDGE = "preproc_image_size"
_OWN_SIZE = Difference("size", "llama.cpp may scale an image to another size.", tolerated=True)


@dataclass(frozen=True)
class View:
    """What a tower sees at once: an image that is scaled to each of the `sizes` in turn, and then cut to a
    `box` of left, top, right and bottom. The `label` stands before its tokens. What the box has beyond the
    image is one step darker than black."""

    sizes: tuple[Size, ...]
    box: tuple[int, int, int, int] | None = None
    label: str = ""

    @property
    def size(self) -> Size:
        return (self.box[2] - self.box[0], self.box[3] - self.box[1]) if self.box else self.sizes[-1]


@dataclass(frozen=True)
class Sizing:
    """Scaling to the one square that the tower knows. `filter` is Pillow's name."""

    filter: str = "BICUBIC"

    def keys(self, processor: Config, config: Config) -> Keys:
        return {}

    def differences(self, processor: Config) -> Iterator[Difference]:
        yield Difference(
            "size", "llama.cpp pads an oblong image, where the original stretches it.", tolerated=True
        )
        if processor.flag("do_pan_and_scan"):
            yield _OWN_SIZE

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        side = s.count("image_size")
        return [View(((side, side),))]


def _stated(processor: Config, key: str, entry: str, default: int) -> int:
    return Config(processor.label, processor.section(key)).count(entry, default)


def _rounded_up(length: int, unit: int) -> int:
    return max(1, math.ceil(length / unit)) * unit


@dataclass(frozen=True)
class Tiles(Sizing):
    """Scaling to a longest edge, and then to whole tiles.

    Each tile is a view, and a last view shows the whole.
    """

    def keys(self, processor: Config, config: Config) -> Keys:
        side = config.count("image_size")
        if _stated(processor, "max_image_size", "longest_edge", 364) != side:
            raise processor.invalid("max_image_size", f"the tower's image_size of {side}")
        is_split = processor.values.get("do_image_splitting") is not False
        return {_EDGE: _stated(processor, "size", "longest_edge", 4 * 364) if is_split else side}

    def differences(self, processor: Config) -> Iterator[Difference]:
        if False in (processor.values.get("do_image_splitting"), processor.values.get("do_resize")):
            yield _OWN_SIZE

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        side = s.count("image_size")
        edge = s.count(_EDGE)
        order = 1 if size[0] >= size[1] else -1
        short = _rounded_up(edge * min(size) // max(size), 2)
        long = _rounded_up(edge, side)
        fitted = (edge, short)
        tiled = (long, _rounded_up(long * short // edge, side))
        sizes = tuple(each if order == 1 else (each[1], each[0]) for each in (fitted, tiled))
        columns, rows = (length // side for length in sizes[-1])
        tiles = [
            View(
                sizes,
                (x * side, y * side, (x + 1) * side, (y + 1) * side),
                ("\n" if y and not x else "") + f"<fake_token_around_image><row_{y + 1}_col_{x + 1}>",
            )
            for y in range(rows)
            for x in range(columns)
            if rows * columns > 1
        ]
        label = ("\n\n" if tiles else "") + "<fake_token_around_image><global-img>"
        return [*tiles, View((*sizes, (side, side)), label=label)]


@dataclass(frozen=True)
class WithinEdge(Sizing):
    """Down to a longest edge, and up to whole tokens."""

    def keys(self, processor: Config, config: Config) -> Keys:
        return {_EDGE: _stated(processor, "size", "longest_edge", config.count("image_size"))}

    def differences(self, processor: Config) -> Iterator[Difference]:
        yield _OWN_SIZE

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        ratio = max(1, max(size) / s.count(_EDGE, s.count("image_size")))
        width, height = (_rounded_up(int(length / ratio), s.patch * s.merge) for length in size)
        return [View(((width, height),))]


@dataclass(frozen=True)
class WithinArea(Sizing):
    """Scaling to a whole number of tokens between two counts. If it `fills`, there are as many as fit."""

    least_tokens: int = 1
    most_tokens: int = 4096  # llama.cpp's limit
    fills: bool = False

    def keys(self, processor: Config, config: Config) -> Keys:
        token = (config.count("patch_size") * config.count("merge")) ** 2
        if self.fills:
            return {_MOST: token * min(processor.count("max_soft_tokens", self.most_tokens), 4096)}
        least = processor.count("min_pixels", _stated(processor, "size", "shortest_edge", 56 * 56))
        most = processor.count("max_pixels", _stated(processor, "size", "longest_edge", 1280 * 28 * 28))
        return {_LEAST: least, _MOST: min(most, token * self.most_tokens)}

    def differences(self, processor: Config) -> Iterator[Difference]:
        yield _OWN_SIZE

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        unit = s.patch * s.merge
        least = s.count(_LEAST, self.least_tokens * unit**2)
        most = s.count(_MOST, self.most_tokens * unit**2)
        tokens = [round(length / unit) for length in size]
        if self.fills or math.prod(tokens) * unit**2 > most:
            tokens = [math.floor(length * math.sqrt(most / math.prod(size)) / unit) for length in size]
        elif math.prod(tokens) * unit**2 < least:
            tokens = [math.ceil(length * math.sqrt(least / math.prod(size)) / unit) for length in size]
        width, height = (unit * max(1, min(count, most // unit**2)) for count in tokens)
        return [View(((width, height),))]


@dataclass(frozen=True)
class Padded(WithinArea):
    """Padding to whole tokens. The image is scaled only if there would be too many."""

    def keys(self, processor: Config, config: Config) -> Keys:
        unit = config.count("patch_size") * config.count("merge")
        if {_stated(processor, "size", side, 40) for side in ("height", "width")} != {unit}:
            raise processor.invalid("size", f"a token's {unit} pixels")
        return {}

    def differences(self, processor: Config) -> Iterator[Difference]:
        yield Difference(
            "size", f"llama.cpp shrinks an image of over {self.most_tokens} tokens.", tolerated=True
        )

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        unit = s.patch * s.merge
        width, height = (_rounded_up(length, unit) for length in size)
        if width * height > self.most_tokens * unit**2:
            return super().views(s, size)
        return [View((size,), (0, 0, width, height))]
