"""The `perplexity` command."""

from ggufsmith.base.errors import InputError, require_at_least
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.progress import log
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.corpus import read_chunks
from ggufsmith.measure.score import Score
from ggufsmith.pipeline.opening import as_path, open_model
from ggufsmith.pipeline.options import CONTEXT, Resources
from ggufsmith.tokenizer.encoder import Tokenizer


def _require_same_tokens(source: WeightSource, reference: WeightSource) -> None:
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


def measure_perplexity(
    model: StrPath,
    text: StrPath,
    *,
    context: int = CONTEXT,
    chunks: int | None = None,
    reference: StrPath | None = None,
    cache_type: str = "f16",
    activations: str = "int8",
    revision: str | None = None,
    threads: int | None = None,
    device: str = "auto",
    memory: int | str | None = None,
) -> Score:
    """A model's perplexity on a text by llama.cpp's method, and its KL divergence from `reference`."""
    resources = Resources.of(threads, device, memory, activations)
    require_at_least(4, context=context)
    require_at_least(1, chunks=chunks)
    source = open_model(model, revision)
    original = None if reference is None else open_model(reference)
    if original:
        _require_same_tokens(source, original)
    tokens = read_chunks(Tokenizer(source.metadata), [as_path(text)], context, chunks)

    from ggufsmith.measure.perplexity import score
    from ggufsmith.pipeline.session import open_session

    with open_session(resources) as session:
        tested = session.model(source, cache_type)
        if context > tested.settings.context:
            log.warning(
                f"the model was trained on at most {tested.settings.context} tokens of context, not {context}"
            )
        return score(
            tested, session.model(original) if original else None, tokens, session.memory, session.activations
        )
