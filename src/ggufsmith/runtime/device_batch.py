"""The batch of a decoding step that is captured as a graph."""

from collections.abc import Callable, Hashable
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from ggufsmith.kernels.gpu.device import NotCapturableError
from ggufsmith.kernels.operands import DeviceStarts
from ggufsmith.runtime.batch import TokenBatch


def step_inputs(batch: TokenBatch, size: int) -> Tensor:
    """A batch of single tokens as [4, size] on the host: ids, positions, slots and starts.

    Columns past the batch's sequences are padding.
    """
    inputs = np.zeros((4, size), np.int64)
    inputs[3] = -1
    count = len(batch.cursors)
    inputs[0, :count] = batch.tokens.numpy()[:, 0]
    inputs[1:, :count] = np.transpose(
        [(cursor.position, cursor.slot, cursor.cell) for cursor in batch.cursors]
    )
    return torch.from_numpy(inputs)


class DeviceBatch(TokenBatch):
    """One text token for each sequence, with all that changes between steps in a GPU's memory.

    A graph would keep the value that a layer took from the host while it was captured. So this batch has no
    such values, and a layer that asks for `tokens` or `cursors`, or anything made from them, is refused.

    inputs: what `step_inputs` gives, on the GPU.
    end: a bound on the positions and cells of all steps.
    consecutive: whether each sequence's positions count up one by one in all steps.
    tables: keeps the resident tables from one pass to the next.
    """

    def __init__(
        self, inputs: Tensor, context: int, end: int, consecutive: bool, tables: dict[Hashable, Tensor]
    ) -> None:
        self.device_ids = inputs[0]
        self.device_positions = inputs[1]
        self.device_starts = DeviceStarts(inputs[2], inputs[3], end)
        self.consecutive = consecutive
        self._context = context
        self._tables = tables
        self._rows: dict[Hashable, Tensor] = {}

    @property
    def tokens(self) -> NoReturn:
        raise NotCapturableError("reads its tokens on the host")

    @property
    def cursors(self) -> NoReturn:
        raise NotCapturableError("reads its slots or positions on the host")

    @property
    def context(self) -> int:
        return self._context

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.device_ids), 1

    @property
    def end(self) -> int:
        return self.device_starts.longest

    @property
    def has_images(self) -> bool:
        return False

    def rows(self, key: Hashable, load: Callable[[], Tensor], indices: Tensor) -> Tensor:
        """Rows of the resident table of that key. `load` gives the table at its first use."""
        if key not in self._tables:
            self._tables[key] = load()
        if key not in self._rows:  # which serve every layer
            self._rows[key] = self._tables[key].index_select(0, indices)
        return self._rows[key]
