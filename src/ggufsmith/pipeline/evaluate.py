"""The `evaluate` command."""

from dataclasses import replace
from typing import Any

from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import choose, options_of, take, taking
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.images import Images
from ggufsmith.data.questions import read_exchanges
from ggufsmith.data.tasks import FORMATS, read_tasks
from ggufsmith.evaluate.gate import REPLY_GATES, Gate
from ggufsmith.evaluate.reply_results import Replies
from ggufsmith.evaluate.score import Accuracy, Metrics, mean_and_error
from ggufsmith.evaluate.scorers import ScorerSpec, find_scorer
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.running import RUN_OPTIONS, open_with_reference, require_images


@taking_objects(data=["file"])
@taking(RUN_OPTIONS | options_of(Gate, only=REPLY_GATES))
def evaluate_replies(
    model: StrPath,
    file: StrPath,
    *,
    reference: StrPath | None = None,
    scorer: ScorerSpec | None = None,
    tokens: int | None = None,
    mmproj: StrPath | None = None,
    cache_type: str = "f16",
    **given: Any,
) -> Replies:
    """Compares a model's greedy completion at each of the assistant's turns in a `file` of chats with the one
    that is there, and with the `reference`'s.

    With a reference, each reply that has changed is judged as worse, better or only different, and the `file`
    may hold prompts alone. `scorer` decides whether a reply is right: "json", "exact", "number", "contains",
    "regex:PATTERN", "FILE.py:FUNCTION", or a function of the reply and the expected one. A reply ends after
    `tokens` tokens: by default 256, or twice as many as are expected. With a gate, the result has `passed`.
    """
    resources = take(Resources, given)
    gate = take(Gate, given)
    require_at_least(1, tokens=tokens)
    if reference is None and (gate.max_changed is not None or gate.max_worse is not None):
        raise OptionError(f"{gate.flags[-1]} compares with the original", "Give it with --reference.")
    found_scorer = find_scorer(scorer)
    source, original = open_with_reference(model, reference, given, mmproj)
    images = Images(original if original and original.original and mmproj is None else source)
    encoder = replace(TextEncoder.of(source), images=images)
    exchanges = read_exchanges(encoder, as_path(file), has_reference=original is not None)
    require_images(mmproj, any(exchange.images for exchange in exchanges))

    from ggufsmith.evaluate.replies import Asked, Writing
    from ggufsmith.evaluate.reply_comparison import (
        check_expected,
        compare_with_expected,
        compare_with_original,
    )
    from ggufsmith.runtime.backend import open_backend

    with open_backend(resources, images) as backend:
        writing = Writing(tokens)
        copy = Asked(backend.model(source.as_original(), cache_type), encoder, exchanges, writing)
        check_expected(exchanges, copy.questions, found_scorer)
        if original is None:
            replies = compare_with_expected(exchanges, copy, found_scorer)
        else:
            encoder = replace(TextEncoder.of(original), images=images)
            exact = Asked(backend.model(original.as_original()), encoder, exchanges, writing)
            replies = compare_with_original(exchanges, copy, exact, found_scorer)
    if not gate.flags:
        return replies
    return replace(replies, passed=not gate.miss(Metrics(replies=replies)))


@taking_objects()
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
