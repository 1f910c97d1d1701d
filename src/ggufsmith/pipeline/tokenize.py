"""The `tokenize` command."""

from ggufsmith.base.inputs import StrPath, as_path, reading
from ggufsmith.pipeline.opening import open_tokenizer
from ggufsmith.tokenizer.encoder import Tokenizer


def tokenize_file(
    model: StrPath, text: StrPath, *, special: bool = True, revision: str | None = None
) -> list[int]:
    """The ids that llama.cpp gives a UTF-8 file, taken byte for byte.

    With `special`, the model's BOS and EOS are added, and control tokens are parsed.
    """
    path = as_path(text)
    with reading(path):
        content = path.read_bytes().decode()
    tokenizer = Tokenizer(open_tokenizer(model, revision))
    ids = tokenizer.encode(content, parse_control=special)
    return tokenizer.prefix + ids + tokenizer.suffix if special else ids
