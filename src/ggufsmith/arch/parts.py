"""The parts that families are made of. Each turns its share of a config into metadata keys, and
states the tensors that it needs."""

from collections.abc import Mapping
from dataclasses import dataclass

from ggufsmith.arch.config import Config
from ggufsmith.arch.rope import rope_keys
from ggufsmith.arch.settings import Settings
from ggufsmith.base.progress import log
from ggufsmith.formats.roles import Role

Keys = Mapping[str, int | float | str]


@dataclass(frozen=True)
class Slot:
    """A tensor's GGUF shape. If `bias` names a config flag, the tensor may have a bias."""

    shape: tuple[int, ...]
    bias: str | None = None
    optional: bool = False


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention with rotary positions. `ignored_window` marks a family whose config
    has a sliding window that llama.cpp does not apply."""

    ignored_window: bool = False

    def keys(self, config: Config) -> Keys:
        heads = config.count("num_attention_heads")
        size = config.count("head_dim", config.count("hidden_size") // heads)
        context = config.count("max_position_embeddings")
        if self.ignored_window and (window := config.count("sliding_window", context)) < context:
            log.warning(
                f"llama.cpp ignores this family's sliding window, so past {window} tokens "
                "the GGUF attends to more than the original does"
            )
        return {
            "attention.head_count": heads,
            "attention.head_count_kv": config.count("num_key_value_heads", heads),
            "attention.key_length": size,
            "attention.value_length": size,
            "rope.dimension_count": size,
            **rope_keys(config),
        }

    def slots(self, s: Settings) -> dict[Role, Slot]:
        queries, keys = s.heads * s.head_size, s.kv_heads * s.head_size
        return {
            Role.ATTN_NORM: Slot((s.hidden,)),
            Role.ATTN_Q: Slot((queries, s.hidden), "attention_bias"),
            Role.ATTN_K: Slot((keys, s.hidden), "attention_bias"),
            Role.ATTN_V: Slot((keys, s.hidden), "attention_bias"),
            Role.ATTN_OUTPUT: Slot((s.hidden, queries), "attention_bias"),
        }


@dataclass(frozen=True)
class Gated:
    """A SwiGLU feed-forward block."""

    def keys(self, config: Config) -> Keys:
        config.one_of("hidden_act", "silu", "swish")
        return {"feed_forward_length": config.count("intermediate_size")}

    def slots(self, s: Settings) -> dict[Role, Slot]:
        return {
            Role.FFN_NORM: Slot((s.hidden,)),
            Role.FFN_GATE: Slot((s.feed_forward, s.hidden), "mlp_bias"),
            Role.FFN_UP: Slot((s.feed_forward, s.hidden), "mlp_bias"),
            Role.FFN_DOWN: Slot((s.hidden, s.feed_forward), "mlp_bias"),
        }


@dataclass(frozen=True)
class Experts:
    """SwiGLU experts. A token's best few are mixed by the softmax of their router scores."""

    def keys(self, config: Config) -> Keys:
        return {
            **Gated().keys(config),
            "expert_count": config.count("num_local_experts"),
            "expert_used_count": config.count("num_experts_per_tok"),
        }

    def slots(self, s: Settings) -> dict[Role, Slot]:
        return {
            Role.FFN_NORM: Slot((s.hidden,)),
            Role.ROUTER: Slot((s.experts, s.hidden)),
            Role.EXPERT_GATE: Slot((s.experts, s.feed_forward, s.hidden)),
            Role.EXPERT_UP: Slot((s.experts, s.feed_forward, s.hidden)),
            Role.EXPERT_DOWN: Slot((s.experts, s.hidden, s.feed_forward)),
        }


@dataclass(frozen=True)
class Residual:
    """Each block reads an RMS norm of the stream and adds to it. With `multipliers`, constants scale
    the embeddings, the attention scores, each block's output and the logits."""

    multipliers: bool = False

    def keys(self, config: Config) -> Keys:
        keys: dict[str, int | float] = {
            "block_count": config.count("num_hidden_layers"),
            "context_length": config.count("max_position_embeddings"),
            "embedding_length": config.count("hidden_size"),
            "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps"),
        }
        if self.multipliers:
            keys["embedding_scale"] = config.real("embedding_multiplier", 1.0)
            keys["attention.scale"] = config.real("attention_multiplier", 1.0)
            keys["residual_scale"] = config.real("residual_multiplier", 1.0)
            keys["logit_scale"] = config.real("logits_scaling", 1.0)
        return keys

    def slots(self, s: Settings) -> dict[Role, Slot]:
        return {
            Role.EMBEDDING: Slot((s.vocabulary, s.hidden)),
            Role.OUTPUT_NORM: Slot((s.hidden,)),
            Role.OUTPUT: Slot((s.vocabulary, s.hidden), optional=True),
            Role.ROPE_DIVISORS: Slot((s.head_size // 2,), optional=True),
        }
