"""Attention over depth. Its small matrices are never quantized, so no observer is shown their inputs."""

from dataclasses import replace

import torch
from torch import Tensor

from ggufsmith.arch.parts import depth as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation
from ggufsmith.runtime.layers.context import Block, ForwardContext
from ggufsmith.runtime.layers.functional import weighted_sum
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import NO_HOOKS, Loader
from ggufsmith.runtime.layers.norm import Norm, plain_norm

_EPSILON = 1e-6


def next_lap(part: parts.NextIteration, load: Loader) -> Block:
    def go_back(stream: Tensor, context: ForwardContext) -> Tensor:
        current, *blocks = stream.tensor_split(stream.shape[1] // load.settings.hidden, 1)[: 1 + part.blocks]
        return torch.cat([blocks[part.kept], *blocks[: part.kept], *blocks[part.kept + 1 :], current], 1)

    return go_back


class _Mixtures:
    """One of the normed states [tokens, count, hidden] for each query."""

    def __init__(self, load: Loader, role: Role, rows: tuple[int, int] | None = None) -> None:
        self.ops, self.queries, self.ones = (
            load.ops,
            Linear(load, role, rows),
            load.constant(load.settings.hidden),
        )

    def __call__(self, states: Tensor) -> list[Tensor]:
        normed = self.ops.rms_norm(states.flatten(0, 1), self.ones, _EPSILON)
        scores = self.queries(normed).view(*states.shape[:2], -1) * len(self.ones) ** -0.5
        return [weighted_sum(self.ops, normed, self.ops.softmax(each)) for each in scores.unbind(2)]


class _Gate:
    """Forgets some of an input, and adds some of its message."""

    def __init__(self, load: Loader, message: str) -> None:
        self.ops, self.norm = load.ops, plain_norm(load, load.settings.hidden, _EPSILON)
        self.down, *self.gates = (Linear(load, parts.control(message, x)) for x in ("down", "forget", "gain"))

    def __call__(self, x: Tensor, message: Tensor) -> Tensor:
        low = self.down(torch.cat([self.norm(x), self.norm(message)], 1))
        forget, gain = (self.ops.activate(Activation.TANH, linear(low)) for linear in self.gates)
        return (1 - forget) * x + gain * message


class OverDepth:
    def __init__(self, part: parts.OverDepth, load: Loader, inner: Block) -> None:
        self.part, self.inner, self.hidden = part, inner, load.settings.hidden
        load = replace(load, hooks=NO_HOOKS)
        self.mixtures = _Mixtures(load, part.query) if part.query else lambda states: [states[:, 0]]
        self.norms, self.gates = [Norm(load, x) for x in part.norms], [_Gate(load, x) for x in part.messages]
        if part.messages:
            first = parts.MESSAGES.index(part.messages[0])
            self.messages = _Mixtures(load, Role.LOOP_QUERY, (first, first + len(part.messages)))

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        own, last_lap = stream.view(len(stream), -1, self.hidden).tensor_split([1 + part.blocks], 1)
        inputs = self.mixtures(own)
        if not part.parts:
            return inputs[0]
        if part.messages:
            pairs = enumerate(zip(self.gates, self.messages(last_lap), strict=True))
            inputs = [gate(inputs[i % len(inputs)], message) for i, (gate, message) in pairs]
        count = max(len(inputs), len(self.norms))
        normed = [self.norms[i % len(self.norms)](inputs[i % len(inputs)]) for i in range(count)]
        result, current, earlier = self.inner(torch.cat(normed, 1), context), own[:, 0], own[:, 1:].flatten(1)
        states = [result, earlier, current] if part.opens else [current + result, earlier]
        return torch.cat([*states, last_lap.flatten(1)] if part.messages else states, 1)
