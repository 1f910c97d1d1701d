"""The `rerank` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggufsmith.arch.registry import family_of_gguf
from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import take, taking
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Table
from ggufsmith.data.chunks import Ids
from ggufsmith.data.sentences import check_lengths, gather_texts
from ggufsmith.evaluate.score import Ordering
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.running import RUN_OPTIONS, open_with_reference
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.pairs import encode_pair


@dataclass(frozen=True)
class RankedPassage:
    """`index` is its place among those given, from 0. `tokens` counts the query's too."""

    index: int
    score: float
    tokens: int
    text: str


@dataclass(frozen=True, repr=False)
class Ranking(Result):
    """The best of the `passages` comes first. `ordering` needs a reference."""

    passages: tuple[RankedPassage, ...]
    activations: str
    device: str
    ordering: Ordering | None = None

    _main_fields = ("passages", "ordering")

    def _sections(self) -> Sections:
        rows = [(f"{each.score:10.6f}", str(each.index + 1), each.text[:80]) for each in self.passages]
        yield Table(rows, (f"{'score':>10}", "passage", "text"))
        if self.ordering:
            yield Table(self.ordering.rows())


def _pairs(source: WeightSource, query: str, passages: Sequence[str], context: int | None) -> list[Ids]:
    blueprint = family_of_gguf(source.metadata).check(source)
    if not blueprint.stream.ranker:
        raise OptionError(f"{source.label} is not a reranker", "Use `embed`, or give a cross-encoder.")
    tokenizer = Tokenizer(source.metadata)
    own = source.own_tokenizer
    most = context or blueprint.settings.context
    if len(encode_pair(tokenizer, query, "", None, own)) >= most:
        raise OptionError(f"the query leaves a passage none of the {most} tokens", "Shorten it.")
    pairs = [np.array(encode_pair(tokenizer, query, passage, context, own)) for passage in passages]
    check_lengths(pairs, blueprint.settings.context)
    return pairs


@taking_objects(data=["file"], strings={"passages": "file"})
@taking(RUN_OPTIONS)
def rerank_passages(
    model: StrPath,
    query: str,
    passages: str | Sequence[str] = (),
    *,
    file: StrPath | None = None,
    context: int | None = None,
    reference: StrPath | None = None,
    **given: Any,
) -> Ranking:
    """Scores `passages` and then each line of `file` for the query, and compares their order with
    `reference`'s. A pair that is too long for the model is refused, unless `context` cuts its passage."""
    resources = take(Resources, given)
    require_at_least(3, context=context)
    if not gather_texts([query], None, "query")[0].strip():
        raise OptionError("the query is empty", "Give it with -q.")
    passages = gather_texts(passages, file, "passage to score")
    source, original = open_with_reference(model, reference, given)
    sources = [source] if original is None else [source, original]
    pairs = [_pairs(each, query, passages, context) for each in sources]

    from ggufsmith.evaluate.ranking import ordering, rank
    from ggufsmith.runtime.backend import open_backend

    with open_backend(resources) as backend:
        found, *exact = (
            rank(backend.model(each.as_original()), ids, title)
            for each, ids, title in zip(
                sources, pairs, ("Ranking the passages", "Running the original model"), strict=False
            )
        )
    where = backend.activations, backend.ops.name
    order = np.argsort(-found, kind="stable").tolist()
    ranked = tuple(RankedPassage(i, float(found[i]), len(pairs[0][i]), passages[i]) for i in order)
    return Ranking(ranked, *where, ordering(found[None], exact[0][None], *where) if exact else None)
