"""tiktoken's rank files. They hold neither a split rule nor special tokens: the model's code does."""

import base64
import re
from pathlib import Path

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, read_text, reading
from ggufsmith.base.progress import log
from ggufsmith.tokenizer.merging import Encode, merged
from ggufsmith.tokenizer.pieces import by_patterns
from ggufsmith.tokenizer.split_rules import split_rule
from ggufsmith.tokenizer.stored import Context, StoredTokenizer
from ggufsmith.tokenizer.vocabulary import BYTE_LEVEL, in_byte_alphabet

_LINE = r"([A-Za-z0-9+/]+={0,2}) (\d+)"
# By how the file's name, or else the model's type, starts.
_RULES = {
    "qwen": "qwen2",
    "arcade100k": "qwen2",
    "cl100k": "llama-bpe",
    "o200k": "gpt-4o",
    "gpt_oss": "gpt-4o",
    "kimi": "kimi-k2",
    "r50k": "gpt-2",
    "p50k": "gpt-2",
}
_QWEN_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205)))


def is_tiktoken(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return re.fullmatch(_LINE.encode(), file.readline(1024).rstrip()) is not None


def _read_ranks(path: Path) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(read_text(path).rstrip().split("\n"), 1):
        try:
            token, rank = line.split()
            ranks[in_byte_alphabet(base64.b64decode(token, validate=True))] = int(rank)
        except ValueError:
            raise InputError(
                f"{path}, line {number}, is not a token in base64 and its rank", DOWNLOAD_AGAIN
            ) from None
    if not ranks.keys() >= set(in_byte_alphabet(bytes(range(256)))):
        raise InputError(f"{path} lacks a token for some bytes", DOWNLOAD_AGAIN)
    return ranks


def from_ranks(ranks: dict[str, int], rule: str) -> StoredTokenizer:
    """A tokenizer from tiktoken's ranks. A token's rank is also its id."""

    def encode(word: str) -> list[int]:
        word = in_byte_alphabet(word.encode())
        return [ranks[word]] if word in ranks else [ranks[piece] for piece in merged(word, ranks)]

    def original() -> Encode:
        return by_patterns(split_rule(rule).patterns, encode)

    return StoredTokenizer(
        model=BYTE_LEVEL,
        tokens={rank: token for token, rank in ranks.items()},
        original=original,
        split_rule=rule,
        # tiktoken joins any two tokens that spell a third, in the order of that one's rank.
        merges=[
            f"{token[:cut]} {token[cut:]}"
            for token in sorted(ranks, key=ranks.__getitem__)
            for cut in range(1, len(token))
            if token[:cut] in ranks and token[cut:] in ranks
        ],
    )


def read_tiktoken(path: Path, context: Context) -> StoredTokenizer:
    ranks = _read_ranks(path)
    names = path.name, context.model_type
    known = (rule for name in names for start, rule in _RULES.items() if name.startswith(start))
    rule = context.split_rule or next(known, "")
    if not rule:
        if "auto_map" in context.options:
            raise UnsupportedError(
                f"the rule by which {path} splits text is in the model's own code, which is not run",
                "Name it with --split-rule.",
            )
        rule = "llama-bpe"
        log.info(f"{path.name} has no split rule; taking {rule}, as transformers does (see --split-rule)")

    stored = from_ranks(ranks, rule)
    if "qwen" in (path.stem, context.model_type) and not context.options.get("added_tokens_decoder"):
        stored.tokens |= enumerate(_QWEN_TOKENS, len(ranks))
        stored.defaults = {"eos_token": _QWEN_TOKENS[0], "additional_special_tokens": list(_QWEN_TOKENS)}
    return stored
