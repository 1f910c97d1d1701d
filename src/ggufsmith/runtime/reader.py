"""Reads each layer once for all who need it, and the next layer meanwhile."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.roles import layer_of
from ggufsmith.formats.source import LazyTensor, WeightSource

_Held = dict[int | None, Future[dict[str, Bytes]]]  # by layer, each tensor's bytes


class LayerReader:
    """Holds some layers' tensors in up to `room` bytes of memory. Its `source` serves them from there.

    The `head` counts as the layer after the last. The rows of a held layer must not be changed. A layer that
    is too large to hold is read from the stored source each time.
    """

    def __init__(self, stored: WeightSource, layers: int, head: str | None, room: int) -> None:
        self._stored = stored.tensors
        self._room = room
        self.names: dict[int | None, list[str]] = defaultdict(list)  # by layer
        # The tensors refer to this and not to the reader, so that a layer is freed as soon as they are.
        self._held: _Held = {}
        tensors = {}
        for name, tensor in stored.tensors.items():
            layer = layer_of(name)
            if name == head:
                layer = layers
            elif layer is not None and layer >= layers:  # an MTP layer
                layer = None
            self.names[layer].append(name)
            tensors[name] = replace(tensor, read=partial(_read, self._held, layer, name, tensor))
        self.source = replace(stored, tensors=tensors)

    def _bytes(self, *layers: int) -> int:
        return sum(self._stored[name].bytes for layer in layers for name in self.names[layer])

    def _start_reading(self, layer: int) -> None:
        if layer in self._held:
            return
        names = self.names[layer]
        pool = ThreadPoolExecutor(1)
        self._held[layer] = pool.submit(lambda: {name: self._stored[name].read_all() for name in names})
        pool.shutdown(wait=False)

    def hold(self, *layers: int) -> None:
        """Holds as many of these layers as fit, and no others. It waits until the first has been read."""
        fitting = [layer for i, layer in enumerate(layers) if self._bytes(*layers[: i + 1]) <= self._room]
        for layer in self._held.keys() - fitting:
            del self._held[layer]
        if fitting and not self._held:
            self.source.download()  # here, and not in a worker
        for layer in fitting:
            self._start_reading(layer)
            self._held[fitting[0]].result()


def _read(held: _Held, layer: int | None, name: str, tensor: LazyTensor, start: int, stop: int) -> Bytes:
    tensors = held.get(layer)
    return tensors.result()[name][start:stop] if tensors else tensor.read(start, stop)
