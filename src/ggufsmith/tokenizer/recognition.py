"""Which of llama.cpp's split rules a tokenizer.json has."""

import json
import random
import string
import unicodedata
from collections.abc import Iterable
from typing import Any

from ggufsmith.tokenizer.split_rules import DIGIT, GPT2, PUNCTUATION, RULES, SplitRule

# Every class of character that a rule tells apart, and runs of them.
_SCRAPS = (
    *string.printable,
    *" " * 12,
    *"\n\n\x85\xa0\u2003\u200d\u3000éÉßǅʰªΩςжЖա中龦あアー한कि्ก่\u0301٣²½Ⅷ１Ａａ！。，、।،…“—€±🦙𐐀",
    *(
        "'s",
        "'T",
        "'re",
        "'LL",
        "'Ve",
        "'d",
        "'m",
        "\r\n",
        "    ",
        " the",
        "The",
        "HTTP",
        "123",
        "45678",
        "...",
    ),
)
_RUNS = "".join(f"x{character * 600}" for character in " \n7a.中")


def steps(component: Any) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor of tokenizer.json, with its sequences flattened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    members = next(value for value in component.values() if isinstance(value, list))
    return [step for member in members for step in steps(member)]


def _patterns(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if step.get("use_regex", True) else []
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [PUNCTUATION]
        case {"type": "Digits", "individual_digits": single}:
            return [DIGIT if single else r"\p{N}+"]
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated"}:
            return [regex]
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Removed", "invert": True}:
            return [regex]  # the same as isolating, for the known patterns, which match every character
    return [f"<{step['type']}>"]


def byte_level_steps(patterns: Iterable[str]) -> dict[str, Any]:
    """The pre-tokenizer that tokenizer.json would hold for those patterns."""
    splits = [
        {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}


def _words(pre_tokenizer: Any, text: str) -> list[str] | None:
    from tokenizers import Tokenizer

    content = {"pre_tokenizer": pre_tokenizer, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    try:
        tokenizer = Tokenizer.from_str(json.dumps(content))
    except Exception:  # the tokenizers library has no narrower type
        return None
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


def _spelled(patterns: Iterable[str]) -> list[str]:
    escaped = (pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns)
    return [unicodedata.normalize("NFC", pattern) for pattern in escaped]


def recognise(pre_tokenizer: Any, whole_words: bool, *, recent: bool = False) -> SplitRule | None:
    """The rule that cuts text as this pre-tokenizer does, preferring one that agrees on `whole_words`. One
    that is spelled in another way is tried on a text in which all kinds of characters meet."""
    rules = [rule for rule in RULES if recent or not rule.recent]
    found = _spelled(pattern for step in steps(pre_tokenizer) for pattern in _patterns(step))
    matches = [rule for rule in rules if _spelled(rule.patterns) == found]
    if not matches:
        text = "".join(random.Random(0).choices(_SCRAPS, k=40_000)) + _RUNS
        words = _words(pre_tokenizer, text)
        matches = [rule for rule in rules if _words(byte_level_steps(rule.patterns), text) == words]
    return min(matches, key=lambda rule: rule.whole_words != whole_words, default=None)
