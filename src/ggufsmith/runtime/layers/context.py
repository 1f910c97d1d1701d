"""What a layer is given besides its input: the batch, and the layer's part of a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ggufsmith.kernels.operands import Cache
from ggufsmith.runtime.batch import Positions, TokenBatch


@dataclass
class LayerCache:
    """One layer's part of a KV cache.

    shift_keys: rotates keys [1, cells, heads, head_dim] by each cell's distance, given the context length.
    indexer_cache: a row of floats for each token, [slots, 1, cells, width], without RoPE. It holds an
        indexer's keys, or the inputs of compressed attention.
    states: recurrent states, by slot and name. A state is replaced, and never changed in place.
    """

    keys_and_values: tuple[Cache, Cache] | None = None
    shift_keys: Callable[[Tensor, Positions, int], Tensor] | None = None
    indexer_cache: Tensor | None = None
    states: dict[int, dict[str, Tensor]] = field(default_factory=dict)


@dataclass
class ForwardContext:
    """One batch's pass through one sublayer.

    `carried` is [tokens, width]: the columns that travel beside the hidden states, for later layers.
    """

    batch: TokenBatch
    cache: LayerCache | None
    carried: Tensor

    @property
    def keys_and_values(self) -> tuple[Cache, Cache] | None:
        return self.cache.keys_and_values if self.cache else None

    def update_indexer_cache(self, x: Tensor, first_column: int = 0) -> list[Tensor]:
        """Appends x [tokens, width] to the indexer cache, and returns each sequence's [cells, width]."""
        new = self.batch.split(x, -1)
        if self.cache is None or self.cache.indexer_cache is None:
            return [*new]
        sequences = []
        for cursor, rows in zip(self.batch.cursors, new, strict=True):
            cells = self.cache.indexer_cache[cursor.slot, 0, :, first_column : first_column + x.shape[1]]
            end = cursor.cell + len(rows)
            cells[cursor.cell : end] = rows
            sequences.append(cells[:end])
        return sequences

    def get_state(self, name: str, initial: Tensor) -> Tensor:
        """The recurrent states [sequences, ...] of that name. A new sequence takes its row of `initial`."""
        if self.cache is None:
            return initial
        states = []
        for cursor, default in zip(self.batch.cursors, initial, strict=True):
            states.append(self.cache.states.get(cursor.slot, {}).get(name, default))
        return torch.stack(states)

    def set_state(self, name: str, states: Tensor) -> None:
        """Keeps recurrent states [sequences, ...]. State files store them under this name."""
        if self.cache is None:
            return
        for cursor, state in zip(self.batch.cursors, states, strict=True):
            self.cache.states.setdefault(cursor.slot, {})[name] = state.clone()


# A piece of a layer, such as attention or a feed-forward network. It maps [tokens, width] to [tokens, width].
Module = Callable[[Tensor, ForwardContext], Tensor]
