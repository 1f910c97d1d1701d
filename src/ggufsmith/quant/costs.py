"""What each tensor would add to the KL divergence in each type. One measurement serves every budget.

A row's sensitivity is what the divergence would gain if all of its output were lost
(calibrate/sensitivity.py). Rows are sampled in proportion to that and really rounded. The share of their
outputs that is lost, times the sensitivity of all rows, gives the cost.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from ggufsmith.base.arrays import Doubles, Floats
from ggufsmith.base.records import read_record, write_record
from ggufsmith.cache.store import if_cacheable
from ggufsmith.calibrate.hessian import Group, Hessian
from ggufsmith.calibrate.sensitivity import measure_sensitivity
from ggufsmith.calibrate.statistics import open_hessians
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import F32, TYPES, BlockType
from ggufsmith.formats.roles import Role, is_quantizable
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.codec import decode, transcode
from ggufsmith.quant.budget import Costs, candidates
from ggufsmith.quant.methods.gptq import Cholesky, nesting
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.model import Model

_TRACED_CHUNKS = 8
_ROWS = 32  # sampled from a matrix
_EXPERTS = 4  # sampled from a stack
_EMBEDDING = Role.EMBEDDING.tensor()


def cached_costs(model: Model, backend: Backend, chunks: Chunks, *, gptq: bool) -> Costs:
    """As `gptq` rounds, or else to nearest."""
    with model.cache_entry("costs", chunks, gptq) as folder:
        if not (plain := read_record(folder / "costs.json").get("costs")):
            costs = _measure_costs(model, backend, chunks, gptq)
            plain = {name: {type.name: cost for type, cost in row.items()} for name, row in costs.items()}
            with if_cacheable():
                write_record(folder / "costs.json", costs=plain)
    return {name: {TYPES[key]: cost for key, cost in row.items()} for name, row in plain.items()}


def _measure_costs(model: Model, backend: Backend, chunks: Chunks, gptq: bool) -> Costs:
    model.check_weights()
    traced, tensors = torch.tensor(chunks[:_TRACED_CHUNKS]), model.source.tensors
    sums = measure_sensitivity(model, backend.algebra, traced, backend.memory)
    survey = _Survey(
        model, backend.algebra, {name: x.numpy() / (2 * traced.numel()) for name, x in sums.items()}, gptq
    )
    with open_hessians(model, backend, chunks) as hessians:
        for group in chain.from_iterable(hessians.layers("Trying types")):
            if names := [name for name in group.names if is_quantizable(name, tensors[name].shape)]:
                survey.try_matrices(group, names)
    for name in tensors.keys() & {_EMBEDDING, Role.LAYER_EMBEDDING.tensor()}:
        survey.try_table(name)
    return survey.costs


def _sample(sensitivities: Doubles, count: int) -> NDArray[np.int64]:
    """At even steps through the total, so each is taken in proportion to its sensitivity."""
    total = np.cumsum(sensitivities + 1e-300)
    return np.array(np.searchsorted(total, (np.arange(count) + 0.5) / count * total[-1]))


class _Survey:
    """`per_length` is each row's sensitivity over its squared length."""

    def __init__(self, model: Model, algebra: Algebra, per_length: dict[str, Doubles], gptq: bool) -> None:
        self._model, self._algebra, self._per_length, self._gptq = model, algebra, per_length, gptq
        self.costs: dict[str, dict[BlockType, float]] = defaultdict(lambda: defaultdict(float))

    def try_table(self, name: str) -> None:
        """A row is its own output. Tokens that were not seen stand in for those that will be."""
        sensitivities = self._sensitivities(name, name)
        weights = self._rows(name, _sample(sensitivities, 4 * _ROWS))
        for type in self._smaller_types(name):
            errors = weights - decode(transcode(weights.view(np.uint8), F32, type)[0], type)
            self._add(name, type, sensitivities.sum(), np.square(errors).mean(1), weights)

    def _smaller_types(self, name: str) -> list[BlockType]:
        """The last candidate is the stored type, which costs nothing."""
        return list(candidates(self._model.source.tensors[name])[:-1])

    def _sensitivities(self, name: str, role: str) -> Doubles:
        tiles = self._model.source.tensors[name].tiles()
        lengths = [self._model.weights(name, *rows).square().sum(1).cpu().numpy() for rows in tiles]
        sensitivities: Doubles = np.nan_to_num(
            np.concatenate(lengths) * self._per_length[role], nan=1e30, posinf=1e30
        )
        return sensitivities

    def _rows(self, name: str, rows: NDArray[np.int64]) -> Floats:
        tensor = self._model.source.tensors[name]
        return decode(np.concatenate([tensor.read(row, row + 1) for row in rows.tolist()]), tensor.type)

    def _add(self, name: str, type: BlockType, sensitivity: float, losses: Floats, weights: Floats) -> None:
        """`losses` are of each row's output, for inputs whose mean squared length is 1."""
        lengths = np.square(weights.astype(np.float64)).sum(1)
        self.costs[name][type] += float(
            sensitivity * np.nan_to_num(losses / (lengths + 1e-300), nan=1, posinf=1).mean()
        )

    def try_matrices(self, group: Group, names: list[str]) -> None:
        roles = {name: Role.OUTPUT.tensor() if name == _EMBEDDING else name for name in names}
        sensitivities = {
            name: self._sensitivities(name, roles[name]).reshape(group.matrices, -1) for name in names
        }
        chosen = _sample(sum(sensitivity.sum(1) for sensitivity in sensitivities.values()), _EXPERTS)  # type: ignore[arg-type]
        for matrix, times in zip(*np.unique(chosen, return_counts=True), strict=True):
            hessian = group.hessian(int(matrix))
            # One order of columns, which all types accept, serves for all of them.
            runs = (256, 32, 16, 8) if len(hessian.ordinary) % 256 == 0 else nesting(TYPES["Q4_0"])
            usable = self._gptq and len(hessian.ordinary) % 32 == 0
            factor = Cholesky(self._algebra, hessian, runs) if usable else None
            for name in names:
                height = sensitivities[name].shape[1]
                weights = self._rows(name, matrix * height + _sample(sensitivities[name][matrix], _ROWS))
                for type in self._smaller_types(name):
                    losses = self._losses(weights, type, hessian, factor)
                    self._add(name, type, sensitivities[name].sum() * times / _EXPERTS, losses, weights)

    def _losses(self, weights: Floats, type: BlockType, hessian: Hessian, factor: Cholesky | None) -> Floats:
        algebra = self._algebra
        if factor and type.quantized:
            rows = factor.round(algebra.place(weights), type)
        else:
            rows = transcode(weights.view(np.uint8), F32, type, hessian.diagonal.astype(np.float32))[0]
        errors = weights - decode(rows, type)
        placed = algebra.place(errors.T.copy())
        measured = (algebra.product(hessian.products, placed) * placed).sum(0).cpu().numpy() / hessian.unit
        damping = replace(hessian, tied=False).damping
        total = (hessian.ordinary / hessian.unit + damping).sum()
        losses: Floats = (measured + np.square(errors) @ damping) / total
        return losses
