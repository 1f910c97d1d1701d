"""Window attention: a patch sees only its own square of the grid, except in some layers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.settings import invalid

if TYPE_CHECKING:
    from ggufsmith.arch.projectors.steps import TowerSettings

WINDOW_PERIOD = "n_wa_pattern"


@dataclass(frozen=True)
class Windows:
    """Qwen2.5-VL's windows of 112 pixels. A key states the period of the layers with full attention."""

    pixels = 112

    def keys(self, config: Config) -> Keys:
        config.one_of("window_size", self.pixels)
        full = {*config.numbers("fullatt_block_indexes")} & {*range(config.layers)}
        period = int(min(full, default=config.layers)) + 1
        if full != {*range(period - 1, config.layers, period)}:
            hint = "llama.cpp needs full attention at even intervals."
            raise config.unsupported("fullatt_block_indexes", hint)
        return {WINDOW_PERIOD: period}

    def side(self, s: "TowerSettings", layer: int) -> int:
        """The side of a layer's windows, in patches. It is 0 in a layer with full attention."""
        if (layer + 1) % s.count(WINDOW_PERIOD) == 0:
            return 0
        tokens = self.pixels // (s.patch * s.merge)
        if not tokens:
            raise invalid(f"a token of its tower is larger than a window of {self.pixels} pixels")
        return tokens * s.merge


def _is_full(layer: int, depth: int) -> bool:
    return layer % 4 == 3 or layer == depth - 1


@dataclass(frozen=True)
class TableWindows(Windows):
    """Windows as large as the position table. Every fourth layer and the last have full attention."""

    def keys(self, config: Config) -> Keys:
        if config.has("layer_types"):
            full = [
                type == "full_attention" for type in config.layer_types("window_attention", "full_attention")
            ]
            if full != [_is_full(layer, config.layers) for layer in range(config.layers)]:
                hint = "llama.cpp has full attention in every fourth layer and in the last."
                raise config.unsupported("layer_types", hint)
        return {}

    def side(self, s: "TowerSettings", layer: int) -> int:
        return 0 if _is_full(layer, s.depth) else s.side
