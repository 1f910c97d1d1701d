"""Finds where a GGUF's tokenizer does not give the checkpoint's own ids."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from gguf import TokenType

from ggufsmith.base.errors import InputError
from ggufsmith.formats.original import Difference
from ggufsmith.tokenizer.detokenizer import Detokenizer
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.merging import Encode, merged
from ggufsmith.tokenizer.split_rules import isolating, split_rule
from ggufsmith.tokenizer.stored import StoredTokenizer
from ggufsmith.tokenizer.vocabulary import SPACE, WORDPIECE, Vocabulary

# All are in NFC, and none starts with a space.
TEXTS = (
    "Hello World, said the quick brown fox. It's 9 o'clock; DON'T wait, we'll go, they'VE left!",
    "Numbers: 7 42 123 1234 1234567 3.14159 1,000,000 2025-01-31 0x1F v2.0b3 10% $5",
    'def parse(self, *args):\n    if x[i] >= 2 and y != "a\\n":\n\t\treturn {**kw}  # `ok`?\n\n\n',
    "CamelCaseHTTPServer snake_case https://example.org/a/b?c=d&e#f path/to/file\n/x me@host ~/dir",
    "two  three   four    eight        spaces \n \n\ttab\r\nreturn\n\nparagraph \u00a0end  ",
    "Wait... what?! (yes) [no] --- === *** “quoted” — ‘dash’ … «so» ±5 °C €3 ½ x² ™",
    "naïve café Über Straße ÉCOLE señor Łódź Việt Nam",
    "Привет, Мир! Ελληνικά κείμενα. مرحبا بالعالم، שלום",
    "你好，世界。中文123字符 こんにちは、カタカナ",
    "emoji 🦙 😀😀 🇫🇷 \U00010348",
    "a" * 70 + " " * 40 + "=" * 33 + "\n" * 5 + "z",
)
_WITH_MARKS = ("नमस्ते दुनिया, किताबें ภาษาไทยที่นี่ বাংলা தமிழ்", "안녕하세요 세계 ❤️ 👩\u200d💻")
# In these, llama.cpp differs for every tokenizer of some kind.
_KNOWN_TO_DIFFER = " a space first", "приветМир éÉtat", "İstanbul", "b" * 120
_MOST_ADDED = 128
_NAME = "tokenizer"


def _with_added(added: Sequence[str]) -> list[str]:
    if len(added) > _MOST_ADDED:
        added = [*added[: _MOST_ADDED // 2], *added[-_MOST_ADDED // 2 :]]
    spelled = (token if token.strip(SPACE) else " " * len(token) for token in added)
    return [f"one{token}two {token} three{token}\n" for token in spelled]


def _difference(text: str, expected: list[int], tokenizer: Tokenizer) -> str | None:
    def shown(ids: Sequence[int]) -> str:
        tokens = tokenizer.vocabulary.tokens
        return ", ".join(f"{tokens[id]!r} ({id})" if id < len(tokens) else str(id) for id in ids) or "nothing"

    try:
        found = tokenizer.encode(text, parse_control=True)
    except InputError as error:
        return f"in {text[:40]!r}, {error.message}"
    for at, (theirs, ours) in enumerate(zip_longest(expected, found)):
        if theirs != ours:
            return (
                f"in {text[:40]!r}, the checkpoint has {shown(expected[at : at + 2])} "
                f"where llama.cpp has {shown(found[at : at + 2])}"
            )
    return None


def _unmerged_word(tokenizer: Tokenizer) -> str | None:
    """A word that is a token, and that the merges cut."""
    vocabulary = tokenizer.vocabulary
    ranks = {merge: rank for rank, merge in enumerate(vocabulary.merges)}
    rule = split_rule(vocabulary.split_rule)
    cuts = [*map(isolating, rule.approximation or rule.patterns)]
    for index, token in enumerate(vocabulary.tokens):
        if vocabulary.types[index] == TokenType.NORMAL and len(merged(token, ranks, " ")) > 1:
            word = Detokenizer(vocabulary)(index)
            if word and "\ufffd" not in word and all(word in cut(word) for cut in cuts):
                return word
    return None


def _by_settings(stored: StoredTokenizer, tokenizer: Tokenizer) -> Iterator[Difference]:
    vocabulary = tokenizer.vocabulary
    if form := stored.normal_form:
        yield Difference(_NAME, f"llama.cpp does not bring text into Unicode's {form} form.", tolerated=True)
    rule = split_rule(vocabulary.split_rule)
    if stored.whole_words not in (None, rule.whole_words) and (word := _unmerged_word(tokenizer)):
        text = f"llama.cpp cuts some words that are tokens in another way, such as {word!r}."
        yield Difference(_NAME, text, tolerated=rule.names[0] == "gpt-4o")  # which is gpt-oss's lot
    template = vocabulary.templates.get("default")
    starts = [vocabulary.tokens[id] for id in tokenizer.prefix]
    if template and starts and "bos_token" not in template and starts[0] not in template:
        yield Difference(
            _NAME, "llama.cpp puts a BOS before a chat, and the template has none.", tolerated=True
        )


def find_differences(
    stored: StoredTokenizer, vocabulary: Vocabulary, original: Encode, added: Sequence[str], *, chosen: bool
) -> list[Difference]:
    """The ways in which llama.cpp's ids differ from the original tokenizer's.

    Differences in ordinary text are tolerated only where llama.cpp approximates the split rule, or the user
    has `chosen` the rule.
    """
    is_wordpiece = stored.model == WORDPIECE
    tokenizer = Tokenizer(vocabulary.to_metadata())
    found = [*_by_settings(stored, tokenizer)]
    rule = split_rule(vocabulary.split_rule)
    is_known = chosen or bool(rule.approximation) or stored.whole_words not in (None, rule.whole_words)
    groups = [
        ("some ordinary text", (*TEXTS, *(() if is_wordpiece else _WITH_MARKS)), is_known),
        ("some rare text", (*_KNOWN_TO_DIFFER, *(_WITH_MARKS if is_wordpiece else ())), True),
        ("text beside added tokens", _with_added(added), True),
    ]
    for subject, texts, tolerated in groups:
        try:
            expected = [*map(original, texts)]
        except Exception as error:  # the tokenizers library has no narrower type
            raise InputError(
                f"the checkpoint's own tokenizer fails: {error}",
                "Save the tokenizer again with transformers.",
            ) from error
        details = (_difference(text, ids, tokenizer) for text, ids in zip(texts, expected, strict=True))
        if detail := next(filter(None, details), None):
            found.append(Difference(_NAME, f"llama.cpp gives {subject} other tokens: {detail}.", tolerated))
    return found
