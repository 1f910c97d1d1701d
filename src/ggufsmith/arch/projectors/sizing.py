"""How an image is scaled and cut before it enters a tower, as the model's processor does."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.projectors.steps import TowerSettings
from ggufsmith.formats.original import Difference

Size = tuple[int, int]  # width and height

_LEAST = "image_min_pixels"
_MOST = "image_max_pixels"
_EDGE = "preproc_image_size"
_FILTER = "image_resize_algo"
_MOST_TILES = 256
_PILLOW_FILTERS = {"LANCZOS": 1, "BILINEAR": 2, "BICUBIC": 3}
_OWN_SIZE = Difference("size", "llama.cpp may scale an image to another size.", tolerated=True)


@dataclass(frozen=True)
class View:
    """What a tower sees at once: an image that is scaled to each of the `sizes` in turn, and then cut to a
    `box` of left, top, right and bottom. The `label` stands before its tokens. What the box has beyond the
    image is `fill`, on the scale of 0 to 255. A `filter` replaces the sizing's own."""

    sizes: tuple[Size, ...]
    box: tuple[int, int, int, int] | None = None
    label: str = ""
    fill: int = 0
    filter: str = ""

    @property
    def size(self) -> Size:
        return (self.box[2] - self.box[0], self.box[3] - self.box[1]) if self.box else self.sizes[-1]


