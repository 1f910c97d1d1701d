"""Texts that every Python installation has, and ones that are hard to tokenize."""

import random
import string
from pydoc_data.topics import topics

PROSE = "\n".join(topics[name] for name in sorted(topics))[:200_000]

HARD = [
    "Hello world",
    "It's 1234567 o'clock, DON'T wait:  3.14159   \n\n\tindented\r\nline  ",
    "naïve café 中文字符 🦙 Ελληνικά नमस्ते a\u00a0b",
    "def f(x):\n    return x**2  # \\n is no escape\n\n\n",
    "a" * 300 + " " * 40 + "=" * 33 + "  7",
    "CamelCaseHTTPServer path/to/file\n/ x",
]

_SCRAPS = [
    *string.printable,
    *" " * 12,
    *"\n\n\x1c\x1f\x7f\x85\xa0\xad\u1680\u2003\u200b\u200d\u2028\u3000\ufeff\ufffd\ue000",
    *"éÉßİıſǅʰªµΩΣςжЖա中文龦あアー한글कि्ก่\u0301\u0308\u20dd٣²½Ⅷ１Ａａ！。，、।،…“”—€±©™▁🦙𐐀",
    *[
        "'s",
        "'T",
        "'re",
        "'LL",
        "'Ve",
        "'d",
        "\r\n",
        "    ",
        " the",
        "The",
        "HTTP",
        "123",
        "4567",
        "...",
        "ing",
    ],
]


def noise(count, extra=()):
    """Characters of every class, side by side in a fixed random order."""
    return "".join(random.Random(0).choices([*_SCRAPS, *extra], k=count))
