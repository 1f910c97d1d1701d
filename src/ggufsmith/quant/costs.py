"""What each tensor would add to the KL divergence in each type. One measurement serves every size.

A row's sensitivity is what the divergence would gain if all of its output were lost
(calibrate/sensitivity.py). Rows are sampled in proportion to that, and rounded to nearest. Their errors,
weighted by what each column costs (calibrate/columns.py), predict the share of their outputs that is lost.
That share, times the sensitivity of all rows, gives the cost. Of that of queries and keys, two-sided
feedback leaves a part (quant/methods/two_sided.py). A type in which llama.cpp would overflow on the matrix's inputs
has an infinite cost (quant/input_range.py).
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
_ROWS = 32  # sampled from a matrix
_EXPERTS = 4  # sampled from a stack
_POOLED_GAIN = 64  # other errors are measured in each token, and pooling averages about so many away
_EMBEDDING = Role.EMBEDDING.tensor()


def cached_costs(
    model: Model, chunks: Chunks, planned: Mapping[str, Layout] | None = None, *, gptq: bool
) -> Costs:
    """Each tensor's cost in each type, as `gptq` rounds or else to nearest. Weights must fit `planned` types."""
    with model.cache_entry("costs", chunks, gptq, model.ops.round_activations) as folder:
        record = read_record(folder / "costs.json")
        if not record.get("costs"):
            costs, amax = _Survey(model, chunks, planned, gptq).run(folder)
            plain = {name: {type.name: cost for type, cost in row.items()} for name, row in costs.items()}
            record = {"costs": plain, "amax": amax}
            with if_cacheable():
                write_record(folder / "costs.json", **record)
    return {
        name: {TYPES[key]: cost for key, cost in row.items()} | _overflowing(record["amax"].get(name, 0))
        for name, row in record["costs"].items()
    }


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
    """At even steps through the total, so each is taken in proportion to its sensitivity."""
    total = np.cumsum(sensitivities + 1e-300)
    return np.array(np.searchsorted(total, (np.arange(count) + 0.5) / count * total[-1]))


class _Survey:
    def __init__(
        self, model: Model, chunks: Chunks, planned: Mapping[str, Layout] | None, gptq: bool
    ) -> None:
        traced = [chunk[:_TRACED_TOKENS] for chunk in chunks[:_TRACED_CHUNKS]]
        self._model, self._tensors, self._gptq = model, model.source.tensors, gptq
        self._trace = Trace(model, traced, planned)
        self._tokens = sum(map(len, traced))
        self._share = self._tokens / sum(map(len, chunks))
        self._costs = Table()  # for each of a tensor's candidates but the last
        self._amax = Table()  # of each matrix's inputs
        self._table_lengths = Table()  # of the rows of a tied embedding, which has two roles

    def run(self, folder: Path) -> tuple[Costs, dict[str, float]]:
        """The costs of rounding, and the range of each matrix's inputs."""
        snapshot = Snapshot(folder, {"costs": self._costs, "amax": self._amax, **self._trace.parts})
        for inputs in self._trace.run(snapshot):
            measurable = (name for name in inputs.names if not is_unmeasurable(name))
            if names := [name for name in measurable if is_quantizable(name, self._tensors[name].shape)]:
                self._try_matrices(inputs, names)
                self._amax.update(dict.fromkeys(names, np.array([_amax(inputs)])))
        for name in self._tensors.keys() & {_EMBEDDING, Role.LAYER_EMBEDDING.tensor()}:
            self._try_table(name)
        for name in self._tensors.keys() & AFTER_POOLING:
            self._try_after_pooling(name)
        snapshot.discard()
        costs = {
            name: dict(zip(candidates(self._tensors[name]), row.tolist(), strict=False))
            for name, row in self._costs.items()
        }
        return costs, {name: float(amax[0]) for name, amax in self._amax.items()}

    def _try_table(self, name: str) -> None:
        """A row is its own output. Tokens that were not seen stand in for those that will be."""
        tensor = self._tensors[name]
        if self._model.blueprint.is_hashed(name):  # any row is as likely as another
            rows = np.arange(4 * _ROWS) * tensor.rows // (4 * _ROWS)
            sensitivities = self._trace.sensitivity[name] / (2 * self._tokens)
        else:
            rows = _sample(sensitivities := self._sensitivities(name, name), 4 * _ROWS)
        self._try_rows(name, rows, sensitivities.sum(), np.full(tensor.columns, 1 / tensor.columns))

    def _try_after_pooling(self, name: str) -> None:
        """Its error is the result's, and 1 less the cosine is half the square of that."""
        if is_quantizable(name, (tensor := self._tensors[name]).shape):
            columns = np.full(tensor.columns, 1 / tensor.columns)
            self._try_rows(name, _sample(self._lengths(name).astype(float), _ROWS), _POOLED_GAIN / 2, columns)

    def _try_matrices(self, inputs: Inputs, names: list[str]) -> None:
        roles = {name: Role.OUTPUT.tensor() if name == _EMBEDDING else name for name in names}
        sensitivities = {
            name: self._sensitivities(name, roles[name]).reshape(inputs.matrices, -1) for name in names
        }
        for name in inputs.score_hessians.keys() & names if self._gptq else ():
            sensitivities[name] *= HeadFactor(self._trace.algebra, inputs.score_hessians[name]).fraction_left
        chosen = _sample(np.sum([each.sum(1) for each in sensitivities.values()], 0), _EXPERTS)
        for matrix, times in zip(*np.unique(chosen, return_counts=True), strict=True):
            columns = column_costs(self._model, inputs, int(matrix), self._share, gptq=self._gptq)
            for name, each in sensitivities.items():
                rows = matrix * each.shape[1] + _sample(each[matrix], _ROWS)
                self._try_rows(name, rows, each.sum() * times / _EXPERTS, columns)

    def _lengths(self, name: str) -> Floats:
        """Of the rows, squared."""
        tensor = self._tensors[name]
        memory = self._model.memory
        tiles = Layout((tensor.rows, tensor.columns), tensor.type).tiles(
            memory.dequantized_weights if memory.on_gpu else TILE
        )
        return np.concatenate(
            [self._model.weights(name, *rows).square_().sum(1).cpu().numpy() for rows in tiles]
        )

    def _sensitivities(self, name: str, role: str) -> Doubles:
        lengths = self._table_lengths.pop(name) if name in self._table_lengths else self._lengths(name)
        if name != role:
            self._table_lengths[name] = lengths
        per_length = self._trace.sensitivity[role] / (2 * self._tokens)
        sensitivities: Doubles = np.nan_to_num(lengths[: len(per_length)] * per_length, nan=1e30, posinf=1e30)
        return sensitivities

    def _try_rows(self, name: str, rows: NDArray[np.int64], sensitivity: float, columns: Doubles) -> None:
        """The last candidate is the stored type, which costs nothing."""
        tensor = self._tensors[name]
        weights: Floats = decode(np.concatenate([tensor.read(r, r + 1) for r in rows.tolist()]), tensor.type)
        lengths = np.square(weights, dtype=np.float64).sum(1) + 1e-300
        importance = (columns / columns.mean()).astype(np.float32)
        types = candidates(tensor)[:-1]
        costs = self._costs.setdefault(name, np.zeros(len(types)))
        for index, type in enumerate(types):
            errors = weights - decode(transcode(weights.view(np.uint8), F32, type, importance)[0], type)
            lost = (np.square(errors, dtype=np.float64) * columns).sum(1) / lengths
            costs[index] += sensitivity * np.nan_to_num(lost, nan=1, posinf=1).mean()
