"""A model's weights as lazy tensors in GGUF layout, wherever they are stored."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import InputFile
from ggufsmith.formats.blocks import F32, BlockType
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import Original

TILE = 1 << 20  # weights

Contents = Callable[[], Mapping[str, str]]


@dataclass(frozen=True)
class Layout:
    """A shape in numpy's order, and a type. Rows run on through all leading dimensions."""

    shape: tuple[int, ...]
    type: BlockType

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def matrices(self) -> int:
        """The number of experts, or 1."""
        return math.prod(self.shape[:-2])

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.columns)

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes

    def tiles(self, weights: int = TILE) -> Iterator[tuple[int, int]]:
        """Row ranges of about that many weights, each within one matrix."""
        height = self.rows // self.matrices
        step = max(1, weights // self.columns // 32) * 32
        for top in range(0, self.rows, height):
            for start in range(top, top + height, step):
                yield start, min(start + step, top + height)


@dataclass(frozen=True)
class LazyTensor(Layout):
    """A tensor whose rows are read on demand.

    `read(start, stop)` gives those rows as [rows, row_bytes], and is safe from any thread.
    """

    read: Callable[[int, int], Bytes]

    def read_all(self) -> Bytes:
        return self.read(0, self.rows)


def stored_tensor(file: InputFile, offset: int, layout: Layout) -> LazyTensor:
    size = layout.row_bytes

    def read(start: int, stop: int) -> Bytes:
        return file.read(offset + start * size, (stop - start) * size).reshape(-1, size)

    return LazyTensor(layout.shape, layout.type, read)


def constant_tensor(values: Floats) -> LazyTensor:
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1]).view(np.uint8)
    return LazyTensor(values.shape, F32, lambda start, stop: rows[start:stop].copy())


@dataclass(frozen=True)
class LowRank:
    """Adds `scale` times b a to each matrix of a weight. For the embedding, that is a b'."""

    a: LazyTensor
    b: LazyTensor
    scale: float


class RemoteWeights(Protocol):
    """Weights of `size` bytes that are still on the Hub. They are downloaded whole, unless `is_streamed`.

    If they `may_stream`, a run that finds no room for them sets `is_streamed` before it reads any.
    """

    size: int
    may_stream: bool
    is_streamed: bool

    @property
    def disk_bytes(self) -> int:
        """The bytes that the download, or the stream's window, will add to a disk."""

    def download(self) -> object: ...

    def expect(self, layers: Sequence[int]) -> None:
        """Tells a stream which layers are read next. The head counts as the layer after the last."""

    def close(self) -> None:
        """Ends a stream."""


@dataclass(frozen=True)
class WeightSource:
    """A checkpoint or a GGUF. `label` names it in messages, and `files` are all that it reads.
    `contents` gives a digest of each input that its tensors come from, by its role and name. `adapters` are
    applied as it runs, beside the weights of their names, and those `merged` are in the weights. Only a
    checkpoint has an `original`, whose settings are in `exact` where it is to run as that does. A model that
    takes images can open its `projector`."""

    label: str
    metadata: Metadata
    tensors: Mapping[str, LazyTensor]
    files: tuple[Path, ...]
    contents: Contents
    adapters: Mapping[str, tuple[LowRank, ...]] = field(default_factory=dict)
    merged: Mapping[str, tuple[LowRank, ...]] = field(default_factory=dict)
    original: Original | None = None
    exact: Mapping[str, Any] = field(default_factory=dict)
    projector: "Callable[[], WeightSource] | None" = None
    repacked: Callable[[BlockType], Mapping[str, LazyTensor]] | None = None  # of a quantized checkpoint
    remote: RemoteWeights | None = None

    @property
    def stream(self) -> RemoteWeights | None:
        """The weights on the Hub, if they are streamed. Each pass through the model then downloads them."""
        return self.remote if self.remote and self.remote.is_streamed else None

    @property
    def own_tokenizer(self) -> Callable[[str], list[int]] | None:
        return self.original.encode if self.original else None

    def download(self) -> None:
        """Fetches a Hub model's weights now, unless they are streamed."""
        if self.remote and not self.stream:
            self.remote.download()

    def close(self) -> None:
        """Ends any stream."""
        if self.remote:
            self.remote.close()

    def as_original(self) -> "WeightSource":
        return replace(self, exact=self.original.settings) if self.original else self


def not_finite(source: WeightSource, name: str) -> InputError:
    return InputError(
        f"{name} in {source.label} has values that are NaN or infinite",
        "The weights are damaged, or training diverged. Use another copy or an earlier checkpoint.",
    )
