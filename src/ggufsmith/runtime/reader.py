"""Reads each layer once for all who need it, and the next one meanwhile."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.roles import layer_of
from ggufsmith.formats.source import LazyTensor, WeightSource


class LayerReader:
    """Its `source` gives what the stored one does. The `head` counts as the layer after the last. Rows of a
    layer that is held must not be changed, and a layer too large to hold is read each time that it is asked
    for."""

    def __init__(self, stored: WeightSource, layers: int, head: str | None, room: int) -> None:
        self._stored, self._room = stored.tensors, room
        self.names: dict[int | None, list[str]] = defaultdict(list)
        # The tensors refer to this and not to the reader, so that a layer goes as soon as they do.
        self._held: dict[int | None, Future[dict[str, Bytes]]] = {}
        tensors = {}
        for name, tensor in stored.tensors.items():
            depth = layer_of(name)
            depth = layers if name == head else depth if depth is not None and depth < layers else None
            self.names[depth].append(name)
            tensors[name] = replace(tensor, read=partial(_read, self._held, depth, name, tensor))
        self.source = replace(stored, tensors=tensors)

    def _bytes(self, *depths: int) -> int:
        return sum(self._stored[name].bytes for depth in depths for name in self.names[depth])

    def _start(self, depth: int) -> None:
        if depth not in self._held:
            pool, names = ThreadPoolExecutor(1), self.names[depth]
            self._held[depth] = pool.submit(lambda: {name: self._stored[name].read_all() for name in names})
            pool.shutdown(wait=False)

    def hold(self, *depths: int) -> None:
        """As many of these as fit, and no others. It waits for the first."""
        fitting = [depth for at, depth in enumerate(depths) if self._bytes(*depths[: at + 1]) <= self._room]
        for depth in self._held.keys() - fitting:
            del self._held[depth]
        if fitting and not self._held:
            self.source.download()  # here, and not in a worker
        for depth in fitting:
            self._start(depth)
            self._held[fitting[0]].result()


def _read(
    held: dict[int | None, Future[dict[str, Bytes]]],
    depth: int | None,
    name: str,
    tensor: LazyTensor,
    start: int,
    stop: int,
) -> Bytes:
    layer = held.get(depth)
    return layer.result()[name][start:stop] if layer else tensor.read(start, stop)
