"""Attention over depth (Kimi Team, "Attention Residuals"), and loops of layers.

The stream is [tokens, states * hidden]: the current block's sum, each earlier block's and, in a loop, the
states of the iteration before. The small matrices here are never quantized, so hooks do not see them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ggufsmith.arch.parts import depth as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation
from ggufsmith.runtime.layers.context import ForwardContext, Module
from ggufsmith.runtime.layers.functional import weighted_sum
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import NO_HOOKS, Loader
from ggufsmith.runtime.layers.norm import load_norm, plain_norm

_EPSILON = 1e-6


def next_iteration(part: parts.NextIteration, load: Loader) -> Module:
    """Makes the loop's input the current state again, and puts the finished iteration's states last."""

    def restart(stream: Tensor, context: ForwardContext) -> Tensor:
        states = stream.tensor_split(stream.shape[1] // load.settings.hidden, 1)
        current, *blocks = states[: 1 + part.blocks]
        loop_input = blocks[part.kept]
        return torch.cat([loop_input, *blocks[: part.kept], *blocks[part.kept + 1 :], current], 1)

    return restart


class _DepthAttention:
    """Attention of learned queries over a token's own states, which are both keys and values."""

    def __init__(self, load: Loader, role: Role, rows: tuple[int, int] | None = None) -> None:
        self.ops = load.ops
        self.queries = Linear(load, role, rows)
        self.norm = plain_norm(load, load.settings.hidden, _EPSILON)

    def __call__(self, states: Tensor) -> list[Tensor]:
        """From states [tokens, count, hidden], a mixture [tokens, hidden] for each query."""
        tokens, count, hidden = states.shape
        normed = self.norm(states.flatten(0, 1))
        scores = self.queries(normed).view(tokens, count, -1) * hidden**-0.5
        return [weighted_sum(self.ops, normed, self.ops.softmax(each)) for each in scores.unbind(2)]


class _MessageGate:
    """Forgets some of an input, and adds some of a message from the iteration before."""

    def __init__(self, load: Loader, message: str) -> None:
        self.ops = load.ops
        self.norm = plain_norm(load, load.settings.hidden, _EPSILON)
        self.down_proj = Linear(load, parts.control(message, "down"))
        self.forget_proj = Linear(load, parts.control(message, "forget"))
        self.input_proj = Linear(load, parts.control(message, "gain"))

    def __call__(self, x: Tensor, message: Tensor) -> Tensor:
        low_rank = self.down_proj(torch.cat([self.norm(x), self.norm(message)], 1))
        forget_gate = self.ops.activate(Activation.TANH, self.forget_proj(low_rank))
        input_gate = self.ops.activate(Activation.TANH, self.input_proj(low_rank))
        return (1 - forget_gate) * x + input_gate * message


class OverDepth:
    """Gives `inner` mixtures of the stream's states, side by side, and adds its output to the current sum."""

    def __init__(self, part: parts.OverDepth, load: Loader, inner: Module) -> None:
        self.part = part
        self.inner = inner
        self.hidden = load.settings.hidden
        load = replace(load, hooks=NO_HOOKS)
        self.attend = _DepthAttention(load, part.query) if part.query else None
        self.norms = [load_norm(load, role) for role in part.norms]
        self.gates = [_MessageGate(load, message) for message in part.messages]
        if part.messages:
            first = parts.MESSAGES.index(part.messages[0])
            self.attend_back = _DepthAttention(load, Role.LOOP_QUERY, (first, first + len(part.messages)))

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        states, last_iteration = stream.view(len(stream), -1, self.hidden).tensor_split([1 + part.blocks], 1)
        inputs = self.attend(states) if self.attend else [states[:, 0]]
        if not part.parts:
            return inputs[0]
        if part.messages:
            messages = self.attend_back(last_iteration)
            inputs = [gate(inputs[i % len(inputs)], messages[i]) for i, gate in enumerate(self.gates)]
        # A single input serves every norm, and a single norm serves every input.
        count = max(len(inputs), len(self.norms))
        normed = [self.norms[i % len(self.norms)](inputs[i % len(inputs)]) for i in range(count)]
        output = self.inner(torch.cat(normed, 1), context)

        current = states[:, 0]
        earlier = states[:, 1:].flatten(1)
        new_states = [output, earlier, current] if part.opens else [current + output, earlier]
        if part.messages:
            new_states.append(last_iteration.flatten(1))
        return torch.cat(new_states, 1)
