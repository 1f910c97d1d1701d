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
    """A sequence's slot in a KV cache, and the cell and position of its next token.

    `earlier` are the positions of the cells so far. It is None where they count up to `position` one by one.
    """

    slot: int
    cell: int = 0
    position: int = 0
    earlier: Positions | None = field(default=None, compare=False)

    def positions(self, count: int) -> Positions:
        """The positions of the cells so far, and of `count` more tokens."""
        earlier = np.arange(-self.cell, 0) + self.position if self.earlier is None else self.earlier
        return np.concatenate([earlier, self.position + np.arange(count)])


@dataclass(frozen=True)
class TokenBatch:
    """Token ids [sequences, count] on the host, with a cursor for each sequence.

    An image's tokens have negative ids. `context` is the length that the run was set up for.
    """

    tokens: Tensor
    cursors: tuple[Cursor, ...]
    context: int

    @classmethod
    def whole(cls, tokens: Tensor) -> "TokenBatch":
        """A batch of complete sequences, which need no cache."""
        cursors = tuple(Cursor(slot) for slot in range(len(tokens)))
        return cls(tokens, cursors, context=tokens.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        """The count of sequences, and of tokens in each."""
        return self.tokens.shape[0], self.tokens.shape[1]

    @property
    def end(self) -> int:
        """A bound that every token's position is below."""
        return max(self.starts) + self.shape[1]

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Each sequence's first position, or a single position if all sequences start there."""
        starts = tuple(cursor.position for cursor in self.cursors)
        return starts[:1] if len(set(starts)) == 1 else starts

    @property
    def positions(self) -> Positions:
        """Each token's position: [sequences or 1, count]."""
        return np.add.outer(self.starts, np.arange(self.tokens.shape[1]))

    @cached_property
    def has_images(self) -> bool:
        return bool((self.tokens < 0).any())

    @cached_property
    def grid_positions(self) -> Positions:
        """Each token's time, row and column for M-RoPE: [sequences, count, 3].

        A text token has the same position on all three axes. Text goes on after an image's largest position.
        """
        segments = []
        for cursor, ids in zip(self.cursors, self.tokens.tolist(), strict=True):
            start = cursor.position
            for view, segment in groupby(ids, view_of):
                if view < 0:
                    offsets = [(index, index, index) for index, _ in enumerate(segment)]
                else:
                    offsets = [(0, *position_of(id)) for id in segment]
                segments.append(start + np.array(offsets))
                start = segments[-1].max() + 1
        return np.concatenate(segments).reshape(*self.tokens.shape, 3)

    def split(self, x: Tensor, *sizes: int) -> Tensor:
        """Reshapes x from [sequences * count, ...] to [sequences, count, *sizes]."""
        return x.reshape(*self.shape, *sizes)
