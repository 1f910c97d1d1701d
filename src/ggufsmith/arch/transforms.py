"""How a GGUF tensor is made from a checkpoint's. Every transform is lazy, and reads by rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.settings import Settings
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import Bytes
from ggufsmith.formats.source import Tensor


@dataclass(frozen=True)
class Request:
    """One wanted tensor. `take` gives a checkpoint's tensor, after checking its shape."""

    layer: int | None
    suffix: str
    shape: tuple[int, ...]
    settings: Settings
    has: Callable[[str], bool]
    take: Callable[[str, tuple[int, ...]], Tensor]


class Rule(Protocol):
    def first_name(self, request: Request) -> str:
        """A checkpoint tensor that this rule reads."""

    def build(self, request: Request) -> Tensor: ...


@dataclass(frozen=True)
class Source:
    """A module's tensor as it is. Stacked experts are sometimes a bare parameter, with no suffix."""

    module: str
    bare: bool = False

    def first_name(self, request: Request) -> str:
        prefix = "" if request.layer is None else f"model.layers.{request.layer}."
        return prefix + self.module + ("" if self.bare else f".{request.suffix}")

    def build(self, request: Request) -> Tensor:
        return request.take(self.first_name(request), request.shape)


@dataclass(frozen=True)
class Paired(Source):
    """Queries or keys. transformers rotates row j of a head with row j + size / 2, and llama.cpp
    rotates neighbours, so the two halves of each head are interleaved."""

    def build(self, request: Request) -> Tensor:
        order = (
            np.arange(request.shape[0]).reshape(-1, 2, request.settings.head_size // 2).swapaxes(1, 2).ravel()
        )
        tensor = super().build(request)
        if len(tensor.shape) > 1:
            return _select_rows(tensor, order, tensor.shape)

        def read(start: int, stop: int) -> Bytes:
            return tensor.read_all().reshape(len(order), -1)[order].reshape(1, -1)

        return Tensor(tensor.shape, tensor.type, read)


@dataclass(frozen=True)
class Stack(Source):
    """Experts stored one by one, under a name with `{expert}` in it."""

    def first_name(self, request: Request) -> str:
        return super().first_name(request).format(expert=0)

    def build(self, request: Request) -> Tensor:
        pattern = super().first_name(request)
        names = [pattern.format(expert=expert) for expert in range(request.shape[0])]
        parts = [request.take(name, request.shape[1:]) for name in names]
        if len({part.type for part in parts}) > 1:
            raise InputError(f"the experts {pattern} are of mixed types", "Save the model in one type.")
        return join_rows(parts, request.shape)


@dataclass(frozen=True)
class Half:
    """The first or second half of the rows of each of a stack of fused matrices."""

    source: Rule
    index: int

    def first_name(self, request: Request) -> str:
        return self.source.first_name(request)

    def build(self, request: Request) -> Tensor:
        experts, rows, columns = request.shape
        fused = request.take(self.first_name(request), (experts, 2 * rows, columns))
        starts = range(self.index * rows, fused.rows, 2 * rows)
        return join_rows([slice_rows(fused, start, rows) for start in starts], request.shape)


class FirstOf:
    """Whichever of several layouts the checkpoint has."""

    def __init__(self, *rules: Rule) -> None:
        self._rules = rules

    def _present(self, request: Request) -> Rule:
        return next((rule for rule in self._rules if request.has(rule.first_name(request))), self._rules[0])

    def first_name(self, request: Request) -> str:
        return self._present(request).first_name(request)

    def build(self, request: Request) -> Tensor:
        return self._present(request).build(request)


def _select_rows(tensor: Tensor, order: NDArray[np.int64], shape: tuple[int, ...]) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        wanted = order[start:stop]
        first = int(wanted.min())
        return tensor.read(first, int(wanted.max()) + 1)[wanted - first]

    return Tensor(shape, tensor.type, read)


def slice_rows(tensor: Tensor, first: int, count: int) -> Tensor:
    return Tensor(
        (count, tensor.columns), tensor.type, lambda start, stop: tensor.read(first + start, first + stop)
    )


def join_rows(parts: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    tops = np.cumsum([0] + [part.rows for part in parts]).tolist()

    def read(start: int, stop: int) -> Bytes:
        pieces = [
            part.read(max(start - top, 0), min(stop - top, part.rows))
            for part, top in zip(parts, tops, strict=False)
            if start < top + part.rows and top < stop
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Tensor(shape, parts[0].type, read)
