"""Runs a whole model over a KV cache: prefill, and decoding steps."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ggufsmith.base.progress import log
from ggufsmith.formats.image_ids import view_of
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.gpu.device import KernelDevice, NotCapturableError
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.layers.layer import Layer
from ggufsmith.runtime.layers.loader import NO_HOOKS
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.step_graph import StepGraph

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


def _graph_device(model: Model, resident: int | None) -> KernelDevice | None:
    """The GPU on which to capture a model's steps, unless it is plain that they need the host."""
    ops = model.ops
    if not (isinstance(ops, GpuOps) and ops.can_capture):
        return None
    loads_layers = resident is not None and resident < model.depth
    if loads_layers or model.blueprint.is_recurrent or model.hooks is not NO_HOOKS:
        return None
    return ops.device


class Decoder:
    """A model that is loaded for generation. Layers past the first `resident` are loaded at every step.

    On CUDA, a step of one token for each sequence is a captured graph, if the model's layers allow that.
    """

    def __init__(self, model: Model, resident: int | None = None) -> None:
        model.require_predictions()
        self.model = model
        self._graph_device = _graph_device(model, resident)
        self._graphs = WeakKeyDictionary[KvCache, StepGraph]()
        self._layers = [self._load_layer(depth, resident=True) for depth in range(model.depth)[:resident]]
        self._upload(model.depth)
        self._head = model.head(resident=True)
        embedding = Role.EMBEDDING.tensor()
        is_tied_as_stored = model.head_name == embedding and model.source.tensors[embedding].type.quantized
        if not (self._graph_device and is_tied_as_stored):  # or the graph's embedding table is the same copy
            model.read_ahead()

    def _upload(self, depth: int) -> None:
        """Brings a layer or the head to a GPU on several threads, in place of the one before."""
        if self.model.memory.on_gpu:
            self.model.read_ahead(depth)

    def _load_layer(self, depth: int, *, resident: bool = False) -> Layer:
        self._upload(depth)
        return self.model.layer(depth, resident=resident, whole=True)

    def _forward(self, cache: KvCache, batch: TokenBatch) -> Tensor:
        """Fills a batch's cells of the cache, and gives each sequence's last state: [sequences, width]."""
        x = self.model.embed(batch)
        for depth, layer_cache in enumerate(cache.layers):
            layer = self._layers[depth] if depth < len(self._layers) else self._load_layer(depth)
            x = layer(x, batch, layer_cache)
        return batch.split(x, -1)[:, -1]

    def _logits(self, cache: KvCache, batch: TokenBatch) -> Tensor:
        return self._head(self.model.final_norm(self._forward(cache, batch)))

    def _logits_by_graph(self, cache: KvCache, batch: TokenBatch) -> Tensor | None:
        """`_logits` from the cache's graph, or None if the step must run without one."""
        if self._graph_device is None:
            return None
        if cache not in self._graphs:
            end = int(min(cache.capacity, self.model.longest))
            self._graphs[cache] = StepGraph(self._graph_device, end, self.model.settings.vocabulary)
        if not self._graphs[cache].takes(batch):
            return None
        try:
            return self._graphs[cache].step(batch, partial(self._logits, cache))
        except NotCapturableError as error:
            cause = f"a step {error}"
        except Exception as error:  # whatever a driver raises. An error of the step itself will come again.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        log.info(f"generating without a CUDA graph, which is slower ({cause})")
        self._graph_device = None
        self._graphs.clear()
        return None

    def step(self, cache: KvCache, slots: Sequence[int], tokens: Tensor) -> Tensor:
        """Adds tokens [slots, count] to those sequences, and gives their next logits: [slots, vocabulary]."""
        batch = cache.admit(slots, tokens)
        logits = self._logits_by_graph(cache, batch)
        if logits is None:
            logits = self._logits(cache, batch)
        cache.confirm(batch)
        return self.model.require_finite(logits)

    def prefill(self, cache: KvCache, slot: int, ids: Sequence[int]) -> None:
        """Adds any number of tokens to one sequence. No batch ends inside a view of an image."""
        start = 0
        while start < len(ids):
            stop = start + PROMPT_BATCH
            while stop < len(ids) and view_of(ids[stop]) == view_of(ids[stop - 1]) >= 0:
                stop += 1
            batch = cache.admit([slot], torch.tensor([ids[start:stop]]))
            self._forward(cache, batch)
            cache.confirm(batch)
            start = stop
