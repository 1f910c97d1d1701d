"""The `tokenize` command."""

import os

from ggufsmith.base.inputs import StrPath, as_path, reading
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.metadata import Metadata
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.tokenizer.encoder import Tokenizer


def _metadata(model: StrPath, revision: str | None) -> Metadata:
    if revision is None and os.path.isfile(as_path(model)):  # noqa: PTH113 (Path's own raises for a long name)
        return read_gguf(as_path(model)).metadata
    from ggufsmith.pipeline.opening import open_tokenizer  # every family, which a file does without

    return open_tokenizer(model, revision)


@taking_objects()
def tokenize_file(
    model: StrPath, text: StrPath, *, special: bool = True, revision: str | None = None
) -> list[int]:
    """The ids that llama.cpp gives a UTF-8 file, taken byte for byte.

    With `special`, the model's BOS and EOS are added, and control tokens are parsed.
    """
    path = as_path(text)
    with reading(path):
        content = path.read_bytes().decode()
    tokenizer = Tokenizer(_metadata(model, revision))
    ids = tokenizer.encode(content, parse_control=special)
    return tokenizer.prefix + ids + tokenizer.suffix if special else ids
