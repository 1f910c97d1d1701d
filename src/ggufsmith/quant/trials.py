"""Rounds a few rows of a tensor in several types, to see what fraction of their outputs each type loses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.arch.hadamard import Hadamard
from ggufsmith.calibrate.columns import rotated_column_costs
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import Trial
from ggufsmith.quant.rotation import hadamard_for
from ggufsmith.runtime.model import Model

SAMPLED_ROWS = 32  # from a matrix
SAMPLED_EXPERTS = 4  # from a stack


class Sample(NamedTuple):
    """Some rows of a tensor, the sensitivity that they stand for, and each column's cost [columns].

    With a `rotation`, the rows are rounded in the rotated basis, and the costs are of its columns.
    """

    name: str
    rows: NDArray[np.int64]
    sensitivity: float
    columns: Tensor
    rotation: Hadamard | None = None

    def rotated(self, model: Model, block_size: int) -> "Sample":
        columns = rotated_column_costs(model.ops.algebra, self.columns, block_size)
        return self._replace(columns=columns, rotation=hadamard_for(block_size, len(columns)))


def fractions_lost(
    model: Model, samples: Sequence[Sample], types: Sequence[Sequence[BlockType]]
) -> list[Tensor]:
    """For each sample, the mean fraction that its rows lose in each of its `types`: [types]."""
    trials = []
    for sample, own_types in zip(samples, types, strict=True):
        weights = model.sampled_weights(sample.name, sample.rows)
        if sample.rotation:
            weights = model.transform(sample.rotation)(weights)
        trials.append(Trial(weights, sample.columns / sample.columns.mean(), own_types))

    fractions = []
    for sample, trial, rounded in zip(samples, trials, model.ops.algebra.round_trials(trials), strict=True):
        squared_norms = trial.weights.square().sum(1).clamp(min=1e-37)
        lost = rounded.sub_(trial.weights).square_().mul_(sample.columns).sum(2) / squared_norms
        fractions.append(torch.nan_to_num(lost, nan=1, posinf=1).mean(1))
    return fractions
