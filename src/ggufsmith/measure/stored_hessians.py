"""All of a model's Hessians, kept in the cache, so that many files are rounded from one pass over a text."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ggufsmith.base.progress import log, progress
from ggufsmith.base.sizes import format_size
from ggufsmith.base.store import has_room
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.array_file import AddArray, Array
from ggufsmith.formats.roles import is_quantizable
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.measure.caching import model_entry
from ggufsmith.measure.hessians import Group, group_of, mirror
from ggufsmith.measure.journal import Journal
from ggufsmith.measure.needs import hessian_bytes
from ggufsmith.measure.recording import Walk
from ggufsmith.quant.hessian import Hessian
from ggufsmith.runtime.model import Model


def _save(add: AddArray, key: str, hessian: Hessian) -> None:
    """Little more than the upper triangle."""
    for start in range(0, len(hessian.products), SPAN):
        add(f"{key} {start}", hessian.products[start : start + SPAN, start:].cpu().numpy())
    add(key, np.append(hessian.ordinary, hessian.tokens))


def _load(saved: Mapping[str, Array], algebra: Algebra, group: int, matrix: int) -> Hessian:
    figures = saved[key := f"{group} {matrix}"]
    products = torch.empty(columns := len(figures) - 1, columns)
    for start in range(0, columns, SPAN):
        products[start : start + SPAN, start:] = torch.from_numpy(saved[f"{key} {start}"])
    return Hessian(mirror(algebra.place(products)), figures[:-1], float(figures[-1]))


def store_hessians(model: Model, algebra: Algebra, chunks: Chunks, memory: int) -> None:
    """Unless the cache has no room for them."""
    tensors, size = model.source.tensors, hessian_bytes(model.source)
    with model_entry("hessians", model, chunks) as folder:
        walk = Walk(model, chunks, memory)
        journal = Journal(folder, model.settings.layers, {"walk": walk})
        if journal.complete:
            return
        if not (journal.done or has_room(folder, size)):
            log.warning(
                f"the Hessians take {format_size(size)}, which GGUFSMITH_CACHE_LIMIT or the cache's disk "
                "does not allow, so each file measures them again"
            )
            return
        journal.resume(walk)
        for stages in walk.layers("Measuring Hessians", journal.done):
            with journal.layer() as add:
                listed: list[tuple[list[str], int, bool]] = []
                for inputs in (inputs for stage in stages for inputs in stage.inputs):
                    if any(is_quantizable(name, tensors[name].shape) for name in inputs.names):
                        group = group_of(walk, algebra, inputs)
                        for matrix in range(group.matrices):
                            _save(add, f"{len(listed)} {matrix}", group.hessian(matrix))
                        listed.append((group.names, group.matrices, group.of_experts))
                add("groups", np.array(json.dumps(listed)))
            if journal.broken:
                journal.discard()
                return


class StoredHessians:
    def __init__(self, files: list[Path], algebra: Algebra) -> None:
        self._files, self._algebra = files, algebra

    def layers(self, title: str, first: int = 0) -> Iterator[list[Group]]:
        with progress(title, len(self._files) - first) as advance:
            for path in self._files[first:]:
                with np.load(path) as saved:
                    yield [
                        Group(names, matrices, of_experts, partial(_load, saved, self._algebra, index))
                        for index, (names, matrices, of_experts) in enumerate(
                            json.loads(str(saved["groups"]))
                        )
                    ]
                advance(1)


@contextmanager
def stored_hessians(model: Model, algebra: Algebra, chunks: Chunks) -> Iterator[StoredHessians | None]:
    with model_entry("hessians", model, chunks, shared=True) as folder:
        journal = Journal(folder, model.settings.layers, {})
        files = [*map(journal.results, range(journal.done))]
        yield StoredHessians(files, algebra) if journal.complete else None
