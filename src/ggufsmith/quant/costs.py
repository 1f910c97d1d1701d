"""What each tensor would add to the KL divergence in each type. One measurement serves every size.

A row's sensitivity is the divergence that losing all of its output would add (calibrate/sensitivity.py).

1. Rows are sampled in proportion to their sensitivity, and rounded to nearest.
2. Their errors, weighted by each column's cost (calibrate/columns.py), predict the fraction of their outputs
   that is lost.
3. That fraction, times the sensitivity of all rows, is the tensor's cost.

Two-sided feedback removes a part of the cost of queries and keys (quant/methods/two_sided.py). A type in
which llama.cpp would overflow on the matrix's inputs has an infinite cost (quant/input_range.py).
For `--rotate`, the same rows are tried in the rotated basis too.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Doubles
from ggufsmith.base.records import read_record, write_record
from ggufsmith.cache.snapshot import Resumable, Table
from ggufsmith.cache.store import if_cacheable
from ggufsmith.calibrate.capture import Inputs
from ggufsmith.calibrate.columns import column_costs
from ggufsmith.calibrate.hessian import overflow
from ggufsmith.calibrate.host_sums import HostSums
from ggufsmith.calibrate.sensitivity import Trace
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import F32, TYPES, BlockType
from ggufsmith.formats.plan import Rotation
from ggufsmith.formats.roles import AFTER_POOLING, Role, is_quantizable, is_unmeasurable
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.devices import Download
from ggufsmith.kernels.ops import float_bytes
from ggufsmith.quant.budget import Costs, CostTables, candidates
from ggufsmith.quant.grids import find_grids
from ggufsmith.quant.input_range import INPUT_BLOCK, overflows
from ggufsmith.quant.methods.two_sided import HeadFactor
from ggufsmith.quant.rotation import hadamard_for
from ggufsmith.quant.trials import SAMPLED_EXPERTS, SAMPLED_ROWS, Sample, fractions_lost
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.reader import stored_rows

_TRACED_CHUNKS = 8
_TRACED_TOKENS = 256  # of each
_POOLED_TOKENS = 64  # other errors are measured in each token, and pooling averages about so many away
_EMBEDDING = Role.EMBEDDING.tensor()


def cached_costs(
    model: Model,
    chunks: Chunks,
    planned: Mapping[str, Layout] | None = None,
    *,
    gptq: bool,
    rotation: Rotation | None = None,
) -> CostTables:
    """Each tensor's cost in each type, when rounded by `gptq` or else to nearest, and after the `rotation`.

    Weights that do not fit their `planned` types are refused.
    """
    settings = chunks, gptq, model.ops.round_activations, rotation and rotation.block_size
    with model.cache_entry("costs", *settings) as folder:
        record = read_record(folder / "costs.json")
        if "grids" not in record:
            record = _CostMeasurement(model, chunks, planned, gptq, rotation).run(folder)
            with if_cacheable():
                write_record(folder / "costs.json", **record)
    grids = {name: [TYPES[type] for type in types] for name, types in record["grids"].items() if types}
    return CostTables(_by_type(**record["plain"]), _by_type(**record["rotated"]), grids)


def _by_type(costs: Mapping[str, Mapping[str, float]], amax: Mapping[str, float]) -> Costs:
    """The costs of a record, with an infinite one for each type that overflows."""
    by_type = {}
    for name, row in costs.items():
        by_type[name] = {TYPES[key]: cost for key, cost in row.items()}
        by_type[name].update(_overflowing(amax.get(name, 0)))
    return by_type


def _overflowing(amax: float) -> dict[BlockType, float]:
    return {type: math.inf for type in TYPES.values() if overflows(type, amax)}


def _amax(model: Model, inputs: Inputs, transform: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """The largest magnitude among a matrix's inputs, and among the sums of their blocks."""
    largest = [model.ops.algebra.zeros()]
    for x in map(transform, inputs.batches):
        if x.numel():
            largest.append(model.ops.amax(float_bytes(x), F32))
        if x.numel() and x.shape[-1] % INPUT_BLOCK == 0:
            [block_sums] = model.ops.algebra.by_rows(
                lambda blocks: [blocks.sum(1)], x.reshape(-1, INPUT_BLOCK)
            )
            largest.append(block_sums.abs().amax())
    return torch.stack(largest).amax()


def _sample(sensitivities: Doubles, count: int) -> NDArray[np.int64]:
    """Indices at even steps through the total, so that each is taken in proportion to its sensitivity."""
    total = np.cumsum(sensitivities + 1e-300)
    return np.array(np.searchsorted(total, (np.arange(count) + 0.5) / count * total[-1]))


