"""A family's parts, with the sizes of one model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.base import Footprint, Part, Slot, norm_slot
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.wiring import Sublayer, Sum
from ggufsmith.arch.settings import Settings
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.formats.blocks import OPAQUE, BlockType
from ggufsmith.formats.gguf_reader import SHARDS_TOGETHER, SplitSource
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import WeightSource

BATCH = 512  # llama.cpp's default


P = TypeVar("P")


def _leaves(part: Part) -> Iterator[Part]:
    if isinstance(part, Sum):
        for inner in part.parts:
            yield from _leaves(inner)
    else:
        yield part


def _prediction_slots(s: Settings) -> Iterator[Slot]:
    yield Slot(Role.MTP_PROJECTION, (s.hidden, 2 * s.hidden))
    yield from (norm_slot(s, role) for role in (Role.MTP_TOKEN_NORM, Role.MTP_STATE_NORM))
    yield Slot(Role.MTP_HEAD_NORM, (s.hidden,), need="optional")
    for role in (Role.MTP_EMBEDDING, Role.MTP_HEAD):
        yield Slot(role, (s.vocabulary, s.hidden), need="optional")


@dataclass(frozen=True)
class Blueprint:
    """`blocks` are the steps of each layer, and then of each block for multi-token prediction, which is
    never run."""

    settings: Settings
    stream: Stream
    blocks: tuple[tuple[Sublayer, ...], ...]

    @cached_property
    def slots(self) -> dict[str, tuple[Slot, int]]:
        """Every weight by its name, with its layer."""
        found = {slot.role.tensor(): (slot, 0) for slot in self.stream.slots(self.settings)}
        for layer, steps in enumerate(self.blocks):
            s = self.settings.at(layer)
            slots = [*Sum(steps).slots(s), *(_prediction_slots(s) if layer >= s.layers else ())]
            found |= {slot.role.tensor(layer): (slot, layer) for slot in slots}
        return found

    def input_of(self, name: str) -> str:
        """The first of the matrices that are applied to the same input as this one."""
        slot, layer = self.slots[name]
        return slot.shares.tensor(layer) if slot.shares else name

    @cached_property
    def leaves(self) -> list[list[Part]]:
        """For each layer, the parts that join no others."""
        return [list(_leaves(Sum(steps))) for steps in self.blocks[: self.settings.layers]]

    def _all(self, kind: type[P]) -> list[P]:
        return [part for layer in self.leaves for part in layer if isinstance(part, kind)]

    @property
    def rope(self) -> Rope | None:
        """That of full attention, whose scaling may need tensors."""
        return next((part.rope for part in self._all(Attention) if part.rope and not part.reach), None)

    @cached_property
    def has_alibi(self) -> bool:
        return any(part.alibi for part in self._all(Attention))

    @cached_property
    def is_recurrent(self) -> bool:
        return any(footprint.state for layer in self._footprints() for footprint in layer)

    def check(self, source: WeightSource) -> None:
        """Refuses a model with an unused, missing or misshapen tensor."""
        wanted: dict[str, tuple[tuple[int, ...], bool]] = {}
        for name, (slot, layer) in self.slots.items():
            wanted[name] = slot.shape, slot.need == "always"
            if slot.bias:
                wanted[slot.role.tensor(layer, "bias")] = slot.bias_shape, slot.bias is True
        hint = "The file is damaged or was converted wrongly. Convert the model again."
        if shards := source.shards if isinstance(source, SplitSource) else {}:
            hint = f"A shard may be from another model. {SHARDS_TOGETHER}"
        if beyond := [name for name in source.tensors if (layer_of(name) or 0) >= len(self.blocks)]:
            raise InputError(
                f"{source.label} has a block count of {len(self.blocks)}, and yet {listing(beyond)}", hint
            )
        if unused := [name for name in source.tensors if name not in wanted]:
            raise UnsupportedError(f"{source.label} has tensors that ggufsmith cannot run: {listing(unused)}")
        for name, (shape, needed) in wanted.items():
            if (tensor := source.tensors.get(name)) is None:
                if needed:
                    raise InputError(f"{source.label} lacks the tensor {name}", hint)
            elif tensor.type in OPAQUE:
                raise InputError(
                    f"{name} in {source.label} is a table of {tensor.type}, and not of weights", hint
                )
            elif _trimmed(tensor.shape) != _trimmed(shape):
                place = shards.get(name, source.label)
                raise InputError(
                    f"{name} in {place} has the shape {list(tensor.shape)}, not {list(shape)}", hint
                )

    def _footprints(self) -> list[list[Footprint]]:
        return [[f for part in layer for f in part.footprints(self.settings)] for layer in self.leaves]

    def cache_bytes(self, type: BlockType, tokens: int, *, lean: bool = False) -> int:
        """What one sequence keeps: in our runtime or, if `lean`, in llama.cpp."""

        def values(f: Footprint) -> int:
            kept = min(tokens, f.window + BATCH) if f.window else tokens
            return kept * (f.cached - f.repeated) if lean else tokens * f.cached

        return sum(type.row_bytes(values(f)) + 4 * f.state for layer in self._footprints() for f in layer)

    @property
    def working_values(self) -> int:
        """About how many values a token needs at once, in the widest layer."""
        return 4 * self.settings.hidden + max(sum(f.working for f in layer) for layer in self._footprints())


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A file may keep or drop leading sizes of 1."""
    return _trimmed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
