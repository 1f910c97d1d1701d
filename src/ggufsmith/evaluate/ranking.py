"""A reranker's scores, and how well a copy keeps the original's order."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.data.chunks import Ids
from ggufsmith.evaluate.embedding import embed
from ggufsmith.evaluate.score import Ordering
from ggufsmith.runtime.model import Model


def rank(model: Model, pairs: Sequence[Ids], title: str) -> Floats:
    """A score for each. As in llama.cpp's server, it is that of the first label."""
    assert model.stream.ranker
    return embed(model, pairs, model.stream.ranker.pooling, title)[:, 0]


def ordering(found: Floats, exact: Floats, activations: str, device: str) -> Ordering:
    """Both are [queries, passages]."""
    first, second = np.triu_indices(found.shape[1], 1)
    kept = np.sign(found[:, first] - found[:, second]) == np.sign(exact[:, first] - exact[:, second])
    return Ordering(
        same_order=float(kept.mean()) if kept.size else 1.0,
        same_top=float(np.mean(found.argmax(1) == exact.argmax(1))),
        score_error=float(np.sqrt(np.mean(np.square(found - exact), dtype=float))),
        queries=len(found),
        passages=found.shape[1],
        activations=activations,
        device=device,
    )
