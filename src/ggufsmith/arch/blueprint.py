"""A family's parts, with the sizes of one model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar

from ggufsmith.arch.hadamard import Hadamard
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.base import Cells, Footprint, Part, Slot
from ggufsmith.arch.parts.compressed import CompressedAttention
from ggufsmith.arch.parts.ngrams import HashedNgrams
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.wiring import Sublayer, Sum
from ggufsmith.arch.settings import Settings
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.formats.blocks import I32, OPAQUE, BlockType
from ggufsmith.formats.gguf_reader import SHARDS_TOGETHER, SplitSource
from ggufsmith.formats.mtp import holds_only_mtp, mtp_tensors
from ggufsmith.formats.roles import Role, is_idle, layer_of
from ggufsmith.formats.source import WeightSource

BATCH = 512  # llama.cpp's default


P = TypeVar("P")


def _within(part: Part) -> Iterator[Part]:
    yield part
    for inner in part.parts if isinstance(part, Sum) else ():
        yield from _within(inner)


@dataclass(frozen=True)
class Blueprint:
    """A model's structure: the sized parts at each depth, and the tensors that they need.

    `blocks` has the sublayers at each depth, and then those of each MTP layer. `order` has the layer that
    each block belongs to. A depth is a layer, except in a model that loops. `rotations` are for the tensors
    that a GGUF stores rotated.
    """

    settings: Settings
    stream: Stream
    blocks: tuple[tuple[Sublayer, ...], ...]
    order: tuple[Settings, ...]
    rotations: Mapping[str, Hadamard] = field(default_factory=dict)

    @cached_property
    def depth(self) -> int:
        return sum(s.layer < s.layers for s in self.order)

    @property
    def mtp_depths(self) -> range:
        """The indices in `blocks` of the MTP layers."""
        return range(self.depth, len(self.blocks))

    def recurs(self, depth: int) -> bool:
        """Whether the layer at a depth is run again later."""
        return any(later.layer == self.order[depth].layer for later in self.order[depth + 1 :])

    @cached_property
    def slots(self) -> dict[str, tuple[Slot, int]]:
        """Every weight by its name, with its layer."""
        found = {slot.role.tensor(): (slot, 0) for slot in self.stream.slots(self.settings)}
        for s, sublayers in zip(self.order, self.blocks, strict=True):
            found |= {slot.role.tensor(s.layer): (slot, s.layer) for slot in Sum(sublayers).slots(s)}
        return found

    def input_of(self, name: str) -> str:
        """The first of the matrices that are applied to the same input as the named matrix."""
        return self._first_with_input.get(name, name)

    @cached_property
    def _first_with_input(self) -> dict[str, str]:
        """The table behind `input_of`. A rotated matrix shares its input only with other rotated matrices."""
        firsts: dict[tuple[str, bool], str] = {}
        found = {}
        for name, (slot, layer) in self.slots.items():
            if slot.same_input_as:
                leader = slot.same_input_as.tensor(layer)
                firsts.setdefault((leader, leader in self.rotations), leader)
                found[name] = firsts.setdefault((leader, name in self.rotations), name)
        return found

    def is_hashed(self, name: str) -> bool:
        return name == Role.LAYER_EMBEDDING.tensor() and bool(self._all(HashedNgrams))

    @cached_property
    def parts(self) -> list[list[Part]]:
        """All parts at each depth, nested ones included."""
        return [list(_within(Sum(sublayers))) for sublayers in self.blocks[: self.depth]]

    def _all(self, kind: type[P]) -> list[P]:
        return [part for layer in self.parts for part in layer if isinstance(part, kind)]

    @property
    def cells(self) -> list[Cells]:
        return [part.cells for part in self._all(Part) if part.cells]

    @property
    def rope(self) -> Rope | None:
        """The RoPE that the file states, whose scaling may need tensors. Sliding layers may have another."""
        parts = self._all(Attention)
        unaltered = (
            part for part in parts if not part.reach or (part.window and part.window.rope == "alone")
        )
        return next((part.rope for part in unaltered if part.rope), None)

    @property
    def rotates(self) -> bool:
        return any(part.cells and part.cells.rope for part in self._all(Part)) or bool(
            self._all(CompressedAttention)
        )

    @cached_property
    def has_alibi(self) -> bool:
        return any(part.alibi for part in self._all(Attention))

    @cached_property
    def is_recurrent(self) -> bool:
        return any(footprint.state for layer in self._footprints() for footprint in layer)

    def check(self, source: WeightSource) -> None:
        """Refuses a model with an unused, missing or misshapen tensor. MTP layers that are not run are not
        checked, and a file that holds only MTP layers needs no others."""
        wanted: dict[str, Slot] = {}
        for name, (slot, layer) in self.slots.items():
            wanted[name] = slot
            if slot.bias:
                need: Literal["always", "optional"] = "always" if slot.bias is True else "optional"
                wanted[slot.role.tensor(layer, "bias")] = Slot(slot.role, slot.bias_shape, need=need)
        hint = "The file is damaged or was converted wrongly. Convert the model again."
        if shards := source.shards if isinstance(source, SplitSource) else {}:
            hint = f"A shard may be from another model. {SHARDS_TOGETHER}"
        if beyond := [name for name in source.tensors if (layer_of(name) or 0) >= self.settings.blocks]:
            raise InputError(
                f"{source.label} has a block count of {self.settings.blocks}, and yet {listing(beyond)}", hint
            )
        unchecked = set(filter(is_idle, source.tensors))
        if not self.mtp_depths:
            unchecked |= mtp_tensors(source)
        if unused := [name for name in source.tensors if name not in wanted and name not in unchecked]:
            raise UnsupportedError(f"{source.label} has tensors that ggufsmith cannot run: {listing(unused)}")
        first_needed = self.settings.layers if holds_only_mtp(source) else 0
        for name, slot in wanted.items():
            tensor = source.tensors.get(name)
            if tensor is None:
                if slot.need == "always" and (layer_of(name) or 0) >= first_needed:
                    raise InputError(f"{source.label} lacks the tensor {name}", hint)
            elif tensor.type != I32 if slot.holds == "integers" else tensor.type in OPAQUE:
                kind = I32 if slot.holds == "integers" else "weights"
                raise InputError(
                    f"{name} in {source.label} is a table of {tensor.type}, and not of {kind}", hint
                )
            elif not _fits(tensor.shape, slot):
                holder = shards.get(name, source.label)
                raise InputError(
                    f"{name} in {holder} has the shape {list(tensor.shape)}, not {list(slot.shape)}", hint
                )

    def _footprints(self) -> list[list[Footprint]]:
        return [[f for part in layer for f in part.footprints(self.settings)] for layer in self.parts]

    def cache_bytes(self, type: BlockType, tokens: int) -> int:
        """The size of one sequence's cache in our runtime."""
        return sum(self.cache_bytes_by_depth(type, tokens, lean=False, batch=BATCH))

    def cache_bytes_by_depth(self, type: BlockType, tokens: int, *, lean: bool, batch: int) -> list[int]:
        """The size of one sequence's cache at each depth: in our runtime or, if `lean`, in llama.cpp."""

        def values(f: Footprint) -> int:
            kept = min(tokens, f.window + batch) if f.window else tokens
            if lean:
                return kept * (f.cached - f.repeated) + tokens * f.indexed
            return tokens * f.cached

        sizes = []
        for parts, footprints in zip(self.parts, self._footprints(), strict=True):
            extra = 0 if lean else 4 * tokens * sum(part.extra_cached for part in parts)
            sizes.append(extra + sum(type.row_bytes(values(f)) + 4 * f.state for f in footprints))
        return sizes

    @property
    def working_values(self) -> int:
        """About how many values a token needs at once, in the widest layer."""
        return 4 * self.settings.hidden + max(sum(f.working for f in layer) for layer in self._footprints())


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape without leading sizes of 1, which a file may keep or drop."""
    return _trimmed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def _fits(shape: tuple[int, ...], slot: Slot) -> bool:
    rows = min(shape[0], slot.shape[0]) if slot.padded else shape[0]
    return _trimmed((rows, *shape[1:])) == _trimmed(slot.shape)
