"""Sliding windows: which layers have one, and the RoPE that those layers use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.rope import Rope, rope_parameters
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.metadata import Plain

WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"
_LOCAL_SIZE = "rope.dimension_count_swa"

# From a config to whether each layer has its sliding window.
Sliding = Callable[[Config], list[bool]]


def all_slide(config: Config) -> list[bool]:
    return [True] * config.layers


def by_layer_types(otherwise: Callable[[Config, int], bool]) -> Sliding:
    def sliding(config: Config) -> list[bool]:
        if not config.has("layer_types"):
            return [otherwise(config, layer) for layer in range(config.layers)]
        return [
            type != "full_attention" for type in config.layer_types("sliding_attention", "full_attention")
        ]

    return sliding


def window_size(s: Settings, default: int | None = None, *, least: int = 1) -> int:
    """The size of the sliding window, capped at what the kernels take. No context reaches the cap."""
    return min(s.count(WINDOW, default, least=least), 1 << 30)


def _local_rope(config: Config) -> Config:
    return Config(
        config.label, Config(config.label, config.section("rope_parameters")).section("sliding_attention")
    )


def local_rope_base(config: Config, default: float) -> float:
    """The RoPE base of the layers with a sliding window."""
    local = _local_rope(config)
    local.one_of("rope_type", "default")
    return local.real("rope_theta", config.real("rope_local_base_freq", default))


@dataclass(frozen=True)
class Window:
    """A family's pattern of sliding-window layers.

    All layers slide but the last of each `period` or, if `full_first`, the first. A file may have an entry
    for each layer instead, and we write that form if the pattern is `listed`. `size` is the window of a file
    that states none. Unless the window is `optional`, llama.cpp needs a layer that slides.

    `rope` says what sliding layers take from the RoPE of the full layers: "all" of it, only the "base", or
    "none", having a base of their own. With "alone", only the sliding layers have RoPE. With `own_size`, the
    sliding layers rotate their own fraction of a head.
    """

    period: int
    rope: Literal["all", "base", "none", "alone"] = "all"
    size: int = 0
    optional: bool = False
    full_first: bool = False
    listed: bool = False
    own_size: bool = False

    def _period(self, config: Config) -> int:
        if self.full_first and config.has("layer_types"):
            types = config.layer_types("sliding_attention", "full_attention")
            if types[0] != "full_attention":
                raise config.unsupported("layer_types", "llama.cpp needs full attention in the first layer.")
            following = types[len(types) % [*types, types[0]].index(types[0], 1)]
            config = config.plus({"layer_types": [*types[1:], following]})
        return config.period("sliding_attention", config.count("sliding_window_pattern", self.period))

    def keys(self, config: Config) -> Keys:
        if not config.has("sliding_window") and self.rope != "alone" and not self.listed:
            return {}
        pattern: int | list[bool]
        if self.listed:
            pattern = [type == "sliding_attention" for type in config.values["layer_types"]]
            slides = any(pattern)
        else:
            pattern = self._period(config)
            slides = pattern > 1
        if not slides and self.optional:
            return {}
        config.require_layers(slides, "sliding")
        keys: dict[str, Plain] = {WINDOW: config.count("sliding_window"), PATTERN: pattern}
        if self.own_size:
            keys[_LOCAL_SIZE] = int(
                config.head_dim * _local_rope(config).real("partial_rotary_factor", 1.0) + 1e-6
            )
        if self.rope == "none":
            keys["rope.freq_base_swa"] = local_rope_base(config, 10000.0)
        elif local_rope_base(config, base := rope_parameters(config).real("rope_theta", 10000.0)) != base:
            raise config.unsupported(
                "rope_parameters", "llama.cpp has one rope_theta for all of these layers."
            )
        return keys

    def reach(self, s: Settings) -> int:
        """The window of this layer, or 0 if the layer attends to all tokens."""
        is_list = s.states(PATTERN) and isinstance(s.metadata[s.name(PATTERN)].data, list)
        if is_list:
            slides = s.count(PATTERN, least=0)
        else:
            period = s.count(PATTERN, self.period, least=0)
            slides = not period or (s.layer + (not self.full_first)) % period
        if slides and not self.optional and s.states(WINDOW) and not s.count_or_zero(WINDOW):
            raise s.unsupported(WINDOW)  # llama.cpp then hides every token
        return window_size(s, self.size, least=0) if slides else 0

    def rope_of(self, s: Settings, rope: Rope, head_dim: int) -> Rope | None:
        """The RoPE of this layer, given the `rope` that the file states for all layers."""
        if not self.reach(s):
            return None if self.rope == "alone" else rope
        if not self.own_size:
            s.refuse(_LOCAL_SIZE, unless=rope.size)
        elif (size := s.count(_LOCAL_SIZE, rope.size)) % 2 or size > head_dim:
            raise s.unsupported(_LOCAL_SIZE)
        base = s.real(
            "rope.freq_base_swa", 10000.0 if self.rope == "none" and not self.own_size else rope.base
        )
        if self.own_size:
            return rope.unscaled(base, size)
        if self.rope == "none":
            s.refuse("rope.scaling.attn_factor", unless=1)
        elif self.rope in ("base", "alone"):
            s.refuse("rope.freq_base_swa", unless=rope.base)
        if self.rope == "alone" and not rope.scalings and rope.scaling_factor != 1:
            raise s.unsupported("rope.scaling.factor")
        if self.rope in ("all", "alone") and s.real("rope.scaling.factor", 0.0) not in (
            0,
            rope.scaling_factor,
        ):
            raise s.unsupported("rope.scaling.type")
        return replace(rope, base=base) if self.rope in ("all", "alone") else rope.unscaled(base, rope.size)


@dataclass(frozen=True)
class SymmetricWindow(Window):
    """A window of which half lies on each side of a token."""

    def keys(self, config: Config) -> Keys:
        config.count("sliding_window")
        return super().keys(config)

    def reach(self, s: Settings) -> int:
        # Both keys must be valid.
        s.count(PATTERN, self.period)
        s.count(WINDOW, least=0)
        size = super().reach(s)
        return size and size // 2 + 1
