"""A model's sizes and constants, as llama.cpp reads them from GGUF metadata."""

from dataclasses import dataclass

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.formats.metadata import Metadata


@dataclass(frozen=True)
class Settings:
    layers: int
    context: int
    vocabulary: int
    hidden: int
    feed_forward: int
    epsilon: float
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    rope_base: float
    rope_stretch: float
    experts: int
    experts_used: int
    embedding_scale: float
    residual_scale: float
    logit_divisor: float


def read_settings(metadata: Metadata, multipliers: bool) -> Settings:
    """`multipliers` says whether the family reads the scale keys; other families ignore them."""
    prefix = f"{metadata.architecture}."

    def invalid(what: str) -> InputError:
        return InputError(f"the model's settings are invalid: {what}", "Check its config or metadata.")

    def count(key: str, default: int | None = None) -> int:
        value = metadata.read(prefix + key, int, default)
        if value < 1:
            raise invalid(f"{prefix}{key} is {value}")
        return value

    def real(key: str, default: float | None = None) -> float:
        return metadata.read(prefix + key, float, default)

    def multiplier(key: str) -> float:
        return real(key, 0.0) if multipliers else 0.0

    hidden, heads = count("embedding_length"), count("attention.head_count")
    kv_heads = count("attention.head_count_kv", heads)
    head_size = count("attention.key_length", hidden // heads)
    experts = metadata.read(prefix + "expert_count", int, 0)
    experts_used = count("expert_used_count") if experts else 0
    if heads % kv_heads:
        raise invalid(f"{heads} heads cannot share {kv_heads} key-value heads")
    if head_size % 2:
        raise invalid(f"a head of {head_size} values cannot be rotated in pairs")
    if experts_used > experts:
        raise invalid(f"each token uses {experts_used} of {experts} experts")

    scaling = metadata.read(prefix + "rope.scaling.type", str, "linear")
    unsupported = [
        key
        for key in ("attention.value_length", "rope.dimension_count")
        if count(key, head_size) != head_size
    ]
    unsupported += ["rope.scaling.type"] * (scaling not in ("none", "linear"))
    unsupported += ["rope.scaling.attn_factor"] * (real("rope.scaling.attn_factor", 1.0) != 1)
    if multipliers and metadata.find(prefix + "rope.scaling.finetuned", bool) is False:
        unsupported.append("rope.scaling.finetuned")  # which in these families turns RoPE off
    if unsupported:
        key = prefix + unsupported[0]
        raise UnsupportedError(f"{key} = {metadata[key].data!r} is not supported")
    stretch = real("rope.scaling.factor", real("rope.scale_linear", 0.0))

    return Settings(
        layers=count("block_count"),
        context=count("context_length"),
        vocabulary=len(metadata.read("tokenizer.ggml.tokens", list, [])) or count("vocab_size"),
        hidden=hidden,
        feed_forward=count("feed_forward_length"),
        epsilon=real("attention.layer_norm_rms_epsilon"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=multiplier("attention.scale") or head_size**-0.5,
        rope_base=real("rope.freq_base", 10000.0),
        rope_stretch=stretch if stretch and scaling == "linear" else 1.0,
        experts=experts,
        experts_used=experts_used,
        embedding_scale=multiplier("embedding_scale") or 1.0,
        residual_scale=multiplier("residual_scale") or 1.0,
        logit_divisor=multiplier("logit_scale") or 1.0,
    )
