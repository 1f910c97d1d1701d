"""The `embed` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ggufsmith.arch.registry import is_encoder, is_reranker
from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError, UnsupportedError, require_at_least
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import choose, take, taking
from ggufsmith.base.progress import log
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Table
from ggufsmith.data.sentences import (
    POOLINGS,
    check_lengths,
    encode_sentence,
    gather_texts,
    stated_pooling,
)
from ggufsmith.evaluate.score import Similarity
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.running import RUN_OPTIONS, open_with_reference
from ggufsmith.tokenizer.encoder import Tokenizer


@dataclass(frozen=True, eq=False, repr=False)
class Embeddings(Result):
    """The texts' embeddings.

    `embeddings` has a row for each text, and `tokens` has its length. `similarity` needs a reference.
    """

    embeddings: Floats
    pooling: str
    tokens: tuple[int, ...]
    activations: str
    device: str
    similarity: Similarity | None = None

    _main_fields = ("shape", "pooling", "similarity")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.embeddings.shape

    def _sections(self) -> Sections:
        """A summary. The vectors are too long to show."""
        if self.similarity:
            yield Table([("pooling", self.pooling), *self.similarity.rows()])
            return
        count, width = self.shape
        yield Table([("embeddings", f"{count:,} texts x {width:,} dimensions"), ("pooling", self.pooling)])


@taking_objects(data=["file"], strings={"texts": "file"})
@taking(RUN_OPTIONS)
def embed_texts(
    model: StrPath,
    texts: str | Sequence[str] = (),
    *,
    file: StrPath | None = None,
    pooling: str | None = None,
    normalize: bool = True,
    context: int | None = None,
    reference: StrPath | None = None,
    **given: Any,
) -> Embeddings:
    """Embeds `texts` and then each line of `file`, and measures the cosine to `reference`'s embeddings.

    `pooling` is "mean", "cls" or "last". By default it is the model's, or else "mean" for an encoder and
    "last" for a decoder. A text that is too long for the model is refused, unless `context` cuts it.
    """
    resources = take(Resources, given)
    require_at_least(3, context=context)
    pooling = pooling and choose("pooling", pooling, *POOLINGS)
    texts = gather_texts(texts, file, "text to embed")
    source, original = open_with_reference(model, reference, given)
    if is_reranker(source):
        raise UnsupportedError(f"{source.label} is a reranker, and gives no embedding", "Use `rerank`.")
    is_bidirectional = not source.metadata.read(
        f"{source.metadata.architecture}.attention.causal", bool, True
    )
    pooling = pooling or stated_pooling(source.metadata, encoder=is_encoder(source))
    if pooling == "cls" and not is_bidirectional:
        log.warning("a decoder's first token sees none of the others, so cls pooling ignores them")
    tokenizer = Tokenizer(source.metadata)
    ids, original_ids = (
        [encode_sentence(tokenizer, text, context, side.own_tokenizer) for text in texts]
        for side in (source, original or source)
    )

    from ggufsmith.evaluate.embedding import embed, normalized, similarity
    from ggufsmith.runtime.backend import open_backend

    with open_backend(resources) as backend:
        tested = backend.model(source.as_original())
        exact = backend.model(original.as_original()) if original else tested
        width, exact_width = (
            each.stream.projection.width if each.stream.projection else each.settings.hidden
            for each in (tested, exact)
        )
        if width != exact_width:
            raise InputError(
                f"the reference's embeddings have {exact_width} values, "
                f"and those of {source.label} have {width}",
                "The reference must be the model that this one was made from.",
            )
        check_lengths(ids, tested.settings.context)
        check_lengths(original_ids, exact.settings.context)
        found = embed(tested, ids, pooling, "Embedding the texts")
        alike = None
        if original:
            expected = embed(exact, original_ids, pooling, "Running the original model")
            alike = similarity(found, expected, backend.activations, backend.ops.name)
    found = normalized(found) if normalize else found
    return Embeddings(found, pooling, tuple(map(len, ids)), backend.activations, backend.ops.name, alike)
