"""Measures how large the inputs to each weight matrix are, column by column."""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.errors import InputError
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.imatrix import COMPUTED, Entry, Imatrix
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import sweep


def measure_imatrix(
    model: Model, chunks: Chunks, datasets: tuple[str, ...], memory: int, *, head: bool
) -> Imatrix:
    """Covers every matmul in the layers, routers too, and with `head` the output head."""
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

    states = sweep(model, torch.tensor(chunks), memory, "Calibrating", observe)
    for index in range(len(states) if head and model.head_name else 0):
        observe(Role.OUTPUT.tensor(), states[index], None)
    entries = {}
    for name, total in sums.items():
        seen = torch.as_tensor(counts[name]).cpu().float().view(-1).numpy()
        entries[name] = Entry(total.cpu().numpy().reshape(len(seen), -1), seen)  # heads make one long row
        if not np.isfinite(entries[name].sums).all():
            raise InputError(f"the inputs of {name} overflow when squared", "Pass --calibration none.")
    return Imatrix(COMPUTED, entries, datasets, len(chunks), len(chunks[0]))
