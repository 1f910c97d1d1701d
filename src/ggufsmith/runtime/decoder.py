"""Runs a whole model over a KV cache: prefill, and decoding steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ggufsmith.formats.image_ids import view_of
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.model import Model

MOST_SEQUENCES = 64
PROMPT_BATCH = 512


def _weight_bytes(model: Model, prefix: str = "") -> int:
    """The memory that the tensors with that prefix take once they are loaded."""
    tensors = (tensor for name, tensor in model.source.tensors.items() if name.startswith(prefix))
    return sum(model.ops.resident_bytes(tensor) if tensor.rows > 1 else tensor.bytes for tensor in tensors)


def sequence_bytes(model: Model, length: int) -> int:
    """The memory for one sequence's KV cache and logits."""
    return model.blueprint.cache_bytes(model.cache_type, length) + 12 * model.settings.vocabulary


def what_fits(model: Model, length: int) -> tuple[int, int]:
    """How many sequences to run together, and how many layers to keep loaded."""
    weights = _weight_bytes(model)
    per_sequence = sequence_bytes(model, length)
    budget = model.memory.generation
    wanted_sequences = MOST_SEQUENCES if model.memory.on_gpu else 1
    if weights + per_sequence * wanted_sequences <= budget:
        return min(MOST_SEQUENCES, (budget - weights) // per_sequence), model.depth

    # The other layers are read again at every step, from the system's cache of the files.
    layers = model.settings.layers
    per_layer = _weight_bytes(model, "blk.") // layers
    sequences = max(1, min(MOST_SEQUENCES, budget // 2 // per_sequence))
    spare = budget - sequences * per_sequence - weights
    return sequences, max(0, layers - 1 + spare // per_layer)


class Decoder:
    """A model that is loaded for generation. Layers past the first `resident` are loaded at every step."""

    def __init__(self, model: Model, resident: int | None = None) -> None:
        model.require_predictions()
        self.model = model
        self._head = model.head(resident=True)
        self._layers = [
            model.layer(depth, resident=True, whole=True) for depth in range(model.depth)[:resident]
        ]

    def _forward(self, cache: KvCache, slots: Sequence[int], tokens: Tensor) -> Tensor:
        """Adds tokens [slots, count] to the cache, and gives each sequence's last state: [slots, width]."""
        batch = cache.admit(slots, tokens)
        x = self.model.embed(batch)
        for depth, layer_cache in enumerate(cache.layers):
            layer = self._layers[depth] if depth < len(self._layers) else self.model.layer(depth, whole=True)
            x = layer(x, batch, layer_cache)
        cache.confirm(batch)
        return batch.split(x, -1)[:, -1]

    def step(self, cache: KvCache, slots: Sequence[int], tokens: Tensor) -> Tensor:
        """Adds tokens [slots, count] to those sequences, and gives their next logits: [slots, vocabulary]."""
        x = self._forward(cache, slots, tokens)
        logits = self._head(self.model.final_norm(x))
        return self.model.require_finite(logits)

    def prefill(self, cache: KvCache, slot: int, ids: Sequence[int]) -> None:
        """Adds any number of tokens to one sequence. No batch ends inside a view of an image."""
        start = 0
        while start < len(ids):
            stop = start + PROMPT_BATCH
            while stop < len(ids) and view_of(ids[stop]) == view_of(ids[stop - 1]) >= 0:
                stop += 1
            self._forward(cache, [slot], torch.tensor([ids[start:stop]]))
            start = stop
