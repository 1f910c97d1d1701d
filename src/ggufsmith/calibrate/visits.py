"""Which tokens met which matrix of a stack, and how much each counts. The table is on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Doubles
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.states import States

# `token` and `row` count within the batch. `root` is that of the visit's weight. A `first` token starts a
# chunk.
_VISIT = np.dtype(
    [("matrix", "i8"), ("batch", "i8"), ("token", "i8"), ("row", "i8"), ("root", "f4"), ("first", "?")]
)


def batch_visits(batch: int, rows: int, route: Route | None, context: int) -> NDArray[Any]:
    """An expert counts a token by its share. Heads are like experts that have no shares."""
    if route is None or route.owners is None:
        matrices, tokens, shares = np.zeros(rows, np.int64), np.arange(rows), None
    else:
        counts = route.offsets.diff().cpu().numpy()
        matrices, tokens, shares = (
            np.arange(len(counts)).repeat(counts),
            route.owners.cpu().numpy(),
            route.shares,
        )
    table = np.empty(len(tokens), _VISIT)
    table["matrix"], table["batch"], table["token"], table["row"] = (
        matrices,
        batch,
        tokens,
        np.arange(len(tokens)),
    )
    table["root"], table["first"] = (
        1 if shares is None else shares.detach().cpu().numpy(),
        tokens % context == 0,
    )
    return table


@dataclass(frozen=True)
class Visits:
    """In order of matrix, and then of batch."""

    table: NDArray[Any]
    matrices: int

    @classmethod
    def of(cls, batches: list[NDArray[Any]], matrices: int) -> "Visits":
        table = np.concatenate(batches)
        return cls(table[np.argsort(table["matrix"], kind="stable")], matrices)

    @property
    def offsets(self) -> list[int]:
        return [*map(int, np.searchsorted(self.table["matrix"], np.arange(self.matrices + 1)))]

    def to(self, matrices: slice) -> "Visits":
        offsets = self.offsets
        table = self.table[offsets[matrices.start] : offsets[matrices.stop]].copy()
        table["matrix"] -= matrices.start
        return Visits(table, matrices.stop - matrices.start)

    def where(self, chosen: NDArray[np.bool_]) -> "Visits":
        return Visits(self.table[chosen], self.matrices)

    def by_batch(self) -> list["Visits"]:
        return [self.where(self.table["batch"] == batch) for batch in np.unique(self.table["batch"])]

    @property
    def effective_tokens(self) -> Doubles:
        """For each matrix, how many equally weighted tokens would be as reliable."""
        weights = np.square(self.table["root"], dtype=np.float64)
        total, squares = (np.bincount(self.table["matrix"], x, self.matrices) for x in (weights, weights**2))
        tokens: Doubles = total**2 / np.maximum(squares, 1e-300)
        return tokens

    def gather(self, algebra: Algebra, states: States, *, by_token: bool) -> Tensor:
        """Their rows of the states, times their roots. A row there is a token or else a visit."""
        batches, rows = self.table["batch"], self.table["token" if by_token else "row"]
        parts = [states.rows(batch, rows[batches == batch]) for batch in np.unique(batches).tolist() or [0]]
        x = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.matrices > 1:
            x = x.index_select(0, algebra.place(np.argsort(batches, kind="stable").argsort()))
        roots = self.table["root"].copy()
        return x if (roots == 1).all() else x.mul_(algebra.place(roots)[:, None])
