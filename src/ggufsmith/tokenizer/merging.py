"""Byte-pair merging, and the memory of words that makes it quick."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from itertools import pairwise
from operator import iadd

Encode = Callable[[str], list[int]]

_NEVER = 1 << 29
_WINDOW = 40
_SHORT = 96
_MOST_WORDS = 1 << 17


class _KnownWords(dict[str, list[int]]):
    """The ids of words, which are encoded at their first lookup. Long words are not kept."""

    def __init__(self, encode: Encode) -> None:
        super().__init__()
        self._encode = encode

    def __missing__(self, word: str) -> list[int]:
        ids = self._encode(word)
        if len(word) <= _SHORT and len(self) < _MOST_WORDS:
            self[word] = ids
        return ids


def by_words(split: Callable[[str], Iterable[str]], encode: Encode) -> Encode:
    """Encodes a text's words in turn, and each short one only once. A known word runs no Python code."""
    ids_of = _KnownWords(encode).__getitem__
    return lambda text: reduce(iadd, map(ids_of, filter(None, split(text))), [])


def merged(word: str, ranks: Mapping[str, int], gap: str = "") -> list[str]:
    """Joins the neighbours of lowest rank, leftmost first, until no pair has a rank. A pair's key is
    its two pieces with `gap` between them.

    A long word is merged a window at a time. That is exact, because a row of pieces is the result
    if each two neighbours, merged alone, come out as they are."""
    pieces = _merged_at_once(word[:_WINDOW], ranks, gap)
    for start in range(_WINDOW, len(word), _WINDOW):
        text = word[start : start + _WINDOW]
        while True:
            text = pieces.pop() + text
            new = _merged_at_once(text, ranks, gap)
            if not pieces or _merged_at_once(pieces[-1] + new[0], ranks, gap) == [pieces[-1], new[0]]:
                break
        pieces += new
    return pieces


def _merged_at_once(word: str, ranks: Mapping[str, int], gap: str) -> list[str]:
    rank = ranks.get
    pieces = list(word)
    pairs = [rank(left + gap + right, _NEVER) for left, right in pairwise(word)]
    while pairs and (best := min(pairs)) < _NEVER:
        at = pairs.index(best)
        del pairs[at]
        pieces[at] = piece = pieces[at] + pieces.pop(at + 1)
        if at:
            pairs[at - 1] = rank(pieces[at - 1] + gap + piece, _NEVER)
        if at < len(pairs):
            pairs[at] = rank(piece + gap + pieces[at + 1], _NEVER)
    return pieces
