"""The texts that a model embeds, and how it pools them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from gguf import PoolingType

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import read_text
from ggufsmith.formats.metadata import Metadata
from ggufsmith.measure.corpus import Chunks, Ids, is_json_lines, json_lines, text_files
from ggufsmith.measure.prompts import CALIBRATION, VALIDATION
from ggufsmith.tokenizer.encoder import Tokenizer

POOLINGS = "mean", "cls", "last"


def stated_pooling(metadata: Metadata, *, encoder: bool) -> str:
    """Without one in the file: the mean, or a decoder's last token, which alone has seen the whole text."""
    key = f"{metadata.architecture}.pooling_type"
    names = {PoolingType[name.upper()].value: name for name in POOLINGS}
    names[PoolingType.NONE] = "mean" if encoder else "last"
    if (stated := metadata.read(key, int, 0)) not in names:
        raise UnsupportedError(f"{key} is {stated}, which gives no embedding", "Choose one with --pooling.")
    return names[stated]


def read_sentences(path: Path) -> list[str]:
    """Each line that is not blank, or each text and each message of a .jsonl."""
    texts = [text for file in text_files(path) for text in _sentences(file) if text.strip()]
    if not texts:
        raise InputError(f"{path} has no text to embed", "Put one on each line.")
    return texts


def _sentences(path: Path) -> Iterator[str]:
    for record in json_lines(path) if is_json_lines(path) else read_text(path).split("\n"):
        found = [record] if isinstance(record, str) else [message.get("content") for message in record]
        yield from (text for text in found if isinstance(text, str))


def encode_sentence(tokenizer: Tokenizer, text: str, context: int | None = None) -> Ids:
    """As llama-embedding does. A cut to `context` keeps the tokens that open and close a text."""
    ids = tokenizer.with_prefix(tokenizer.encode(text, parse_control=True))
    return np.array(ids[: context and context - len(tokenizer.suffix)] + tokenizer.suffix, np.int64)


def validation_texts(
    tokenizer: Tokenizer, paths: Sequence[Path], context: int, count: int | None
) -> list[Ids]:
    """The first texts that fill `count` chunks. Without paths, the built-in prompts."""
    given: Iterable[str] = (text for path in paths for text in read_sentences(path))
    texts, total = [], 0
    for text in given if paths else (prompt.text for prompt in VALIDATION):
        texts.append(encode_sentence(tokenizer, text, context))
        total += len(texts[-1])
        if count and total >= count * context:
            break
    return texts


def prompt_chunks(tokenizer: Tokenizer, context: int, count: int, seed: int) -> Chunks:
    """Each is the built-in calibration prompts in another order."""
    prompts = [encode_sentence(tokenizer, prompt.text) for prompt in CALIBRATION]
    random = np.random.default_rng(seed)
    orders = (random.permutation(len(prompts)) for _ in range(count))
    return [np.resize(np.concatenate([prompts[i] for i in order]), context).tolist() for order in orders]
