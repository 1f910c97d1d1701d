"""Runs a whole model a step at a time, over a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ggufsmith.formats.image_ids import view_of
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.model import Model

MOST_SEQUENCES = 64
PROMPT_BATCH = 512


def weight_bytes(model: Model, prefix: str = "") -> int:
    tensors = (tensor for name, tensor in model.source.tensors.items() if name.startswith(prefix))
    return sum(model.ops.resident_bytes(x) if x.rows > 1 else x.bytes for x in tensors)


def sequence_bytes(model: Model, length: int) -> int:
    return model.blueprint.cache_bytes(model.cache_type, length) + 12 * model.settings.vocabulary


def what_fits(model: Model, length: int) -> tuple[int, int]:
    """How many sequences to run together, and how many layers to keep loaded."""
    weights, each, layers = weight_bytes(model), sequence_bytes(model, length), model.settings.layers
    on_gpu = model.memory.on_gpu
    room = model.memory.generation
    if weights + each * (MOST_SEQUENCES if on_gpu else 1) <= room:
        return min(MOST_SEQUENCES, (room - weights) // each), model.depth
    # The other layers are read again at every step, from the system's cache of the files.
    layer = weight_bytes(model, "blk.") // layers
    together = max(1, min(MOST_SEQUENCES, room // 2 // each))
    return together, max(0, layers - 1 + (room - together * each - weights) // layer)


class Decoder:
    """Layers past the first `resident` are loaded again for every step."""

    def __init__(self, model: Model, resident: int | None = None) -> None:
        model.require_predictions()
        self.model, self._head = model, model.head(resident=True)
        self._layers = [
            model.layer(index, resident=True, whole=True) for index in range(model.depth)[:resident]
        ]

    def _states(self, cache: KvCache, slots: Sequence[int], tokens: Tensor) -> Tensor:
        model, batch = self.model, cache.admit(slots, tokens)
        x = model.embed(batch)
        for depth, layer_cache in enumerate(cache.layers):
            layer = self._layers[depth] if depth < len(self._layers) else model.layer(depth, whole=True)
            x = layer(x, batch, layer_cache)
        cache.confirm(batch)
        return batch.split(x, -1)[:, -1]

    def step(self, cache: KvCache, slots: Sequence[int], tokens: Tensor) -> Tensor:
        """Adds tokens [slots, count] to those sequences, and gives each one's next logits."""
        return self.model.require_finite(
            self._head(self.model.final_norm(self._states(cache, slots, tokens)))
        )

    def read(self, cache: KvCache, slot: int, ids: Sequence[int]) -> None:
        """Adds any number of tokens to one sequence. No batch ends inside a view of an image."""
        start = 0
        while start < len(ids):
            stop = start + PROMPT_BATCH
            while stop < len(ids) and view_of(ids[stop]) == view_of(ids[stop - 1]) >= 0:
                stop += 1
            self._states(cache, [slot], torch.tensor([ids[start:stop]]))
            start = stop
