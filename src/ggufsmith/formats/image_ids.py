"""The ids that stand for an image's tokens, among the ids of a text.

An image id is negative, and holds a view's number and the token's position in that view. A view's number
comes from its content, so that equal ids are equal input.
"""

from typing import Any, TypeVar

from numpy.typing import NDArray

T = TypeVar("T", int, NDArray[Any])

_POSITION_BITS = 13
_POSITION_MASK = (1 << _POSITION_BITS) - 1
VIEWS = 1 << (63 - 2 * _POSITION_BITS)


def image_id(view: int, row: int, column: int) -> int:
    return ~((view << _POSITION_BITS | row) << _POSITION_BITS | column)


def view_of(ids: T) -> T:
    """The number of an image id's view, which is negative for a token of text."""
    views: T = ~ids >> 2 * _POSITION_BITS
    return views


def position_of(ids: T) -> tuple[T, T]:
    """The row and column of an image id in its view."""
    return ~ids >> _POSITION_BITS & _POSITION_MASK, ~ids & _POSITION_MASK
