"""Grouped-query attention, with all that families add to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Cells, Footprint, Part, Slot
from ggufsmith.arch.parts.indexer import BlockIndexer
from ggufsmith.arch.parts.rope import Rope, rope_parameters
from ggufsmith.arch.parts.window import (
    PATTERN,
    WINDOW,
    Sliding,
    SymmetricWindow,
    Window,
    local_rope_base,
    window_size,
)
from ggufsmith.arch.settings import Settings, Wanted, invalid
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role

CHUNK = 8192  # of Llama 4
UNNORMED_EXPERTS = 128  # llama.cpp norms Llama 4's queries and keys unless it has this many experts
CAUSAL_WIDTHS = 1536, 2560  # of the Gemma 4 models that llama.cpp takes to read an image token by token


def causality(config: Config, *, by_distance: bool = False) -> Keys:
    """The key that marks attention as bidirectional.

    `by_distance` is whether the family has a window or ALiBi.
    """
    if not config.has("is_causal") or config.flag("is_causal"):
        return {}
    if by_distance:
        raise config.unsupported("is_causal", "llama.cpp treats the distance to later tokens in another way.")
    return {"attention.causal": False}


@dataclass(frozen=True)
class OutputGate:
    """A separate matrix that makes a gate for each value of attention's result, or one gate `per_head`.

    Where `per_head` is a config's flag, a GGUF tells by the matrix's height.
    """

    activation: Literal["sigmoid", "softplus"] = "sigmoid"
    per_head: Wanted = False


@dataclass(frozen=True)
class Attention(Part):
    """Grouped-query attention.

    Queries and keys may be normed: every "head" with the same weight, "each" with its own, or "all" as one
    row. `softcap` is the default for a file without that key, and None ignores the key.
    """

    rope: Rope | None = Rope()  # noqa: RUF009
    bias: Wanted = False
    output_bias: Wanted = False
    fused: bool = False  # queries, keys and values in one matrix
    any_head_dim: bool = False  # otherwise llama.cpp needs the heads to be as wide as the stream
    any_value_dim: bool = False  # otherwise a head has as many values as keys
    qk_norm: Wanted = False
    norm_span: Literal["head", "each", "all"] = "head"
    gated: bool = False  # each head's queries are followed by the gates of its results
    output_gate: OutputGate | None = None
    indexer: BlockIndexer | None = None
    sinks: bool = False
    causal: bool = True
    whole_images: bool = False  # an image's tokens all attend to each other
    window: Window | None = None
    ignored_window: Sliding | None = None  # the config may have one, which llama.cpp does not apply
    refused_window: bool = False  # a file may have one, which ggufsmith does not apply
    alibi: float = 0  # the last head's slope is 2 to the minus this
    softcap: float | None = None
    stated_scale: bool = False
    widely_scaled_at: int = 0  # with this many layers, scores are scaled by hidden / heads, not by head size

    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    value_dim: int = 0  # where that is not `head_dim`
    scale: float = 0
    output_scale: float = 1
    reach: int = 0
    clamp: float = 0
    temperature: float = 0
    temperature_steps: tuple[int, int] = (1, 0)  # every how many positions it rises, and how many sooner
    chunk: int = 0  # a token attends only to those in its own run of so many positions
    plain_qk_norm: bool = False  # without a weight
    value_norm: bool = False
    keys_as_values: bool = False
    gives: bool = False  # its keys and values go along with the stream, for later layers
    takes: int | None = None  # where they start in what goes along

    def keys(self, config: Config) -> Keys:
        heads = config.heads
        head_dim = config.head_dim
        if not self.any_head_dim and heads * head_dim != config.count("hidden_size"):
            raise config.unsupported("head_dim", "llama.cpp needs this family's heads to fill hidden_size.")
        windows = self._ignored_windows(config)
        keys: Keys = {
            "attention.head_count": config.counts("heads_by_layer", heads),
            "attention.head_count_kv": config.counts("num_key_value_heads", heads),
            "attention.key_length": head_dim,
            "attention.value_length": config.count("v_head_dim") if self.any_value_dim else head_dim,
            **(self.rope.keys(config, head_dim) if self.rope else {}),
            **(self.window.keys(config) if self.window else {}),
            **(self.indexer.keys(config) if self.indexer else {}),
            **({"context_length": max(windows)} if windows else {}),
            **causality(
                config,
                by_distance=bool(windows or self.alibi or (self.window and config.has("sliding_window"))),
            ),
        }
        if self.softcap is None:
            return keys
        return {**keys, "attn_logit_softcapping": config.real("attn_logit_softcapping")}

    def _ignored_windows(self, config: Config) -> list[int]:
        """Each layer's window, if any falls short of the context. Up to a window's end, the file is exact."""
        if not self.ignored_window:
            return []
        if config.values.get("use_sliding_window") is False:
            if config.has("layer_types"):
                config.layer_types("full_attention")
            return []
        window = config.count_or_zero("sliding_window")
        layers = self.ignored_window(config)
        is_felt = any(layers) and 0 < window < config.count("max_position_embeddings")
        return [window * slides for slides in layers] if is_felt else []

    def differences(self, config: Config) -> Iterator[Difference]:
        if windows := self._ignored_windows(config):
            text = (
                "llama.cpp ignores the sliding window, so the file states "
                f"a context of {max(windows)} tokens."
            )
            yield Difference("sliding_window", text, tolerated=True, settings={"windows": windows})
        if self.rope:
            yield from self.rope.differences(config)

    def sized(self, s: Settings) -> "Attention":
        heads = s.count("attention.head_count")
        kv_heads = s.count("attention.head_count_kv", heads)
        head_dim = s.count("attention.key_length", s.hidden // heads)
        if heads % kv_heads:
            raise invalid(f"{heads} heads cannot share {kv_heads} key-value heads")
        value_dim = s.count("attention.value_length", head_dim)
        if value_dim != head_dim and not self.any_value_dim:
            raise s.unsupported("attention.value_length")
        rope = self.rope and self.rope.sized(s, head_dim)
        reach = self.window.reach(s) if self.window else 0
        stated = s.real("attention.scale", 0.0) if self.stated_scale else 0
        causal = s.flag("attention.causal", self.causal)
        if (reach and causal == isinstance(self.window, SymmetricWindow)) or (causal and not self.causal):
            raise s.unsupported("attention.causal")
        if self.refused_window:
            s.refuse(WINDOW, unless=0)
        gate = self.output_gate
        return replace(
            self,
            causal=causal,
            indexer=self.indexer and self.indexer.sized(s),
            output_gate=gate and replace(gate, per_head=s.has(Role.ATTN_GATE, gate.per_head, rows=heads)),
            rope=self.window.rope_of(s, rope, head_dim) if self.window and rope else rope,
            fused=s.has(Role.ATTN_QKV) or (self.fused and not s.has(Role.ATTN_Q)),
            qk_norm=s.has(Role.ATTN_Q_NORM, self.qk_norm),
            softcap=None if self.softcap is None else s.real("attn_logit_softcapping", self.softcap),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=value_dim if self.any_value_dim else 0,
            scale=stated or (s.hidden // heads if s.layers == self.widely_scaled_at else head_dim) ** -0.5,
            reach=s.exact["windows"][s.layer] if "windows" in s.exact else reach,
        )

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def widths(self) -> list[int]:
        """The widths of the queries, the keys and the values."""
        return [
            self.heads * self.head_dim * (1 + self.gated),
            self.kv_heads * self.head_dim,
            self.kv_heads * self.value_size,
        ]

    def slots(self, s: Settings) -> Iterator[Slot]:
        def norm(role: Role, heads: int) -> Slot:
            shapes = {
                "head": (self.head_dim,),
                "each": (heads, self.head_dim),
                "all": (heads * self.head_dim,),
            }
            return Slot(role, shapes[self.norm_span], self.norm_span == "head" and s.norm_bias)

        if self.fused:
            yield Slot(Role.ATTN_QKV, (sum(self.widths), s.hidden), self.bias, remembered=True)
            roles = []
        else:
            yield Slot(Role.ATTN_Q, (self.widths[0], s.hidden), self.bias)
            roles = [Role.ATTN_K] if self.keys_as_values else [Role.ATTN_K, Role.ATTN_V]
        own = [
            Slot(role, (width, s.hidden), self.bias, remembered=True, same_input_as=Role.ATTN_Q)
            for role, width in zip(roles, self.widths[1:], strict=False)
        ]
        if self.qk_norm:
            yield norm(Role.ATTN_Q_NORM, self.heads)
            own.append(norm(Role.ATTN_K_NORM, self.kv_heads))
        yield from own if self.takes is None else map(self._unread, own)
        if self.output_gate:
            gates = self.heads * (1 if self.output_gate.per_head else self.head_dim)
            yield Slot(
                Role.ATTN_GATE, (gates, s.hidden), same_input_as=Role.ATTN_QKV if self.fused else Role.ATTN_Q
            )
        yield Slot(Role.ATTN_OUTPUT, (s.hidden, self.heads * self.value_size), self.output_bias)
        if self.indexer:
            yield from self.indexer.slots(s)
        if self.sinks:
            yield Slot(Role.ATTN_SINKS, (self.heads,))
        if self.rope:
            yield from (Slot(role, (self.rope.size // 2,)) for role in self.rope.tables)

    def _unread(self, slot: Slot) -> Slot:
        """The slot of a tensor that this layer does not read, since it takes another's keys and values."""
        return replace(slot, need="leftover")

    @property
    def cells(self) -> Cells:
        return Cells(self.kv_heads, self.head_dim, self.value_size, self.rope)

    @property
    def direct(self) -> bool:
        return self.output_scale == 1

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        cached = sum(self.widths[1:])
        yield Footprint(cached, repeated=0 if self.takes is None else cached, window=self.reach or self.chunk)
        if self.indexer:
            yield from self.indexer.footprints(s)

    @property
    def extra_cached(self) -> int:
        return self.indexer.extra_cached if self.indexer else 0


