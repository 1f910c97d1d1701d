"""A query and a passage as one text, as llama.cpp's server gives them to a reranker."""

import re

from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.merging import Encode
from ggufsmith.tokenizer.vocabulary import WORDPIECE

RERANK_TEMPLATE = "rerank"


def encode_pair(
    tokenizer: Tokenizer, query: str, passage: str, context: int | None = None, original: Encode | None = None
) -> list[int]:
    """The ids of a query and a passage as a reranker reads them.

    A checkpoint's `original` tokenizer is used if it is given. A cut to `context` takes the passage's end, so
    a long query may still exceed the context.
    """
    vocabulary = tokenizer.vocabulary
    template = vocabulary.templates.get(RERANK_TEMPLATE)

    def encode(text: str) -> list[int]:
        return original(text) if original else tokenizer.encode(text, parse_control=bool(template))

    if template:
        texts = {"{query}": query, "{document}": passage}
        parts = [texts.get(part, part) for part in re.split(r"(\{query\}|\{document\})", template)]
        ids = encode("".join(parts))
        after = encode(parts[-1])
        if not context or len(ids) <= context:
            return ids
        before = encode("".join(parts[:-2]).rstrip())
        return ids[: max(len(before), context - len(after))] + after
    ending = "eos" if "eos" in vocabulary.special_ids else "seperator"
    after = [vocabulary.special_id(ending)] if vocabulary.add_eos else []
    separates = vocabulary.model == WORDPIECE if vocabulary.add_sep is None else vocabulary.add_sep
    before = tokenizer.prefix + encode(query) + after
    before += [vocabulary.special_id("seperator")] if separates else []
    return before + encode(passage)[: context and max(0, context - len(before) - len(after))] + after
