"""Runs a projector's tower over the Ops protocol. Each weight is loaded as it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.arch.projectors import steps
from ggufsmith.arch.projectors.registry import vision_tower
from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.kernels.codec import decode
from ggufsmith.kernels.operands import Activation, AttentionParams
from ggufsmith.kernels.ops import Ops


def _squares(x: Tensor, side: int) -> Tensor:
    """[rows, columns, side, side, width]. What is left over at the edges is dropped."""
    rows, columns = len(x) // side, x.shape[1] // side
    return x[: rows * side, : columns * side].reshape(rows, side, columns, side, -1).transpose(1, 2)


def _stretched(table: Floats, size: int, edges: bool) -> Floats:
    """Along its first axis, linearly, with the ends in place: their centres, or their outer `edges`."""
    inset = (len(table) / size - 1) / 2 if edges else 0
    places = np.linspace(inset, len(table) - 1 - inset, size).clip(0, len(table) - 1)
    below, shares = places.astype(int), (places % 1).astype(np.float32)[:, None, None]
    return np.asarray(table[below] * (1 - shares) + table[np.minimum(below + 1, len(table) - 1)] * shares)


def _turns(rope: steps.GridRope, places: NDArray[np.int64], head_dim: int) -> Floats:
    """[patches, head_dim / 2, 2], for their rows and columns."""
    waves = rope.base ** (-np.arange(0, head_dim, 4) / head_dim)
    first, second = places[..., None][:: -1 if rope.columns_first else 1]
    offset = rope.base ** (-2 / head_dim) if rope.staggered else 1
    angles = np.concatenate([first * waves, second * waves * offset], 1)
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)


class VisionTower:
    """A projector's tower for images. Between steps, the states are [rows, columns, width]. An `observer`
    gets each matrix's name and inputs."""

    def __init__(
        self, source: WeightSource, ops: Ops, observer: Callable[[str, Tensor], None] | None = None
    ) -> None:
        self._observer = observer
        self._source, self._ops, self._tower = source, ops, vision_tower(source)
        self._s = self._tower.check(source)
        self._branches: list[Tensor] = []

    def __call__(self, pixels: Floats) -> Tensor:
        """From [height, width, 3], between 0 and 1, to [tokens, width]. Each branch adds a width."""
        s, self._branches = self._s, []
        mean, deviation = (
            np.array(s.metadata.read(s.name(f"image_{x}"), list), np.float32) for x in ("mean", "std")
        )
        x = self._run(self._tower.steps, self._ops.to_device(torch.from_numpy((pixels - mean) / deviation)))
        x = torch.cat([x, *self._branches], 2).flatten(0, 1)
        if not x.sum().isfinite():
            raise InputError(
                f"{self._source.label} gives values that are NaN or infinite", "Its weights are damaged."
            )
        return x

    def _run(self, sequence: Sequence[steps.TowerStep], x: Tensor) -> Tensor:
        actions: dict[type, Callable[[Any, Tensor], Tensor]] = {
            steps.Patches: self._patches,
            steps.Positions: self._positions,
            steps.TowerNorm: self._norm,
            steps.Blocks: self._blocks,
            steps.Merge: self._merge,
            steps.Pool: self._pool,
            steps.Dense: self._dense,
            steps.Gelu: lambda step, x: self._gelu(x, "exact_merger"),
            steps.Standardize: self._standardize,
            steps.RowBreaks: self._row_breaks,
        }
        for step in sequence:
            x = actions[type(step)](step, x)
        return x

    def _values(self, name: str) -> Floats:
        tensor = self._source.tensors[name]
        return decode(tensor.read_all(), tensor.type).reshape(tensor.shape)

    def _placed(self, name: str) -> Tensor:
        return self._ops.to_device(torch.from_numpy(self._values(name)))

    def _biased(self, name: str, x: Tensor) -> Tensor:
        return x + self._placed(bias) if (bias := f"{name}.bias") in self._source.tensors else x

    def _clamped(self, name: str, x: Tensor) -> Tensor:
        if f"{name}_min" not in self._source.tensors:
            return x
        return x.clamp(self._values(f"{name}_min").item(), self._values(f"{name}_max").item())

    def _linear(self, name: str, x: Tensor, values: Floats | None = None) -> Tensor:
        """Those `values` take the place of its matrix."""
        if values is None:
            weight = self._ops.load(tensor := self._source.tensors[f"{name}.weight"], tensor.read_all())
        else:
            weight = self._ops.load(Layout(values.shape, F32), np.ascontiguousarray(values).view(np.uint8))
        inputs = self._clamped(f"{name}.input", x).reshape(-1, x.shape[-1]).contiguous()
        if self._observer:
            self._observer(f"{name}.weight", inputs)
        y = self._ops.matmul(weight, inputs)
        return self._biased(name, self._clamped(f"{name}.output", y)).view(*x.shape[:-1], -1)

    def _dense(self, step: steps.Dense, x: Tensor) -> Tensor:
        return self._linear(step.name, x, self._values(f"{step.name}.weight").T if step.transposed else None)

    def _patches(self, step: steps.Patches, x: Tensor) -> Tensor:
        kernel = np.sum([self._values(name) for name in step.kernels], 0)
        patches = _squares(x * 2 - 1 if step.signed else x, self._s.patch).permute(0, 1, 4, 2, 3).flatten(2)
        return self._linear("v.patch_embd", patches, kernel.reshape(len(kernel), -1))

    def _positions(self, step: steps.Positions, x: Tensor) -> Tensor:
        table, (rows, columns, width) = self._values("v.position_embd.weight"), x.shape
        if step.axes:
            added = table[0, None, :columns] + table[1, :rows, None]
        else:
            square = _stretched(table.reshape(self._s.side, -1, width), rows, step.edges)
            added = _stretched(square.swapaxes(0, 1), columns, step.edges).swapaxes(0, 1)
        return x + self._ops.to_device(torch.from_numpy(np.ascontiguousarray(added)))

    def _norm(self, step: steps.TowerNorm, x: Tensor) -> Tensor:
        ops, rows = self._ops, x.reshape(-1, x.shape[-1]).contiguous()
        gain = self._placed(f"{step.name}.weight") if step.name else ops.to_device(torch.ones(x.shape[-1]))
        epsilon = step.epsilon or self._s.real("attention.layer_norm_epsilon")
        normed = ops.rms_norm(ops.center(rows) if step.centered else rows, gain, epsilon)
        return self._biased(step.name, normed).view(x.shape)

    def _merge(self, step: steps.Merge, x: Tensor) -> Tensor:
        squares = _squares(x, step.side(self._s))
        return (squares.permute(0, 1, 4, 2, 3) if step.by_channel else squares).flatten(2)

    def _pool(self, step: steps.Pool, x: Tensor) -> Tensor:
        first, *rest = _squares(x, self._s.merge).flatten(2, 3).unbind(2)
        return sum(rest, first) * float((x.shape[2] ** 0.5 if step.root_scaled else 1) / (1 + len(rest)))

    def _gelu(self, x: Tensor, exactness: str) -> Tensor:
        if self._s.exact.get(exactness):
            return torch.nn.functional.gelu(x)
        return self._ops.activate(Activation.GELU, x.flatten(0, 1)).view(x.shape)

    def _standardize(self, step: steps.Standardize, x: Tensor) -> Tensor:
        bias, scale = step.names
        return (x - self._placed(bias)) * self._placed(scale) if bias in self._source.tensors else x

    def _row_breaks(self, step: steps.RowBreaks, x: Tensor) -> Tensor:
        return torch.cat([x, self._placed(step.name).expand(len(x), 1, -1)], 1).flatten(0, 1)[None, :-1]

    def _blocks(self, step: steps.Blocks, x: Tensor) -> Tensor:
        shape, places = x.shape, np.indices(x.shape[:2]).reshape(2, -1)
        if step.classed:
            first = torch.add(*map(self._placed, steps.CLASS_TOKEN))
            x = self._norm(steps.TowerNorm("v.pre_ln", True), torch.cat([first[None], x.flatten(0, 1)])[None])
            places = np.pad(places + 1, ((0, 0), (1, 0)))
        turns = step.rope and _turns(step.rope, places, shape[2] // self._s.heads)
        placed = None if turns is None else self._ops.to_device(torch.from_numpy(turns))
        for layer in range(self._s.depth):
            block = f"v.blk.{layer}."
            y = self._attention(step, block, self._norm(steps.TowerNorm(f"{block}ln1", step.classic), x), placed)
            y = y * self._placed(f"{block}ls1.weight") if step.classed else y
            x = x + (self._norm(steps.TowerNorm(f"{block}attn_post_norm"), y) if step.sandwich else y)
            y = self._feed_forward(step, block, self._norm(steps.TowerNorm(f"{block}ln2", step.classic), x))
            y = y * self._placed(f"{block}ls2.weight") if step.classed else y
            x = x + (self._norm(steps.TowerNorm(f"{block}ffn_post_norm"), y) if step.sandwich else y)
            if layer in step.branching(self._s):
                branch = [
                    replace(each, name=each.name.format(layer))
                    if isinstance(each, steps.TowerNorm | steps.Dense)
                    else each
                    for each in step.branch
                ]
                self._branches.append(self._run(branch, x))
        return x[0, 1:].view(shape) if step.classed else x

    def _attention(self, step: steps.Blocks, block: str, x: Tensor, turns: Tensor | None) -> Tensor:
        ops, heads, size = self._ops, self._s.heads, x.shape[2] // self._s.heads
        if step.fused:
            projected = [*self._linear(f"{block}attn_qkv", x).chunk(3, 2)]
        else:
            projected = [self._linear(f"{block}attn_{side}", x) for side in "qkv"]
        q, k, v = (y.reshape(1, -1, heads, size).contiguous() for y in projected)
        if step.sandwich:
            names = f"{block}attn_q_norm", f"{block}attn_k_norm", ""
            q, k, v = (self._norm(steps.TowerNorm(name), y) for name, y in zip(names, (q, k, v), strict=True))
        if step.rope and turns is not None:  # scores do not depend on the order of a head's values
            runs = {"interleaved": size // 2, "half": 1, "quarter": 2}[step.rope.partner]
            pairs = (y.view(*y.shape[:3], runs, 2, -1).transpose(4, 5).reshape(y.shape) for y in (q, k))
            q, k = (ops.rope(y, turns) for y in pairs)
        keys, values = (ops.new_cache(F32, 1, heads, q.shape[1], size) for _ in "kv")
        scoring = AttentionParams(1 if step.sandwich else size**-0.5, causal=False)
        return self._linear(
            f"{block}attn_out", ops.attend(q, k, v, keys, values, [(0, 0)], scoring).reshape(x.shape)
        )

    def _feed_forward(self, step: steps.Blocks, block: str, x: Tensor) -> Tensor:
        y = self._linear(f"{block}ffn_up" if step.classic else f"{block}ffn_gate", x)
        if self._s.flag(".use_silu", False) and not step.always_gelu:
            y = self._ops.activate(Activation.SILU, y.flatten(0, 1)).view(y.shape)
        elif step.always_gelu or self._s.flag(".use_gelu", False):
            y = self._gelu(y, "exact_blocks")
        else:
            y = y * self._ops.activate(Activation.SIGMOID, y.flatten(0, 1) * 1.702).view(y.shape)
        return self._linear(f"{block}ffn_down", y if step.classic else y * self._linear(f"{block}ffn_up", x))
