"""The KV cache of many sequences. Each sequence has a slot: a row of cells, one for each token.

Cells stay in the order of their tokens. Removing tokens leaves holes, and moving them leaves keys with the
RoPE of their old positions. Both are mended before the sequence's next step, so that several edits round
each key once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.errors import OptionError
from ggufsmith.kernels.codec import decode
from ggufsmith.runtime.batch import Cursor, Positions, TokenBatch
from ggufsmith.runtime.layers.context import LayerCache
from ggufsmith.runtime.model import Model

FREE = -1

Mask = NDArray[np.bool_]


class KvCache:
    """The keys, values and recurrent states of `slots` sequences, of up to `capacity` tokens each.

    Ranges are of positions, and exclude their `stop`. An operation that is refused changes nothing.
    """

    def __init__(self, model: Model, slots: int, capacity: int, context: int | None = None) -> None:
        self.model = model
        self.capacity = capacity
        self.context = context or capacity
        self.layers = [model.layer_cache(depth, slots, capacity) for depth in range(model.depth)]
        self.positions = np.full((slots, capacity), FREE)  # of the token in each cell
        self._rope_positions = self.positions.copy()  # by which each cell's keys are rotated

    def _refusal(self, what: str, why: str) -> OptionError:
        return OptionError(f"{self.model.source.label} cannot {what}, since {why}", "Use a longer --context.")

    def _within(self, slot: int, start: int, stop: float) -> Mask:
        return np.asarray((self.positions[slot] >= max(start, 0)) & (self.positions[slot] < stop))

    def _tensors(self) -> dict[str, Tensor]:
        """The tensors [slots, heads, cells, width], by the names that state files store them under."""
        tensors = {}
        for depth, layer in enumerate(self.layers):
            if layer.keys_and_values:
                keys, values = layer.keys_and_values
                tensors[f"{depth}.keys"] = keys.data
                tensors[f"{depth}.values"] = values.data
            if layer.indexer_cache is not None:
                tensors[f"{depth}.notes"] = layer.indexer_cache
        return tensors

    def used(self, slot: int) -> int:
        return int(np.count_nonzero(self.positions[slot] != FREE))

    def next_position(self, slot: int) -> int:
        return int(self.positions[slot].max()) + 1

    def view(self) -> str:
        """A line for each slot, with the runs of cells that are in use."""

        def runs(row: Positions) -> Iterator[str]:
            for in_use, run in groupby(range(len(row)), lambda cell: row[cell] != FREE):
                if in_use:
                    cells = list(run)
                    yield f"cells {cells[0]}-{cells[-1]} at positions {row[cells[0]]}-{row[cells[-1]]}"

        return "\n".join(
            f"slot {i}: {', '.join(runs(row)) or 'empty'}" for i, row in enumerate(self.positions)
        )

    def _check_cut(self, slot: int, kept: Mask) -> None:
        """Refuses to keep some of a recurrent model's tokens without its last token."""
        if not self.model.blueprint.is_recurrent or not kept.any():
            return
        last_cell = np.flatnonzero(self.positions[slot] != FREE)[-1]
        if not kept[last_cell]:
            raise self._refusal("go back to an earlier token", "its state has taken in the later ones")

    def _retain(self, slot: int, kept: Mask) -> None:
        self._check_cut(slot, kept)
        self.positions[slot, ~kept] = FREE
        if not kept.any():
            for layer in self.layers:
                layer.states.pop(slot, None)

    def remove(self, slot: int, start: int = 0, stop: float = math.inf) -> None:
        """Removes a range of tokens. A recurrent state is removed only with the whole sequence."""
        self._retain(slot, (self.positions[slot] != FREE) & ~self._within(slot, start, stop))

    def copy(self, source: int, target: int, start: int = 0, stop: float = math.inf) -> None:
        """Replaces the target's sequence with a range of the source's."""
        kept = self._within(source, start, stop)
        self._check_cut(source, kept)
        if source != target:
            self.remove(target)
            end = int(np.flatnonzero(kept).max(initial=-1)) + 1
            for data in self._tensors().values():
                data[target, :, :end] = data[source, :, :end]
            for layer in self.layers:
                if source in layer.states:
                    layer.states[target] = dict(layer.states[source])
            self.positions[target] = self.positions[source]
            self._rope_positions[target] = self._rope_positions[source]
        self._retain(target, kept)

    def _move(self, slot: int, cells: Mask, positions: Positions) -> None:
        if self.model.stream.positions:
            raise self._refusal("move tokens to other positions", "it adds positions to its embeddings")
        if (positions < 0).any():
            raise self._refusal("move tokens that far", "no position is negative")
        self.positions[slot, cells] = positions

    def shift(self, slot: int, by: int, start: int = 0, stop: float = math.inf) -> None:
        """Adds to the positions of a range of tokens."""
        cells = self._within(slot, start, stop)
        self._move(slot, cells, self.positions[slot, cells] + by)

    def divide(self, slot: int, by: int, start: int = 0, stop: float = math.inf) -> None:
        """Divides the distances of a range of tokens from `start`, rounding down."""
        cells = self._within(slot, start, stop)
        self._move(slot, cells, start + (self.positions[slot, cells] - start) // by)

    def defragment(self, slot: int) -> None:
        """Closes a sequence's holes, and rotates the keys of the tokens that have moved."""
        cells = np.flatnonzero(self.positions[slot] != FREE)
        used = len(cells)
        if used and cells[-1] >= used:
            indices = self.model.ops.to_device(torch.from_numpy(cells))
            for data in self._tensors().values():
                data[slot, :, :used] = data[slot].index_select(1, indices)
            for row in (self.positions[slot], self._rope_positions[slot]):
                row[:used] = row[cells]
                row[used:] = FREE
        distances = (self.positions[slot] - self._rope_positions[slot])[:used]
        moved = np.flatnonzero(distances)
        if len(moved):
            for layer in self.layers:
                self._shift_keys(layer, slot, moved, distances[moved])
            self._rope_positions[slot] = self.positions[slot]

    def _shift_keys(self, layer: LayerCache, slot: int, cells: Positions, distances: Positions) -> None:
        """Dequantizes the keys in those cells, rotates them by their distances, and stores them again."""
        if not (layer.keys_and_values and layer.shift_keys):
            return
        ops = self.model.ops
        keys, _ = layer.keys_and_values
        heads = keys.data.shape[1]
        indices = torch.from_numpy(cells)
        stored = keys.data[slot].index_select(1, ops.to_device(indices)).transpose(0, 1).cpu()
        k = torch.from_numpy(decode(stored.flatten(0, 1).contiguous().numpy(), keys.type))
        k = ops.to_device(k.view(1, len(cells), heads, -1))
        rounded = ops.new_cache(keys.type, 1, heads, len(cells), keys.size)
        ops.store(rounded, layer.shift_keys(k, distances, self.context), 0)
        keys.data[slot, :, indices] = rounded.data[0]

    def admit(self, slots: Sequence[int], tokens: Tensor) -> TokenBatch:
        """Finds cells for tokens [slots, count]. The cells stay free until `confirm` is called."""
        count = tokens.shape[1]
        for slot in slots:
            used = self.used(slot)
            if used + count > self.capacity:
                raise OptionError(
                    f"the cache is full: {used} and {count} more tokens exceed its {self.capacity}",
                    "Use a longer --context.",
                )
        return TokenBatch(tokens, tuple(map(self._cursor, slots)), self.context)

    def _cursor(self, slot: int) -> Cursor:
        self.defragment(slot)
        earlier = self.positions[slot, : self.used(slot)]
        consecutive = bool((np.diff(earlier) == 1).all())
        if not consecutive and self.model.blueprint.has_alibi:
            raise self._refusal("take positions with gaps or repeats", "ALiBi counts cells here")
        return Cursor(slot, len(earlier), self.next_position(slot), None if consecutive else earlier.copy())

    def confirm(self, batch: TokenBatch) -> None:
        """Marks a batch's cells as used, once its step has succeeded."""
        count = batch.tokens.shape[1]
        rope = self.model.blueprint.rope
        on_grid = rope and rope.sections and batch.has_images
        for index, cursor in enumerate(batch.cursors):
            positions = batch.grid_positions[index].max(1) if on_grid else cursor.position + np.arange(count)
            cells = slice(cursor.cell, cursor.cell + count)
            self.positions[cursor.slot, cells] = positions
            self._rope_positions[cursor.slot, cells] = positions

    def save(self, slot: int) -> dict[str, Tensor]:
        """One sequence's cache, as tensors on the host."""
        self.defragment(slot)
        used = self.used(slot)
        tensors = {name: data[slot, :, :used] for name, data in self._tensors().items()}
        for depth, layer in enumerate(self.layers):
            for name, state in layer.states.get(slot, {}).items():
                tensors[f"{depth}.{name}"] = state
        saved = {name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        saved["positions"] = torch.from_numpy(self.positions[slot, :used].copy())
        return saved

    def restore(self, slot: int, saved: Mapping[str, Tensor]) -> None:
        """Fills a slot with what `save` gave, for the same model and type of cache."""
        positions = saved["positions"].numpy()
        used = len(positions)
        if used > self.capacity:
            raise self._refusal(f"restore {used} tokens", f"its cache holds {self.capacity}")
        self.remove(slot)
        ops = self.model.ops
        tensors = self._tensors()
        for name, data in tensors.items():
            data[slot, :, :used] = ops.to_device(saved[name])
        for key in saved.keys() - {"positions", *tensors}:
            depth, _, name = key.partition(".")
            self.layers[int(depth)].states.setdefault(slot, {})[name] = ops.to_device(saved[key])
        self.positions[slot, :used] = positions
        self._rope_positions[slot, :used] = positions
