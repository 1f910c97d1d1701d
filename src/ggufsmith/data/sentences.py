"""The texts that a model embeds, and how it pools them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from ggufsmith.arch.parts.pooling import POOLING_TYPES
from ggufsmith.base.errors import InputError, OptionError, UnsupportedError
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.options import one_or_many
from ggufsmith.base.progress import log
from ggufsmith.data.built_in import built_in_lines
from ggufsmith.data.calibration import Calibration, all_seen
from ggufsmith.data.chunks import Ids, beginning
from ggufsmith.data.files import is_table, text_files
from ggufsmith.data.records import Record, Text, read_records, read_table
from ggufsmith.data.sampling import spread, thinned
from ggufsmith.data.texts import Sample
from ggufsmith.formats.metadata import Metadata
from ggufsmith.tokenizer.chat import MARK, Chat
from ggufsmith.tokenizer.embedding_prompt import prompt_around
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.merging import Encode

POOLINGS = tuple(POOLING_TYPES)
_PASSAGES = 8  # for each query
_QUERY_CHARACTERS = 60


def stated_pooling(metadata: Metadata, *, encoder: bool) -> str:
    """The pooling that the file states.

    By default it is the mean, or a decoder's last token, which alone has seen the whole text.
    """
    key = f"{metadata.architecture}.pooling_type"
    names = {number: name for name, number in POOLING_TYPES.items()} | {0: "mean" if encoder else "last"}
    stated = metadata.read(key, int, 0)
    if stated not in names:
        raise UnsupportedError(f"{key} is {stated}, which gives no embedding", "Choose one with --pooling.")
    return names[stated]


def _sentences(records: Iterable[Record]) -> Iterator[str]:
    """Each line that is not blank, and each message."""
    for is_text, run in groupby(records, lambda record: isinstance(record, Text)):
        found = [*run]
        if is_text:
            texts = "".join(
                f"\n{r.text}" if r.starts else r.text for r in found if isinstance(r, Text)
            ).split("\n")
        else:
            texts = [
                message["content"].replace(MARK, "")
                for r in found
                if isinstance(r, Chat)
                for message in r.messages
            ]
        yield from filter(str.strip, texts)


def _records(path: Path) -> Iterator[Record]:
    """A table's text is one sentence, though it has several lines."""
    for file in text_files(path):
        if is_table(file):
            yield from (Chat([{"content": r}]) if isinstance(r, str) else r for r in read_table(file))
        else:
            yield from read_records(file)


def _no_text(path: Path) -> InputError:
    return InputError(f"{path} has no text", "Put one on each line.")


def gather_texts(given: str | Sequence[str], file: StrPath | None, what: str) -> list[str]:
    """Then each line of the file that is not blank or, of a table, each text and each message."""
    texts = list(one_or_many(given))
    for number, text in enumerate(texts, 1):
        if text.encode(errors="replace").decode() != text:
            raise InputError(f"text {number} is not UTF-8", "Give it in UTF-8, or in a file with -f.")
    if file is not None:
        read = [*_sentences(_records(as_path(file)))]
        if not read:
            raise _no_text(as_path(file))
        texts += read
    if not texts:
        raise OptionError(f"there is no {what}", "Give texts with -p, or a file of them with -f.")
    return texts


def check_lengths(texts: Sequence[Ids], most: int) -> None:
    for number, ids in enumerate(texts, 1):
        if not len(ids):
            raise InputError(f"text {number} has no tokens", "Leave it out.")
        if len(ids) > most:
            raise InputError(
                f"text {number} has {len(ids)} tokens, but the model takes {most}",
                f"Split it, or cut it with --context {most}.",
            )


def encode_sentence(
    tokenizer: Tokenizer,
    text: str,
    context: int | None = None,
    original: Encode | None = None,
    *,
    prompted: bool = True,
) -> Ids:
    """A sentence's tokens, as llama-embedding makes them or by a checkpoint's `original` tokenizer.

    If `prompted`, the sentence stands in the prompt that the file may have. A cut to `context` keeps the
    tokens that open a text, and the prompt's end and the tokens that close it.
    """
    encode = original or partial(tokenizer.encode, parse_control=True)
    before, after = prompt_around(tokenizer, text) if prompted else ("", "")
    text = beginning(encode, text, context) if context else text
    ids = tokenizer.with_prefix(encode(before + text + after)) + tokenizer.suffix
    if context and len(ids) > context:
        ending = (encode(after) if after else []) + tokenizer.suffix
        kept = context - len(ending)
        if before and kept <= len(tokenizer.with_prefix(encode(before))):
            raise OptionError(
                f"the model's prompt leaves a text none of {context} tokens", "Raise --context."
            )
        ids = ids[:kept] + ending
    return np.array(ids, np.int64)


def validation_sentences(
    tokenizer: Tokenizer,
    paths: Sequence[Path],
    context: int,
    count: int | None,
    seed: int,
    calibration: Calibration,
) -> tuple[list[str], Sample]:
    """Sentences from all over the texts, until they fill `count` chunks, and how much of the texts they are.

    Without paths, they are the built-in text's.
    """
    found = [] if paths else built_in_lines("validation")
    available = float(len(found))
    estimated = False
    for path in paths:
        kept = thinned(_records(path), count, context, seed)
        sentences = [sentence for run in kept.runs for sentence in _sentences(run)]
        if not sentences:
            raise _no_text(path)
        found += sentences
        available += len(sentences) / kept.share
        estimated |= kept.share < 1

    texts = []
    tokens = 0
    too_long = 0
    for index in spread(len(found), seed):
        ids = encode_sentence(tokenizer, found[index], context + 1, prompted=False)
        if calibration.saw(ids[len(tokenizer.prefix) : min(len(ids), context) - len(tokenizer.suffix)]):
            continue
        texts.append(beginning(tokenizer.encode, found[index], context))
        too_long += len(ids) > context
        tokens += min(len(ids), context)
        if count and tokens >= count * context:
            break
    if not texts:
        raise all_seen(paths)
    if paths and too_long:
        log.warning(f"{too_long} of {len(texts)} texts are cut to the context of {context} tokens")
    return texts, Sample(len(texts), round(available), "texts", estimated)


def with_queries(sentences: Sequence[str], count: int | None) -> list[list[tuple[str, str]]]:
    """For a reranker, up to two queries for each of `count` chunks. A query is a sentence's first words, and
    it is paired with that sentence and with those that follow it."""
    ring = [*sentences, *sentences]
    size = min(_PASSAGES, len(sentences))
    starts = range(0, len(sentences), max(1, len(sentences) // (2 * count)) if count else 1)
    queries = (ring[start][:_QUERY_CHARACTERS].rsplit(maxsplit=1) or [""] for start in starts)
    return [
        [(query[0], passage) for passage in ring[start : start + size]]
        for start, query in zip(starts[: count and 2 * count], queries, strict=False)
    ]
