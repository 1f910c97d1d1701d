"""The `perplexity` command."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from ggufsmith.base.errors import InputError, OptionError, require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import log
from ggufsmith.formats.logits_file import LogitsFile, file_size, logits_writer
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.corpus import Ids, cut_chunks, text_files, with_bos
from ggufsmith.measure.passages import chats_in, read_passages, second_halves
from ggufsmith.measure.score import Score
from ggufsmith.pipeline.changes import Changes
from ggufsmith.pipeline.opening import open_model
from ggufsmith.pipeline.options import CONTEXT, Paths, Resources, as_paths
from ggufsmith.tokenizer.encoder import Tokenizer


def require_same_tokens(source: WeightSource, reference: WeightSource) -> None:
    ours, theirs = (model.metadata.read("tokenizer.ggml.tokens", list) for model in (source, reference))
    if ours != theirs:
        differences = (
            f"token {i} is {b!r}, not {a!r}"
            for i, (a, b) in enumerate(zip(ours, theirs, strict=False))
            if a != b
        )
        raise InputError(
            f"the reference {reference.label} has another vocabulary than {source.label}: "
            + next(differences, f"{len(theirs)} tokens, not {len(ours)}"),
            "The reference must be the model that this one was made from.",
        )


def _check_sources(text: StrPath | None, reference: StrPath | None, base: StrPath | None, read: bool) -> None:
    if read and base is None:
        raise OptionError("--kl-divergence has no file to read", "Name it with --kl-divergence-base.")
    if read and reference is not None:
        raise OptionError("--kl-divergence and --reference both give a model to compare with", "Drop one.")
    if not read and text is None:
        raise OptionError(
            "there is no text to score", "Give one with -f, or read a base file with --kl-divergence."
        )


def _recorded_chunks(base: LogitsFile, tokenizer: Tokenizer, texts: list[Path], count: int | None) -> Ids:
    """A text is not needed, but one that is given must be the file's."""
    chunks = base.chunks[:count]
    log.info(f"scoring {len(chunks)} chunks of {chunks.shape[1]} tokens from {base.path}")
    if texts:
        given = cut_chunks(tokenizer, texts, chunks.shape[1], len(chunks))
        if not np.array_equal(with_bos(tokenizer, given), with_bos(tokenizer, chunks)):
            raise InputError(
                f"{base.path} does not hold the tokens of {texts[0]}",
                "It was made from another text, or with another tokenizer. To score its own, drop -f.",
            )
    return chunks


def measure_perplexity(
    model: StrPath,
    text: StrPath | None = None,
    *,
    context: int = CONTEXT,
    chunks: int | None = None,
    reference: StrPath | None = None,
    kl_divergence_base: StrPath | None = None,
    kl_divergence: bool = False,
    force: bool = False,
    cache_type: str = "f16",
    activations: str = "int8",
    lora: Paths = (),
    override_kv: Sequence[str] = (),
    rope_freq_base: float | None = None,
    rope_freq_scale: float | None = None,
    revision: str | None = None,
    threads: int | None = None,
    device: str = "auto",
    memory: int | str | None = None,
) -> Score:
    """A model's perplexity on a text by llama.cpp's method, and its KL divergence from `reference`. Of a
    chat, only the assistant's replies are scored.

    `kl_divergence_base` is llama-perplexity's file of tokens and probabilities. It is written, or with
    `kl_divergence`, read in place of a text and a reference.
    """
    resources = Resources.of(threads, device, memory, activations)
    require_at_least(4, context=context)
    require_at_least(1, chunks=chunks)
    _check_sources(text, reference, kl_divergence_base, kl_divergence)
    source = Changes.of(lora, override_kv, rope_freq_base, rope_freq_scale).apply(open_model(model, revision))
    original = None if reference is None else open_model(reference)
    if original:
        require_same_tokens(source, original)
    tokenizer, texts, base, writer = Tokenizer(source.metadata), as_paths(text), None, None
    if kl_divergence_base is None:
        passages = read_passages(tokenizer, texts, context, chunks)
    else:
        path, vocabulary = as_path(kl_divergence_base), len(tokenizer.vocabulary.tokens)
        if any(True for _ in chats_in(texts)):
            raise OptionError(
                f"{text} has chats, but a base file scores the second half of each chunk, and not replies",
                "Use --reference in place of --kl-divergence-base.",
            )
        if kl_divergence:
            base = LogitsFile(path, vocabulary)
            tokens = _recorded_chunks(base, tokenizer, texts, chunks)
        else:
            tokens = cut_chunks(tokenizer, texts, context, chunks)
            inputs = [*source.files, *(original.files if original else ()), *text_files(texts[0])]
            check_output(path, inputs, force=force, size=file_size(len(tokens), context, vocabulary))
            writer = logits_writer(path, tokens, vocabulary)
        passages = second_halves(with_bos(tokenizer, tokens))

    from ggufsmith.measure.perplexity import score
    from ggufsmith.pipeline.session import open_session

    with open_session(resources) as session, writer or nullcontext() as save:
        tested = session.model(source, cache_type)
        tested.warn_of_length(max(len(each.tokens) for each in passages))
        exact = session.model(original) if original else base
        return score(tested, exact, passages, session.memory, session.activations, save)