@dataclass(frozen=True)
class AlibiAttention(Attention):
    """Attention with ALiBi. The file states the slopes, and a bound on queries, keys and values."""

    def keys(self, config: Config) -> Keys:
        clamp = {"attention.clamp_kqv": config.real("clip_qkv")} if config.values.get("clip_qkv") else {}
        causality(config, by_distance=True)
        return {**super().keys(config), "attention.max_alibi_bias": config.real("alibi_bias_max"), **clamp}

    def differences(self, config: Config) -> Iterator[Difference]:
        bias = config.real("alibi_bias_max")
        if bias != 8:
            text = f"llama.cpp takes alibi_bias_max for {bias:g}, as MPT's code does, and transformers for 8."
            yield Difference("alibi_bias_max", text)

    def sized(self, s: Settings) -> Attention:
        alibi = s.real("attention.max_alibi_bias", 0.0)
        clamp = s.real("attention.clamp_kqv", 0.0)
        return replace(super().sized(s), alibi=alibi, clamp=clamp)


@dataclass(frozen=True)
class TemperedAttention(Attention):
    """Attention whose queries grow with the logarithm of how many original contexts have gone by."""

    def keys(self, config: Config) -> Keys:
        rope = rope_parameters(config)
        temperature = rope.real_or_zero("llama_4_scaling_beta")
        if not temperature:
            return super().keys(config)
        return {
            **super().keys(config),
            "rope.scaling.original_context_length": rope.count("original_max_position_embeddings"),
            "attention.temperature_scale": temperature,
        }

    def sized(self, s: Settings) -> Attention:
        part = super().sized(s)
        assert part.rope
        steps = part.rope.original_context, 0
        return replace(part, temperature=s.real("attention.temperature_scale", 0.0), temperature_steps=steps)


