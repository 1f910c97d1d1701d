"""Indexers: small attentions whose scores choose the keys that the real attention attends to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Footprint, Part, Slot
from ggufsmith.arch.settings import Settings, invalid
from ggufsmith.formats.roles import Role

RATIOS = "attention.compress_ratios"
_SIZES = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
_TYPES = "attention.indexer.types"
_POOL = "attention.indexer.kpool"
_SHARING_FROM = 1 << 20  # the context of a file whose layers llama.cpp takes to share, if it does not say


@dataclass(frozen=True)
class Indexer(Part):
    """An indexer that keeps the `count` best keys. Its heads share one key of `size` values."""

    hadamard: bool = True  # llama.cpp rotates its queries and keys so, which leaves the scores as they are

    heads: int = 0
    size: int = 0
    count: int = 0

    def keys(self, config: Config) -> Keys:
        config.one_of("is_causal", True)
        if self.hadamard and config.count("index_head_dim") % 64:
            raise config.unsupported("index_head_dim", "llama.cpp needs a multiple of 64.")
        return {f"attention.indexer.{key}": config.count(name) for key, name in _SIZES.items()}

    def sized(self, s: Settings) -> Self:
        s.refuse("attention.causal", unless=True)
        heads, size, count = (s.count(f"attention.indexer.{key}") for key in _SIZES)
        if s.count("rope.dimension_count", least=0) > size:
            raise invalid(f"an indexer's head of {size} values is narrower than what is rotated")
        return replace(self, heads=heads, size=size, count=count)

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(indexed=self.size, working=self.heads * self.size)


def _latent_slots(indexer: Indexer, s: Settings) -> Iterator[Slot]:
    """The tensors of an indexer whose queries come from those of latent attention."""
    rank = s.count("attention.q_lora_rank")
    yield Slot(Role.INDEXER_Q_UP, (indexer.heads * indexer.size, rank), same_input_as=Role.LATENT_Q_UP)
    yield Slot(Role.INDEXER_K, (indexer.size, s.hidden))
    yield Slot(Role.INDEXER_WEIGHTS, (indexer.heads, s.hidden), same_input_as=Role.INDEXER_K)
    yield Slot(Role.INDEXER_K_NORM, (indexer.size,), "indexer_bias")


@dataclass(frozen=True)
class TokenIndexer(Indexer):
    """The indexer of latent attention. Unless a layer `chooses`, it reuses the last layer's choice."""

    may_share: bool = True  # otherwise each layer chooses
    neox: bool = False  # its RoPE, whatever the attention's is

    chooses: bool = True

    def keys(self, config: Config) -> Keys:
        if not self.may_share:
            return super().keys(config)
        chooses = [kind == "full" for kind in config.layer_types("full", "shared", key="indexer_types")]
        if not chooses[0]:
            raise config.unsupported("indexer_types", "The first layer must make a choice of its own.")
        return {**super().keys(config), _TYPES: chooses}

    def sized(self, s: Settings) -> Self:
        if not self.may_share:
            return super().sized(s)
        usual = s.context < _SHARING_FROM or s.layer < 2 or s.layer % 4 == 2
        chooses = s.layer >= s.layers or bool(s.count(_TYPES, int(usual), least=int(not s.layer)))
        return replace(super().sized(s), chooses=chooses)

    def slots(self, s: Settings) -> Iterator[Slot]:
        for slot in _latent_slots(self, s):
            yield slot if self.chooses else replace(slot, need="leftover")

    @property
    def extra_cached(self) -> int:
        return self.size * self.chooses


def _block_size(s: Settings, key: str, kept: int) -> int:
    """The tokens in a block, for an indexer that keeps `kept` tokens in whole blocks."""
    block = s.count(key, least=2)
    if kept % block:
        raise invalid(f"an indexer cannot keep {kept} tokens in blocks of {block}")
    return block


@dataclass(frozen=True)
class PooledIndexer(Indexer):
    """The indexer of latent attention without RoPE. It chooses whole runs of `block` tokens.

    A run's key is the mean of its tokens' keys, weighted in each channel by a softmax of their gates.
    """

    hadamard: bool = False
    block: int = 0

    def keys(self, config: Config) -> Keys:
        config.one_of("index_kpool_always_select_tail", True)
        config.layer_types("full", key="indexer_types")
        block = config.count("index_kpool")
        if block == 1 or config.count("index_topk") % block:
            raise config.unsupported("index_kpool", "It must exceed 1, and divide index_topk.")
        return {**super().keys(config), _POOL: block}

    def sized(self, s: Settings) -> Self:
        s.refuse(f"{_POOL}_select_tail", unless=True)
        if not s.count(_TYPES, 1, least=0):
            raise s.unsupported(_TYPES)
        part = super().sized(s)
        return replace(part, block=_block_size(s, _POOL, part.count))

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from _latent_slots(self, s)
        yield Slot(Role.INDEXER_COMPRESSOR_GATE, (self.size, s.hidden), same_input_as=Role.INDEXER_K)
        yield Slot(Role.INDEXER_COMPRESSOR_APE, (self.block, self.size), holds="floats")

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(indexed=3 * self.size, working=self.heads * self.size)

    @property
    def extra_cached(self) -> int:
        return 2 * self.size


@dataclass(frozen=True)
class BlockIndexer(Indexer):
    """An indexer that chooses whole runs of `block` tokens, by the means of their keys."""

    hadamard: bool = False
    block: int = 0

    def keys(self, config: Config) -> Keys:
        config.one_of("indexer_kv_heads", 1)
        block = config.count("indexer_compress_ratio")
        if block == 1 or config.count("index_topk") % block:
            raise config.unsupported("indexer_compress_ratio", "It must exceed 1, and divide indexer_budget.")
        return {**super().keys(config), RATIOS: [block * attends for attends in config.values["attending"]]}

    def sized(self, s: Settings) -> Self:
        part = super().sized(s)
        return replace(part, block=_block_size(s, RATIOS, part.count))

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.BLOCK_INDEXER_Q, (self.heads * self.size, s.hidden), same_input_as=Role.ATTN_Q)
        yield Slot(Role.BLOCK_INDEXER_K, (self.size, s.hidden), same_input_as=Role.ATTN_Q)
        yield from (Slot(role, (self.size,)) for role in (Role.INDEXER_Q_NORM, Role.INDEXER_K_NORM))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(indexed=2 * self.size, working=self.heads * self.size)

    @property
    def extra_cached(self) -> int:
        return self.size + 3
