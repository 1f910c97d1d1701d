"""The ids that stand for an image's tokens, among those of a text. They are negative, and tell the view that
they are of and their place in it. A view's number comes from its content, so that equal ids are equal
input."""

from typing import Any, TypeVar

from numpy.typing import NDArray

T = TypeVar("T", int, NDArray[Any])

_POSITION_BITS = 13
_POSITION_MASK = (1 << _POSITION_BITS) - 1
VIEWS = 1 << (63 - 2 * _POSITION_BITS)


def image_id(view: int, row: int, column: int) -> int:
    return ~((view << _POSITION_BITS | row) << _POSITION_BITS | column)


def view_of(ids: T) -> T:
    """Negative for a token of text."""
    views: T = ~ids >> 2 * _POSITION_BITS
    return views


def position_of(ids: T) -> tuple[T, T]:
    """Its row and column."""
    return ~ids >> _POSITION_BITS & _POSITION_MASK, ~ids & _POSITION_MASK
