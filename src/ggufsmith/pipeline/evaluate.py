"""The `evaluate` command."""

from dataclasses import replace
from typing import Any

from ggufsmith.base.errors import require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import choose, take, taking
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.images import Images
from ggufsmith.data.questions import read_exchanges
from ggufsmith.data.tasks import FORMATS, read_tasks
from ggufsmith.evaluate.score import Accuracy, Replies, mean_and_error
from ggufsmith.pipeline.running import RUN_OPTIONS, open_with_reference, require_images


@taking(RUN_OPTIONS)
def evaluate_replies(
    model: StrPath,
    file: StrPath,
    *,
    reference: StrPath | None = None,
    tokens: int | None = None,
    mmproj: StrPath | None = None,
    cache_type: str = "f16",
    **given: Any,
) -> Replies:
    """Compares a model's greedy completion at each of the assistant's turns in a `file` of chats with the one
    that is there, and with the `reference`'s.

    A reply ends after `tokens` tokens: by default 256, or twice as
    many as are expected.
    """
    resources = take(Resources, given)
    require_at_least(1, tokens=tokens)
    source, original = open_with_reference(model, reference, given, mmproj)
    images = Images(original if original and original.original and mmproj is None else source)
    encoder = replace(TextEncoder.of(source), images=images)
    exchanges = read_exchanges(encoder, as_path(file))
    require_images(mmproj, any(exchange.images for exchange in exchanges))

    from ggufsmith.evaluate.replies import Asked, Writing, compare_replies
    from ggufsmith.runtime.backend import open_backend

    with open_backend(resources, images) as backend:
        writing = Writing(tokens)
        copy = Asked(backend.model(source.as_original(), cache_type), encoder, exchanges, writing)
        if original is None:
            return compare_replies(exchanges, copy)
        encoder = replace(TextEncoder.of(original), images=images)
        exact = Asked(backend.model(original.as_original()), encoder, exchanges, writing)
        return compare_replies(exchanges, copy, exact)


@taking(RUN_OPTIONS)
def evaluate_tasks(
    model: StrPath,
    file: StrPath,
    kind: str,
    *,
    tasks: int | None = None,
    reference: StrPath | None = None,
    cache_type: str = "f16",
    **given: Any,
) -> Accuracy:
    """Scores a `file` of the `kind` "hellaswag", "winogrande" or "multiple-choice" as llama-perplexity does.
    `tasks` takes the same sample as there. By default that is 400 of HellaSwag, and all of the others."""
    resources = take(Resources, given)
    kind = choose("kind", kind, *FORMATS)
    require_at_least(1, tasks=tasks)
    chosen = read_tasks(as_path(file), FORMATS[kind], tasks)
    source, original = open_with_reference(model, reference, given)

    from ggufsmith.evaluate.accuracy import marks
    from ggufsmith.runtime.backend import open_backend

    with open_backend(resources) as backend:
        found = marks(backend.model(source.as_original(), cache_type), chosen)
        if original is None:
            return Accuracy(kind, len(chosen), *mean_and_error(found))
        exact = marks(backend.model(original.as_original()), chosen)
    return Accuracy(
        kind, len(chosen), *mean_and_error(found), *mean_and_error(exact), *mean_and_error(found - exact)
    )