@dataclass(frozen=True)
class Sizing:
    """Scaling to the one square that the tower knows. `filter` is Pillow's name.

    torchvision scales the `width_first`, where Pillow chooses the order. Each pass clips its pixels.
    """

    filter: str = "BICUBIC"
    width_first: bool = field(default=False, kw_only=True)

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
    """Scaling to a whole number of tokens between two counts. If it `fills`, there are as many as fit.

    The processor may choose among `filters`, the first of which is its default.
    """

    least_tokens: int = 1
    most_tokens: int = 4096  # llama.cpp's limit
    fills: bool = False
    filters: tuple[str, ...] = ()

    def _filter_keys(self, processor: Config) -> Keys:
        names = {_PILLOW_FILTERS[name]: name.lower() for name in self.filters}
        return {_FILTER: names[processor.one_of("resample", *names)]} if names else {}

    def _stated_filter(self, s: TowerSettings) -> str:
        if not self.filters:
            return ""
        name = s.metadata.read(s.name(_FILTER), str, self.filter).upper()
        if name not in self.filters:
            raise s.unsupported(_FILTER)
        return name

    def keys(self, processor: Config, config: Config) -> Keys:
        token = (config.count("patch_size") * config.count("merge")) ** 2
        if self.fills:
            return {_MOST: token * min(processor.count("max_soft_tokens", self.most_tokens), 4096)}
        least = processor.count("min_pixels", _stated(processor, "size", "shortest_edge", 56 * 56))
        most = processor.count("max_pixels", _stated(processor, "size", "longest_edge", 1280 * 28 * 28))
        return {_LEAST: least, _MOST: min(most, token * self.most_tokens), **self._filter_keys(processor)}

    def differences(self, processor: Config) -> Iterator[Difference]:
        yield _OWN_SIZE

    def _nearest(self, size: Size, unit: int) -> list[int]:
        """The number of tokens along each side of an image that keeps its size."""
        return [round(length / unit) for length in size]

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        unit = s.patch * s.merge
        least = s.count(_LEAST, self.least_tokens * unit**2)
        most = s.count(_MOST, self.most_tokens * unit**2)
        tokens = self._nearest(size, unit)
        if self.fills or math.prod(tokens) * unit**2 > most:
            tokens = [math.floor(length * math.sqrt(most / math.prod(size)) / unit) for length in size]
        elif math.prod(tokens) * unit**2 < least:
            tokens = [math.ceil(length * math.sqrt(least / math.prod(size)) / unit) for length in size]
        width, height = (unit * max(1, min(count, most // unit**2)) for count in tokens)
        return [View(((width, height),), filter=self._stated_filter(s))]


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
        return [View((size,), (0, 0, width, height), fill=-1)]


@dataclass(frozen=True)
class TilesIfLarge(WithinArea):
    """Scaling as in `WithinArea`. A large image is also cut into tiles, in the grid nearest to its shape, and
    the scaled image follows those as a thumbnail."""

    def keys(self, processor: Config, config: Config) -> Keys:
        unit = config.count("patch_size") * config.count("merge")
        tile = processor.count("tile_size", 512)
        if tile % unit:
            raise processor.invalid("tile_size", f"a multiple of a token's {unit} pixels")
        is_split = processor.values.get("do_image_splitting") is not False
        least_tiles = processor.count("min_tiles", 2) if is_split else 1
        most_tiles = processor.count("max_tiles", 10) if is_split else 1
        if not least_tiles <= most_tiles <= _MOST_TILES:
            raise processor.invalid("max_tiles", f"between min_tiles and {_MOST_TILES}")
        return {
            _LEAST: processor.count("min_image_tokens", self.least_tokens) * unit**2,
            _MOST: processor.count("max_image_tokens", self.most_tokens) * unit**2,
            "preproc_min_tiles": least_tiles,
            "preproc_max_tiles": most_tiles,
            "preproc_tile_size": tile,
            "preproc_max_pixels_tolerance": processor.real("max_pixels_tolerance", 2.0),
            "preproc_thumbnail": processor.values.get("use_thumbnail") is not False,
            **self._filter_keys(processor),
        }

    def differences(self, processor: Config) -> Iterator[Difference]:
        yield _OWN_SIZE
        if processor.values.get("use_thumbnail") is False:
            yield Difference(
                "use_thumbnail", "llama.cpp adds a thumbnail to an image's tiles.", tolerated=True
            )

    def _nearest(self, size: Size, unit: int) -> list[int]:
        return [max(1, count) for count in super()._nearest(size, unit)]

    def _tiles(self, s: TowerSettings, size: Size, tile: int) -> Size:
        """How many columns and rows of tiles an image is cut into."""
        unit = s.patch * s.merge
        rounded = [max(s.patch, round(length / unit) * unit) for length in size]
        most_pixels = s.count(_MOST, self.most_tokens * unit**2)
        if math.prod(rounded) <= most_pixels * s.real("preproc_max_pixels_tolerance", 2.0):
            return 1, 1
        counts = range(s.count("preproc_min_tiles", 2), s.count("preproc_max_tiles", 10) + 1)
        if not counts or counts[-1] > _MOST_TILES:
            raise s.unsupported("preproc_max_tiles")
        grids = [
            (count // rows, rows) for count in counts for rows in range(1, count + 1) if count % rows == 0
        ]
        misfits = [abs(size[0] / size[1] - columns / rows) for columns, rows in grids]
        least_misfit = min(misfits)
        nearest = [grid for grid, misfit in zip(grids, misfits, strict=True) if misfit == least_misfit]
        half_filled = [grid for grid in nearest if 2 * math.prod(size) > math.prod(grid) * tile**2]
        return half_filled[-1] if half_filled else nearest[0]

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        [whole] = super().views(s, size)
        tile = s.count("preproc_tile_size", 512, least=s.patch * s.merge)
        columns, rows = self._tiles(s, size, tile)
        if columns * rows == 1:
            return [whole]
        views = [
            View(
                ((columns * tile, rows * tile),),
                (x * tile, y * tile, (x + 1) * tile, (y + 1) * tile),
                f"<|img_row_{y + 1}_col_{x + 1}|>",
                filter=whole.filter,
            )
            for y in range(rows)
            for x in range(columns)
        ]
        if s.flag("preproc_thumbnail", True):
            views.append(replace(whole, label="<|img_thumbnail|>"))
        return views


@dataclass(frozen=True)
class NearestShape(WithinArea):
    """Scaling down to the most tokens, and rounding each side up or down to keep the aspect ratio best."""

    def keys(self, processor: Config, config: Config) -> Keys:
        token = (config.count("patch_size") * config.count("merge")) ** 2
        return {_MOST: token * min(processor.count("max_image_tokens", self.most_tokens), self.most_tokens)}

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        unit = s.patch * s.merge
        most = s.count(_MOST, self.most_tokens * unit**2, least=unit**2) // unit**2
        columns = size[0] / unit
        rows = size[1] / unit
        if rows * columns > most:
            ratio = columns / rows
            rows = (most / ratio) ** 0.5
            columns = rows * ratio
        # The order of this set breaks ties, as it does in transformers.
        grids = set(itertools.product(*((math.floor(side), math.ceil(side)) for side in (rows, columns))))
        fitting = [grid for grid in grids if 1 <= math.prod(grid) <= most]
        rounded = max(1, min(round(rows), most)), max(1, min(round(columns), most))
        best = min(fitting, key=lambda grid: abs(grid[0] / grid[1] - size[1] / size[0]), default=rounded)
        return [View(((best[1] * unit, best[0] * unit),))]


@dataclass(frozen=True)
class WithinPatches(WithinArea):
    """Scaling down to a number of patches and a longest edge, and then padding with black to whole tokens."""

    def keys(self, processor: Config, config: Config) -> Keys:
        patch = config.count("patch_size")
        limit = self.most_tokens * config.count("merge") ** 2
        patches = processor.count("in_patch_limit", processor.count("max_patches", limit))
        side = processor.count("patch_limit_on_one_side", _stated(processor, "size", "max_height", 512))
        return {_LEAST: patch**2, _MOST: min(patches, limit) * patch**2, _EDGE: side * patch}

    def views(self, s: TowerSettings, size: Size) -> list[View]:
        unit = s.patch * s.merge
        most = s.count(_MOST, self.most_tokens * unit**2) / s.patch**2
        patches = math.prod(max(1, length // s.patch) for length in size)
        scale = min(1, math.sqrt(most / patches), s.count(_EDGE, 512 * s.patch) / max(size))
        width, height = (max(1, int(length * scale)) for length in size)
        return [View(((width, height),), (0, 0, _rounded_up(width, unit), _rounded_up(height, unit)))]
