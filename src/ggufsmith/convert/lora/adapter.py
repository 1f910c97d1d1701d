"""What an adapter changes, whichever trainer saved it. Names are as a family's rules spell them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError, listing
from ggufsmith.convert.stored import FLOATS, Array, CheckpointTensor
from ggufsmith.formats.source import Contents
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import instruction_set

CONFIG = "adapter_config.json"
WRONG_BASE = "Check that it was trained on this base, and give the right one with --base."

T = TypeVar("T")
Factors = tuple[Floats, Floats]


@dataclass(frozen=True)
class Update:
    """A low-rank update of one weight.

    `factors` gives [..., outputs, rank] and [..., rank, inputs], whose product is added to a weight. An
    embedding's outputs are its tokens. With DoRA, each output then gets the length that `magnitudes` gives
    it, or each input if `by_input`. `flipped` tells whether the two are for the transposed weight, from
    whether that is stored with its inputs first; it is asked only where shapes cannot tell.
    """

    name: str
    factors: Callable[[], Factors]
    magnitudes: CheckpointTensor | None = None
    by_input: bool = False
    flipped: Callable[[bool], bool] | None = None

    def fitted(self, shape: tuple[int, ...], *, inputs_first: bool) -> Factors:
        """The factors, oriented for a weight of [..., outputs, inputs]."""
        left, right = self.factors()
        found = *left.shape[:-1], right.shape[-1]
        fits = found == shape
        fits_transposed = (*found[:-2], found[-1], found[-2]) == shape
        if self.flipped and fits_transposed and (not fits or self.flipped(inputs_first)):
            return right.mT, left.mT
        if not fits:
            raise InputError(
                f"the adapter's {self.name} is for a weight of {list(found)}, but the base has {list(shape)}",
                WRONG_BASE,
            )
        return left, right


@dataclass
class Adapter:
    """All the changes that an adapter makes to its base.

    `saved` tensors replace the base's. So do `trained` tensors, but not in any tensor that is tied to them.
    `shifts` are added to biases, and `rows` replace the rows of some tokens. If `tied`, a tied head follows
    all changes of its embedding. `towers` has the changes outside a multimodal model's text model.
    """

    label: str
    base: str | None
    revision: str | None = None
    tied: bool = False
    updates: dict[str, Update] = field(default_factory=dict)
    saved: dict[str, CheckpointTensor] = field(default_factory=dict)
    trained: dict[str, CheckpointTensor] = field(default_factory=dict)
    shifts: dict[str, Callable[[], Floats]] = field(default_factory=dict)
    rows: dict[str, tuple[list[int], CheckpointTensor]] = field(default_factory=dict)
    contents: Contents = dict
    towers: "Adapter | None" = None

    @property
    def names(self) -> set[str]:
        return {*self.updates, *self.saved, *self.trained, *self.shifts, *self.rows}

    def renamed(self, names: Mapping[str, str]) -> "Adapter":
        def moved(table: dict[str, T]) -> dict[str, T]:
            return {names.get(name, name): value for name, value in table.items()}

        return replace(
            self,
            updates=moved(self.updates),
            saved=moved(self.saved),
            trained=moved(self.trained),
            rows=moved(self.rows),
        )

    def unmet(self, names: Mapping[str, object]) -> InputError:
        return InputError(
            f"{self.label} has tensors that meet no weight of its base: {listing(sorted(names))}", WRONG_BASE
        )


def part(label: str, tensors: dict[str, CheckpointTensor], name: str, *dimensions: int) -> CheckpointTensor:
    """Takes out a tensor, which must have one of those numbers of dimensions."""
    tensor = tensors.pop(name, None)
    if (
        tensor is None
        or tensor.dtype not in FLOATS
        or len(tensor.shape) not in dimensions
        or 0 in tensor.shape
    ):
        found = f"has {name} as {tensor.dtype} {list(tensor.shape)}" if tensor else f"lacks the tensor {name}"
        raise InputError(f"{label} {found}", "Save the adapter again, with its shards gathered.")
    return tensor


def add_product(x: Array, left: Array, right: Array) -> Floats:
    """Adds left @ right to x in place, with the same bits on every machine."""
    _core.Core(instruction_set(), 1).add_products(left.T, np.ascontiguousarray(right), 1, False, x)
    return x
