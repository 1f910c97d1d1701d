"""The rules by which byte-level BPE splits text into words, under llama.cpp's names for them."""

from dataclasses import dataclass
from typing import Any

from ggufsmith.base.errors import UnsupportedError, nearest


@dataclass(frozen=True)
class SplitRule:
    """Each pattern in turn cuts the pieces at its matches. With `whole_words`, a word that is a token
    skips the merges. The first name is the one written. Where llama.cpp only approximates the
    patterns, `approximation` is what it runs."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    whole_words: bool = False
    approximation: tuple[str, ...] = ()


_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UNICODE_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASCII_CASES = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"


def _llama3(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(names: tuple[str, ...], ending: str, digits: str, whole_words: bool = False) -> SplitRule:
    def pattern(upper: str, lower: str) -> str:
        words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
        return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

    return SplitRule(names, (pattern(*_UNICODE_CASES),), whole_words, (pattern(*_ASCII_CASES),))


RULES = (
    SplitRule(("gpt-2", "phi-2", "mpt", "olmo"), (_GPT2,)),
    SplitRule(("smollm", "starcoder", "refact", "codeshell", "command-r"), (_DIGIT, _GPT2)),
    SplitRule(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"), (_llama3(r"\p{N}{1,3}"),), whole_words=True
    ),
    SplitRule(("dbrx", "smaug-bpe"), (_llama3(r"\p{N}{1,3}"),)),
    SplitRule(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_llama3(_DIGIT),)),
    _by_case(("tekken",), "", _DIGIT, whole_words=True),
    _by_case(("gpt-4o", "llama4"), f"{_CONTRACTION}?", r"\p{N}{1,3}"),
    SplitRule(("falcon",), (r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, "[0-9][0-9][0-9]")),
    SplitRule(("deepseek-coder",), ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", _DIGIT)),
    SplitRule(("default",), (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
)

_BY_NAME = {name: rule for rule in RULES for name in rule.names}


def split_rule(name: str) -> SplitRule:
    if name not in _BY_NAME:
        raise UnsupportedError(f"the split rule {name!r} is not supported", nearest(name, _BY_NAME))
    return _BY_NAME[name]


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
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": single}:
            return [_DIGIT if single else r"\p{N}+"]
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated"}:
            return [regex]
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Removed", "invert": True}:
            return [regex]  # the same as isolating, for the known patterns, which match every character
    return [f"<{step['type']}>"]


def recognise(pre_tokenizer: Any, whole_words: bool) -> SplitRule | None:
    """The rule with this pre-tokenizer's structure, preferring one that agrees on `whole_words`."""

    def spelled(patterns: Any) -> list[str]:
        return [pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns]

    found = spelled(pattern for step in steps(pre_tokenizer) for pattern in _patterns(step))
    matches = [rule for rule in RULES if spelled(rule.patterns) == found]
    return min(matches, key=lambda rule: rule.whole_words != whole_words, default=None)
