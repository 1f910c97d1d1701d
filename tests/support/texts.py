"""Texts that every Python installation has, and ones that are hard to tokenize."""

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
