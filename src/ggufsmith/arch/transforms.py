"""Rules for how a GGUF tensor is made from a checkpoint's. A rule for a weight serves its bias too."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import numpy as np

from ggufsmith.arch import views
from ggufsmith.arch.config import Config
from ggufsmith.arch.views import Order
from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.base.errors import InputError
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.blocks import F32, BlockType
from ggufsmith.formats.source import LazyTensor, constant_tensor

Shape = tuple[int, ...]

# From a config and the number of rows wanted, to the number that is stored and those to take.
Selection = Callable[[Config, int], tuple[int, Order]]


@dataclass(frozen=True)
class Request:
    """One wanted tensor, whose layer's names start with `prefix`.

    `take` gives a checkpoint's tensor, after checking its shape.
    """

    prefix: str
    suffix: str
    shape: Shape
    config: Config
    has: Callable[[str], bool]
    take: Callable[[str, Shape], LazyTensor]
    decode: Callable[[Bytes, BlockType], Floats]
    layer: int = 0

    def shaped(self, *shape: int) -> "Request":
        return replace(self, shape=shape)

    @property
    def is_flat(self) -> bool:
        """Whether the tensor has one value where a matrix would have a row."""
        return self.suffix == "bias" or len(self.shape) == 1


class Rule(Protocol):
    def first_name(self, request: Request) -> str:
        """A checkpoint tensor that this rule reads."""

    def build(self, request: Request) -> LazyTensor: ...


@dataclass(frozen=True)
class Source:
    """A module's tensor as it is.

    A `bare` tensor is a parameter, with no suffix. A tensor that is `outside` has no layer's prefix, and may
    have `<layer>` or `<previous>` for a layer's number.
    """

    module: str
    bare: bool = False
    outside: bool = False

    def first_name(self, request: Request) -> str:
        suffix = f".{request.suffix}"
        if self.bare:
            suffix = "_bias" if request.suffix == "bias" else ""
        module = self.module.replace("<layer>", str(request.layer)).replace(
            "<previous>", str(request.layer - 1)
        )
        return ("" if self.outside else request.prefix) + module + suffix

    def build(self, request: Request) -> LazyTensor:
        return request.take(self.first_name(request), request.shape)


def require_one_type(parts: Iterable[LazyTensor], name: str) -> None:
    if len({part.type for part in parts}) > 1:
        raise InputError(f"the tensors like {name} are of mixed types", "Save the model in one type.")


@dataclass(frozen=True)
class Stack(Source):
    """Tensors stored one by one, under a name with `{}` for their number."""

    def first_name(self, request: Request) -> str:
        return super().first_name(request).format(0)

    def build(self, request: Request) -> LazyTensor:
        pattern = super().first_name(request)
        parts = [
            request.take(pattern.format(index), shape) for index, shape in enumerate(self._shapes(request))
        ]
        require_one_type(parts, pattern)
        return views.join_rows(parts, request.shape)

    def _shapes(self, request: Request) -> list[Shape]:
        return [request.shape[1:]] * request.shape[0]


@dataclass(frozen=True)
class Shards(Stack):
    """One matrix, cut into as many runs of rows as the config's `key` says."""

    key: str = ""

    def _shapes(self, request: Request) -> list[Shape]:
        rows, columns = request.shape
        step = cdiv(rows, request.config.count(self.key))
        return [(min(step, rows - start), columns) for start in range(0, rows, step)]


@dataclass(frozen=True)
class Filled:
    """One value throughout, for a tensor that only llama.cpp has."""

    value: Callable[[Config], float]

    def first_name(self, request: Request) -> str:
        return ""

    def build(self, request: Request) -> LazyTensor:
        return constant_tensor(np.full(request.shape, self.value(request.config), np.float32))


class FirstOf:
    """Whichever of several layouts the checkpoint has."""

    def __init__(self, *rules: Rule) -> None:
        self._rules = rules

    def present(self, request: Request) -> Rule:
        return next((rule for rule in self._rules if request.has(rule.first_name(request))), self._rules[0])

    def first_name(self, request: Request) -> str:
        return self.present(request).first_name(request)

    def build(self, request: Request) -> LazyTensor:
        return self.present(request).build(request)


@dataclass(frozen=True)
class _Wrapping:
    rule: Rule

    def first_name(self, request: Request) -> str:
        return self.rule.first_name(request)


@dataclass(frozen=True)
class SelectRows(_Wrapping):
    """Some of the rows of each matrix, in some order."""

    select: Selection

    def build(self, request: Request) -> LazyTensor:
        if request.is_flat:
            return SelectColumns(self.rule, self.select).build(request)
        *stack, rows, columns = request.shape
        stored, order = self.select(request.config, rows)
        whole = self.rule.build(request.shaped(*stack, stored, columns))
        parts = [views.select_rows(whole, order, first) for first in range(0, whole.rows, stored)]
        return views.join_rows(parts, request.shape)


@dataclass(frozen=True)
class SelectColumns(_Wrapping):
    """Some of the columns of each matrix, in some order."""

    select: Selection

    def build(self, request: Request) -> LazyTensor:
        stored, order = self.select(request.config, request.shape[-1])
        return views.select_columns(self.rule.build(request.shaped(*request.shape[:-1], stored)), order)


