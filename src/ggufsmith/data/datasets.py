"""The token ids that a run calibrates and validates on."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from ggufsmith.arch.registry import is_encoder, is_reranker
from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import log
from ggufsmith.data.built_in import built_in_chunks
from ggufsmith.data.calibration import Calibration, TooShortToDivideError, read_calibration
from ggufsmith.data.chunks import Chunks, Ids, TextEncoder
from ggufsmith.data.pairing import with_originals
from ggufsmith.data.passages import Passage, second_halves, spread_passages
from ggufsmith.data.questions import read_prompts
from ggufsmith.data.sampling import spread
from ggufsmith.data.sentences import encode_sentence, validation_sentences, with_queries
from ggufsmith.data.text_names import BUILT_IN, dataset_names
from ggufsmith.data.texts import CALIBRATION_CHUNKS, Coverage, Sample, Texts
from ggufsmith.tokenizer.chat import Chat
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.pairs import encode_pair

if TYPE_CHECKING:
    from ggufsmith.runtime.model import Model

_PROMPTS_FOR_A_CHUNK = 2  # whose replies have as many tokens as a chunk, at most


@dataclass
class Datasets:
    """Calibration reads `chunks`, which files call by `name`. Validation scores `passages` or, for an
    encoder, embeds `sentences`, which the checkpoint's own tokenizer makes `original_sentences`. A
    reranker's sentences are pairs: equally many passages for each of so many `queries`. The replies among
    the passages are also `exchanges`, for an `encoder` to read. If validation took only a part of a given
    text, `sample` says how much. `validation_names` are those of the texts that the passages or sentences are
    from. `is_held_out` says that validation had no text of its own, and took chats of the calibration."""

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
    validation_names: tuple[str, ...] = (BUILT_IN,)
    is_held_out: bool = False


def _with_text(chunks: Chunks, tokenizer: Tokenizer, context: int, seed: int) -> Chunks:
    """Chats about images have few words, and much the same ones. So a chunk of the built-in text goes with
    each chunk that has an image, as far as it lasts."""
    count = min(CALIBRATION_CHUNKS, sum(min(chunk) < 0 for chunk in chunks))
    if not count:
        return chunks
    text = built_in_chunks(tokenizer, "calibration", count, context, seed)
    return [chunk for pair in zip_longest(chunks, text) for chunk in pair if chunk]


def _read_given(encoder: TextEncoder, texts: Texts, context: int) -> Calibration:
    count = texts.count("calibration")
    return read_calibration(encoder, texts.calibration, context, count, texts.seed, hold_out=texts.overlap)


def _without_validation(texts: Texts) -> Texts:
    return replace(texts, validation=(), is_implied=False)


def _divided(encoder: TextEncoder, texts: Texts, context: int) -> tuple[Calibration, Texts]:
    """The given calibration, and the texts. Chats that are too few to divide all go to calibration."""
    try:
        return _read_given(encoder, texts, context), texts
    except TooShortToDivideError:
        if not texts.is_implied:
            raise
    whole = _without_validation(texts)
    return _read_given(encoder, whole, context), whole


def _add_sentences(
    found: Datasets, model: "Model", encoder: TextEncoder, texts: Texts, context: int, given: Calibration
) -> Sample:
    """Adds what validates an embedder or a reranker."""
    tokenizer = encoder.tokenizer
    count = texts.count("validation")
    sentences, sample = validation_sentences(tokenizer, texts.validation, context, count, texts.seed, given)
    if is_reranker(model.source):
        queries = with_queries(sentences, count)
        found.queries = len(queries)
        pairs = [pair for each in queries for pair in each]
        found.sentences, found.original_sentences = (
            [np.array(encode_pair(tokenizer, *pair, context, own)) for pair in pairs]
            for own in (None, encoder.original)
        )
        return replace(sample, used=len(queries), unit="queries")
    for sentence in sentences:
        found.sentences.append(encode_sentence(tokenizer, sentence, context, None))
        found.original_sentences.append(encode_sentence(tokenizer, sentence, context, encoder.original))
    return sample


def _add_built_in_passages(found: Datasets, encoder: TextEncoder, texts: Texts, context: int) -> None:
    count = _without_validation(texts).count("validation") or 0
    chunks = built_in_chunks(encoder.tokenizer, "validation", count, context, texts.seed)
    found.passages = second_halves(np.array(chunks))
    found.validation_names = (BUILT_IN,)


def _add_prompts(found: Datasets, encoder: TextEncoder, texts: Texts, context: int) -> Sample:
    """Adds prompts alone. They have no tokens to score, so the built-in text gives the KL divergence."""
    prompts = [prompt for path in texts.validation for prompt in read_prompts(path)]
    count = texts.count("validation")
    most = None if count is None else count * _PROMPTS_FOR_A_CHUNK
    found.exchanges = [prompts[index] for index in spread(len(prompts), texts.seed)][:most]
    found.encoder = encoder
    _add_built_in_passages(found, encoder, texts, context)
    return Sample(len(found.exchanges), len(prompts), "prompts")


def _add_given_passages(
    found: Datasets, encoder: TextEncoder, texts: Texts, context: int, longest: int, given: Calibration
) -> Sample | None:
    """Adds the passages of the given texts that calibration did not see."""
    count = texts.count("validation")
    try:
        found.passages, sample = spread_passages(
            encoder, texts.validation, context, count, longest, texts.seed, given
        )
    except InputError as error:
        if not texts.is_implied:
            raise
        log.info(f"validation uses the built-in text, since {error.message}")
        _add_built_in_passages(found, encoder, texts, context)
        return None
    found.exchanges = [chat for each in found.passages for chat in each.exchanges]
    found.encoder = encoder
    if not texts.is_implied:
        return sample
    found.is_held_out = True
    found.validation_names = (f"the held-out part of {', '.join(found.validation_names)}",)
    took_all = count is None or sum(len(each.tokens) for each in found.passages) < count * context
    return None if took_all else sample


def load_datasets(model: "Model", encoder: TextEncoder, texts: Texts, purposes: Collection[str]) -> Datasets:
    """Given texts are read and checked first. Where there are none, the built-in ones serve."""
    tokenizer = encoder.tokenizer
    seed = texts.seed
    embeds = is_encoder(model.source)
    context = int(min(texts.context, model.longest))
    longest = max(context, model.settings.context)
    if texts.is_implied and (embeds or not tokenizer.vocabulary.templates):
        texts = _without_validation(texts)
    given = Calibration()
    if texts.calibration and ("calibration" in purposes or texts.validation):  # validation avoids it
        given, texts = _divided(encoder, texts, context)
    found = Datasets(texts.public_name, validation_names=dataset_names(texts.validation))
    if "calibration" in purposes:
        found.chunks = _with_text(given.chunks, tokenizer, context, seed)
        found.coverage = given.coverage
    sample = None
    if "validation" in purposes:
        if embeds:
            sample = _add_sentences(found, model, encoder, texts, context, given)
        elif texts.validates_on_prompts and tokenizer.vocabulary.templates:
            sample = _add_prompts(found, encoder, texts, context)
        elif texts.validation:
            sample = _add_given_passages(found, encoder, texts, context, longest, given)
        else:
            _add_built_in_passages(found, encoder, texts, context)
    if "calibration" in purposes and not texts.calibration:
        found.chunks = built_in_chunks(
            tokenizer, "calibration", texts.count("calibration") or 0, context, seed
        )
    if found.passages and encoder.original:
        found.passages = with_originals(found.passages, tokenizer, encoder.original, longest)
    if texts.validation and sample and sample.used < sample.available:
        found.sample = sample
    return found
