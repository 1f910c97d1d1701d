"""Byte-pair merging, and the memory of words that makes it quick."""

import heapq
from array import array
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, pairwise

_NEVER = 1 << 29
_SHORT = 96
_MOST_WORDS = 1 << 17


class ByWord(dict[str, list[int]]):
    """Encodes words in turn, and each short one only once."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> list[int]:
        ids = self._encode(word)
        if len(word) <= _SHORT and len(self) < _MOST_WORDS:
            self[word] = ids
        return ids

    def __call__(self, words: Iterable[str]) -> list[int]:
        return list(chain.from_iterable(map(self.__getitem__, filter(None, words))))


def merged(word: str, ranks: Mapping[str, int], gap: str = "") -> Iterable[str]:
    """Joins the neighbours of lowest rank, leftmost first, until no pair has a rank. A pair's key is
    its two pieces with `gap` between them."""
    if len(word) > _SHORT:
        return _merged_by_heap(word, ranks, gap)
    rank, pieces = ranks.get, list(word)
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


def _merged_by_heap(word: str, ranks: Mapping[str, int], gap: str) -> Iterable[str]:
    rank, size = ranks.get, len(word)
    # By the position at which a piece starts: its end (0 once absorbed), the start of the piece
    # before it, and its rank with the piece after it.
    ends, before = array("i", range(1, size + 1)), array("i", range(-1, size))
    pairs = array("i", chain((rank(left + gap + right, _NEVER) for left, right in pairwise(word)), [_NEVER]))
    queue = [pair * size + at for at, pair in enumerate(pairs) if pair < _NEVER]
    heapq.heapify(queue)
    while queue:
        pair, at = divmod(heapq.heappop(queue), size)
        if pairs[at] != pair:
            continue
        absorbed = ends[at]
        ends[at] = end = ends[absorbed]
        ends[absorbed], before[end], pairs[absorbed], pairs[at] = 0, at, _NEVER, _NEVER
        for left in (before[at], at):
            if left >= 0 and (right := ends[left]) < size:
                pairs[left] = pair = rank(word[left:right] + gap + word[right : ends[right]], _NEVER)
                if pair < _NEVER:
                    heapq.heappush(queue, pair * size + left)
    return (word[start:end] for start, end in enumerate(ends) if end)
