"""A checkpoint's own tokenizer, as transformers runs it."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ggufsmith.tokenizer.merging import Encode
from ggufsmith.tokenizer.stored import StoredTokenizer
from ggufsmith.tokenizer.vocabulary import SENTENCEPIECE


class OriginalEncoder:
    """Parses the `added` tokens, which are held by id, and adds no BOS or EOS. It is loaded on first use.

    transformers' class for Llama overrules the files: it puts a space before a text that has none, and unless
    it is `legacy`, not again after an added token.
    """

    def __init__(
        self, stored: StoredTokenizer, added: Mapping[int, Mapping[str, Any]], options: Mapping[str, Any]
    ) -> None:
        self._stored = stored
        self._legacy = bool(options.get("legacy"))
        is_llamas = str(options.get("tokenizer_class")).startswith("LlamaTokenizer")
        self._spaces = is_llamas and stored.model == SENTENCEPIECE and stored.add_space_prefix
        self._added = {
            record["content"]: (index, record)
            for index, record in added.items()
            if record["content"] and (self._spaces or index not in stored.added)
        }

    @cached_property
    def _encode(self) -> Encode:
        return self._stored.original()

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        spellings = sorted(self._added, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def _plain(self, text: str, is_first: bool) -> list[int]:
        if not (self._spaces and text):
            return self._encode(text) if text else []
        space = " " if (is_first or self._legacy) and text[0] != " " else ""
        return self._encode(f"\n{space}{text}")[len(self._encode("\n")) :]  # which takes the file's own space

    def __call__(self, text: str) -> list[int]:
        parts = self._pattern.split(text)
        ids = []
        for at in range(1, len(parts), 2):
            record = self._added[parts[at]][1]
            parts[at - 1] = parts[at - 1].rstrip() if record.get("lstrip") else parts[at - 1]
            parts[at + 1] = parts[at + 1].lstrip() if record.get("rstrip") else parts[at + 1]
        for at, part in enumerate(parts):
            ids += [self._added[part][0]] if at % 2 else self._plain(part, not at)
        return ids
