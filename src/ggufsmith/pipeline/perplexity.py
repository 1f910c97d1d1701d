"""The `perplexity` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.base.errors import InputError, OptionError, require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import Count, as_paths, flags_of, refuse_unused, take, taking
from ggufsmith.base.outputs import check_output, claimed
from ggufsmith.base.progress import log
from ggufsmith.data.chunks import Ids, TextEncoder, with_bos
from ggufsmith.data.files import text_files
from ggufsmith.data.images import Images
from ggufsmith.data.pairing import with_originals
from ggufsmith.data.passages import first_chunks, first_passages, second_halves
from ggufsmith.data.texts import CONTEXT, chunk_count
from ggufsmith.evaluate.score import Score
from ggufsmith.formats.logits_file import LogitsFile, file_size, logits_writer
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.running import RUN_OPTIONS, open_with_reference, require_images
from ggufsmith.tokenizer.encoder import Tokenizer


def _check_sources(text: StrPath | None, reference: StrPath | None, base: StrPath | None, read: bool) -> None:
    if read and base is None:
        raise OptionError("--kl-divergence has no file to read", "Name it with --kl-divergence-base.")
    if read and reference is not None:
        raise OptionError("--kl-divergence and --reference both give a model to compare with", "Drop one.")
    if not read and text is None:
        raise OptionError(
            "there is no text to score", "Give one with -f, or read a base file with --kl-divergence."
        )


def _recorded_chunks(base: LogitsFile, encoder: TextEncoder, texts: list[Path], count: int | None) -> Ids:
    """A text is not needed, but one that is given must be the file's."""
    chunks = base.chunks[:count]
    log.info(f"scoring {len(chunks)} chunks of {chunks.shape[1]} tokens from {base.path}")
    if texts:
        given = first_chunks(encoder, texts[0], chunks.shape[1], len(chunks))
        if not np.array_equal(with_bos(encoder.tokenizer, given), with_bos(encoder.tokenizer, chunks)):
            raise InputError(
                f"{base.path} does not hold the tokens of {texts[0]}",
                "It was made from another text, or with another tokenizer. To score its own, drop -f.",
            )
    return chunks


@taking_objects(data=["text"])
@taking(RUN_OPTIONS)
def measure_perplexity(
    model: StrPath,
    text: StrPath | None = None,
    *,
    context: int | None = None,
    chunks: Count = None,
    parse_special: bool | None = None,
    reference: StrPath | None = None,
    kl_divergence_base: StrPath | None = None,
    kl_divergence: bool = False,
    mmproj: StrPath | None = None,
    force: bool = False,
    cache_type: str = "f16",
    **given: Any,
) -> Score:
    """A model's perplexity on a text by llama.cpp's method, and its KL divergence from `reference`. Of a
    chat, only the assistant's replies are scored. Chunks have 512 tokens and chats are whole, unless
    `context` is given.

    `kl_divergence_base` is llama-perplexity's file of tokens and probabilities. It is written, or with
    `kl_divergence`, read in place of a text and a reference.
    """
    resources = take(Resources, given)
    require_at_least(4, context=context)
    count = chunk_count(chunks)
    _check_sources(text, reference, kl_divergence_base, kl_divergence)
    if text is None:
        refuse_unused(flags_of(parse_special=parse_special is not None), "a base file holds tokens")
    source, original = open_with_reference(model, reference, given, mmproj)
    # Chats get the tokens of the model that is the standard: the reference, or else this one.
    standard = original or source
    images = Images(standard if standard.original and mmproj is None else source)
    encoder = TextEncoder(Tokenizer(source.metadata), images, standard.own_tokenizer, parse_special)
    tokenizer = encoder.tokenizer
    texts = as_paths(text)
    base = None
    writer = None
    longest = context or source.metadata.read(f"{source.metadata.architecture}.context_length", int)
    given_context = context
    context = context or CONTEXT
    if kl_divergence_base is None:
        passages = first_passages(encoder, texts[0], context, count, longest)
        if encoder.original and not source.original:
            passages = with_originals(passages, tokenizer, encoder.original, max(context, longest))
    else:
        path = as_path(kl_divergence_base)
        vocabulary = len(tokenizer.vocabulary.tokens)
        if kl_divergence:
            base = LogitsFile(path, vocabulary)
            tokens = _recorded_chunks(base, encoder, texts, count)
            unused = flags_of(context=given_context not in (None, tokens.shape[1]))
            refuse_unused(unused, f"{path} holds chunks of {tokens.shape[1]} tokens")
        else:
            tokens = first_chunks(encoder, texts[0], context, count)
            inputs = [*source.files, *(original.files if original else ()), *text_files(texts[0])]
            check_output(path, inputs, force=force, size=file_size(len(tokens), context, vocabulary))
            writer = logits_writer(path, tokens, vocabulary, force=force)
        passages = second_halves(with_bos(tokenizer, tokens))
    require_images(mmproj, any(passage.tokens.min() < 0 for passage in passages))

    from ggufsmith.evaluate.perplexity import score
    from ggufsmith.runtime.backend import open_backend

    with (
        claimed(path) if writer else nullcontext(),
        open_backend(resources, images) as backend,
        writer or nullcontext() as save,
    ):
        tested = backend.model(source.as_original(), cache_type)
        tested.warn_of_length(max(len(each.tokens) for each in passages))
        exact = backend.model(original.as_original()) if original else base
        return score(tested, exact, passages, backend.activations, save)
