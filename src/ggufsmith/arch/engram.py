"""The constants of Engram's hash. A checkpoint stores none of them: they follow from config and tokens."""

from collections.abc import Iterator
from itertools import accumulate, count, islice
from math import isqrt
from pathlib import Path

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.parts.ngrams import MULTIPLIERS, OFFSETS, SIZES, TOKEN_MAP
from ggufsmith.base.errors import InputError
from ggufsmith.formats.metadata import Kind, Value

# llama.cpp's limits, over all layers.
_MOST_MULTIPLIERS = 8
_MOST_HEADS = 64
_MOST_ROWS = 2**31 - 1


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(2, start)) if all(n % factor for factor in range(2, isqrt(n) + 1)))


def head_sizes(config: Config) -> list[int]:
    """The rows of each head, layer after layer. They are consecutive primes."""
    layers = len(config.numbers("engram_layer_ids"))
    length = config.count("engram_max_ngram_size")
    heads = (length - 1) * config.count("engram_n_heads")
    if length < 2 or layers * length > _MOST_MULTIPLIERS:
        hint = f"llama.cpp takes 2 or more, and {_MOST_MULTIPLIERS} over all of Engram's layers."
        raise config.unsupported("engram_max_ngram_size", hint)
    if layers * heads > _MOST_HEADS:
        raise config.unsupported(
            "engram_n_heads", f"llama.cpp has {_MOST_HEADS} over all layers and lengths."
        )
    least = config.values.get("engram_vocab_size")  # which is published above the limit of other sizes
    if type(least) is not int or not 0 < least <= _MOST_ROWS:
        raise config.invalid("engram_vocab_size", f"a whole number from 1 to {_MOST_ROWS:,}")
    sizes = list(islice(_primes_from(least), layers * heads))
    rows = [sum(sizes[first : first + heads]) for first in range(0, len(sizes), heads)]
    if config.numbers("engram_num_embeddings") != rows:
        raise config.invalid("engram_num_embeddings", f"{rows}, the sums of its heads' sizes")
    if sum(rows) > _MOST_ROWS:
        raise config.unsupported("engram_num_embeddings", f"llama.cpp takes {_MOST_ROWS} rows in all.")
    return sizes


def multipliers(config: Config) -> list[int]:
    """Odd numbers from a seed for each layer, whose product with any class fits 63 bits."""
    bound = (2**63 - 1) // config.count("engram_compressed_vocab_size") // 2
    length = config.count("engram_max_ngram_size")
    generators = (np.random.default_rng(10007 * layer) for layer in config.numbers("engram_layer_ids"))
    return [2 * int(x) + 1 for generator in generators for x in generator.integers(0, bound, length)]


def token_classes(path: Path) -> list[int]:
    """Each token's class. Tokens share one if they differ only in case, accents or whitespace."""
    from tokenizers import Regex, Tokenizer, normalizers

    tokenizer = Tokenizer.from_file(str(path))
    folding = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex("[ \t\r\n]+"), " "),
        ]
    )
    stripping = normalizers.Strip()

    def reading(token: int) -> str:
        text = str(tokenizer.decode([token], skip_special_tokens=False))
        if "\N{REPLACEMENT CHARACTER}" in text:  # part of a character
            return str(tokenizer.id_to_token(token))
        folded = folding.normalize_str(text)
        return " " if folded == " " else stripping.normalize_str(folded) or text

    classes: dict[str, int] = {}
    return [classes.setdefault(reading(token), len(classes)) for token in range(tokenizer.get_vocab_size())]


def engram_keys(config: Config, folder: Path) -> dict[str, Value]:
    if not config.numbers("engram_layer_ids", []):
        return {}
    sizes = head_sizes(config)
    path = folder / "tokenizer.json"
    classes = token_classes(path) if path.exists() else []
    expected = config.count("vocab_size"), config.count("engram_compressed_vocab_size")
    if (len(classes), len(set(classes))) != expected:
        raise InputError(
            f"{config.label} hashes {expected[0]} tokens in {expected[1]} classes, "
            f"but the tokenizer.json beside it gives {len(classes)} in {len(set(classes))}",
            "Restore the model's own tokenizer.",
        )
    return {
        MULTIPLIERS: Value(Kind.UINT64, multipliers(config)),
        OFFSETS: Value(Kind.UINT64, [0, *accumulate(sizes[:-1])]),
        SIZES: Value(Kind.UINT64, sizes),
        TOKEN_MAP: Value(Kind.INT32, classes),
    }
