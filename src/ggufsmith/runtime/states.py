"""The hidden states of a long text, batch by batch."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.kernels.devices import Download
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.scratch import Scratch, Spilled


class States:
    """A list of tensors [tokens, width] that may not fit in memory. A batch may be replaced.

    The first `gpu_bytes` stay on a GPU, the next `host_bytes` on the host, and the rest waits on disk.
    A batch goes to the host without a wait for the GPU.
    """

    def __init__(self, ops: Ops, host_bytes: int, gpu_bytes: int) -> None:
        self._ops = ops
        self._host_room = host_bytes
        self._gpu_room = gpu_bytes
        self._batches: list[Tensor | Download | Spilled] = []  # on the GPU, on the host or on disk
        self._scratch = Scratch()
        self.width = 0

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def append(self, x: Tensor) -> None:
        self.width = x.shape[1]
        self._gpu_room -= x.nbytes
        if self._gpu_room >= 0:
            self._batches.append(x)
            return
        self._host_room -= x.nbytes
        self._batches.append(self._ops.download(x) if self._host_room >= 0 else self._scratch.spill(x))

    def __setitem__(self, index: int, x: Tensor) -> None:
        self.width = x.shape[1]
        earlier = self._batches[index]
        if isinstance(earlier, Spilled):
            self._batches[index] = self._scratch.spill(x, earlier)
        else:
            self._batches[index] = self._ops.download(x) if isinstance(earlier, Download) else x

    def __getitem__(self, index: int) -> Tensor:
        batch = self._batches[index]
        if isinstance(batch, Tensor):
            return batch
        return self._ops.to_device(batch.read() if isinstance(batch, Spilled) else batch.result())

    def rows(self, index: int, rows: NDArray[np.int64], columns: slice) -> Tensor:
        """Some rows and columns of one batch. Little more than those is read from disk, or sent to a GPU."""
        batch = self._batches[index]
        indices = torch.from_numpy(rows)
        is_on_device = isinstance(batch, Tensor) or not self._ops.memory.on_gpu
        if isinstance(batch, Spilled):
            first = int(rows.min()) if len(rows) else 0
            last = int(rows.max(initial=0))
            batch = batch.rows(first, last + 1).read()
            indices = indices - first
        elif isinstance(batch, Download):
            batch = batch.result()
        if is_on_device:
            on_device = self._ops.to_device(batch)[:, columns]
            return self._ops.algebra.gather(on_device[None], self._ops.to_device(indices)[None])[0]
        return self._ops.to_device(batch[:, columns].index_select(0, indices))

    def save(self, first: int = 0) -> Iterator[Floats]:
        return (self[index].cpu().numpy() for index in range(first, len(self)))

    def restore(self, batches: Iterable[Floats]) -> None:
        """Appends the batches that `save` gave."""
        for x in batches:
            self.append(self._ops.to_device(torch.from_numpy(x)))
