"""Embeddings of texts, and how alike two models' are."""

from collections.abc import Sequence

import numpy as np
import torch

from ggufsmith.base.arrays import Floats
from ggufsmith.base.sizes import cdiv
from ggufsmith.data.chunks import Ids
from ggufsmith.evaluate.overflow import run_watching_for_overflow
from ggufsmith.evaluate.score import Similarity
from ggufsmith.runtime.layers.pooling import POOLED
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import uneven_batches

_NEIGHBOURS = 10
_MOST_QUERIES = 1024  # texts whose neighbours are looked for, among all


def embed(model: Model, texts: Sequence[Ids], pooling: str, title: str) -> Floats:
    """[texts, hidden], not normalized. A reranker gives [texts, labels]."""
    batches, members = uneven_batches(texts, model.batch_tokens)
    pooled = np.empty((len(texts), model.settings.hidden), np.float32)
    for batch, indices, x in zip(
        batches,
        members,
        run_watching_for_overflow(model, batches, title),
        strict=True,
    ):
        pooled[indices] = batch.split(x, -1)[:, POOLED[pooling]].cpu().numpy().mean(1, dtype=float)
    return model.after_pooling(model.ops.to_device(torch.from_numpy(pooled))).cpu().numpy()


def normalized(x: Floats) -> Floats:
    """Rows of zeros stay so."""
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=float))[:, None]
    units: Floats = np.divide(x, lengths, out=np.zeros_like(x), where=lengths > 0)
    return units


def _neighbours(units: Floats, text: int) -> set[int]:
    cosines = units @ units[text]
    cosines[text] = -np.inf
    return {*np.argsort(-cosines, kind="stable")[:_NEIGHBOURS].tolist()}


def _neighbours_kept(found: Floats, exact: Floats) -> float | None:
    """The mean number of a text's nearest neighbours that stay, or None if there are too few texts for any to
    change.
    """
    if len(found) <= _NEIGHBOURS + 1:
        return None
    texts = range(0, len(found), cdiv(len(found), _MOST_QUERIES))
    return sum(len(_neighbours(found, text) & _neighbours(exact, text)) for text in texts) / len(texts)


def similarity(found: Floats, exact: Floats, activations: str, device: str) -> Similarity:
    found = normalized(found)
    exact = normalized(exact)
    cosines = np.einsum("ij,ij->i", found, exact, dtype=float).clip(-1, 1)
    worst = int(cosines.argmin())
    kept = _neighbours_kept(found, exact)
    mean = float(cosines.mean())
    return Similarity(mean, float(cosines[worst]), worst, len(cosines), activations, device, kept)
