"""The rules by which byte-level BPE splits text into words, under llama.cpp's names for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ggufsmith.base.errors import UnsupportedError, nearest


@dataclass(frozen=True)
class SplitRule:
    """A pre-tokenizer of byte-level BPE, under llama.cpp's names for it.

    Each pattern in turn cuts the pieces at its matches. With `whole_words`, a word that is a token skips the
    merges. The first name is the one written. Where llama.cpp only approximates the patterns, `approximation`
    is what it runs. `adds_bos` is for a file that does not say. A rule that is `recent` is unknown to build
    9222, or differs there, and is written only by its name, or for a family that is as recent.
    """

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    whole_words: bool = False
    approximation: tuple[str, ...] = ()
    adds_bos: bool = False
    recent: bool = False


DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UNICODE_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASCII_CASES = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"
PUNCTUATION = r"[\p{P}\$\+<=>\^~\|`]+"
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


def _rule(names: str, *patterns: str, **traits: Any) -> SplitRule:
    return SplitRule(tuple(names.split()), patterns, **traits)


def _llama3(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(names: str, ending: str, digits: str, **traits: bool) -> SplitRule:
    def pattern(upper: str, lower: str) -> str:
        words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
        return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

    return _rule(names, pattern(*_UNICODE_CASES), approximation=(pattern(*_ASCII_CASES),), **traits)


def _without_spaces(characters: str) -> str:
    """A character class less the non-ASCII spaces, which no range holds in llama.cpp."""
    return rf"(?:(?!\s){characters})+"


def _deepseek_llm() -> SplitRule:
    words = ("[\r\n]", rf"\s?[{_CASED_LETTERS}]+")
    signs = "[!-/:-~！-／：-～‘-‟\u3000-。]"
    return SplitRule(
        ("deepseek-llm",),
        (*words, rf"\s?{signs}+", r"\s+$", f"{_EASTERN}+", DIGIT),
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
    approximation = *words, _without_spaces(_EASTERN), DIGIT
    return SplitRule(("deepseek-coder",), (*words, f"{_EASTERN}+", DIGIT), approximation=approximation)


def _kimi() -> SplitRule:
    """Kimi's split rule. llama.cpp does not cut a word where its case changes."""

    def pattern(words: str) -> str:
        return rf"\p{{Han}}+|{words}|{_TRIPLES}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"

    upper, lower, letter = (rf"(?:(?!\p{{Han}}){cases})" for cases in (*_UNICODE_CASES, r"\p{L}"))
    ending = f"{_CONTRACTION}?"
    by_case = pattern(f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}")
    return _rule("kimi-k2", by_case, approximation=(pattern(f"{_LEAD}{letter}+{ending}"),))


_TRIPLES = r"\p{N}{1,3}"
_DEEPSEEK_V3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)

RULES = (
    _rule(
        "gpt-2 phi-2 mpt olmo jais exaone4 trillion granite-docling gigachat a.x-4.0 mellum modern-bert "
        "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        GPT2,
    ),
    _rule("smollm starcoder refact codeshell command-r exaone minerva-7b mellum2", DIGIT, GPT2),
    _rule(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano",
        _llama3(_TRIPLES),
        whole_words=True,
        adds_bos=True,
    ),
    _rule("dbrx smaug-bpe chatglm-bpe", _llama3(_TRIPLES)),
    _rule("glm4 glm5", _llama3(_TRIPLES), whole_words=True, recent=True),
    _rule(
        "qwen2 deepseek-r1-qwen stablelm2 kormo f2llmv2 domyn-edge megrez hunyuan grok-2 solar-open "
        "bailingmoe bailingmoe2 llada-moe",
        _llama3(DIGIT),
    ),
    _rule("laguna", r"[^\n]+|[\n]+", _llama3(DIGIT), recent=True),
    _rule("seed-coder", rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{DIGIT}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"),
    _kimi(),
    _rule("qwen35", _llama3(DIGIT, r"\p{M}")),
    _by_case("tekken pixtral nemotron-3.5-embed", "", DIGIT, whole_words=True, adds_bos=True),
    _by_case("gpt-4o llama4 kanana2 talkie minimax-m2", f"{_CONTRACTION}?", _TRIPLES),
    _by_case("inkling2 granite-embed-multi-97m", f"{_CONTRACTION}?", _TRIPLES, whole_words=True, recent=True),
    _rule("falcon", PUNCTUATION, GPT2, r"\p{N}+", _TRIPLE, approximation=(PUNCTUATION, GPT2, _TRIPLE)),
    _rule(
        "bloom poro-chat gpt3-finnish",
        rf" ?[^(\s|[{_BLOOM_STOPS}])]+",
        approximation=(rf" ?[^(\s|{_BLOOM_STOPS})]+",),
    ),
    _deepseek_llm(),
    _deepseek_coder(),
    _rule("deepseek-v3 hunyuan-dense hy_v4 joyai-llm", _TRIPLES, "[一-龥\u3040-ゟ゠-ヿ]+", _DEEPSEEK_V3),
    _rule("default", r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", _TRIPLE),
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
