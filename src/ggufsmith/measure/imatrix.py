"""Measures how large the inputs to each weight matrix are, column by column."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.errors import InputError
from ggufsmith.formats.imatrix import COMPUTED, Entry, Imatrix
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.ops import Route
from ggufsmith.measure.corpus import Chunks
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import sweep


def measure_imatrix(
    model: Model, chunks: Chunks, datasets: tuple[str, ...], memory: int, *, head: bool
) -> Imatrix:
    """Covers every matmul in the layers, routers too, and with `head` the output head."""
    entries: dict[str, Entry] = {}

    def observe(name: str, x: Tensor, route: Route | None) -> None:
        offsets = route.offsets.tolist() if route else [0, len(x)]
        if name not in entries:
            matrices = len(offsets) - 1
            entries[name] = Entry(
                np.zeros((matrices, x.shape[1]), np.float32), np.zeros(matrices, np.float32)
            )
        sums = torch.from_numpy(entries[name].sums)
        for matrix, (start, stop) in enumerate(pairwise(offsets)):
            if route and route.tokens is not None:
                model.ops.add_squares(sums[matrix], x, route.tokens[start:stop])
            else:
                model.ops.add_squares(sums[matrix], x[start:stop])
        entries[name].counts[:] += np.diff(offsets)

    states = sweep(model, torch.tensor(chunks), memory, "Calibrating", observe)
    for index in range(len(states) if head else 0):
        observe(Role.OUTPUT.tensor(), states[index], None)
    for name, entry in entries.items():
        if not np.isfinite(entry.sums).all():
            raise InputError(f"the inputs of {name} overflow when squared", "Pass --calibration none.")
    return Imatrix(COMPUTED, entries, datasets, len(chunks), len(chunks[0]))
