"""What a model remembers of many sequences. Each has a slot: a row of cells, one for each token.

Cells stay in the order of their tokens. Removing some leaves holes, and moving positions leaves keys turned
by the old ones. Both are mended before the sequence's next step, so a row of edits rounds each key once.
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
    """`slots` sequences of up to `capacity` tokens. Ranges are of positions, without their `stop`. An
    operation that is refused changes nothing."""

    def __init__(self, model: Model, slots: int, capacity: int, context: int | None = None) -> None:
        self.model, self.capacity, self.context = model, capacity, context or capacity
        self.layers = [model.layer_cache(depth, slots, capacity) for depth in range(model.depth)]
        self.positions = np.full((slots, capacity), FREE)  # of the token in each cell
        self._turned = self.positions.copy()  # the position that each cell's keys are turned by

    def _refusal(self, what: str, why: str) -> OptionError:
        return OptionError(f"{self.model.source.label} cannot {what}, since {why}", "Use a longer --context.")

    def _within(self, slot: int, start: int, stop: float) -> Mask:
        return np.asarray((self.positions[slot] >= max(start, 0)) & (self.positions[slot] < stop))

    def _tensors(self) -> dict[str, Tensor]:
        """Those that have a row for each cell."""
        found = {}
        for depth, layer in enumerate(self.layers):
            for name, cache in zip(("keys", "values"), layer.keys_and_values or (), strict=False):
                found[f"{depth}.{name}"] = cache.data
            if layer.notes is not None:
                found[f"{depth}.notes"] = layer.notes
        return found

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
        if (
            self.model.blueprint.is_recurrent
            and kept.any()
            and not kept[np.flatnonzero(self.positions[slot] != FREE)[-1]]
        ):
            raise self._refusal("go back to an earlier token", "its state has taken in the later ones")

    def _retain(self, slot: int, kept: Mask) -> None:
        self._check_cut(slot, kept)
        self.positions[slot, ~kept] = FREE
        if not kept.any():
            for layer in self.layers:
                layer.states.pop(slot, None)

    def remove(self, slot: int, start: int = 0, stop: float = math.inf) -> None:
        """A recurrent state goes only with the whole sequence."""
        self._retain(slot, (self.positions[slot] != FREE) & ~self._within(slot, start, stop))

    def copy(self, source: int, target: int, start: int = 0, stop: float = math.inf) -> None:
        """The target becomes that range of the source."""
        self._check_cut(source, kept := self._within(source, start, stop))
        end = int(np.flatnonzero(kept).max(initial=-1)) + 1
        if source != target:
            self.remove(target)
            for data in self._tensors().values():
                data[target, :, :end] = data[source, :, :end]
            for layer in self.layers:
                layer.states |= {target: dict(layer.states[source])} if source in layer.states else {}
            self.positions[target], self._turned[target] = self.positions[source], self._turned[source]
        self._retain(target, kept)

    def _move(self, slot: int, cells: Mask, positions: Positions) -> None:
        if self.model.stream.positions:
            raise self._refusal("move tokens to other positions", "it adds positions to its embeddings")
        if (positions < 0).any():
            raise self._refusal("move tokens that far", "no position is negative")
        self.positions[slot, cells] = positions

    def shift(self, slot: int, by: int, start: int = 0, stop: float = math.inf) -> None:
        cells = self._within(slot, start, stop)
        self._move(slot, cells, self.positions[slot, cells] + by)

    def divide(self, slot: int, by: int, start: int = 0, stop: float = math.inf) -> None:
        """Their distances from `start`, rounding down."""
        cells = self._within(slot, start, stop)
        self._move(slot, cells, start + (self.positions[slot, cells] - start) // by)

    def defragment(self, slot: int) -> None:
        """Closes the holes, and turns the keys that have moved."""
        cells = np.flatnonzero(self.positions[slot] != FREE)
        if len(cells) and cells[-1] >= len(cells):
            sources = self.model.ops.to_device(torch.from_numpy(cells))
            for data in self._tensors().values():
                data[slot, :, : len(cells)] = data[slot].index_select(1, sources)
            for row in (self.positions[slot], self._turned[slot]):
                row[:] = np.pad(row[cells], (0, self.capacity - len(cells)), constant_values=FREE)
        distances = (self.positions[slot] - self._turned[slot])[: len(cells)]
        if len(moved := np.flatnonzero(distances)):
            for layer in self.layers:
                self._turn(layer, slot, moved, distances[moved])
            self._turned[slot] = self.positions[slot]

    def _turn(self, layer: LayerCache, slot: int, cells: Positions, distances: Positions) -> None:
        if not (layer.keys_and_values and layer.turn):
            return
        ops, keys, index = self.model.ops, layer.keys_and_values[0], torch.from_numpy(cells)
        stored = keys.data[slot].index_select(1, ops.to_device(index)).transpose(0, 1).cpu()
        values = torch.from_numpy(decode(stored.flatten(0, 1).contiguous().numpy(), keys.type))
        turned = layer.turn(ops.to_device(values.view(1, *stored.shape[:2], -1)), distances, self.context)
        rounded = ops.new_cache(keys.type, 1, stored.shape[1], len(cells), keys.size)
        ops.store(rounded, turned, 0)
        keys.data[slot, :, index] = rounded.data[0]

    def admit(self, slots: Sequence[int], tokens: Tensor) -> TokenBatch:
        """Finds cells for a batch of tokens [slots, count]. `confirm` takes them, once the step is done."""
        count = tokens.shape[1]
        for slot in slots:
            if (used := self.used(slot)) + count > self.capacity:
                raise OptionError(
                    f"the cache is full: {used} and {count} more tokens exceed its {self.capacity}",
                    "Use a longer --context.",
                )
        return TokenBatch(tokens, tuple(map(self._cursor, slots)), self.context)

    def _cursor(self, slot: int) -> Cursor:
        self.defragment(slot)
        earlier = self.positions[slot, : self.used(slot)]
        even = bool((np.diff(earlier) == 1).all())
        if not even and self.model.blueprint.has_alibi:
            raise self._refusal("take positions with gaps or repeats", "ALiBi counts cells here")
        return Cursor(slot, len(earlier), self.next_position(slot), None if even else earlier.copy())

    def confirm(self, batch: TokenBatch) -> None:
        count, rope = batch.tokens.shape[1], self.model.blueprint.rope
        on_grid = rope and rope.sections and batch.has_images
        for index, cursor in enumerate(batch.cursors):
            positions = batch.grid_positions[index].max(1) if on_grid else cursor.position + np.arange(count)
            for table in (self.positions, self._turned):
                table[cursor.slot, cursor.cell : cursor.cell + count] = positions

    def save(self, slot: int) -> dict[str, Tensor]:
        """A sequence, as tensors on the host."""
        self.defragment(slot)
        used = self.used(slot)
        saved = {name: data[slot, :, :used] for name, data in self._tensors().items()}
        for depth, layer in enumerate(self.layers):
            saved |= {f"{depth}.{name}": x for name, x in layer.states.get(slot, {}).items()}
        on_host = {name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in saved.items()}
        return on_host | {"positions": torch.from_numpy(self.positions[slot, :used].copy())}

    def restore(self, slot: int, saved: Mapping[str, Tensor]) -> None:
        """What `save` gave, for the same model and type of cache."""
        if (used := len(saved["positions"])) > self.capacity:
            raise self._refusal(f"restore {used} tokens", f"its cache holds {self.capacity}")
        self.remove(slot)
        place = self.model.ops.to_device
        for name, data in self._tensors().items():
            data[slot, :, :used] = place(saved[name])
        for key in saved.keys() - {"positions", *self._tensors()}:
            depth, _, name = key.partition(".")
            self.layers[int(depth)].states.setdefault(slot, {})[name] = place(saved[key])
        self.positions[slot, :used] = self._turned[slot, :used] = saved["positions"].numpy()