@dataclass(frozen=True)
class Transposed(_Wrapping):
    def build(self, request: Request) -> LazyTensor:
        if request.is_flat:
            return self.rule.build(request)
        *stack, rows, columns = request.shape
        return views.transpose(self.rule.build(request.shaped(*stack, columns, rows)))


@dataclass(frozen=True)
class Reshaped(_Wrapping):
    """A tensor in another shape.

    `stored` gives the shape in the checkpoint, from the sizes that are wanted.
    """

    stored: Callable[..., Shape]

    def build(self, request: Request) -> LazyTensor:
        if request.suffix == "bias":
            return self.rule.build(request)
        return views.reshape(self.rule.build(request.shaped(*self.stored(*request.shape))), request.shape)


@dataclass(frozen=True)
class Mapped(_Wrapping):
    """A function of the rows' values, in float32."""

    function: Callable[[Floats], Floats]

    def build(self, request: Request) -> LazyTensor:
        tensor = self.rule.build(request)

        def read(start: int, stop: int) -> Bytes:
            return self.function(request.decode(tensor.read(start, stop), tensor.type)).view(np.uint8)

        return LazyTensor(tensor.shape, F32, read)


@dataclass(frozen=True)
class Scaled(_Wrapping):
    """A tensor times a constant that llama.cpp has no key for."""

    factor: Callable[[Config], float]

    def build(self, request: Request) -> LazyTensor:
        factor = np.float32(self.factor(request.config))
        return (self.rule if factor == 1 else Mapped(self.rule, lambda x: x * factor)).build(request)


@dataclass(frozen=True)
class ScaledRows(_Wrapping):
    """A matrix whose rows are each multiplied by a constant that llama.cpp has no key for."""

    factors: Callable[[Config], Floats]

    def build(self, request: Request) -> LazyTensor:
        tensor = self.rule.build(request)
        factors = self.factors(request.config)

        def read(start: int, stop: int) -> Bytes:
            rows = request.decode(tensor.read(start, stop), tensor.type)
            return (rows * factors[start:stop, None]).view(np.uint8)

        return LazyTensor(tensor.shape, F32, read)


@dataclass(frozen=True)
class Where(_Wrapping):
    """Another form of the rule, where the config has the flag."""

    flag: str
    then: Callable[[Rule], Rule]

    def build(self, request: Request) -> LazyTensor:
        return (self.then(self.rule) if request.config.flag(self.flag) else self.rule).build(request)


@dataclass(frozen=True)
class OverZeros(_Wrapping):
    """One row, and rows of zeros below it."""

    def build(self, request: Request) -> LazyTensor:
        first = self.rule.build(request.shaped(1, request.shape[1]))
        zeros = replace(first, read=lambda start, stop: np.zeros((1, first.row_bytes), np.uint8))
        return views.join_rows([first, *[zeros] * (request.shape[0] - 1)], request.shape)


@dataclass(frozen=True)
class EitherWay(_Wrapping):
    """A matrix that is transposed if only then its shape fits, as transformers loads it."""

    def build(self, request: Request) -> LazyTensor:
        try:
            return self.rule.build(request)
        except InputError:
            return Transposed(self.rule).build(request)


@dataclass(frozen=True)
class Rearranged(_Wrapping):
    """A function of a whole weight, in float32, whose shape in the checkpoint `stored` gives. The result is
    kept, so it should be small."""

    stored: Callable[..., Shape]
    function: Callable[[Floats], Floats]

    def build(self, request: Request) -> LazyTensor:
        if request.suffix == "bias":
            return self.rule.build(request)
        tensor = self.rule.build(request.shaped(*self.stored(*request.shape)))

        @cache
        def whole() -> LazyTensor:
            values = request.decode(tensor.read_all(), tensor.type).reshape(tensor.shape)
            return constant_tensor(self.function(values).reshape(request.shape))

        return LazyTensor(request.shape, F32, lambda start, stop: whole().read(start, stop))


@dataclass(frozen=True)
class Unpadded(_Wrapping):
    """The first rows, of as many as are `stored`."""

    stored: Callable[[Config, int], int]

    def build(self, request: Request) -> LazyTensor:
        rows, columns = request.shape
        whole = self.rule.build(request.shaped(max(rows, self.stored(request.config, rows)), columns))
        return LazyTensor(request.shape, whole.type, whole.read)


@dataclass(frozen=True)
class Product(_Wrapping):
    """The product of two tensors, value by value, in float32."""

    other: Rule

    def build(self, request: Request) -> LazyTensor:
        factors = self.rule.build(request), self.other.build(request)

        def read(start: int, stop: int) -> Bytes:
            first, second = (request.decode(x.read(start, stop), x.type) for x in factors)
            return (first * second).view(np.uint8)

        return LazyTensor(request.shape, F32, read)


@dataclass(frozen=True)
class SideBySide(_Wrapping):
    """Two matrices joined along their columns."""

    other: Rule

    def build(self, request: Request) -> LazyTensor:
        half = request.shaped(request.shape[0], request.shape[1] // 2)
        halves = self.rule.build(half), self.other.build(half)
        require_one_type(halves, self.first_name(request))
        return LazyTensor(
            request.shape, halves[0].type, lambda *rows: np.hstack([x.read(*rows) for x in halves])
        )
