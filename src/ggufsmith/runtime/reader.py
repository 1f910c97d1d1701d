"""Reads each layer once for all who need it, and the next layer meanwhile."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.roles import layer_of
from ggufsmith.formats.source import Layout, LazyTensor, RemoteWeights, WeightSource
from ggufsmith.kernels.ops import Ops

_UPLOAD_TILE = 1 << 21  # weights: few enough to stay in the processor's cache until they are in pinned memory
_LEAST_UPLOAD = 4 * _UPLOAD_TILE  # weights that are worth starting threads for
_MOST_UPLOADING_THREADS = 6

# By layer, each tensor's bytes [rows, row_bytes]. An array is on the host, and a Tensor on a GPU.
_Held = dict[int | None, Future[dict[str, Bytes | Tensor]]]


@dataclass(frozen=True)
class HoldableTensor(LazyTensor):
    """A tensor that a `LayerReader` may hold. `held` gives its bytes while they are in memory."""

    held: Callable[[], Bytes | Tensor | None]


def held_rows(tensor: LazyTensor) -> Bytes | Tensor | None:
    return tensor.held() if isinstance(tensor, HoldableTensor) else None


def uploads(tensor: LazyTensor, ops: Ops) -> bool:
    """Whether a tensor's bytes go to a GPU as they are stored."""
    return ops.memory.on_gpu and tensor.rows > 1 and ops.reads_on_device(tensor.type)


def pinned_tiles(tensor: LazyTensor, start: int, stop: int, ops: Ops) -> Iterator[Tensor]:
    """A range of rows in tiles, ready for `upload_rows`.

    One thread copies far less in a second than a GPU's bus takes, so several read the tiles.
    """

    def read(rows: tuple[int, int]) -> Tensor:
        return ops.device.pin(torch.from_numpy(tensor.read(start + rows[0], start + rows[1])))

    with ThreadPoolExecutor(min(ops.threads, _MOST_UPLOADING_THREADS)) as pool:
        yield from pool.map(read, Layout((stop - start, tensor.columns), tensor.type).tiles(_UPLOAD_TILE))


def _upload(tensor: LazyTensor, start: int, stop: int, ops: Ops) -> Tensor:
    return ops.device.upload_rows((stop - start, tensor.row_bytes), pinned_tiles(tensor, start, stop, ops))


def stored_rows(tensor: LazyTensor, start: int, stop: int, ops: Ops) -> Tensor:
    """Bytes [rows, row_bytes]: on a GPU if they are held there or are many, and otherwise on the host."""
    held = held_rows(tensor)
    if held is not None:
        return torch.as_tensor(held[start:stop])
    if uploads(tensor, ops) and (stop - start) * tensor.columns > _LEAST_UPLOAD:
        return _upload(tensor, start, stop, ops)
    return torch.as_tensor(tensor.read(start, stop))


class LayerReader:
    """Holds some layers' tensors in the backend's memory. Its `source` serves them from there.

    The `head` counts as the layer after the last. The rows of a held layer must not be changed. A layer that
    is too large to hold is read from the stored source each time.
    """

    def __init__(self, stored: WeightSource, layers: int, head: str | None, ops: Ops) -> None:
        self._stored = stored.tensors
        self._layers = layers
        self._ops = ops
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
            held = partial(_held_rows, self._held, layer, name, tensor)
            tensors[name] = HoldableTensor(tensor.shape, tensor.type, partial(_read, held, tensor), held)
        self.source = replace(stored, tensors=tensors)

    def _bytes(self, *layers: int) -> int:
        return sum(self._stored[name].bytes for layer in layers for name in self.names[layer])

    @property
    def largest_layer_bytes(self) -> int:
        return max(map(self._bytes, range(self._layers)), default=0)

    def _load_layer(self, names: list[str]) -> dict[str, Bytes | Tensor]:
        return {name: self._load(self._stored[name]) for name in names}

    def _load(self, tensor: LazyTensor) -> Bytes | Tensor:
        """A tensor's bytes. A matrix goes to the GPU, if there is one that can read its type."""
        if not uploads(tensor, self._ops):
            return tensor.read_all()
        held_by_another = held_rows(tensor)
        return _upload(tensor, 0, tensor.rows, self._ops) if held_by_another is None else held_by_another

    def _start_reading(self, layer: int) -> None:
        if layer in self._held:
            return
        pool = ThreadPoolExecutor(1)
        self._held[layer] = pool.submit(self._load_layer, self.names[layer])
        pool.shutdown(wait=False)

    def hold(self, *layers: int) -> None:
        """Holds as many of these layers as fit, and no others. It waits until the first has been read."""
        stream = self.source.stream
        if stream and layers:
            self._hold_streamed(stream, layers)
        else:
            self._hold(layers)

    def _hold_streamed(self, stream: RemoteWeights, layers: Sequence[int]) -> None:
        """Holds only the first layer. The others wait in the stream's window, which outlasts a killed run."""

        def is_in_host_memory() -> bool:
            """Whether the first layer will not be read from the window again."""
            return layers[0] in self._held and not self._ops.memory.on_gpu

        if not is_in_host_memory():
            stream.expect(layers)
        self._hold(layers[:1])
        if layers[1:] and is_in_host_memory():
            stream.expect(layers[1:])

    def _hold(self, layers: Sequence[int]) -> None:
        room = self._ops.memory.read_ahead
        fitting = [layer for i, layer in enumerate(layers) if self._bytes(*layers[: i + 1]) <= room]
        for layer in self._held.keys() - fitting:
            del self._held[layer]
        if fitting and not self._held:
            self.source.download()  # here, and not in a worker
        for layer in fitting:
            self._start_reading(layer)
            self._held[fitting[0]].result()


def _held_rows(held: _Held, layer: int | None, name: str, stored: LazyTensor) -> Bytes | Tensor | None:
    """A tensor's bytes, if this reader holds them or the reader of the model that it reads from does."""
    tensors = held.get(layer)
    return tensors.result()[name] if tensors else held_rows(stored)


def _read(held: Callable[[], Bytes | Tensor | None], stored: LazyTensor, start: int, stop: int) -> Bytes:
    """Rows on the host. To read them again is quicker than to wait for a GPU that holds them."""
    rows = held()
    return stored.read(start, stop) if rows is None or isinstance(rows, Tensor) else rows[start:stop]
