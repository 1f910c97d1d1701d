"""Loads a layer's tensors onto the backend."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.hadamard_transform import HadamardTransform
from ggufsmith.arch.parts.base import Cells
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.settings import Settings
from ggufsmith.base.arrays import Floats
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout, LazyTensor, WeightSource
from ggufsmith.kernels.codec import decode
from ggufsmith.kernels.gpu.device import NotCapturableError
from ggufsmith.kernels.operands import Cache, Route, Weight
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.device_batch import DeviceBatch
from ggufsmith.runtime.layers.functional import scaled
from ggufsmith.runtime.paging import paged_weight
from ggufsmith.runtime.reader import held_rows, stored_rows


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


class ImageEmbeddings(Protocol):
    def rows(self, tokens: Tensor, width: int, branch: int = 0) -> Tensor:
        """The embeddings [tokens, width] of image tokens, with zeros for text tokens."""


@dataclass(frozen=True, kw_only=True)
class TensorLoader:
    """Loads tensors by their stems, which are their names without `.weight` or `.bias`."""

    source: WeightSource
    ops: Ops
    hooks: Hooks = NO_HOOKS
    resident: bool = False  # the matrices will meet enough batches to be worth packing
    page: int | None = None  # bytes: a larger stack of experts is paged
    loaded: MutableMapping[str, Weight] | None = None  # the weights that a loop's iterations share
    rotations: Mapping[str, HadamardTransform[Tensor]] = field(default_factory=dict)

    def name(self, stem: str, suffix: str = "weight") -> str:
        return f"{stem}.{suffix}"

    def has(self, stem: str, suffix: str = "weight") -> bool:
        return self.name(stem, suffix) in self.source.tensors

    def array(self, name: str) -> Floats:
        """The tensor of that full name, as floats on the host."""
        tensor = self.source.tensors[name]
        return decode(tensor.read_all(), tensor.type).reshape(tensor.shape)

    def to_device(self, array: Floats) -> Tensor:
        return self.ops.to_device(torch.from_numpy(array))

    def floats(self, stem: str, suffix: str = "weight") -> Tensor:
        return self.to_device(self.array(self.name(stem, suffix)))

    def bias(self, stem: str) -> Tensor | None:
        return self.floats(stem, "bias") if self.has(stem, "bias") else None

    def constant(self, size: int, value: float = 1) -> Tensor:
        return self.ops.to_device(torch.full((size,), float(value)))

    def rows(self, tensor: LazyTensor, start: int, stop: int) -> Weight:
        """Some rows of a matrix, loaded for matmul."""
        layout = Layout((stop - start, tensor.columns), tensor.type)
        return self.ops.load(layout, stored_rows(tensor, start, stop, self.ops), self.resident)

    def whole(self, tensor: LazyTensor) -> Weight:
        """A matrix or a stack of experts, loaded for matmul."""
        is_on_gpu = isinstance(held_rows(tensor), Tensor)
        if self.page is not None and tensor.matrices > 1 and tensor.bytes > self.page and not is_on_gpu:
            return paged_weight(tensor, self.page, self.ops)
        return self.ops.load(tensor, stored_rows(tensor, 0, tensor.rows, self.ops), self.resident)


@dataclass(frozen=True, kw_only=True)
class Loader(TensorLoader):
    """Loads a text model's tensors by role, for the layer that `settings` is at or outside the layers."""

    settings: Settings
    stream: Stream
    cache_type: BlockType
    image_cache: ImageEmbeddings | None = None

    def name(self, stem: str, suffix: str = "weight") -> str:
        return Role(stem).tensor(self.settings.layer, suffix)

    def keys_and_values(self, cells: Cells, slots: int, capacity: int) -> tuple[Cache, Cache]:
        """An empty KV cache for one layer."""
        cells.require_fit(self.cache_type, self.source.label)
        keys = self.ops.new_cache(self.cache_type, slots, cells.heads, capacity, cells.key_size)
        values = self.ops.new_cache(self.cache_type, slots, cells.heads, capacity, cells.value_size)
        return keys, values

    def images(self, batch: TokenBatch, branch: int = 0) -> Tensor:
        """The embeddings [tokens, hidden] of a batch's image tokens, with zeros for text tokens."""
        assert self.image_cache
        return self.ops.to_device(self.image_cache.rows(batch.tokens, self.settings.hidden, branch))

    def embeddings(self, batch: TokenBatch) -> Tensor:
        """The input embeddings [tokens, hidden], before the model scales them."""
        text = self.look_up_tokens(Role.EMBEDDING, batch)
        if not batch.has_images:
            return text
        images = self.images(batch)
        if self.stream.root_scaled:  # an image's embeddings are as large as a scaled token's already
            images = scaled(images, 1 / self.stream.embedding_scale)
        is_text = self.ops.to_device((batch.tokens >= 0).float().view(-1, 1))
        return text * is_text + images

    def look_up_tokens(self, role: Role, batch: TokenBatch) -> Tensor:
        """The rows [tokens, width] of an embedding table for a batch's tokens."""
        if isinstance(batch, DeviceBatch):
            return self._look_up_resident(role, batch, batch.device_ids)
        return self.look_up(role, batch.tokens)

    def look_up_positions(self, batch: TokenBatch) -> Tensor:
        """The learned embeddings [tokens, hidden] of a batch's positions."""
        if isinstance(batch, DeviceBatch):
            return self._look_up_resident(Role.POSITIONS, batch, batch.device_positions)
        return self.look_up(Role.POSITIONS, torch.from_numpy(batch.positions).expand(batch.shape))

    def _look_up_resident(self, role: Role, batch: DeviceBatch, ids: Tensor) -> Tensor:
        """`look_up` for ids on the GPU, in a table that stays there as it is stored."""
        name = self.name(role)
        if self.source.adapters.get(name):
            raise NotCapturableError("loads an adapter of its embeddings")
        table = self.source.tensors[name]

        def upload() -> Tensor:
            return self.ops.to_device(stored_rows(table, 0, table.rows, self.ops))

        stored = batch.rows(name, upload, ids)
        rows = self.ops.dequantize(stored, table.type)
        return self.rotations[name].inverse(rows) if name in self.rotations else rows

    def look_up(self, role: Role, ids: Tensor) -> Tensor:
        """The rows [ids, width] of an embedding table. An image's tokens take row 0."""
        name = self.name(role)
        ids = ids.clamp(min=0)
        rows = self._gather(self.source.tensors[name], ids)
        for lora in self.source.adapters.get(name, ()):
            rows = rows + self.ops.matmul(self.whole(lora.b), self._gather(lora.a, ids)) * lora.scale
        if self.hooks.lookup:
            self.hooks.lookup(name, ids.flatten(), rows)
        return self.rotations[name].inverse(rows) if name in self.rotations else rows

    def _gather(self, table: LazyTensor, ids: Tensor) -> Tensor:
        """Reads and dequantizes only those rows of a table."""
        distinct, indices = np.unique(ids.flatten().numpy(), return_inverse=True)
        stored = np.concatenate([table.read(row, row + 1) for row in distinct.tolist()])
        values = self.ops.dequantize(torch.from_numpy(stored), table.type)
        return values.index_select(0, self.ops.to_device(torch.from_numpy(indices)))
