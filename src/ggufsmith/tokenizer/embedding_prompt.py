"""The prompt that an embedder's file has for its texts. llama.cpp leaves it to its clients."""

from gguf import TokenType

from ggufsmith.tokenizer.encoder import Tokenizer

EMBED_TEMPLATE = "embed"
TEXT = "{text}"


def prompt_around(tokenizer: Tokenizer, text: str) -> tuple[str, str]:
    """What comes before and after a text. A text that opens with the prompt's own control token is taken to
    be a whole prompt."""
    vocabulary = tokenizer.vocabulary
    before, placeholder, after = vocabulary.templates.get(EMBED_TEMPLATE, "").partition(TEXT)
    if not placeholder:
        return "", ""
    for first in tokenizer.encode(before, parse_control=True)[:1]:
        if vocabulary.types[first] == TokenType.CONTROL and text.startswith(vocabulary.tokens[first]):
            return "", ""
    return before, after
