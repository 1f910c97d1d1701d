"""How much of a text was used. It stands apart so that reports need no tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Coverage:
    """That many `chunks` of those `available`. For a text too large to tokenize, the second is
    `estimated`."""

    chunks: int
    available: int
    estimated: bool = False

    def __str__(self) -> str:
        return f"{self.chunks:,} of {'about ' if self.estimated else ''}{self.available:,} chunks"
