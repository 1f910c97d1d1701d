"""Where Hessians come from: a pass over the text or, for a job's many files, one that the cache keeps."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from ggufsmith.base.progress import log, progress
from ggufsmith.base.sizes import format_size
from ggufsmith.cache.arrays import AddArray, Array
from ggufsmith.cache.journal import Journal
from ggufsmith.cache.snapshot import Resumable
from ggufsmith.cache.store import has_room
from ggufsmith.calibrate.capture import Capture, stretches
from ggufsmith.calibrate.drift import DriftedHessians
from ggufsmith.calibrate.hessian import Columns, Group, Hessian, Hessians, diagonals, mirror
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.roles import is_quantizable
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.model import Model


def _save(add: AddArray, group: int, matrices: slice, hessian: Hessian) -> None:
    """Little more than the upper triangles."""
    keys, columns = [f"{group} {matrix}" for matrix in range(matrices.start, matrices.stop)], hessian.columns
    for start in range(0, hessian.products.shape[1], Algebra.SPAN):
        bands = hessian.products[:, start : start + Algebra.SPAN, start:].cpu().numpy()
        for key, band in zip(keys, bands, strict=True):
            add(f"{key} {start}", band)
    for key, ordinary, tokens in zip(keys, columns.ordinary, columns.tokens, strict=True):
        add(key, np.append(ordinary, [tokens, columns.tied]))


def _load(saved: Mapping[str, Array], algebra: Algebra, group: int, matrices: slice) -> Hessian:
    keys = [f"{group} {matrix}" for matrix in range(matrices.start, matrices.stop)]
    figures = np.stack([saved[key] for key in keys])
    products = torch.empty(len(keys), width := figures.shape[1] - 2, width)
    for key, matrix in zip(keys, products, strict=True):
        for start in range(0, width, Algebra.SPAN):
            matrix[start : start + Algebra.SPAN, start:] = torch.from_numpy(saved[f"{key} {start}"])
    columns = Columns(diagonals(products), figures[:, :-2], figures[:, -2], bool(figures[0, -1]))
    return Hessian(mirror(algebra, algebra.place(products.numpy())), columns)


def store_hessians(model: Model, backend: Backend, chunks: Chunks, size: int) -> None:
    """Unless the cache has no room for that many bytes."""
    tensors, tokens = model.source.tensors, len(chunks) * len(chunks[0])
    with model.cache_entry("hessians", chunks, backend.activations) as folder:
        hessians = Hessians(Capture(model, backend, chunks))
        journal = Journal(folder, len(stretches(model)) - 1, hessians.sweeps)
        if journal.complete:
            return
        if not (journal.done or has_room(folder, size)):
            log.warning(
                f"the Hessians take {format_size(size)}, which GGUFSMITH_CACHE_LIMIT or the cache's disk "
                "does not allow, so each file measures them again"
            )
            return
        journal.resume()
        for groups in hessians.layers("Measuring Hessians", journal.done):
            with journal.layer() as add:
                listed: list[tuple[list[str], int, bool]] = []
                for group in groups:
                    if any(is_quantizable(name, tensors[name].shape) for name in group.names):
                        for matrices in group.stacks(backend.stack_size([tensors[group.names[0]]], tokens)):
                            _save(add, len(listed), matrices, group.hessian(matrices))
                        for name, blocks in group.scores.items():
                            add(name, blocks.cpu().numpy())
                        listed.append((group.names, group.matrices, group.of_experts))
                add("groups", np.array(json.dumps(listed)))
            if journal.broken:
                journal.discard()
                return


class StoredHessians:
    def __init__(self, journal: Journal, algebra: Algebra) -> None:
        self._journal, self._algebra = journal, algebra
        self.sweeps: Mapping[str, Resumable] = {}

    def layers(self, title: str, first: int = 0) -> Iterator[Iterator[Group]]:
        with progress(title, self._journal.done - first) as advance:
            for depth in range(first, self._journal.done):
                with np.load(self._journal.results(depth)) as saved:
                    groups = enumerate(json.loads(str(saved["groups"])))
                    yield (self._group(saved, index, *listed) for index, listed in groups)
                advance(1)

    def _group(
        self, saved: Mapping[str, Array], index: int, names: list[str], matrices: int, of_experts: bool
    ) -> Group:
        scores = {name: self._algebra.place(saved[name]) for name in names if name in saved}
        return Group(names, matrices, of_experts, scores, partial(_load, saved, self._algebra, index))


@contextmanager
def open_hessians(
    model: Model, backend: Backend, chunks: Chunks, *, drifted: bool = False
) -> Iterator[Hessians | StoredHessians]:
    """Those of a `drifted` model depend on how it is rounded, and are never stored."""
    if drifted:
        yield DriftedHessians(Capture(model, backend, chunks, exact=True))
        return
    with model.cache_entry("hessians", chunks, backend.activations, shared=True) as folder:
        if (journal := Journal(folder, len(stretches(model)) - 1, {})).complete:
            yield StoredHessians(journal, backend.algebra)
            return
    yield Hessians(Capture(model, backend, chunks))
