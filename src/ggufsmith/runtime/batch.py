"""A batch of tokens, and where each of its sequences stands."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.formats.image_ids import position_of, view_of

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Cursor:
    """A sequence's slot in a cache, and the cell and position of its next token. `earlier` are the
    positions of the cells before that, unless they count up to it one by one."""

    slot: int
    cell: int = 0
    position: int = 0
    earlier: Positions | None = field(default=None, compare=False)

    def positions(self, count: int) -> Positions:
        """Of its cells so far, and of so many more."""
        earlier = np.arange(-self.cell, 0) + self.position if self.earlier is None else self.earlier
        return np.concatenate([earlier, self.position + np.arange(count)])


@dataclass(frozen=True)
class TokenBatch:
    """`tokens` are [sequences, count], on the host. `context` is the length that the run was set up for."""

    tokens: Tensor
    cursors: tuple[Cursor, ...]
    context: int

    @classmethod
    def whole(cls, tokens: Tensor) -> "TokenBatch":
        return cls(tokens, tuple(map(Cursor, range(len(tokens)))), tokens.shape[1])

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Each sequence's first position, or just one if that is the same for all."""
        starts = tuple(cursor.position for cursor in self.cursors)
        return starts[:1] if len(set(starts)) == 1 else starts

    @property
    def positions(self) -> Positions:
        """[sequences or 1, count]."""
        return np.add.outer(self.starts, np.arange(self.tokens.shape[1]))

    @cached_property
    def has_images(self) -> bool:
        return bool((self.tokens < 0).any())

    @cached_property
    def grid_positions(self) -> Positions:
        """[sequences, count, 3], for models that place an image's tokens in time, row and column. What
        follows an image goes on from the largest of those."""
        positions = []
        for cursor, ids in zip(self.cursors, self.tokens.tolist(), strict=True):
            start = cursor.position
            for view, run in groupby(ids, view_of):
                offsets = [(at,) * 3 if view < 0 else (0, *position_of(id)) for at, id in enumerate(run)]
                positions.append(start + np.array(offsets))
                start = positions[-1].max() + 1
        return np.concatenate(positions).reshape(*self.tokens.shape, 3)

    def split(self, x: Tensor, *sizes: int) -> Tensor:
        """As [sequences, count, *sizes]."""
        return x.reshape(*self.tokens.shape, *sizes)
