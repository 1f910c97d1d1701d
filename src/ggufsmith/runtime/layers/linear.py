"""Matrices with their biases and LoRA adapters."""

from collections.abc import Sequence

from torch import Tensor

from ggufsmith.formats.joined import JOINED
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor
from ggufsmith.kernels.operands import Route, Weight
from ggufsmith.runtime.layers.functional import arange_beside
from ggufsmith.runtime.layers.loader import TensorLoader


class Linear:
    """A matrix or a stack of experts, with its bias and LoRA adapters.

    With `rows`, it computes only that range of the outputs. A matrix that is stored rotated gets a rotated
    input, and its adapters get the plain input.
    """

    def __init__(self, load: TensorLoader, stem: str, rows: tuple[int, int] | None = None) -> None:
        def load_outputs(tensor: LazyTensor) -> Weight:
            return load.rows(tensor, *rows) if rows else load.whole(tensor)

        self.ops = load.ops
        self.hook = load.hooks.matmul
        self.name = load.name(stem)
        loaded = {} if rows or load.loaded is None else load.loaded
        self.weight = loaded.get(self.name) or load_outputs(load.source.tensors[self.name])
        loaded[self.name] = self.weight
        self.rotation = load.rotations.get(self.name)
        self.bias = load.bias(stem)
        if rows and self.bias is not None:
            self.bias = self.bias[slice(*rows)]
        self.adapters = [
            (load.whole(lora.a), load_outputs(lora.b), lora.scale)
            for lora in load.source.adapters.get(self.name, ())
        ]

    def product(self, x: Tensor, route: Route | None) -> Tensor:
        """The output without the bias."""
        rotated = self.rotation(x) if self.rotation else x
        y = self.ops.matmul(self.weight, rotated, route)
        if self.hook:
            self.hook(self.name, rotated, route, y)
        for lora_a, lora_b, scale in self.adapters:
            low_rank = self.ops.matmul(lora_a, x, route)
            y = y + self.ops.matmul(lora_b, low_rank, route and Route(route.offsets)) * scale
        return y

    def __call__(self, x: Tensor, route: Route | None = None) -> Tensor:
        """x: [tokens, columns]; result: [tokens, rows] or, with a route, [assignments, rows]."""
        y = self.product(x, route)
        if self.bias is None:
            return y
        if route is None:
            return y + self.bias
        return y + self.bias.repeat_interleave(route.offsets.diff(), 0, output_size=len(y))

    def per_head(self, x: Tensor) -> Tensor:
        """Multiplies each head by its own matrix of the stack. x: [sequences, tokens, heads, columns]."""
        sequences, length, heads, _ = x.shape
        tokens = sequences * length
        route = Route(
            offsets=arange_beside(x, heads + 1) * tokens,
            token_indices=arange_beside(x, tokens).repeat(heads),
        )
        y = self(x.permute(2, 0, 1, 3).reshape(heads * tokens, -1), route)
        return y.view(heads, sequences, length, -1).permute(1, 2, 0, 3)


class ClippedLinear(Linear):
    """A Linear whose input and product are clamped, where the source has bounds for them."""

    def __init__(self, load: TensorLoader, stem: str) -> None:
        super().__init__(load, stem)
        self.bounds = {
            side: [load.array(load.name(stem, f"{side}_{end}")).item() for end in ("min", "max")]
            for side in ("input", "output")
            if load.has(stem, f"{side}_min")
        }

    def _clamp(self, side: str, x: Tensor) -> Tensor:
        return x.clamp(*self.bounds[side]) if side in self.bounds else x

    def product(self, x: Tensor, route: Route | None) -> Tensor:
        return self._clamp("output", super().product(self._clamp("input", x), route))


class JoinableLinears:
    """Matrices with one input, which a GGUF holds apart or `joined`. `heights` are their row counts."""

    def __init__(self, load: TensorLoader, joined: Role, heights: Sequence[int]) -> None:
        self.heights = heights
        self.joined = Linear(load, joined) if load.has(joined) else None
        self.parts = [] if self.joined else [Linear(load, role) for role in JOINED[joined]]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if self.joined:
            return self.joined(x).split_with_sizes(self.heights, 1)
        return [linear(x) for linear in self.parts]
