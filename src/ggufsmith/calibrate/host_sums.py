"""Sums on the host of figures that a device computes, which are collected without waiting for each."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from ggufsmith.cache.arrays import Array
from ggufsmith.cache.snapshot import Table
from ggufsmith.kernels.devices import Download


class HostSums:
    """Vectors in float64 by name, which a snapshot can hold. Only reading them waits for the device."""

    def __init__(self) -> None:
        self._sums = Table()
        self._pending = deque[tuple[str, Download, float]]()

    def add(self, name: str, values: Download, factor: float = 1) -> None:
        """Adds the values, flattened and times the factor, to the sum of that name."""
        self._pending.append((name, values, factor))
        while self._pending and self._pending[0][1].is_ready:
            self._collect_one()

    def _collect_one(self) -> None:
        name, values, factor = self._pending.popleft()
        self._sums[name] = self._sums.get(name, 0) + factor * values.array().astype(np.float64).ravel()

    @property
    def table(self) -> Table:
        while self._pending:
            self._collect_one()
        return self._sums

    def __getitem__(self, name: str) -> Array:
        return self.table[name]

    def save(self) -> Iterator[Array]:
        return self.table.save()

    def restore(self, batches: Iterable[Array]) -> None:
        self._sums.restore(batches)
