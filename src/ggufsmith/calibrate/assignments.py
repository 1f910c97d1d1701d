"""Token-to-expert assignments: which tokens met which matrix of a stack, and with what routing weight.

The table is on the host. A dense matrix is a stack of one, which every token meets with a weight of 1.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Doubles
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.operands import Route
from ggufsmith.runtime.states import States

ALL_COLUMNS = slice(None)

_ASSIGNMENT = np.dtype(
    [
        ("matrix", "i8"),
        ("batch", "i8"),
        ("token", "i8"),  # within the batch
        ("row", "i8"),  # within the batch's assignments
        ("weight", "f4"),  # by which the input is multiplied, so it counts squared in a Hessian
        ("first", "?"),  # whether the token starts a chunk
    ]
)


class BatchAssignments:
    """The assignments of one batch's matmul, whose input has that many rows, while they come to the host.

    Heads are experts without weights.
    """

    def __init__(self, algebra: Algebra, rows: int, route: Route | None, context: int) -> None:
        self._rows = rows
        self._context = context
        self._offsets = None
        self._weights = None
        if route and route.token_indices is not None:
            self._offsets = algebra.download(route.offsets)
            self._tokens = algebra.download(route.token_indices)
            self._weights = None if route.weights is None else algebra.download(route.weights)

    def table(self, batch: int) -> NDArray[Any]:
        counts = np.diff(self._offsets.array()) if self._offsets else np.array([self._rows])
        tokens = self._tokens.array() if self._offsets else np.arange(self._rows)
        table = np.empty(len(tokens), _ASSIGNMENT)
        table["matrix"] = np.arange(len(counts)).repeat(counts)
        table["batch"] = batch
        table["token"] = tokens
        table["row"] = np.arange(len(tokens))
        table["weight"] = self._weights.array() if self._weights else 1
        table["first"] = tokens % self._context == 0
        return table


@dataclass(frozen=True)
class Assignments:
    """A table of assignments to that many `matrices`, in order of matrix and then of batch."""

    table: NDArray[Any]
    matrices: int

    @classmethod
    def of(cls, batches: list[BatchAssignments], matrices: int) -> "Assignments":
        table = np.concatenate([batch.table(index) for index, batch in enumerate(batches)])
        return cls(table[np.argsort(table["matrix"], kind="stable")], matrices)

    @cached_property
    def offsets(self) -> list[int]:
        """Where each matrix's assignments start, and where the last one's end."""
        return [*map(int, np.searchsorted(self.table["matrix"], np.arange(self.matrices + 1)))]

    def to(self, matrices: slice) -> "Assignments":
        """The assignments to a range of the matrices, which are numbered from 0 again."""
        offsets = self.offsets
        table = self.table[offsets[matrices.start] : offsets[matrices.stop]].copy()
        table["matrix"] -= matrices.start
        return Assignments(table, matrices.stop - matrices.start)

    def where(self, chosen: NDArray[np.bool_]) -> "Assignments":
        return Assignments(self.table[chosen], self.matrices)

    def by_batch(self) -> list["Assignments"]:
        return [self.where(self.table["batch"] == batch) for batch in np.unique(self.table["batch"])]

    @property
    def effective_tokens(self) -> Doubles:
        """For each matrix, how many equally weighted tokens would be as reliable."""
        weights = np.square(self.table["weight"], dtype=np.float64)
        total = np.bincount(self.table["matrix"], weights, self.matrices)
        squares = np.bincount(self.table["matrix"], weights**2, self.matrices)
        tokens: Doubles = total**2 / np.maximum(squares, 1e-300)
        return tokens

    def gather(
        self, algebra: Algebra, states: States, *, by_token: bool, columns: slice = ALL_COLUMNS
    ) -> Tensor:
        """Each assignment's row of the states, times its weight: [assignments, width].

        The states have a row for each token or, unless `by_token`, for each assignment.
        """
        batches = self.table["batch"]
        rows = self.table["token" if by_token else "row"]
        present = np.unique(batches).tolist() or [0]
        parts = [states.rows(batch, rows[batches == batch], columns) for batch in present]
        x = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.matrices > 1 and len(parts) > 1:  # from the order of batches back to that of matrices
            x = x.index_select(0, algebra.from_numpy(np.argsort(batches, kind="stable").argsort()))
        weights = self.table["weight"].copy()
        return x if (weights == 1).all() else x.mul_(algebra.from_numpy(weights)[:, None])
