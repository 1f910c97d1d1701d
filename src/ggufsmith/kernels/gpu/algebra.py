"""CUDA's override of the linear algebra: blocks are encoded on the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import Algebra, Trial
from ggufsmith.kernels.devices import Download
from ggufsmith.kernels.gpu.encoder import GpuEncoder


class _Sample(NamedTuple):
    """A few rows of one span: what the GPU was given, and the blocks that it made of that."""

    type: BlockType
    inputs: list[Download]  # the values, and then the tables
    blocks: Download


def _ends(x: Tensor, dim: int = 0) -> Tensor:
    """A copy of the first and the last entry along a dimension."""
    length = x.shape[dim]
    return torch.cat([x.narrow(dim, index, 1) for index in sorted({0, length - 1})], dim)


class CudaAlgebra(Algebra):
    """Unless the GPU `rounds_to_nearest`, it encodes only with feedback."""

    def __init__(self, encoder: GpuEncoder, threads: int, *, rounds_to_nearest: bool) -> None:
        super().__init__(encoder.device, threads)
        self._encoder = encoder
        self._rounds_to_nearest = rounds_to_nearest
        self._unconfirmed: list[_Sample] = []

    def round_trials(self, trials: Sequence[Trial]) -> list[Tensor]:
        """A trial alone would leave the GPU idle. Blocks are independent, so all trials make one long row."""
        types = dict.fromkeys(type for trial in trials for type in trial.types)
        if not (self._rounds_to_nearest and all(type.quantized for type in types)):
            return super().round_trials(trials)
        weights = [trial.weights.flatten() for trial in trials]
        importances = [trial.importance.repeat(len(trial.weights)) for trial in trials]
        rounded = {}
        for type in types:
            indices = [index for index, trial in enumerate(trials) if type in trial.types]
            row = torch.cat([weights[index] for index in indices])
            importance = torch.cat([importances[index] for index in indices])
            values = self._encoder.round_trip(row[None], type, importance)
            parts = values[0].split_with_sizes([len(weights[index]) for index in indices])
            rounded[type] = dict(zip(indices, parts, strict=True))
        return [
            torch.stack([rounded[type][index] for type in trial.types]).view(-1, *trial.weights.shape)
            for index, trial in enumerate(trials)
        ]

    def round_span(self, type: BlockType, values: Tensor, *tables: Tensor, check: bool = False) -> Tensor:
        """The CPU takes over a type in which the GPU has differed from it."""
        if not self._encoder.trusts(type):
            return super().round_span(type, values, *tables)
        if not check:
            return self._encoder.encode_with_feedback(type, values, *tables)
        inputs = [self.download(x) for x in (_ends(_ends(values, 2)), *map(_ends, tables))]
        blocks = self._encoder.encode_with_feedback(type, values, *tables)
        self._unconfirmed.append(_Sample(type, inputs, self.download(_ends(_ends(blocks, 1)))))
        return blocks

    def confirm_blocks(self) -> bool:
        """The CPU must get the same blocks for the outer rows of the first and last matrices."""
        samples = self._unconfirmed
        self._unconfirmed = []
        agreements = [self._agrees(sample) for sample in samples]  # all, so that each bad type is found
        return all(agreements)

    def forget_blocks(self) -> None:
        self._unconfirmed = []

    def _agrees(self, sample: _Sample) -> bool:
        values, *tables = (download.result() for download in sample.inputs)
        expected = self._round_on_host(sample.type, values, *tables)
        return self._encoder.confirm(sample.type, sample.blocks.array(), expected.numpy())
