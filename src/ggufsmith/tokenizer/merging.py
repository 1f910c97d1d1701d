"""Byte-pair merging, and the memory of words that makes it quick."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

Encode = Callable[[str], list[int]]

_NEVER = 1 << 29
_WINDOW = 40
_SHORT = 96
_MOST_WORDS = 1 << 17


def by_words(split: Callable[[str], Iterable[str]], encode: Encode) -> Encode:
    """Encodes a text's words in turn, and each short one only once."""
    known: dict[str, list[int]] = {}

    def encode_words(text: str) -> list[int]:
        ids = []
        for word in filter(None, split(text)):
            found = known.get(word)
            if found is None:
                found = encode(word)
                if len(word) <= _SHORT and len(known) < _MOST_WORDS:
                    known[word] = found
            ids += found
        return ids

    return encode_words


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
