"""What all kinds of attention do with their queries, keys and values."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.arch.parts.base import Cells
from ggufsmith.base.arrays import Floats
from ggufsmith.formats.image_ids import view_of
from ggufsmith.kernels.gpu.device import NotCapturableError
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.operands import AttentionParams
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.batch import Cursor, Positions, TokenBatch
from ggufsmith.runtime.device_batch import DeviceBatch
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.functional import additive_mask
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.position_tables import at_positions


def _temperatures_at(positions: Positions, temperature: float, interval: int, offset: int) -> Floats:
    intervals = ((positions + offset) // interval).tolist()
    return np.array([1 + temperature * math.log1p(n) for n in intervals], np.float32)


def tempered(
    ops: Ops, q: Tensor, batch: TokenBatch, temperature: float, interval: int, offset: int = 0
) -> Tensor:
    """Queries [sequences, tokens, heads, size] that grow with the logarithm of the intervals before them."""
    factors = at_positions(ops.device, batch, _temperatures_at, temperature, interval, offset)
    return q * factors.view(-1, batch.shape[1], 1, 1)


class CachedAttention:
    """Stores a batch's keys and values in the KV cache, and attends to all that the cache then holds.

    With `whole_images`, the tokens of an image all see each other. With `chunk`, a token sees only its own
    run of so many positions.
    """

    def __init__(
        self, load: Loader, cells: Cells, params: AttentionParams, whole_images: bool = False, chunk: int = 0
    ) -> None:
        self.load = load
        self.ops = load.ops
        self.cells = cells
        self.params = params
        self.whole_images = whole_images
        self.chunk = chunk

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, context: ForwardContext, masks: Sequence[Tensor] = ()
    ) -> Tensor:
        """q, k, v: [sequences, tokens, heads, size]. An indexer's `masks` are [tokens, cells] a sequence."""
        batch = context.batch
        sequences, length = q.shape[:2]
        keys, values = context.keys_and_values or self.load.keys_and_values(self.cells, sequences, length)
        if isinstance(batch, DeviceBatch):
            if masks or 0 < self.chunk < batch.end or (self.params.window and not batch.consecutive):
                raise NotCapturableError("makes its attention masks on the host")
            assert isinstance(self.ops, GpuOps)
            return self.ops.attend_at(q, k, v, keys, values, batch.device_starts, self.params)
        starts = [(cursor.slot, cursor.cell) for cursor in batch.cursors]

        bidirectional = self.whole_images and batch.has_images
        window_counts_cells = not self.params.window or all(c.earlier is None for c in batch.cursors)
        in_one_chunk = not self.chunk or batch.end <= self.chunk
        if not bidirectional and not masks and window_counts_cells and in_one_chunk:
            return self.ops.attend(q, k, v, keys, values, starts, self.params)

        outputs = []  # each sequence needs a mask of its own
        for i, cursor in enumerate(batch.cursors):
            if bidirectional:
                params = self._image_params(cursor, batch.tokens[i].numpy())
            else:
                params = self._window_params(cursor, length)
            if masks:
                params = replace(params, mask=masks[i][None])
            output = self.ops.attend(q[i, None], k[i, None], v[i, None], keys, values, [starts[i]], params)
            outputs.append(output)
        return torch.cat(outputs)

    def _image_params(self, cursor: Cursor, ids: NDArray[np.int64]) -> AttentionParams:
        """Parameters with which a token also sees the later tokens of its own view of an image."""
        views = view_of(ids)
        starts_a_segment = (np.diff(views, prepend=-1) != 0) | (views < 0)
        segments = np.cumsum(starts_a_segment)
        hidden = self._out_of_reach(cursor, len(ids))
        hidden[:, cursor.cell :] |= segments[:, None] < segments
        return replace(self._masked(hidden), causal=False)

    def _window_params(self, cursor: Cursor, length: int) -> AttentionParams:
        if cursor.earlier is None and not self.chunk:
            return self.params
        return self._masked(self._out_of_reach(cursor, length))

    def _out_of_reach(self, cursor: Cursor, length: int) -> NDArray[np.bool_]:
        """The keys [tokens, cells] outside each token's window or chunk, by positions and not by cells."""
        key_positions = cursor.positions(length)
        query_positions = key_positions[-length:, None]
        reach = query_positions % self.chunk + 1 if self.chunk else self.params.window or math.inf
        return np.asarray(query_positions - key_positions >= reach)

    def _masked(self, hidden: NDArray[np.bool_]) -> AttentionParams:
        return replace(self.params, window=0, mask=additive_mask(self.ops, hidden)[None])
