"""Inkling's attention, which has a learned bias for each distance in place of a rotation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Cells, Footprint, Part, Slot
from ggufsmith.arch.parts.depth import Loop
from ggufsmith.arch.parts.window import PATTERN, WINDOW, window_size
from ggufsmith.arch.parts.wiring import Sum
from ggufsmith.arch.settings import Settings, invalid
from ggufsmith.formats.roles import Role

_TAPS = "shortconv.l_cache"


@dataclass(frozen=True)
class Convolved(Sum):
    """A sum to which a short convolution of itself is added."""

    role: Role
    taps: int = 0

    def keys(self, config: Config) -> Keys:
        return {**super().keys(config), _TAPS: config.count("conv_kernel_size")}

    def sized(self, s: Settings) -> Self:
        return replace(super().sized(s), taps=s.count(_TAPS, least=2))

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from super().slots(s)
        yield Slot(self.role, (s.hidden, self.taps), holds="floats")

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(state=(self.taps - 1) * s.hidden)


@dataclass(frozen=True)
class RelativeAttention(Part):
    """Attention with a learned bias for each distance, up to `extent`.

    Each head has a second, short query, whose products with a table are the biases. Queries and keys are
    clipped by their length, and each token has its own sinks. Keys and values are convolved. In a layer
    without a window, some of the convolution's taps depend on the token, and queries grow with the logarithm
    of the position. If `apart`, queries, keys and values have separate inputs.
    """

    loop: Loop | None = None

    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    reach: int = 0
    extent: int = 0
    relative_size: int = 0
    taps: int = 0
    clips: tuple[float, float] = (0, 0)  # of queries and keys, and of the second queries
    growth: tuple[int, float] = (1, 0)  # from which position, and by how much
    apart: bool = False

    def keys(self, config: Config) -> Keys:
        config.one_of("is_causal", True)
        sliding = [type != "hybrid" for type in config.layer_types("hybrid", "hybrid_sliding")]

        config.require_layers(not all(sliding), "full")

        def by_layer(key: str) -> list[int]:
            return [config.count(f"swa_{key}" if slides else key) for slides in sliding]

        return {
            "attention.head_count": by_layer("num_attention_heads"),
            "attention.head_count_kv": by_layer("num_key_value_heads"),
            **{f"attention.{x}_length": config.count("head_dim") for x in ("key", "value")},
            **{f"attention.{x}_length_swa": config.count("swa_head_dim") for x in ("key", "value")},
            "rope.dimension_count": 0,
            WINDOW: config.count("sliding_window_size"),
            PATTERN: sliding,
            "attention.relative_length": config.count("d_rel"),
            "attention.relative_extent": config.count("rel_extent"),
            "attention.qk_clip": config.real("qk_l2_clip_threshold"),
            "attention.relative_clip": config.real("rel_l2_clip_threshold"),
            "attention.log_scale_floor": config.count("log_scaling_n_floor"),
            "attention.log_scale_alpha": config.real_or_zero("log_scaling_alpha"),
        }

    def sized(self, s: Settings) -> Self:
        heads, kv_heads, size = (
            s.count(f"attention.{x}") for x in ("head_count", "head_count_kv", "key_length")
        )
        if heads % kv_heads:
            raise invalid(f"{heads} heads cannot share {kv_heads} key-value heads")
        s.refuse("attention.causal", unless=True)
        reach = window_size(s) if s.count(PATTERN, least=0) else 0
        loop = self.loop and self.loop.sized(s)
        return replace(
            self,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=s.count("attention.key_length_swa", size) if reach else size,
            reach=reach,
            extent=reach or s.count("attention.relative_extent"),
            relative_size=s.count("attention.relative_length"),
            taps=s.count(_TAPS, least=2),
            clips=(s.positive("attention.qk_clip"), s.positive("attention.relative_clip")),
            growth=(
                s.count("attention.log_scale_floor"),
                0 if reach else s.real("attention.log_scale_alpha"),
            ),
            apart=not reach or bool(loop and loop.start <= s.layer < loop.end),
        )

    def slots(self, s: Settings) -> Iterator[Slot]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        yield Slot(Role.ATTN_Q, (queries, s.hidden))
        yield Slot(Role.ATTN_REL, (self.heads * self.relative_size, s.hidden), same_input_as=Role.ATTN_Q)
        yield Slot(Role.ATTN_SINK_PROJ, (self.heads, s.hidden), same_input_as=Role.ATTN_Q)
        yield Slot(Role.ATTN_GATE, (queries, s.hidden), same_input_as=Role.ATTN_Q)
        for role in (Role.ATTN_K, Role.ATTN_V):
            yield Slot(
                role, (keys, s.hidden), remembered=True, same_input_as=None if self.apart else Role.ATTN_Q
            )
            yield Slot(Role(f"{role}_conv"), (keys, self.taps), holds="floats")
            if not self.reach:
                yield Slot(
                    Role(f"{role}_conv_proj"), (self.kv_heads * self.taps, s.hidden), same_input_as=role
                )
        yield Slot(Role.ATTN_Q_CLIP, (self.heads, self.head_dim), holds="floats")
        yield Slot(Role.ATTN_REL_CLIP, (self.heads, self.relative_size), holds="floats")
        yield Slot(Role.ATTN_REL_BIAS, (self.extent, self.relative_size), holds="floats")
        yield Slot(Role.ATTN_OUTPUT, (s.hidden, queries))

    @property
    def cells(self) -> Cells:
        return Cells(self.kv_heads, self.head_dim, self.head_dim, None)

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        cached = 2 * self.kv_heads * self.head_dim
        yield Footprint(
            cached, window=self.reach, state=(self.taps - 1) * cached, working=self.heads * self.extent
        )
