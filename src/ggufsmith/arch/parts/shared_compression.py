"""DeepSeek V4.1's attention, in which runs of layers share their compressed KV and their indexer's choice."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Footprint, Slot
from ggufsmith.arch.parts.compressed import CompressedAttention, block_of
from ggufsmith.arch.parts.indexer import Indexer
from ggufsmith.arch.settings import Settings, invalid
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.metadata import Kind, Value
from ggufsmith.formats.roles import Role

_KV_SOURCES = "attention.kv_source_layers"
_INDEX_SOURCES = "attention.indexer.source_layers"
_CANDIDATE = "attention.indexer.candidate_"
_INDEXER = Indexer(hadamard=False)


def _latest_source(s: Settings, key: str) -> int:
    """The last of the listed layers up to this one, or -1."""
    layers = s.metadata.read(s.name(key), list)
    if not all(type(layer) is int and 0 <= layer < s.layers for layer in layers):
        raise s.unsupported(key)
    return max((int(layer) for layer in layers if layer <= s.layer), default=-1)


@dataclass(frozen=True)
class Candidates:
    """The `count` best runs of `length` entries. One indexer `picks` them, and later ones look only there."""

    picks: bool
    count: int
    length: int


@dataclass(frozen=True)
class SharedCompression(CompressedAttention):
    """Attention over a window, and over chosen entries that each stand for a `block` of one or two tokens.

    A layer that `compresses` makes the entries and their keys for the indexer. A layer with an `indexer`
    chooses among them. Any other takes both from the last layer that did so.
    """

    block: int = 0
    compresses: bool = False
    key_size: int = 0  # of the indexers
    top_k: int = 0
    candidates: Candidates | None = None

    def keys(self, config: Config) -> Keys:
        sources = {_KV_SOURCES: "kv_source_layer_ids", _INDEX_SOURCES: "index_source_layer_ids"}
        keys = {**self._common_keys(config), **_INDEXER.keys(config)}
        for key, name in sources.items():
            if not config.numbers(name):
                raise config.unsupported(name, "llama.cpp needs at least one such layer.")
            keys[key] = config.numbers(name)
        if config.values.get("candidate_source_layer_id") not in (None, -1):
            source = config.count_or_zero("candidate_source_layer_id")
            keys[_CANDIDATE + "source_layer"] = Value(Kind.INT32, source)
            keys[_CANDIDATE + "top_k_blocks"] = config.count("candidate_topk_blocks")
            keys[_CANDIDATE + "block_size"] = config.count("candidate_block_size")
        return keys

    def sized(self, s: Settings) -> Self:
        block = block_of(s, 1, 2)
        kv_source = _latest_source(s, _KV_SOURCES)
        index_source = _latest_source(s, _INDEX_SOURCES)
        if block or s.layer in (kv_source, index_source):
            blocks = {block_of(s.at(layer), 1, 2) for layer in (kv_source, index_source)}
            if not block or not 0 <= kv_source <= index_source or blocks != {block}:
                raise invalid(f"layer {s.layer} has no sources of KV and of choices with its compress ratio")
        indexer = _INDEXER.sized(s)
        chooses = index_source == s.layer
        return replace(
            self._with_common_sizes(s, compresses=bool(block)),
            block=block,
            compresses=kv_source == s.layer,
            indexer=indexer if chooses else None,
            key_size=indexer.size,
            top_k=indexer.count,
            candidates=_candidates(s, block, indexer.count) if chooses else None,
        )

    def _compression_slots(self, s: Settings) -> Iterator[Slot]:
        if not self.compresses:
            return
        for name in ("kv", "gate")[: self.block]:
            yield Slot(Role(f"attn_compressor_{name}"), (self.size, s.hidden), same_input_as=Role.SHARED_KV)
        yield Slot(Role("attn_compressor_norm"), (self.size,))
        yield Slot(Role.INDEXER_K, (self.key_size, self.size))
        yield Slot(Role.INDEXER_K_NORM, (self.key_size,))

    @property
    def entry_width(self) -> int:
        """The values of an entry with its key."""
        return self.size + self.key_size if self.block else 0

    @property
    def extra_cached(self) -> int:
        pools = self.compresses and self.block > 1
        return self.size + self.entry_width + 2 * self.size * pools

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        indexed = cdiv(self.entry_width, self.block) if self.compresses else 0
        yield Footprint(self.size, window=self.window, indexed=indexed, working=3 * self.heads * self.size)


def _candidates(s: Settings, block: int, top_k: int) -> Candidates | None:
    """What limits the choice of this layer's indexer."""
    source = s.count(_CANDIDATE + "source_layer", -1, least=-1)
    if source < 0:
        return None
    if source >= s.layers or _latest_source(s.at(source), _INDEX_SOURCES) != source:
        raise invalid(f"layer {source} picks candidates, and has no indexer")
    if source > s.layer:
        return None
    if block != block_of(s.at(source), 1, 2):
        raise invalid(f"layer {s.layer} takes candidates from a layer with another compress ratio")
    candidates = Candidates(
        source == s.layer, s.count(_CANDIDATE + "top_k_blocks"), s.count(_CANDIDATE + "block_size")
    )
    # With fewer candidates than choices, the rest of a choice would depend on how ties are broken.
    if (candidates.count - 1) * candidates.length + 1 < top_k:
        raise s.unsupported(_CANDIDATE + "top_k_blocks")
    return candidates
