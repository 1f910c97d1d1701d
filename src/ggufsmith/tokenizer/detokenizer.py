"""From tokens back to text."""

import codecs
from collections.abc import Iterable

from gguf import TokenType

from ggufsmith.tokenizer.vocabulary import BYTE_LEVEL, SPACE, Vocabulary, in_byte_alphabet

_BYTE_OF = {character: byte for byte, character in enumerate(in_byte_alphabet(bytes(range(256))))}


class Detokenizer:
    """Turns one sequence's ids into text.

    A character that is cut between tokens comes with the last of them.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def _bytes(self, token: int) -> bytes:
        text = self._vocabulary.tokens[token]
        type = self._vocabulary.types[token]
        if type == TokenType.BYTE:
            return bytes.fromhex(text[3:5])
        if type in (TokenType.CONTROL, TokenType.UNUSED):
            return b""
        if type == TokenType.NORMAL and self._vocabulary.model != BYTE_LEVEL:
            text = text.replace(SPACE, " ")
        elif type == TokenType.NORMAL and _BYTE_OF.keys() >= set(text):
            return bytes(map(_BYTE_OF.__getitem__, text))
        return text.encode(errors="surrogateescape")

    def __call__(self, token: int) -> str:
        """Control tokens have no text."""
        return self._decoder.decode(self._bytes(token))

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


def spelled_out(vocabulary: Vocabulary, ids: Iterable[int]) -> str:
    """The text of some ids, with control tokens spelled out."""
    spell = Detokenizer(vocabulary)
    pieces = (vocabulary.tokens[id] if vocabulary.types[id] == TokenType.CONTROL else spell(id) for id in ids)
    return "".join(pieces) + spell.finish()
