"""What each tensor would add to the KL divergence in each type. One measurement serves every size.

A row's sensitivity is the divergence that losing all of its output would add (calibrate/sensitivity.py).

1. Rows are sampled in proportion to their sensitivity, and rounded to nearest.
2. Their errors, weighted by each column's cost (calibrate/columns.py), predict the fraction of their outputs
   that is lost.
3. That fraction, times the sensitivity of all rows, is the tensor's cost.

Two-sided feedback removes a part of the cost of queries and keys (quant/methods/two_sided.py). A type in
which llama.cpp would overflow on the matrix's inputs has an infinite cost (quant/input_range.py).
"""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.arrays import Doubles, Floats
from ggufsmith.base.records import read_record, write_record
from ggufsmith.cache.snapshot import Snapshot, Table
from ggufsmith.cache.store import if_cacheable
from ggufsmith.calibrate.capture import Inputs
from ggufsmith.calibrate.columns import column_costs
from ggufsmith.calibrate.sensitivity import Trace
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import F32, TYPES, BlockType
from ggufsmith.formats.roles import AFTER_POOLING, Role, is_quantizable, is_unmeasurable
from ggufsmith.formats.source import TILE, Layout
from ggufsmith.kernels.codec import decode, transcode
from ggufsmith.quant.budget import Costs, candidates
from ggufsmith.quant.input_range import INPUT_BLOCK, overflows
from ggufsmith.quant.methods.two_sided import HeadFactor
from ggufsmith.runtime.model import Model

_TRACED_CHUNKS = 8
_TRACED_TOKENS = 256  # of each
_SAMPLED_ROWS = 32  # from a matrix
_SAMPLED_EXPERTS = 4  # from a stack
_POOLED_TOKENS = 64  # other errors are measured in each token, and pooling averages about so many away
_EMBEDDING = Role.EMBEDDING.tensor()


def cached_costs(
    model: Model, chunks: Chunks, planned: Mapping[str, Layout] | None = None, *, gptq: bool
) -> Costs:
    """Each tensor's cost in each type, when rounded by `gptq` or else to nearest.

    Weights that do not fit their `planned` types are refused.
    """
    with model.cache_entry("costs", chunks, gptq, model.ops.round_activations) as folder:
        record = read_record(folder / "costs.json")
        if not record.get("costs"):
            costs, amax = _CostMeasurement(model, chunks, planned, gptq).run(folder)
            plain = {name: {type.name: cost for type, cost in row.items()} for name, row in costs.items()}
            record = {"costs": plain, "amax": amax}
            with if_cacheable():
                write_record(folder / "costs.json", **record)
    costs_by_type = {}
    for name, row in record["costs"].items():
        costs_by_type[name] = {TYPES[key]: cost for key, cost in row.items()}
        costs_by_type[name].update(_overflowing(record["amax"].get(name, 0)))
    return costs_by_type


def _overflowing(amax: float) -> dict[BlockType, float]:
    return {type: math.inf for type in TYPES.values() if overflows(type, amax)}


def _amax(inputs: Inputs) -> float:
    """The largest magnitude among a matrix's inputs, and among the sums of their blocks."""
    amax = 0.0
    for x in inputs.batches:
        if x.numel():
            amax = max(amax, float(x.abs().max()))
        if x.numel() and x.shape[-1] % INPUT_BLOCK == 0:
            amax = max(amax, float(x.reshape(-1, INPUT_BLOCK).sum(1).abs().max()))
    return amax


def _sample(sensitivities: Doubles, count: int) -> NDArray[np.int64]:
    """Indices at even steps through the total, so that each is taken in proportion to its sensitivity."""
    total = np.cumsum(sensitivities + 1e-300)
    return np.array(np.searchsorted(total, (np.arange(count) + 0.5) / count * total[-1]))


