"""What all kinds of attention do with their queries, keys and values."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.arch.parts.base import Cells
from ggufsmith.formats.image_ids import view_of
from ggufsmith.kernels.operands import AttentionParams, Route
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.batch import Cursor, Positions
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader


def mask_of(ops: Ops, hidden: NDArray[np.bool_]) -> Tensor:
    return ops.to_device(torch.from_numpy(np.where(hidden, np.float32(-np.inf), np.float32(0))))


def by_head(linear: Linear, x: Tensor) -> Tensor:
    """Each head of x [sequences, tokens, heads, size] meets its own matrix, as if that were an expert."""
    tokens, heads, place = x.shape[0] * x.shape[1], x.shape[2], linear.ops.to_device
    offsets, owners = torch.arange(heads + 1) * tokens, torch.arange(tokens).repeat(heads)
    y = linear(
        x.permute(2, 0, 1, 3).reshape(heads * tokens, -1), Route(place(offsets), token_indices=place(owners))
    )
    return y.view(heads, *x.shape[:2], -1).permute(1, 2, 0, 3)


class Attending:
    """Stores the keys and values of a batch, and attends to them and to those before."""

    def __init__(
        self, load: Loader, cells: Cells, scoring: AttentionParams, whole_images: bool = False, chunk: int = 0
    ) -> None:
        self.load, self.ops, self.cells, self.scoring = load, load.ops, cells, scoring
        self.whole_images, self.chunk = whole_images, chunk

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, context: ForwardContext, masks: Sequence[Tensor] = ()
    ) -> Tensor:
        """`masks` are an indexer's: [tokens, cells] for each sequence."""
        cursors, kept = context.batch.cursors, context.cache and context.cache.keys_and_values
        keys, values = kept or self.load.keys_and_values(self.cells, *q.shape[:2])
        looks_ahead = self.whole_images and context.batch.has_images
        by_cells = not self.scoring.window or all(cursor.earlier is None for cursor in cursors)
        in_one_chunk = not self.chunk or max(context.batch.starts) + q.shape[1] <= self.chunk
        if not looks_ahead and not masks and by_cells and in_one_chunk:
            places = [(cursor.slot, cursor.cell) for cursor in cursors]
            return self.ops.attend(q, k, v, keys, values, places, self.scoring)
        results = []
        for i, cursor in enumerate(cursors):
            new, ids = (q[i, None], k[i, None], v[i, None]), context.batch.tokens[i].numpy()
            scoring = self._in_images(cursor, ids) if looks_ahead else self._windowed(cursor, len(ids))
            scoring = replace(scoring, mask=masks[i][None]) if masks else scoring
            results.append(self.ops.attend(*new, keys, values, [(cursor.slot, cursor.cell)], scoring))
        return torch.cat(results)

    def _in_images(self, cursor: Cursor, ids: Positions) -> AttentionParams:
        """A token also sees the later ones of its own view."""
        views = view_of(ids)
        runs = np.cumsum((np.diff(views, prepend=-1) != 0) | (views < 0))
        hidden = self._too_far(cursor, len(ids))
        hidden[:, cursor.cell :] |= runs[:, None] < runs
        return replace(self._masked(hidden), causal=False)

    def _too_far(self, cursor: Cursor, count: int) -> NDArray[np.bool_]:
        """Windows and chunks are of positions, which cells do not always count."""
        new = (positions := cursor.positions(count))[-count:, None]
        reach = new % self.chunk + 1 if self.chunk else self.scoring.window or math.inf
        return np.asarray(new - positions >= reach)

    def _masked(self, hidden: NDArray[np.bool_]) -> AttentionParams:
        return replace(self.scoring, window=0, mask=mask_of(self.ops, hidden)[None])

    def _windowed(self, cursor: Cursor, count: int) -> AttentionParams:
        by_cells = cursor.earlier is None and not self.chunk
        return self.scoring if by_cells else self._masked(self._too_far(cursor, count))
