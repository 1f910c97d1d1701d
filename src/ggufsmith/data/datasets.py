"""The token ids that a run calibrates and validates on."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from ggufsmith.arch.registry import is_encoder, is_reranker
from ggufsmith.data.built_in import built_in_chunks
from ggufsmith.data.calibration import Calibration, read_calibration
from ggufsmith.data.chunks import Chunks, Ids, TextEncoder
from ggufsmith.data.pairing import with_originals
from ggufsmith.data.passages import Passage, second_halves, spread_passages
from ggufsmith.data.sentences import encode_sentence, validation_sentences, with_queries
from ggufsmith.data.texts import CALIBRATION_CHUNKS, Coverage, Sample, Texts
from ggufsmith.tokenizer.chat import Chat
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.pairs import encode_pair

if TYPE_CHECKING:
    from ggufsmith.runtime.model import Model


@dataclass
class Datasets:
    """Calibration reads `chunks`, which files call by `name`. Validation scores `passages` or, for an
    encoder, embeds `sentences`, which the checkpoint's own tokenizer makes `original_sentences`. A
    reranker's sentences are pairs: equally many passages for each of so many `queries`. The replies among
    the passages are also `exchanges`, for an `encoder` to read. If validation took only a part of a given
    text, `sample` says how much."""

    name: str = ""
    chunks: Chunks = field(default_factory=list)
    coverage: Coverage | None = None
    passages: list[Passage] = field(default_factory=list)
    sentences: list[Ids] = field(default_factory=list)
    original_sentences: list[Ids] = field(default_factory=list)
    queries: int = 0
    exchanges: list[Chat] = field(default_factory=list)
    encoder: TextEncoder | None = None
    sample: Sample | None = None


def _with_text(chunks: Chunks, tokenizer: Tokenizer, context: int, seed: int) -> Chunks:
    """Chats about images have few words, and much the same ones. So a chunk of the built-in text goes with
    each chunk that has an image, as far as it lasts."""
    count = min(CALIBRATION_CHUNKS, sum(min(chunk) < 0 for chunk in chunks))
    if not count:
        return chunks
    text = built_in_chunks(tokenizer, "calibration", count, context, seed)
    return [chunk for pair in zip_longest(chunks, text) for chunk in pair if chunk]


def load_datasets(model: "Model", encoder: TextEncoder, texts: Texts, purposes: Collection[str]) -> Datasets:
    """Given texts are read and checked first. Where there are none, the built-in ones serve."""
    tokenizer = encoder.tokenizer
    seed = texts.seed
    embeds = is_encoder(model.source)
    context = int(min(texts.context, model.longest))
    longest = max(context, model.settings.context)
    given = Calibration()
    found = Datasets(texts.public_name)
    if texts.calibration and ("calibration" in purposes or texts.validation):  # validation avoids it
        count = texts.count("calibration")
        given = read_calibration(encoder, texts.calibration, context, count, seed, hold_out=texts.overlap)
    if "calibration" in purposes:
        found.chunks = _with_text(given.chunks, tokenizer, context, seed)
        found.coverage = given.coverage
    paths = texts.validation
    count = texts.count("validation")
    sample = None
    if "validation" in purposes and is_reranker(model.source):
        sentences, sample = validation_sentences(tokenizer, paths, context, count, seed, given)
        queries = with_queries(sentences, count)
        sample = replace(sample, used=len(queries), unit="queries")
        found.queries = len(queries)
        pairs = [pair for each in queries for pair in each]
        found.sentences, found.original_sentences = (
            [np.array(encode_pair(tokenizer, *pair, context, own)) for pair in pairs]
            for own in (None, encoder.original)
        )
    elif "validation" in purposes and embeds:
        sentences, sample = validation_sentences(tokenizer, paths, context, count, seed, given)
        for sentence in sentences:
            found.sentences.append(encode_sentence(tokenizer, sentence, context, None))
            found.original_sentences.append(encode_sentence(tokenizer, sentence, context, encoder.original))
    elif "validation" in purposes and paths:
        found.passages, sample = spread_passages(encoder, paths, context, count, longest, seed, given)
        found.exchanges = [chat for each in found.passages for chat in each.exchanges]
        found.encoder = encoder
    elif "validation" in purposes:
        chunks = built_in_chunks(tokenizer, "validation", count or 0, context, seed)
        found.passages = second_halves(np.array(chunks))
    if "calibration" in purposes and not texts.calibration:
        found.chunks = built_in_chunks(
            tokenizer, "calibration", texts.count("calibration") or 0, context, seed
        )
    if found.passages and encoder.original:
        found.passages = with_originals(found.passages, tokenizer, encoder.original, longest)
    if paths and sample and sample.used < sample.available:
        found.sample = sample
    return found