@dataclass(frozen=True)
class ScaledValueAttention(Attention):
    """MiMo's attention, whose values are narrower than its keys and are scaled. Sliding layers have sinks."""

    any_value_dim: bool = True

    def keys(self, config: Config) -> Keys:
        return {**super().keys(config), "attention.value_scale": config.real("attention_value_scale", 1.0)}

    def sized(self, s: Settings) -> Attention:
        part = super().sized(s)
        sinks = s.has(Role.ATTN_SINKS, "sliding_sinks" if part.reach else "")
        return replace(part, sinks=sinks, output_scale=s.real("attention.value_scale", 0.0) or 1)


@dataclass(frozen=True)
class ChunkedAttention(Attention):
    """Llama 4's attention, in which three layers of four have RoPE and stay within a chunk.

    The fourth layer attends to all tokens, with a temperature. No key states any of this.
    """

    def sized(self, s: Settings) -> Attention:
        if not s.count(WINDOW, CHUNK, least=0):
            raise s.unsupported(WINDOW)
        s.refuse(PATTERN, unless=4)
        s.refuse("rope.scaling.attn_factor", unless=1)  # which the norm after it would undo
        s.refuse("attention.causal", unless=True)
        part = super().sized(s)
        assert part.rope
        s.refuse("rope.freq_base_swa", unless=part.rope.base)
        if (s.layer + 1) % 4:
            return replace(part, chunk=CHUNK, plain_qk_norm=s.count("expert_count") != UNNORMED_EXPERTS)
        return replace(part, rope=None, temperature=0.1, temperature_steps=(CHUNK, 1))


