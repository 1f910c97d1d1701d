"""Checks that a GGUF's tokenizer gives the checkpoint's own ids."""

from collections.abc import Sequence
from itertools import zip_longest

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import log
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.stored import StoredTokenizer
from ggufsmith.tokenizer.vocabulary import SPACE, WORDPIECE, Vocabulary

# All are in NFC, and none starts with a space: docs/tokenizers.md lists what is left out, and why.
TEXTS = (
    "Hello World, said the quick brown fox. It's 9 o'clock; DON'T wait, we'll go, they'VE left!",
    "Numbers: 7 42 123 1234 1234567 3.14159 1,000,000 2025-01-31 0x1F v2.0b3 10% $5",
    'def parse(self, *args):\n    if x[i] >= 2 and y != "a\\n":\n\t\treturn {**kw}  # `ok`?\n\n\n',
    "CamelCaseHTTPServer snake_case https://example.org/a/b?c=d&e#f path/to/file\n/x me@host ~/dir",
    "two  three   four    eight        spaces \n \n\ttab\r\nreturn\n\nparagraph \u00a0end  ",
    "Wait... what?! (yes) [no] --- === *** “quoted” — ‘dash’ … «so» ±5 °C €3 ½ x² ™",
    "naïve café Über Straße ÉCOLE señor Łódź İstanbul Việt Nam",
    "Привет, Мир! Ελληνικά κείμενα. مرحبا بالعالم، שלום",
    "你好，世界。中文123字符 こんにちは、カタカナ",
    "emoji 🦙 😀😀 🇫🇷 \U00010348",
    "a" * 70 + " " * 40 + "=" * 33 + "\n" * 5 + "z",
)
_WITH_MARKS = ("नमस्ते दुनिया, किताबें ภาษาไทยที่นี่ বাংলা தமிழ்", "안녕하세요 세계 ❤️ 👩\u200d💻")
_MOST_ADDED = 128


def _texts(stored: StoredTokenizer) -> list[str]:
    added = [record["content"] for record in stored.added.values()]
    if len(added) > _MOST_ADDED:
        added = added[: _MOST_ADDED // 2] + added[-_MOST_ADDED // 2 :]
    if not stored.add_space_prefix:
        added = [token if token.strip(SPACE) else " " * len(token) for token in added]
        added = [f"one{token}two {token} three{token}\n" for token in added]
    return [*TEXTS, *(() if stored.model == WORDPIECE else _WITH_MARKS), *added]


def _difference(text: str, expected: list[int], tokenizer: Tokenizer) -> str | None:
    def shown(ids: Sequence[int]) -> str:
        tokens = tokenizer.vocabulary.tokens
        return ", ".join(f"{tokens[id]!r} ({id})" if id < len(tokens) else str(id) for id in ids) or "nothing"

    try:
        found = tokenizer.encode(text, parse_control=True)
    except InputError as error:
        return f"in {text!r}, {error}"
    for at, (theirs, ours) in enumerate(zip_longest(expected, found)):
        if theirs != ours:
            return (
                f"in {text!r}, the checkpoint has {shown(expected[at : at + 2])} "
                f"where llama.cpp has {shown(found[at : at + 2])}"
            )
    return None


def report_differences(stored: StoredTokenizer, vocabulary: Vocabulary) -> None:
    texts = _texts(stored)
    try:
        expected = list(map(stored.original(), texts))
    except Exception as error:  # the tokenizers library has no narrower type
        log.warning(f"the token ids are unchecked, since the checkpoint's own tokenizer fails: {error}")
        return
    tokenizer = Tokenizer(vocabulary.to_metadata())
    found = [_difference(text, ids, tokenizer) for text, ids in zip(texts, expected, strict=True)]
    if differences := list(filter(None, found)):
        log.warning(
            f"llama.cpp will tokenize {len(differences)} of {len(texts)} probe texts "
            f"unlike the checkpoint: {differences[0]}"
        )
