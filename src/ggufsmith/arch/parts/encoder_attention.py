"""Gemma 4's attention in an encoder."""

from dataclasses import dataclass, replace

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.window import WINDOW, Window
from ggufsmith.arch.settings import Settings, invalid

_SLIDING = Window(6, rope="none", listed=True)
_MAGNITUDE = "rope.scaling.attn_factor"
_LOCAL_KEYS = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"


@dataclass(frozen=True)
class GemmaEncoderAttention(Attention):
    """Bidirectional attention with normed values and unscaled scores.

    Sliding layers have heads of another size. A config states their window's radius, and a GGUF its width.
    """

    def keys(self, config: Config) -> Keys:
        keys = super().keys(config)
        if _MAGNITUDE in keys:
            raise config.unsupported("rope_parameters", "llama.cpp would scale the sliding layers' RoPE too.")
        return {
            **keys,
            **_SLIDING.keys(config),
            WINDOW: 2 * config.count("sliding_window"),
            **dict.fromkeys(_LOCAL_KEYS, config.count("local_head_dim")),
        }

    def sized(self, s: Settings) -> Attention:
        part = replace(super().sized(s), scale=1, value_norm=True)
        s.count(WINDOW)  # which llama.cpp requires
        width = _SLIDING.reach(s)
        if not width:
            return part
        assert part.rope
        sizes = {s.count(key, part.head_dim) for key in _LOCAL_KEYS}
        head_dim = min(sizes)
        if len(sizes) > 1 or head_dim % 2:
            raise invalid(f"{', '.join(_LOCAL_KEYS)} are not one even number")
        s.refuse(_MAGNITUDE, unless=1)
        rope = Rope().unscaled(s.real("rope.freq_base_swa", 10000.0), head_dim)
        return replace(part, head_dim=head_dim, rope=rope, reach=width // 2 + 1)
