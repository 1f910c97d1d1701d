"""Measures how large the inputs to each weight matrix are, column by column."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ggufsmith.cache.arrays import array_writer, is_whole
from ggufsmith.calibrate.coarse import coarse_tensors
from ggufsmith.calibrate.hessian import overflow
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import Q8_0
from ggufsmith.formats.imatrix import COMPUTED, Entry, Imatrix
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import sweep


def measure_imatrix(model: Model, backend: Backend, chunks: Chunks, dataset: str, *, head: bool) -> Imatrix:
    """Covers every matmul in the layers, routers too, and with `head` the output head."""
    model.check_weights()
    if coarse := coarse_tensors(model.source, backend, Q8_0):
        model = backend.model(replace(model.source, tensors={**model.source.tensors, **coarse}))
    sums: dict[str, Tensor] = {}
    counts: dict[str, Tensor | int] = {}

    def observe(name: str, x: Tensor, route: Route | None) -> None:
        if name not in sums:
            sums[name], counts[name] = x.new_zeros((len(route.offsets) - 1 if route else 1, x.shape[1])), 0
        model.ops.add_squares(sums[name], x, route)
        of_experts = route and route.shares is not None
        counts[name] = counts[name] + (
            route.offsets.diff() if route and of_experts else len(x) // len(sums[name])
        )

    states = sweep(model, torch.tensor(chunks), backend.memory, "Calibrating", observe)
    for index in range(len(states) if head and model.head_name else 0):
        observe(Role.OUTPUT.tensor(), states[index], None)
    entries = {}
    for name, total in sums.items():
        seen = torch.as_tensor(counts[name]).cpu().float().view(-1).numpy()
        entries[name] = Entry(total.cpu().numpy().reshape(len(seen), -1), seen)  # heads make one long row
        if not np.isfinite(entries[name].sums).all():
            raise overflow(name)
    return Imatrix(COMPUTED, entries, (dataset,), len(chunks), len(chunks[0]))


def cached_imatrix(model: Model, backend: Backend, chunks: Chunks, dataset: str) -> Imatrix:
    """It covers the head."""
    with model.cache_entry("imatrix", chunks, backend.activations) as folder:
        if is_whole(path := folder / "imatrix.npz"):
            with np.load(path) as saved:
                entries = {name: Entry(rows[:, 1:], rows[:, 0]) for name, rows in saved.items()}
            return Imatrix(COMPUTED, entries, (dataset,), len(chunks), len(chunks[0]))
        imatrix = measure_imatrix(model, backend, chunks, dataset, head=True)
        with array_writer(path) as add:
            for name, entry in imatrix.entries.items():
                add(name, np.column_stack([entry.counts, entry.sums]))
        return imatrix
