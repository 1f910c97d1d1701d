"""What a layer is given besides its input: the batch, and its share of a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ggufsmith.kernels.operands import Cache
from ggufsmith.runtime.batch import Positions, TokenBatch


@dataclass
class LayerCache:
    """One layer's share of a cache. `turn` moves keys [1, cells, heads, size] by those distances.
    `notes` are [slots, 1, cells, size]. `states` are by slot and name, and are replaced, never changed."""

    keys_and_values: tuple[Cache, Cache] | None = None
    turn: Callable[[Tensor, Positions, int], Tensor] | None = None
    notes: Tensor | None = None
    states: dict[int, dict[str, Tensor]] = field(default_factory=dict)


@dataclass
class ForwardContext:
    """One batch's pass through one sublayer. `carried` is what goes along with the stream, for later
    layers."""

    batch: TokenBatch
    cache: LayerCache | None
    carried: Tensor

    def noted(self, x: Tensor) -> list[Tensor]:
        """Keeps each token's row of x, and gives each sequence's rows so far."""
        new = self.batch.split(x, -1)
        if not self.cache or (notes := self.cache.notes) is None:
            return [*new]
        for cursor, rows in zip(self.batch.cursors, new, strict=True):
            notes[cursor.slot, 0, cursor.cell : cursor.cell + len(rows)] = rows
        return [notes[cursor.slot, 0, : cursor.cell + new.shape[1]] for cursor in self.batch.cursors]

    def recall(self, name: str, empty: Tensor) -> Tensor:
        """Each sequence's state of that name, or its row of `empty` if it has none."""
        if not self.cache:
            return empty
        states = (self.cache.states.get(cursor.slot, {}) for cursor in self.batch.cursors)
        return torch.stack([known.get(name, row) for known, row in zip(states, empty, strict=True)])

    def remember(self, name: str, states: Tensor) -> None:
        if self.cache:
            for cursor, state in zip(self.batch.cursors, states, strict=True):
                self.cache.states.setdefault(cursor.slot, {})[name] = state.clone()


Block = Callable[[Tensor, ForwardContext], Tensor]
