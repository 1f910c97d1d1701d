"""The rules by which byte-level BPE splits text into words, under llama.cpp's names for them."""

import unicodedata
from collections.abc import Callable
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
_ASCII_CASES = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"
_PUNCTUATION = r"[\p{P}\$\+<=>\^~\|`]+"
_TRIPLE = "[0-9][0-9][0-9]"
_BLOOM_STOPS = ".,!?…。，、।۔،"
_EASTERN = "[一-龥ࠀ-一가-퟿]"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4"
    "\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107"
    "\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17"
    "\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    "\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _llama3(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(names: tuple[str, ...], ending: str, digits: str, whole_words: bool = False) -> SplitRule:
    def pattern(upper: str, lower: str) -> str:
        words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
        return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

    return SplitRule(names, (pattern(*_UNICODE_CASES),), whole_words, (pattern(*_ASCII_CASES),))


def _without_spaces(characters: str) -> str:
    """In llama.cpp, no range of characters holds a space from beyond ASCII."""
    return rf"(?:(?!\s){characters})+"


def _deepseek_llm() -> SplitRule:
    words, signs = ("[\r\n]", rf"\s?[{_CASED_LETTERS}]+"), "[!-/:-~！-／：-～‘-‟\u3000-。]"
    return SplitRule(
        ("deepseek-llm",),
        (*words, rf"\s?{signs}+", r"\s+$", f"{_EASTERN}+", _DIGIT),
        approximation=(
            *words,
            rf"\s?{_without_spaces(signs)}",
            r"\s+$",
            _without_spaces(_EASTERN),
            r"\p{N}+",
        ),
    )


def _deepseek_coder() -> SplitRule:
    words = "[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"
    approximation = *words, _without_spaces(_EASTERN), _DIGIT
    return SplitRule(("deepseek-coder",), (*words, f"{_EASTERN}+", _DIGIT), approximation=approximation)


def _deepseek_v3() -> SplitRule:
    """llama.cpp does not count the tilde as a symbol."""

    def patterns(lead: str, sign: str) -> tuple[str, ...]:
        signed = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        words = rf"{signed}|{lead}?[\p{{L}}\p{{M}}]+| ?{sign}+[\r\n]*|{_SPACES}"
        return r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", words

    lead, sign = r"[^\r\n\p{L}\p{P}\p{S}]", r"[\p{P}\p{S}]"
    approximation = patterns(f"(?:~|{lead})", f"(?:(?!~){sign})")
    return SplitRule(("deepseek-v3",), patterns(lead, sign), approximation=approximation)


RULES = (
    SplitRule(("gpt-2", "phi-2", "mpt", "olmo"), (_GPT2,)),
    SplitRule(("smollm", "starcoder", "refact", "codeshell", "command-r"), (_DIGIT, _GPT2)),
    SplitRule(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "lfm2"),
        (_llama3(r"\p{N}{1,3}"),),
        whole_words=True,
    ),
    SplitRule(("dbrx", "smaug-bpe", "glm4"), (_llama3(r"\p{N}{1,3}"),)),
    SplitRule(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_llama3(_DIGIT),)),
    SplitRule(("qwen35",), (_llama3(_DIGIT, r"\p{M}"),)),
    _by_case(("tekken",), "", _DIGIT, whole_words=True),
    _by_case(("gpt-4o", "llama4"), f"{_CONTRACTION}?", r"\p{N}{1,3}"),
    SplitRule(
        ("falcon",), (_PUNCTUATION, _GPT2, r"\p{N}+", _TRIPLE), approximation=(_PUNCTUATION, _GPT2, _TRIPLE)
    ),
    SplitRule(("bloom",), (rf" ?[^(\s|[{_BLOOM_STOPS}])]+",), approximation=(rf" ?[^(\s|{_BLOOM_STOPS})]+",)),
    _deepseek_llm(),
    _deepseek_coder(),
    _deepseek_v3(),
    SplitRule(("default",), (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", _TRIPLE)),
)

_BY_NAME = {name: rule for rule in RULES for name in rule.names}


def split_rule(name: str) -> SplitRule:
    if name not in _BY_NAME:
        raise UnsupportedError(f"the split rule {name!r} is not supported", nearest(name, _BY_NAME))
    return _BY_NAME[name]


def isolating(pattern: str) -> Callable[[str], list[str]]:
    """Cuts a text before and after each match. Some pieces are empty."""
    import regex

    ascii_only = pattern.replace(_CONTRACTION, "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))")
    split: Callable[[str], list[str]] = regex.compile(f"({ascii_only})").split
    return split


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
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [_PUNCTUATION]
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
        escaped = (pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns)
        return [unicodedata.normalize("NFC", pattern) for pattern in escaped]

    found = spelled(pattern for step in steps(pre_tokenizer) for pattern in _patterns(step))
    matches = [rule for rule in RULES if spelled(rule.patterns) == found]
    return min(matches, key=lambda rule: rule.whole_words != whole_words, default=None)
