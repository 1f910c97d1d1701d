"""SentencePiece's compiled normalization rules: a double-array trie of byte strings, then what
replaces each, ended by a zero."""

from functools import lru_cache

import numpy as np

from ggufsmith.base.errors import InputError


class CharsMap:
    def __init__(self, data: bytes) -> None:
        end = 4 + int.from_bytes(data[:4], "little")
        if end % 4 or not 4 < end < len(data):
            raise InputError("the tokenizer's character map is damaged", "Convert the model again.")
        self._units: list[int] = np.frombuffer(data[4:end], "<u4").tolist()
        self._replacements = data[end:]
        self._cached = lru_cache(1 << 16)(self._normalize)

    def __call__(self, text: str) -> str:
        return " ".join(map(self._cached, text.split(" ")))

    def _unit(self, node: int) -> int:
        return self._units[node] if node < len(self._units) else 1 << 31

    def _children(self, node: int) -> int:
        unit = self._unit(node)
        return node ^ (unit >> 10 << (8 if unit & 512 else 0))

    def _normalize(self, word: str) -> str:
        """A word with the map's rules applied. At each position, the longest rule applies."""
        data = word.encode()
        result = bytearray()
        start = 0
        while start < len(data):
            replacement = data[start : start + 1]
            end = start + 1
            node = 0
            for at in range(start, len(data)):
                node = self._children(node) ^ data[at]
                if not data[at] or self._unit(node) & 0x800000FF != data[at]:
                    break
                if self._unit(node) & 256:
                    offset = self._unit(self._children(node)) & 0x7FFFFFFF
                    replacement = self._replacements[offset : self._replacements.find(0, offset)]
                    end = at + 1
            result += replacement
            start = end
        return result.decode(errors="replace")