class _CostMeasurement:
    """Tries each type on sampled rows, as the backward pass reaches each matrix."""

    def __init__(
        self, model: Model, chunks: Chunks, planned: Mapping[str, Layout] | None, gptq: bool
    ) -> None:
        traced = [chunk[:_TRACED_TOKENS] for chunk in chunks[:_TRACED_CHUNKS]]
        self._model = model
        self._tensors = model.source.tensors
        self._gptq = gptq
        self._trace = Trace(model, traced, planned)
        self._tokens = sum(map(len, traced))
        self._traced_fraction = self._tokens / sum(map(len, chunks))
        self._costs = Table()  # for each of a tensor's candidates but the last
        self._amax = Table()  # of each matrix's inputs
        self._tied_norms = Table()  # of the rows of a tied embedding, which has two roles

    def run(self, folder: Path) -> tuple[Costs, dict[str, float]]:
        """The costs of rounding, and the range of each matrix's inputs."""
        parts = {"costs": self._costs, "amax": self._amax, **self._trace.parts}
        snapshot = Snapshot(folder, parts, self._model.batch_tokens)
        for inputs in self._trace.run(snapshot):
            measurable = (name for name in inputs.names if not is_unmeasurable(name))
            if names := [name for name in measurable if is_quantizable(name, self._tensors[name].shape)]:
                self._try_matrices(inputs, names)
                self._amax.update(dict.fromkeys(names, np.array([_amax(inputs)])))
        for name in self._tensors.keys() & {_EMBEDDING, Role.LAYER_EMBEDDING.tensor()}:
            self._try_embedding(name)
        for name in self._tensors.keys() & AFTER_POOLING:
            self._try_after_pooling(name)
        snapshot.discard()
        costs = {
            name: dict(zip(candidates(self._tensors[name]), row.tolist(), strict=False))
            for name, row in self._costs.items()
        }
        return costs, {name: float(amax[0]) for name, amax in self._amax.items()}

    def _try_embedding(self, name: str) -> None:
        """Adds the costs of an embedding table, whose rows are their own outputs.

        Tokens that were not seen stand in for those that will be.
        """
        tensor = self._tensors[name]
        if self._model.blueprint.is_hashed(name):  # any row is as likely as another
            rows = np.arange(4 * _SAMPLED_ROWS) * tensor.rows // (4 * _SAMPLED_ROWS)
            sensitivities = self._trace.sensitivity[name] / (2 * self._tokens)
        else:
            sensitivities = self._sensitivities(name, name)
            rows = _sample(sensitivities, 4 * _SAMPLED_ROWS)
        self._try_rows(name, rows, sensitivities.sum(), np.full(tensor.columns, 1 / tensor.columns))

    def _try_after_pooling(self, name: str) -> None:
        """Adds the costs of a matrix after pooling, whose error is the embedding's own.

        1 - cosine is half the square of that error.
        """
        tensor = self._tensors[name]
        if is_quantizable(name, tensor.shape):
            rows = _sample(self._squared_norms(name).astype(float), _SAMPLED_ROWS)
            self._try_rows(name, rows, _POOLED_TOKENS / 2, np.full(tensor.columns, 1 / tensor.columns))

    def _try_matrices(self, inputs: Inputs, names: list[str]) -> None:
        """Adds the costs of the matrices that share these inputs."""
        roles = {name: Role.OUTPUT.tensor() if name == _EMBEDDING else name for name in names}
        sensitivities = {
            name: self._sensitivities(name, roles[name]).reshape(inputs.matrices, -1) for name in names
        }
        if self._gptq:
            for name in inputs.score_hessians.keys() & names:
                factor = HeadFactor(self._trace.algebra, inputs.score_hessians[name])
                sensitivities[name] *= factor.fraction_left
        chosen = _sample(np.sum([each.sum(1) for each in sensitivities.values()], 0), _SAMPLED_EXPERTS)
        for matrix, times in zip(*np.unique(chosen, return_counts=True), strict=True):
            columns = column_costs(self._model, inputs, int(matrix), self._traced_fraction, gptq=self._gptq)
            for name, each in sensitivities.items():
                rows = matrix * each.shape[1] + _sample(each[matrix], _SAMPLED_ROWS)
                self._try_rows(name, rows, each.sum() * times / _SAMPLED_EXPERTS, columns)

    def _squared_norms(self, name: str) -> Floats:
        """The squared norm of each of a tensor's rows."""
        tensor = self._tensors[name]
        memory = self._model.memory
        tile_size = memory.dequantized_weights if memory.on_gpu else TILE
        tiles = Layout((tensor.rows, tensor.columns), tensor.type).tiles(tile_size)
        return np.concatenate(
            [self._model.weights(name, *rows).square_().sum(1).cpu().numpy() for rows in tiles]
        )

    def _sensitivities(self, name: str, role: str) -> Doubles:
        """The sensitivity of each of a tensor's rows in a `role`. A tied embedding has two roles."""
        squared_norms = self._tied_norms.pop(name) if name in self._tied_norms else self._squared_norms(name)
        if name != role:
            self._tied_norms[name] = squared_norms
        per_squared_norm = self._trace.sensitivity[role] / (2 * self._tokens)
        sensitivities: Doubles = np.nan_to_num(
            squared_norms[: len(per_squared_norm)] * per_squared_norm, nan=1e30, posinf=1e30
        )
        return sensitivities

    def _try_rows(self, name: str, rows: NDArray[np.int64], sensitivity: float, columns: Doubles) -> None:
        """Adds the cost of each candidate but the last, which is the stored type and costs nothing."""
        tensor = self._tensors[name]
        weights: Floats = decode(np.concatenate([tensor.read(r, r + 1) for r in rows.tolist()]), tensor.type)
        squared_norms = np.square(weights, dtype=np.float64).sum(1) + 1e-300
        importance = (columns / columns.mean()).astype(np.float32)
        types = candidates(tensor)[:-1]
        costs = self._costs.setdefault(name, np.zeros(len(types)))
        for index, type in enumerate(types):
            errors = weights - decode(transcode(weights.view(np.uint8), F32, type, importance)[0], type)
            lost = (np.square(errors, dtype=np.float64) * columns).sum(1) / squared_norms
            costs[index] += sensitivity * np.nan_to_num(lost, nan=1, posinf=1).mean()
