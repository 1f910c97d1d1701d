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
from ggufsmith.cache.journal import Journal, Resumable
from ggufsmith.cache.store import has_room
from ggufsmith.calibrate.capture import Capture
from ggufsmith.calibrate.drift import DriftedHessians
from ggufsmith.calibrate.hessian import Group, Hessian, Hessians, mirror
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.roles import is_quantizable
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.model import Model


def _save(add: AddArray, key: str, hessian: Hessian) -> None:
    """Little more than the upper triangle."""
    for start in range(0, len(hessian.products), Algebra.SPAN):
        add(f"{key} {start}", hessian.products[start : start + Algebra.SPAN, start:].cpu().numpy())
    add(key, np.append(hessian.ordinary, [hessian.tokens, hessian.tied]))


def _load(saved: Mapping[str, Array], algebra: Algebra, group: int, matrix: int) -> Hessian:
    figures = saved[key := f"{group} {matrix}"]
    products = torch.empty(columns := len(figures) - 2, columns)
    for start in range(0, columns, Algebra.SPAN):
        products[start : start + Algebra.SPAN, start:] = torch.from_numpy(saved[f"{key} {start}"])
    return Hessian(
        mirror(algebra.place(products.numpy())), figures[:-2], float(figures[-2]), bool(figures[-1])
    )


def store_hessians(model: Model, backend: Backend, chunks: Chunks, size: int) -> None:
    """Unless the cache has no room for that many bytes."""
    tensors = model.source.tensors
    with model.cache_entry("hessians", chunks) as folder:
        hessians = Hessians(Capture(model, chunks, backend.memory), backend.algebra)
        journal = Journal(folder, model.settings.layers, hessians.sweeps)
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
                        for matrix in range(group.matrices):
                            _save(add, f"{len(listed)} {matrix}", group.hessian(matrix))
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
                    yield (
                        Group(names, matrices, of_experts, partial(_load, saved, self._algebra, index))
                        for index, (names, matrices, of_experts) in enumerate(
                            json.loads(str(saved["groups"]))
                        )
                    )
                advance(1)


@contextmanager
def open_hessians(
    model: Model, backend: Backend, chunks: Chunks, *, drifted: bool = False
) -> Iterator[Hessians | StoredHessians]:
    """Those of a `drifted` model depend on how it is rounded, and are never stored."""
    if drifted:
        yield DriftedHessians(Capture(model, chunks, backend.memory), backend.algebra)
        return
    with model.cache_entry("hessians", chunks, shared=True) as folder:
        if (journal := Journal(folder, model.settings.layers, {})).complete:
            yield StoredHessians(journal, backend.algebra)
            return
    yield Hessians(Capture(model, chunks, backend.memory), backend.algebra)
