"""The user's texts, cut into chunks of tokens as llama.cpp cuts them."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import read_text
from ggufsmith.base.progress import log
from ggufsmith.tokenizer.chat import encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer

Chunks = list[list[int]]


def text_files(path: Path) -> list[Path]:
    """A file, or the visible files under a folder."""
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.is_file())
    return sorted(
        file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def read_chunks(tokenizer: Tokenizer, paths: Sequence[Path], context: int, count: int | None) -> Chunks:
    """Up to `count` chunks, taken from the texts in turn. A text's remainder is dropped, unless none
    is a chunk long. Where the model takes a BOS, it replaces each chunk's first token."""
    wanted = count and count * context
    streams = [_tokens(tokenizer, path, wanted) for path in paths]
    if any(len(stream) < context for stream in streams):
        short = list(chain.from_iterable(stream for stream in streams if len(stream) < context))
        streams = [stream for stream in streams if len(stream) >= context] + [short]
    cut = [
        [stream[i : i + context] for i in range(0, len(stream) - context + 1, context)] for stream in streams
    ]
    chunks = list(islice(filter(None, chain.from_iterable(zip_longest(*cut))), count))
    names = ", ".join(map(str, paths))
    if not chunks:
        found = max(0, sum(map(len, streams)) - len(paths) * len(tokenizer.prefix))
        raise InputError(f"{names} has {found} tokens, but one chunk needs {context}", "Give a longer text.")
    if count and len(chunks) < count:
        log.info(f"{names} has only {len(chunks)} of {count} chunks of {context} tokens")
    return [tokenizer.prefix + chunk[len(tokenizer.prefix) :] for chunk in chunks]


def _tokens(tokenizer: Tokenizer, path: Path, wanted: int | None) -> list[int]:
    ids: list[int] = []
    for file in text_files(path):
        for document in _documents(tokenizer, file, wanted):
            ids += tokenizer.with_prefix(document)
            if wanted and len(ids) >= wanted:
                return ids
    return ids


def _documents(tokenizer: Tokenizer, path: Path, wanted: int | None) -> Iterator[list[int]]:
    text = read_text(path)
    if path.suffix.lower() != ".jsonl":
        yield _encode_start(tokenizer, text.removesuffix("\n"), wanted)
        return
    hint = 'Each line must be a JSON object with a "text" string or a "messages" list.'
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            json.dumps(record, ensure_ascii=False).encode()  # refuses half of a surrogate pair
        except ValueError as error:
            raise InputError(f"{path}, line {number}, is not valid JSON text: {error}", hint) from error
        match record:
            case {"messages": list(messages)}:
                yield encode_chat(tokenizer, messages, prompt_reply=False)
            case {"text": str(content)}:
                yield tokenizer.encode(content.replace("\r\n", "\n") + "\n")
            case _:
                raise InputError(f"{path}, line {number}, has neither text nor messages", hint)


def _encode_start(tokenizer: Tokenizer, text: str, wanted: int | None) -> list[int]:
    """Tokenizes little more than is wanted. A cut can change only the tokens near it."""
    length = 8 * wanted + 8192 if wanted else len(text)
    while True:
        ids = tokenizer.encode(text[:length])
        if not wanted or length >= len(text) or len(ids) >= wanted + 1024:
            return ids
        length *= 2
