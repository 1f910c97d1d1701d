"""DeepSeek V4's attention: a short window of tokens, and before it one compressed KV entry for each block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Footprint, Part, Slot
from ggufsmith.arch.parts.indexer import RATIOS, Indexer
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.window import WINDOW, window_size
from ggufsmith.arch.settings import Settings, invalid
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import WeightSource

# Tokens in a block.
FINE = 4
COARSE = 128
_GROUPS = "attention.output_group_count"
_BASE = "attention.compress_rope_freq_base"


def block_of(s: Settings, *allowed: int) -> int:
    """The tokens in each of a layer's compressed entries, or 0 if it has only its window."""
    ratios = s.metadata.read(s.name(RATIOS), list)  # which may list more layers than there are
    if len(ratios) < s.blocks or type(block := ratios[s.layer]) is not int or block not in (0, *allowed):
        raise s.unsupported(RATIOS)
    return block


@dataclass(frozen=True)
class Compressor:
    """The matrices that compress a block of tokens into one KV entry.

    Each value of the entry is a mean over the tokens, weighted by a softmax of their gates. A fine block's
    entry also takes in the block before it, through a second half of the values.
    """

    owner: Literal["attn", "indexer"]
    block: int
    size: int

    def role(self, name: str) -> Role:
        return Role(f"{self.owner}_compressor_{name}")

    @property
    def width(self) -> int:
        return self.size * (1 + (self.block == FINE))

    def slots(self, s: Settings) -> Iterator[Slot]:
        for name in ("kv", "gate"):
            yield Slot(self.role(name), (self.width, s.hidden), same_input_as=Role.SHARED_KV)
        yield Slot(self.role("ape"), (self.block, self.width))
        yield Slot(self.role("norm"), (self.size,))


@dataclass(frozen=True)
class CompressedAttention(Part):
    """Attention in which all heads share one vector, which is both key and value.

    An indexer chooses among fine blocks. The inverse of RoPE is applied to the results, and each of the
    `groups` of heads has a down projection of its own.
    """

    rope: Rope = Rope(neox=False, partial=True, scalings=("yarn",))  # noqa: RUF009

    heads: int = 0
    size: int = 0
    query_rank: int = 0
    window: int = 0
    groups: int = 0
    group_rank: int = 0
    compressors: tuple[Compressor, ...] = ()  # its own, and then the indexer's
    indexer: Indexer | None = None

    def keys(self, config: Config) -> Keys:
        config.require_layers(FINE in config.numbers("compress_ratios"), "sparse")
        return {**self._common_keys(config), **Indexer().keys(config)}

    def _common_keys(self, config: Config) -> Keys:
        return {
            "attention.head_count": config.heads,
            "attention.head_count_kv": config.one_of("num_key_value_heads", 1),
            **dict.fromkeys(("attention.key_length", "attention.value_length"), config.head_dim),
            "attention.q_lora_rank": config.count("q_lora_rank"),
            _GROUPS: config.count("o_groups"),
            "attention.output_lora_rank": config.count("o_lora_rank"),
            WINDOW: config.count("sliding_window"),
            RATIOS: config.numbers("compress_ratios"),
            _BASE: config.real("compress_rope_theta"),
            **self.rope.keys(config, config.head_dim),
        }

    def differences(self, config: Config) -> Iterator[Difference]:
        return self.rope.differences(config)

    def sized(self, s: Settings) -> Self:
        block = block_of(s, FINE, COARSE)
        part = self._with_common_sizes(s, compresses=bool(block))
        indexer = Indexer().sized(s)
        compressors = Compressor("attn", block, part.size), Compressor("indexer", block, indexer.size)
        return replace(
            part,
            compressors=compressors[: {0: 0, COARSE: 1, FINE: 2}[block]],
            indexer=indexer if block == FINE else None,
        )

    def _with_common_sizes(self, s: Settings, *, compresses: bool) -> Self:
        heads, size, groups = (
            s.count(f"attention.{x}") for x in ("head_count", "key_length", "output_group_count")
        )
        if heads % groups:
            raise invalid(f"{heads} heads cannot be {groups} groups")
        rope = self.rope.sized(s, size)
        s.refuse("rope.dimension_count_swa", unless=rope.size)
        rope = (
            replace(rope, base=s.real(_BASE), magnitude=1)
            if compresses
            else rope.unscaled(rope.base, rope.size)
        )
        return replace(
            self,
            rope=rope,
            heads=heads,
            size=size,
            query_rank=s.count("attention.q_lora_rank"),
            window=window_size(s),
            groups=groups,
            group_rank=s.count("attention.output_lora_rank"),
        )

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.SHARED_KV, (self.size, s.hidden), remembered=True)
        yield Slot(Role.LATENT_NORM, (self.size,))
        yield from self._compression_slots(s)
        yield Slot(Role.LATENT_Q_DOWN, (self.query_rank, s.hidden), same_input_as=Role.SHARED_KV)
        yield Slot(Role.LATENT_Q_NORM, (self.query_rank,))
        yield Slot(Role.LATENT_Q_UP, (self.heads * self.size, self.query_rank))
        if indexer := self.indexer:
            yield Slot(Role.INDEXER_WEIGHTS, (indexer.heads, s.hidden), same_input_as=Role.SHARED_KV)
            yield Slot(
                Role.INDEXER_Q_UP,
                (indexer.heads * indexer.size, self.query_rank),
                same_input_as=Role.LATENT_Q_UP,
            )
        yield Slot(Role.ATTN_SINKS, (self.heads,))
        yield Slot(
            Role.ATTN_OUTPUT_DOWN, (self.groups, self.group_rank, self.heads // self.groups * self.size)
        )
        yield Slot(Role.ATTN_OUTPUT_UP, (s.hidden, self.groups * self.group_rank))

    def _compression_slots(self, s: Settings) -> Iterator[Slot]:
        for compressor in self.compressors:
            yield from compressor.slots(s)

    @property
    def extra_cached(self) -> int:
        return self.size + sum(2 * compressor.width for compressor in self.compressors)

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        compressed_kv = sum(cdiv(each.size, each.block) for each in self.compressors)
        yield Footprint(
            self.size, window=self.window, indexed=compressed_kv, working=3 * self.heads * self.size
        )


def stacked_by_group(source: WeightSource) -> WeightSource:
    """The model with the groups' down projections as a stack, so that each is calibrated on its own inputs.

    Other converters write them as one matrix.
    """
    groups = source.metadata.find(f"{source.metadata.find('general.architecture', str)}.{_GROUPS}", int)
    stacks = {
        name: replace(x, shape=(groups, x.rows // groups, x.columns))
        for name, x in source.tensors.items()
        if groups and source.metadata.architecture in ("deepseek4", "deepseek41") and x.rows % groups == 0
        if name == Role.ATTN_OUTPUT_DOWN.tensor(layer_of(name))
    }
    return replace(source, tensors={**source.tensors, **stacks}) if stacks else source
