"""Runs the decoding steps over one KV cache as replays of a captured graph."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ggufsmith.base.sizes import cdiv
from ggufsmith.kernels.gpu.device import KernelDevice, NotCapturableError
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.device_batch import DeviceBatch, step_inputs

_REPLAY_TOLERANCE = 1e-3  # relative. A replay runs the same kernels, but the BLAS may sum in another order.

Forward = Callable[[TokenBatch], Tensor]  # a whole model, from a batch to its logits


def padded_count(sequences: int) -> int:
    """The count of sequences that a graph is captured for: 1, 2, 4, or a multiple of 8."""
    return 1 << (sequences - 1).bit_length() if sequences <= 8 else cdiv(sequences, 8) * 8


class StepGraph:
    """The graph for the latest count of sequences, and the tables that it reads.

    A new graph's first step runs eagerly, which compiles kernels and loads tables, and is then captured. Its
    second step is replayed and run eagerly too, and the two must agree. All later steps are only replayed.

    `end` is a bound on the positions and cells of the steps that it takes.
    """

    def __init__(self, device: KernelDevice, end: int, vocabulary: int) -> None:
        self._device = device
        self._end = end
        self._vocabulary = vocabulary
        self._tables: dict[Hashable, Tensor] = {}
        self._inputs = torch.empty(4, 0)  # which the graph reads
        self._consecutive = True
        self._replay: Callable[[], Tensor] | None = None
        self._is_verified = False

    def takes(self, batch: TokenBatch) -> bool:
        """Whether a batch has one text token for each sequence, within the resident tables."""
        return (
            batch.shape[1] == 1
            and all(0 <= token < self._vocabulary for token in batch.tokens.flatten().tolist())
            and all(max(cursor.position, cursor.cell) < self._end for cursor in batch.cursors)
        )

    def step(self, batch: TokenBatch, forward: Forward) -> Tensor:
        """The logits [sequences, vocabulary] of a batch that it `takes`.

        If this raises, the step can be run again in the usual way: it has written only the batch's own cells.
        """
        sequences = batch.shape[0]
        inputs = self._device.to_device(step_inputs(batch, padded_count(sequences)))
        consecutive = all(cursor.earlier is None for cursor in batch.cursors)

        def run() -> Tensor:
            return forward(
                DeviceBatch(self._inputs, batch.context, self._end, self._consecutive, self._tables)
            )

        if (
            self._replay is None
            or inputs.shape != self._inputs.shape
            or (self._consecutive and not consecutive)
        ):
            self._replay = None  # frees the memory of the graph before
            self._inputs = inputs
            self._consecutive = consecutive
            self._is_verified = False
            logits = run()
            self._replay = self._device.capture(run)
            return logits[:sequences]

        self._inputs.copy_(inputs)
        logits = self._replay()[:sequences].clone()
        if not self._is_verified:
            expected = run()[:sequences]
            if not (logits - expected).norm() <= _REPLAY_TOLERANCE * expected.norm():
                raise NotCapturableError("gives other logits when it is replayed")
            self._is_verified = True
        return logits
