"""Runs a projector's vision tower, step by step. Each step loads its own weights when it runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.projectors import steps
from ggufsmith.arch.projectors.registry import vision_tower
from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError
from ggufsmith.formats.source import WeightSource, constant_tensor
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.feed_forward import activate
from ggufsmith.runtime.layers.functional import ordered_sum
from ggufsmith.runtime.layers.linear import ClippedLinear
from ggufsmith.runtime.layers.loader import NO_HOOKS, Hooks, TensorLoader
from ggufsmith.runtime.layers.vision_layer import VisionLayer, grid_cos_sin, tower_norm
from ggufsmith.runtime.layers.vision_positions import position_embeddings


def _squares(x: Tensor, side: int) -> Tensor:
    """Cuts a grid into squares: [rows, columns, side, side, width]. Any rest at the edges is dropped."""
    rows = x.shape[0] // side
    columns = x.shape[1] // side
    return x[: rows * side, : columns * side].reshape(rows, side, columns, side, -1).transpose(1, 2)


def _for_layer(step: steps.TowerStep, layer: int) -> steps.TowerStep:
    """A step of a deepstack branch, with the layer's number in its tensors' names."""
    if isinstance(step, steps.TowerNorm | steps.Dense):
        return replace(step, name=step.name.format(layer))
    return step


class VisionTower:
    """A projector's tower for images. Between steps, the hidden states are [rows, columns, width]."""

    def __init__(self, source: WeightSource, ops: Ops, hooks: Hooks = NO_HOOKS) -> None:
        self._load = TensorLoader(source=source, ops=ops, hooks=hooks)
        self._tower = vision_tower(source)
        self._settings = self._tower.check(source)
        self._branches: list[Tensor] = []

    def __call__(self, pixels: Floats) -> Tensor:
        """From pixels [height, width, 3] between 0 and 1 to embeddings [tokens, (1 + branches) * hidden]."""
        settings = self._settings
        mean = np.array(settings.metadata.read(settings.name("image_mean"), list), np.float32)
        std = np.array(settings.metadata.read(settings.name("image_std"), list), np.float32)
        self._branches = []
        x = self._run(self._tower.steps, self._load.to_device((pixels - mean) / std))
        x = torch.cat([x, *self._branches], 2).flatten(0, 1)
        if not x.sum().isfinite():
            raise InputError(
                f"{self._load.source.label} gives values that are NaN or infinite", "Its weights are damaged."
            )
        return x

    def _run(self, sequence: Sequence[steps.TowerStep], x: Tensor) -> Tensor:
        actions: dict[type, Callable[[Any, Tensor], Tensor]] = {
            steps.Patches: self._patches,
            steps.Positions: self._positions,
            steps.TowerNorm: self._norm,
            steps.Blocks: self._layers,
            steps.Merge: self._merge,
            steps.Pool: self._pool,
            steps.Dense: self._dense,
            steps.Gelu: self._gelu,
            steps.Standardize: self._standardize,
            steps.RowBreaks: self._row_breaks,
        }
        for step in sequence:
            x = actions[type(step)](step, x)
        return x

    def _tensor(self, name: str) -> Tensor:
        return self._load.to_device(self._load.array(name))

    def _linear(self, stem: str, x: Tensor, matrix: Floats | None = None) -> Tensor:
        """Applies a Linear to each vector of a grid. A `matrix` is used instead of the stored weight."""
        load = self._load
        if matrix is not None:
            tensors = {**load.source.tensors, load.name(stem): constant_tensor(matrix)}
            load = replace(load, source=replace(load.source, tensors=tensors))
        y = ClippedLinear(load, stem)(x.flatten(0, 1).contiguous())
        return y.view(*x.shape[:2], -1)

    def _dense(self, step: steps.Dense, x: Tensor) -> Tensor:
        matrix = self._load.array(f"{step.name}.weight").T if step.transposed else None
        return self._linear(step.name, x, matrix)

    def _patches(self, step: steps.Patches, x: Tensor) -> Tensor:
        """The patch embedding. A still image is the same in every frame, so their kernels are summed."""
        kernel = np.sum([self._load.array(name) for name in step.kernels], 0)
        if step.signed:
            x = x * 2 - 1
        patches = _squares(x, self._settings.patch).permute(0, 1, 4, 2, 3).flatten(2)
        return self._linear("v.patch_embd", patches, kernel.reshape(len(kernel), -1))

    def _positions(self, step: steps.Positions, x: Tensor) -> Tensor:
        table = self._load.array("v.position_embd.weight")
        embeddings = position_embeddings(step, self._settings, table, x.shape[0], x.shape[1])
        return x + self._load.to_device(np.ascontiguousarray(embeddings))

    def _norm(self, step: steps.TowerNorm, x: Tensor) -> Tensor:
        if not step.is_present(self._settings):
            return x
        return tower_norm(self._load, self._settings, step, x.shape[-1])(x)

    def _merge(self, step: steps.Merge, x: Tensor) -> Tensor:
        squares = _squares(x, step.side(self._settings))
        if step.by_channel:
            squares = squares.permute(0, 1, 4, 2, 3)
        return squares.flatten(2)

    def _pool(self, step: steps.Pool, x: Tensor) -> Tensor:
        side = self._settings.merge
        scale = x.shape[2] ** 0.5 if step.root_scaled else 1
        return ordered_sum(_squares(x, side).flatten(2, 3), 2) * float(scale / side**2)

    def _gelu(self, step: steps.Gelu, x: Tensor) -> Tensor:
        activation = "exact_gelu" if self._settings.exact.get("exact_merger") else "gelu"
        return activate(self._load.ops, activation, x.flatten(0, 1)).view(x.shape)

    def _standardize(self, step: steps.Standardize, x: Tensor) -> Tensor:
        bias, scale = step.names
        if bias not in self._load.source.tensors:
            return x
        return (x - self._tensor(bias)) * self._tensor(scale)

    def _row_breaks(self, step: steps.RowBreaks, x: Tensor) -> Tensor:
        """One long row of tokens, with a break after each row of the grid but the last."""
        breaks = self._tensor(step.name).expand(len(x), 1, -1)
        return torch.cat([x, breaks], 1).flatten(0, 1)[None, :-1]

    def _layers(self, step: steps.Blocks, grid: Tensor) -> Tensor:
        """Runs the transformer layers, and the deepstack branches that leave them."""
        settings = self._settings
        rows, columns, width = grid.shape
        x = grid.flatten(0, 1)  # [patches, width]
        positions = np.indices((rows, columns)).reshape(2, -1)
        if step.classed:
            embedding, position_embedding = map(self._tensor, steps.CLASS_TOKEN)
            x = torch.cat([(embedding + position_embedding)[None], x])
            x = self._norm(steps.TowerNorm("v.pre_ln", centered=True), x)
            positions = np.pad(positions + 1, ((0, 0), (1, 0)))
        patches = slice(1 if step.classed else 0, None)
        cos_sin = None
        if step.rope:
            cos_sin = self._load.to_device(grid_cos_sin(step.rope, positions, width // settings.heads))

        for index in range(settings.depth):
            x = VisionLayer(step, self._load, settings, index, width)(x, cos_sin, columns)
            if index in step.branching(settings):
                branch = [_for_layer(each, index) for each in step.branch]
                self._branches.append(self._run(branch, x[patches].view(grid.shape)))
        return x[patches].view(grid.shape)
