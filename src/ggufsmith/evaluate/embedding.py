"""Embeddings of texts, and how alike two models' are."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.data.chunks import Ids
from ggufsmith.evaluate.score import Similarity
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import Sweep, uneven_batches

_POOLED = {"mean": slice(None), "cls": slice(1), "last": slice(-1, None)}


def embed(model: Model, texts: Sequence[Ids], pooling: str, memory: int, title: str) -> Floats:
    """[texts, hidden], not normalized."""
    batches, members = uneven_batches(texts)
    pooled = np.empty((len(texts), model.settings.hidden), np.float32)
    for batch, indices, x in zip(batches, members, Sweep(model, batches, memory).finish(title), strict=True):
        pooled[indices] = batch.split(x, -1)[:, _POOLED[pooling]].cpu().numpy().mean(1, dtype=float)
    return pooled


def normalized(x: Floats) -> Floats:
    """Rows of zeros stay so."""
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=float))[:, None]
    units: Floats = np.divide(x, lengths, out=np.zeros_like(x), where=lengths > 0)
    return units


def similarity(found: Floats, exact: Floats, activations: str, device: str) -> Similarity:
    cosines = np.einsum("ij,ij->i", normalized(found), normalized(exact), dtype=float).clip(-1, 1)
    worst = int(cosines.argmin())
    return Similarity(float(cosines.mean()), float(cosines[worst]), worst, len(cosines), activations, device)
