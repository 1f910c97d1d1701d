"""Loads a layer's tensors onto the backend."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.hadamard_transform import HadamardTransform
from ggufsmith.arch.parts.base import Cells
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout, LazyTensor, WeightSource
from ggufsmith.kernels.codec import decode
from ggufsmith.kernels.operands import Cache, PagedWeight, Route, Weight
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.image_cache import ImageEmbeddingCache
from ggufsmith.runtime.layers.functional import times
from ggufsmith.runtime.scratch import Scratch


@dataclass(frozen=True)
class Hooks:
    """Functions that are shown what a layer computes, like torch's forward hooks. They change nothing.

    matmul: the weight's name, the input after any rotation, its route among the experts, and the output.
        An MTP layer's head is not computed, and has no output.
    lookup: a table's name, the ids that are looked up, and their rows.
    attention: an Attention, with its queries and keys after RoPE.
    """

    matmul: Callable[[str, Tensor, Route | None, Tensor | None], None] | None = None
    lookup: Callable[[str, Tensor, Tensor], None] | None = None
    attention: Callable[[Any, Tensor, Tensor, TokenBatch], None] | None = None


NO_HOOKS = Hooks()


@dataclass(frozen=True)
class Loader:
    """Loads the tensors of the layer that `settings` is at, or those outside the layers."""

    source: WeightSource
    settings: Settings
    stream: Stream
    ops: Ops
    cache_type: BlockType
    hooks: Hooks = NO_HOOKS
    resident: bool = False  # its matrices will meet enough batches to be worth packing
    page: int | None = None  # bytes: a larger stack of experts waits on disk
    image_cache: ImageEmbeddingCache | None = None
    loaded: MutableMapping[str, Weight] | None = None  # which the laps of a loop share
    rotations: Mapping[str, HadamardTransform[Tensor]] = field(default_factory=dict)

    def name(self, role: Role, suffix: str = "weight") -> str:
        return role.tensor(self.settings.layer, suffix)

    def has(self, role: Role, suffix: str = "weight") -> bool:
        return self.name(role, suffix) in self.source.tensors

    def floats(self, role: Role, suffix: str = "weight") -> Tensor:
        tensor = self.source.tensors[self.name(role, suffix)]
        return self.ops.to_device(
            torch.from_numpy(decode(tensor.read_all(), tensor.type).reshape(tensor.shape))
        )

    def bias(self, role: Role) -> Tensor | None:
        return self.floats(role, "bias") if self.has(role, "bias") else None

    def constant(self, size: int, value: float = 1) -> Tensor:
        return self.ops.to_device(torch.full((size,), float(value)))

    def rows(self, tensor: LazyTensor, start: int, stop: int) -> Weight:
        layout = Layout((stop - start, tensor.columns), tensor.type)
        return self.ops.load(layout, tensor.read(start, stop), self.resident)

    def keys_and_values(self, cells: Cells, slots: int, capacity: int) -> tuple[Cache, Cache]:
        sizes, type = (cells.key_size, cells.value_size), self.cache_type
        cells.require_fit(type, self.source.label)
        keys, values = (self.ops.new_cache(type, slots, cells.heads, capacity, size) for size in sizes)
        return keys, values

    def whole(self, tensor: LazyTensor) -> Weight:
        if self.page is not None and tensor.matrices > 1 and tensor.bytes > self.page:
            return self._paged(tensor, max(1, self.page * tensor.matrices // tensor.bytes))
        return self.ops.load(tensor, tensor.read_all(), self.resident)

    def _paged(self, tensor: LazyTensor, matrices: int) -> Weight:
        """It is copied to scratch, since the source may have to decode or merge what it reads."""
        height, scratch = tensor.rows // tensor.matrices, Scratch()
        bounds = pairwise([*range(0, tensor.rows, matrices * height), tensor.rows])
        spilled = [scratch.spill(torch.from_numpy(tensor.read(*rows))) for rows in bounds]

        def load() -> Iterator[Weight]:
            for page in spilled:
                layout = Layout((page.shape[0] // height, height, tensor.columns), tensor.type)
                yield self.ops.load(layout, page.read().numpy())

        return PagedWeight(tensor.shape, tensor.type, torch.empty(0), load)

    def _picked(self, table: LazyTensor, ids: Tensor) -> Tensor:
        """Reads only the rows that it needs."""
        distinct, index = np.unique(ids.flatten().numpy(), return_inverse=True)
        stored = np.concatenate([table.read(row, row + 1) for row in distinct.tolist()])
        values = self.ops.dequantize(torch.from_numpy(stored), table.type)
        return values.index_select(0, self.ops.to_device(torch.from_numpy(index)))

    def images(self, batch: TokenBatch, branch: int = 0) -> Tensor:
        assert self.image_cache
        return self.image_cache.rows(batch.tokens, self.settings.hidden, branch)

    def embeddings(self, batch: TokenBatch) -> Tensor:
        """Before the model scales them. An image's are as large as a root-scaled token's already."""
        rows = self.look_up(Role.EMBEDDING, batch.tokens)
        if not batch.has_images:
            return rows
        images = times(self.images(batch), 1 / self.stream.embedding_scale if self.stream.root_scaled else 1)
        return rows * self.ops.to_device((batch.tokens >= 0).float().view(-1, 1)) + images

    def look_up(self, role: Role, ids: Tensor) -> Tensor:
        """An image's tokens take the first row."""
        ids = ids.clamp(min=0)
        rows = self._picked(self.source.tensors[name := self.name(role)], ids)
        for low in self.source.adapters.get(name, ()):
            rows = rows + self.ops.matmul(self.whole(low.b), self._picked(low.a, ids)) * low.scale
        if self.hooks.lookup:
            self.hooks.lookup(name, ids.flatten(), rows)
        return self.rotations[name].inverse(rows) if name in self.rotations else rows