@dataclass(frozen=True)
class SharingAttention(Attention):
    """Gemma 4's attention, whose last layers reuse the keys and values of two earlier layers.

    Those two are a sliding layer and then a full one. Sliding layers have heads of another size. Values are
    normed, and scores are not scaled.
    """

    def keys(self, config: Config) -> Keys:
        sliding = [
            type != "full_attention" for type in config.layer_types("sliding_attention", "full_attention")
        ]
        config.require_layers(any(sliding), "sliding")
        head_dim = config.count("local_head_dim")
        shared = config.count_or_zero("num_kv_shared_layers")
        if shared and sliding[:-shared][-2:] != [True, False]:
            raise config.unsupported(
                "num_kv_shared_layers",
                "llama.cpp needs a sliding layer, then a full one, before the shared ones.",
            )
        return {
            **super().keys(config),
            **causality(config, by_distance=True),
            WINDOW: config.count("sliding_window"),
            PATTERN: sliding,
            **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), head_dim),
            "rope.dimension_count_swa": head_dim,
            "rope.freq_base_swa": local_rope_base(config, 10000.0),
            "attention.shared_kv_layers": shared,
        }

    def _alone(self, s: Settings) -> Attention:
        whole_images, in_full_layers = s.exact.get("whole_images", (s.hidden not in CAUSAL_WIDTHS, False))
        part = replace(super().sized(s), scale=1, value_norm=True, whole_images=in_full_layers)
        if not s.count(PATTERN, least=0):
            return replace(part, keys_as_values=not s.has(Role.ATTN_V, "has_global_values"))
        head_dim = s.count("attention.key_length_swa")
        s.refuse("rope.dimension_count_swa", unless=head_dim)
        s.refuse("rope.scaling.attn_factor", unless=1)
        s.refuse("attention.causal", unless=True)
        rope = Rope().unscaled(s.real("rope.freq_base_swa", 10000.0), head_dim)
        return replace(part, head_dim=head_dim, rope=rope, reach=window_size(s), whole_images=whole_images)

    def sized(self, s: Settings) -> Attention:
        return sharing_kv(self._alone, s, s.layers - s.count_or_zero("attention.shared_kv_layers"))


def sharing_kv(alone: Callable[[Settings], Attention], s: Settings, first: int, start: int = 0) -> Attention:
    """A layer's attention, where the layers from the `first` on take the keys and values of the two before.

    `alone` sizes a layer as if it shared nothing. The keys and values are carried from the column `start` on.
    """
    part = alone(s)
    if first >= s.layers or s.layer < first - 2:
        return part
    givers = [alone(s.at(layer)) for layer in range(max(0, first - 2), first)]
    if [bool(giver.reach) for giver in givers] != [True, False]:
        raise s.unsupported("attention.shared_kv_layers")
    if s.layer < first:
        return replace(part, gives=True)
    if part.kv_heads != givers[not part.reach].kv_heads:
        raise invalid(f"layer {s.layer} has other key-value heads than the one whose keys it takes")
    return replace(part, takes=start if part.reach else start + 2 * givers[0].widths[1])