class _Sums:
    """What is measured in one basis, by each tensor's name."""

    def __init__(self) -> None:
        self.costs = HostSums()  # for each of a tensor's candidates but the last
        self.amax = HostSums()  # of each matrix's inputs

    def record(self, tensors: Mapping[str, Layout]) -> dict[str, Any]:
        costs: dict[str, dict[str, float]] = {name: {} for name in self.amax.table}
        for name, row in self.costs.table.items():
            type_names = [type.name for type in candidates(tensors[name])]
            costs[name] = dict(zip(type_names, row.tolist(), strict=False))
        return {"costs": costs, "amax": {name: float(amax[0]) for name, amax in self.amax.table.items()}}


class _CostMeasurement:
    """Tries each type on sampled rows, as the backward pass reaches each matrix."""

    def __init__(
        self,
        model: Model,
        chunks: Chunks,
        planned: Mapping[str, Layout] | None,
        gptq: bool,
        rotation: Rotation | None,
    ) -> None:
        traced = [chunk[:_TRACED_TOKENS] for chunk in chunks[:_TRACED_CHUNKS]]
        self._model = model
        self._tensors = model.source.tensors
        self._gptq = gptq
        self._trace = Trace(model, traced, planned)
        self._tokens = sum(map(len, traced))
        self._traced_fraction = self._tokens / sum(map(len, chunks))
        self._rotation = rotation or Rotation(1, frozenset())
        self._plain = _Sums()
        self._rotated = _Sums()
        self._diagonals = HostSums()  # the largest of each Hessian, which shows an overflow
        self._grids = Table()  # the names of the types that hold each tensor without loss
        self._norms: dict[str, Download] = {}  # each row's, squared, until its sensitivity is known

    def run(self, folder: Path) -> dict[str, Any]:
        """The record for the cache: the grids and, in each basis, the costs and the inputs' ranges."""
        bases = {"plain": self._plain, "rotated": self._rotated}
        parts: dict[str, Resumable] = {"diagonals": self._diagonals, "grids": self._grids}
        for basis, sums in bases.items():
            parts[f"{basis} costs"] = sums.costs
            parts[f"{basis} amax"] = sums.amax
        snapshot = self._model.snapshot(folder, {**parts, **self._trace.parts}, self._trace.layer_inputs)
        for layer_inputs in self._trace.run(snapshot):
            self._try_layer(layer_inputs)
        for name in sorted(self._tensors.keys() & {_EMBEDDING, Role.LAYER_EMBEDDING.tensor()}):
            self._try_samples([self._embedding_sample(name)])
        projection = {Role.OUTPUT.tensor()} if self._model.stream.projection else set()
        for name in sorted(self._tensors.keys() & (AFTER_POOLING | projection)):
            if is_quantizable(name, self._tensors[name].shape):
                self._try_samples([self._sample_after_pooling(name)])
        snapshot.discard()
        for name, diagonal in self._diagonals.table.items():
            if not np.isfinite(diagonal).all():
                raise overflow(name)
        record = {basis: sums.record(self._tensors) for basis, sums in bases.items()}
        record["grids"] = {name: types.tolist() for name, types in self._grids.items()}
        return record

    def _measured_names(self, inputs: Inputs) -> list[str]:
        measurable = (name for name in inputs.names if not is_unmeasurable(name))
        return [name for name in measurable if is_quantizable(name, self._tensors[name].shape)]

    def _try_layer(self, layer_inputs: list[Inputs]) -> None:
        """Adds the costs of a layer's matrices. All that the sampling needs comes to the host in one wait."""
        ops = self._model.ops
        measured = [inputs for inputs in layer_inputs if self._measured_names(inputs)]
        fractions_left = {}  # by two-sided feedback, of each head's loss
        for inputs in measured:
            self._add_ranges(inputs)
            for name in self._measured_names(inputs):
                self._squared_norms(name)
                if self._gptq and name in inputs.score_hessians:
                    factor = HeadFactor(ops.algebra, inputs.score_hessians[name])
                    fractions_left[name] = ops.download(factor.fraction_left)
        samples = [sample for inputs in measured for sample in self._matrix_samples(inputs, fractions_left)]
        self._try_samples(samples)
        # A tied embedding is asked for again, in its other role.
        self._norms = {name: norms for name, norms in self._norms.items() if name == _EMBEDDING}

    def _add_ranges(self, inputs: Inputs) -> None:
        model = self._model
        names = self._measured_names(inputs)
        amax = model.ops.download(_amax(model, inputs))
        for name in names:
            self._plain.amax.add(name, amax)
        if rotatable := [name for name in names if name in self._rotation.names]:
            rotation = hadamard_for(self._rotation.block_size, self._tensors[rotatable[0]].columns)
            amax = model.ops.download(_amax(model, inputs, model.transform(rotation)))
            for name in rotatable:
                self._rotated.amax.add(name, amax)

    def _even_columns(self, name: str) -> Tensor:
        columns = self._tensors[name].columns
        return self._model.ops.algebra.zeros(columns) + 1 / columns

    def _embedding_sample(self, name: str) -> Sample:
        """The sample of an embedding table, whose rows are their own outputs.

        Tokens that were not seen stand in for those that will be.
        """
        tensor = self._tensors[name]
        if self._model.blueprint.is_hashed(name):  # any row is as likely as another
            rows = np.arange(4 * SAMPLED_ROWS) * tensor.rows // (4 * SAMPLED_ROWS)
            sensitivities = self._trace.sensitivity[name] / (2 * self._tokens)
        else:
            sensitivities = self._sensitivities(name, name)
            rows = _sample(sensitivities, 4 * SAMPLED_ROWS)
        return Sample(name, rows, sensitivities.sum(), self._even_columns(name))

    def _sample_after_pooling(self, name: str) -> Sample:
        """The sample of a matrix after pooling, whose error is the embedding's own.

        1 - cosine is half the square of that error.
        """
        rows = _sample(self._squared_norms(name).array().astype(float), SAMPLED_ROWS)
        return Sample(name, rows, _POOLED_TOKENS / 2, self._even_columns(name))

    def _matrix_samples(self, inputs: Inputs, fractions_left: Mapping[str, Download]) -> list[Sample]:
        """The samples of the matrices that share these inputs."""
        sensitivities = {}
        for name in self._measured_names(inputs):
            by_row = self._sensitivities(name, Role.OUTPUT.tensor() if name == _EMBEDDING else name)
            if name in fractions_left:
                by_head = fractions_left[name].array()
                by_row = by_row * by_head.repeat(len(by_row) // len(by_head))
            sensitivities[name] = by_row.reshape(inputs.matrices, -1)

        samples = []
        chosen = _sample(np.sum([each.sum(1) for each in sensitivities.values()], 0), SAMPLED_EXPERTS)
        for matrix, times in zip(*np.unique(chosen, return_counts=True), strict=True):
            columns = column_costs(self._model, inputs, int(matrix), self._traced_fraction, gptq=self._gptq)
            self._diagonals.add(inputs.names[0], self._model.ops.download(columns.largest_diagonal))
            for name, each in sensitivities.items():
                rows = matrix * each.shape[1] + _sample(each[matrix], SAMPLED_ROWS)
                samples.append(Sample(name, rows, each.sum() * times / SAMPLED_EXPERTS, columns.costs))
        return samples

    def _squared_norms(self, name: str) -> Download:
        """The squared norm of each of a tensor's rows."""
        if name not in self._norms:
            ops = self._model.ops
            tensor = self._tensors[name]
            ranges = self._model.row_ranges(name)
            norms = [ops.squared_norms(stored_rows(tensor, *rows, ops), tensor.type) for rows in ranges]
            self._norms[name] = ops.download(torch.cat(norms))
        return self._norms[name]

    def _sensitivities(self, name: str, role: str) -> Doubles:
        """The sensitivity of each of a tensor's rows in a `role`. A tied embedding has two roles."""
        squared_norms = self._squared_norms(name).array()
        per_squared_norm = self._trace.sensitivity[role] / (2 * self._tokens)
        sensitivities: Doubles = np.nan_to_num(
            squared_norms[: len(per_squared_norm)] * per_squared_norm, nan=1e30, posinf=1e30
        )
        return sensitivities

    def _find_grids(self, names: set[str]) -> None:
        """Looks at those tensors while their layer is in memory."""
        grids = find_grids(self._model.source, names)
        self._grids.update(
            {name: np.array([type.name for type in grids.get(name, ())], str) for name in names}
        )

    def _try_samples(self, samples: list[Sample]) -> None:
        """Adds the cost of each candidate but the last, which is the stored type and costs nothing."""
        model = self._model
        self._find_grids({sample.name for sample in samples})
        samples = [sample for sample in samples if len(candidates(self._tensors[sample.name])) > 1]
        rotatable = [sample for sample in samples if sample.name in self._rotation.names]
        samples += [sample.rotated(model, self._rotation.block_size) for sample in rotatable]
        types = [candidates(self._tensors[sample.name])[:-1] for sample in samples]
        for sample, lost in zip(samples, fractions_lost(model, samples, types), strict=True):
            sums = self._rotated if sample.rotation else self._plain
            sums.costs.add(sample.name, model.ops.download(lost), sample.sensitivity)
