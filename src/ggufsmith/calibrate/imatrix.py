"""Measures how large the inputs to each weight matrix are, column by column."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.cache.arrays import array_writer, is_whole
from ggufsmith.calibrate.hessian import overflow
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import Q8_0
from ggufsmith.formats.imatrix import COMPUTED, Entry, Imatrix
from ggufsmith.formats.roles import Role, is_quantizable, layer_of
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.formats.source import Tensor as Stored
from ggufsmith.kernels.codec import transcode
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import sweep

_LARGE = 1 << 19  # weights. Smaller tensors take too little time to be worth an error.


def _in_eight_bits(tensor: Stored, threads: int) -> Stored:
    def read(start: int, stop: int) -> Bytes:
        def rounded(rows: tuple[int, int]) -> Bytes:
            return transcode(tensor.read(start + rows[0], start + rows[1]), tensor.type, Q8_0)[0]

        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate([*pool.map(rounded, Layout((stop - start, tensor.columns), Q8_0).tiles())])

    return Stored(tensor.shape, Q8_0, read)


def _coarsened(source: WeightSource, threads: int) -> WeightSource:
    """With its large matrices in 8 bits, which a CPU multiplies three times as fast as floats."""
    rounded = {
        name: _in_eight_bits(tensor, threads)
        for name, tensor in source.tensors.items()
        if layer_of(name) is not None and is_quantizable(name, tensor.shape)
        if tensor.weights >= _LARGE and not tensor.type.quantized and tensor.columns % Q8_0.size == 0
    }
    return replace(source, tensors={**source.tensors, **rounded})


def measure_imatrix(model: Model, backend: Backend, chunks: Chunks, dataset: str, *, head: bool) -> Imatrix:
    """Covers every matmul in the layers, routers too, and with `head` the output head."""
    model.check_weights()
    if backend.ops.name == "cpu" and backend.activations == "int8":
        model = backend.model(_coarsened(model.source, backend.encoder.threads))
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
