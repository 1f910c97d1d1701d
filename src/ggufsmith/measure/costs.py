"""What each tensor would add to the KL divergence in each type. One measurement serves every budget.

A row's stake is its squared length times its gain (gradients.py). Rows are sampled by their stakes and really
rounded, and the share of their outputs that is lost, times all the stakes, gives the cost.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Doubles, Floats
from ggufsmith.base.store import if_cacheable, read_record, write_record
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import F32, TYPES, BlockType
from ggufsmith.formats.roles import Role, is_quantizable
from ggufsmith.kernels.algebra import Algebra, product
from ggufsmith.kernels.codec import decode, transcode
from ggufsmith.measure.caching import model_entry
from ggufsmith.measure.gradients import measure_gains
from ggufsmith.measure.hessians import Group, group_of
from ggufsmith.measure.recording import Walk
from ggufsmith.measure.stored_hessians import stored_hessians
from ggufsmith.quant.allocation import Costs, candidates
from ggufsmith.quant.feedback import Feedback, nesting
from ggufsmith.quant.hessian import TIED_DAMPING, Hessian
from ggufsmith.runtime.model import Model

_GAIN_CHUNKS = 8
_ROWS = 32  # sampled from a matrix
_EXPERTS = 4  # sampled from a stack
_EMBEDDING = Role.EMBEDDING.tensor()


def cached_costs(model: Model, algebra: Algebra, chunks: Chunks, memory: int, feedback: bool) -> Costs:
    """With `feedback` for the efforts that use it."""
    with model_entry("costs", model, chunks, feedback) as folder:
        if not (plain := read_record(folder / "costs.json").get("costs")):
            costs = _Survey(model, algebra, chunks, memory, feedback).run()
            plain = {name: {type.name: cost for type, cost in row.items()} for name, row in costs.items()}
            with if_cacheable():
                write_record(folder / "costs.json", costs=plain)
    return {name: {TYPES[key]: cost for key, cost in row.items()} for name, row in plain.items()}


def _groups(model: Model, algebra: Algebra, chunks: Chunks, memory: int, title: str) -> Iterator[Group]:
    with stored_hessians(model, algebra, chunks) as stored:
        if stored:
            yield from chain.from_iterable(stored.layers(title))
            return
    walk = Walk(model, chunks, memory)
    for stage in chain.from_iterable(walk.layers(title)):
        yield from (group_of(walk, algebra, inputs) for inputs in stage.inputs)


def _sample(stakes: Doubles, count: int) -> NDArray[np.int64]:
    """At even steps through the total, so each is taken in proportion to its stake."""
    total = np.cumsum(stakes + 1e-300)
    return np.array(np.searchsorted(total, (np.arange(count) + 0.5) / count * total[-1]))


class _Survey:
    def __init__(self, model: Model, algebra: Algebra, chunks: Chunks, memory: int, feedback: bool) -> None:
        self._model, self._algebra, self._feedback = model, algebra, feedback
        model.check_weights()
        traced = torch.tensor(chunks[:_GAIN_CHUNKS])
        gains = measure_gains(model, algebra, traced, memory)
        self._gains = {name: rows.numpy() / (2 * traced.numel()) for name, rows in gains.items()}
        self._groups = _groups(model, algebra, chunks, memory, "Trying types")
        self._costs: dict[str, dict[BlockType, float]] = defaultdict(lambda: defaultdict(float))

    def run(self) -> Costs:
        tensors = self._model.source.tensors
        for group in self._groups:
            if names := [name for name in group.names if is_quantizable(name, tensors[name].shape)]:
                self._try_matrices(group, names)
        for name in tensors.keys() & {_EMBEDDING, Role.LAYER_EMBEDDING.tensor()}:
            self._try_table(name)
        return self._costs

    def _try_table(self, name: str) -> None:
        """A row is its own output. Tokens that were not seen stand in for those that will be."""
        stakes = self._stakes(name, name)
        weights = self._rows(name, _sample(stakes, 4 * _ROWS))
        for type in self._smaller_types(name):
            errors = weights - decode(transcode(weights.view(np.uint8), F32, type)[0], type)
            self._add(name, type, stakes.sum(), np.square(errors).mean(1), weights)

    def _smaller_types(self, name: str) -> list[BlockType]:
        """The last candidate is the stored type, which costs nothing."""
        return list(candidates(self._model.source.tensors[name])[:-1])

    def _stakes(self, name: str, role: str) -> Doubles:
        tiles = self._model.source.tensors[name].tiles()
        lengths = [self._model.weights(name, *rows).square().sum(1).cpu().numpy() for rows in tiles]
        stakes: Doubles = np.nan_to_num(np.concatenate(lengths) * self._gains[role], nan=1e30, posinf=1e30)
        return stakes

    def _rows(self, name: str, rows: NDArray[np.int64]) -> Floats:
        tensor = self._model.source.tensors[name]
        return decode(np.concatenate([tensor.read(row, row + 1) for row in rows.tolist()]), tensor.type)

    def _add(self, name: str, type: BlockType, stake: float, losses: Floats, weights: Floats) -> None:
        """`losses` are of each row's output, for inputs whose mean squared length is 1."""
        lengths = np.square(weights.astype(np.float64)).sum(1)
        self._costs[name][type] += float(
            stake * np.nan_to_num(losses / (lengths + 1e-300), nan=1, posinf=1).mean()
        )

    def _try_matrices(self, group: Group, names: list[str]) -> None:
        roles = {name: Role.OUTPUT.tensor() if name == _EMBEDDING else name for name in names}
        stakes = {name: self._stakes(name, roles[name]).reshape(group.matrices, -1) for name in names}
        chosen = _sample(sum(stake.sum(1) for stake in stakes.values()), _EXPERTS)  # type: ignore[arg-type]
        for matrix, times in zip(*np.unique(chosen, return_counts=True), strict=True):
            hessian = group.hessian(int(matrix))
            hessian = replace(hessian, damping=TIED_DAMPING) if names == [_EMBEDDING] else hessian
            # One order of columns, which all types accept, serves for all of them.
            runs = (256, 32, 16, 8) if len(hessian.ordinary) % 256 == 0 else nesting(TYPES["Q4_0"])
            usable = self._feedback and len(hessian.ordinary) % 32 == 0
            feedback = Feedback(self._algebra, hessian, runs) if usable else None
            for name in names:
                height = stakes[name].shape[1]
                weights = self._rows(name, matrix * height + _sample(stakes[name][matrix], _ROWS))
                for type in self._smaller_types(name):
                    losses = self._losses(weights, type, hessian, feedback)
                    self._add(name, type, stakes[name].sum() * times / _EXPERTS, losses, weights)

    def _losses(
        self, weights: Floats, type: BlockType, hessian: Hessian, feedback: Feedback | None
    ) -> Floats:
        place = self._algebra.place
        if feedback and type.quantized:
            rows = feedback.round(place(torch.from_numpy(weights)), type)
        else:
            rows = transcode(weights.view(np.uint8), F32, type, hessian.diagonal.astype(np.float32))[0]
        errors = weights - decode(rows, type)
        placed: Tensor = place(torch.from_numpy(errors.T.copy()))
        measured = (product(self._algebra, hessian.products, placed) * placed).sum(
            0
        ).cpu().numpy() / hessian.unit
        doubt = replace(hessian, damping=0).doubt
        losses: Floats = (measured + np.square(errors) @ doubt) / (
            hessian.ordinary / hessian.unit + doubt
        ).sum()
        return losses
