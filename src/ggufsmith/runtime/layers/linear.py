"""Matrices with their biases and LoRA adapters."""

from collections.abc import Sequence

from torch import Tensor

from ggufsmith.formats.joined import JOINED
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor
from ggufsmith.kernels.operands import Route, Weight
from ggufsmith.runtime.layers.loader import Loader


class Linear:
    """A matrix with its bias and adapters or, with `rows`, that range of its outputs. A matrix that is stored
    rotated gets a rotated input, and its adapters get the plain one."""

    def __init__(self, load: Loader, role: Role, rows: tuple[int, int] | None = None) -> None:
        def outputs(tensor: LazyTensor) -> Weight:
            return load.rows(tensor, *rows) if rows else load.whole(tensor)

        self.ops, self.hook, self.name = load.ops, load.hooks.matmul, load.name(role)
        loaded = {} if rows or load.loaded is None else load.loaded
        self.weight = loaded[self.name] = loaded.get(self.name) or outputs(load.source.tensors[self.name])
        self.rotation = load.rotations.get(self.name)
        bias = load.bias(role)
        self.bias = bias[slice(*rows)] if rows and bias is not None else bias
        additions = load.source.adapters.get(self.name, ())
        self.adapters = [(load.whole(low.a), outputs(low.b), low.scale) for low in additions]

    def __call__(self, x: Tensor, route: Route | None = None) -> Tensor:
        rotated = self.rotation(x) if self.rotation else x
        y = self.ops.matmul(self.weight, rotated, route)
        if self.hook:
            self.hook(self.name, rotated, route, y)
        for a, b, scale in self.adapters:
            y = y + self.ops.matmul(b, self.ops.matmul(a, x, route), route and Route(route.offsets)) * scale
        if self.bias is None:
            return y
        return y + (
            self.bias.repeat_interleave(route.offsets.diff(), 0, output_size=len(y)) if route else self.bias
        )


class JoinableLinears:
    """Matrices with one input, which a GGUF holds apart or as the `joined` tensor. `heights` are theirs."""

    def __init__(self, load: Loader, joined: Role, heights: Sequence[int]) -> None:
        self.heights = heights
        self.joined = Linear(load, joined) if load.has(joined) else None
        self.parts = [] if self.joined else [Linear(load, role) for role in JOINED[joined]]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if self.joined:
            return self.joined(x).split_with_sizes(self.heights, 1)
        return [linear(x) for linear in self.parts]
