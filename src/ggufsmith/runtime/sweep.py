"""Runs chunks of text through a model, with the layers in the outer loop and the batches in the inner one.

So one layer's weights are in memory at a time, and each is read once. Every chunk starts with an empty cache.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import Advance, no_progress, progress
from ggufsmith.cache.snapshot import Snapshot
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.source import Layout, LazyTensor
from ggufsmith.kernels.autograd import backpropagate
from ggufsmith.kernels.devices import Download
from ggufsmith.kernels.ops import float_bytes
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.layers.layer import Layer
from ggufsmith.runtime.layers.loader import NO_HOOKS, Hooks
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States

_PACKED_FROM = 3  # batches, which repay the packing of a layer


def even_batches(chunks: Tensor, batch_tokens: int) -> list[TokenBatch]:
    """Batches of whole chunks, from tokens [chunks, context]."""
    chunks_in_a_batch = max(1, batch_tokens // chunks.shape[1])
    return [TokenBatch.whole(tokens) for tokens in torch.split(chunks, chunks_in_a_batch)]


def uneven_batches(
    texts: Sequence[NDArray[np.int64]], batch_tokens: int
) -> tuple[list[TokenBatch], list[list[int]]]:
    """Batches of equally long texts, so that none is padded, and the indices of the texts in each."""
    batches = []
    members = []
    by_length = np.argsort([len(text) for text in texts], kind="stable").tolist()
    for length, equally_long in groupby(by_length, lambda index: len(texts[index])):
        indices = list(equally_long)
        texts_in_a_batch = max(1, batch_tokens // length)
        for start in range(0, len(indices), texts_in_a_batch):
            members.append(indices[start : start + texts_in_a_batch])
            batches.append(TokenBatch.whole(torch.from_numpy(np.stack([texts[i] for i in members[-1]]))))
    return batches, members


class Sweep:
    """A text on its way through a model. `states` are each batch's hidden states [tokens, width] so far.

    `substitutes` take the place of the model's tensors of the same names. Each set of states that the sweep
    keeps may take `gpu_bytes` of a GPU's memory and `host_bytes` of the host's. The rest of it goes to disk.
    """

    def __init__(
        self,
        model: Model,
        batches: list[TokenBatch],
        *,
        substitutes: Mapping[str, LazyTensor] | None = None,
        host_bytes: int | None = None,
        gpu_bytes: int | None = None,
    ) -> None:
        self.model = model
        self.batches = batches
        self.substitutes = substitutes
        self._host_bytes = model.memory.hidden_states if host_bytes is None else host_bytes
        self._gpu_bytes = model.memory.states_on_gpu if gpu_bytes is None else gpu_bytes
        if model.image_cache and any(batch.has_images for batch in batches):
            model.image_cache.prepare(torch.cat([batch.tokens.flatten() for batch in batches]))
        self._unchecked: list[tuple[Download, int | None]] = []  # each batch's amax, with its depth
        self.layers_done = 0  # by `step` and `finish`

    @cached_property
    def states(self) -> States:
        """They begin as the embeddings, which a sweep that is restored from a snapshot never reads."""
        return self.keep(map(self.model.embed, self.batches))

    def keep(self, batches: Iterable[Tensor] = (), sets: int = 1) -> States:
        """A set of states. It is one of that many `sets`, which together have the memory of one."""
        states = States(self.model.ops, self._host_bytes // sets, self._gpu_bytes // sets)
        for x in batches:
            states.append(x)
        return states

    def move_to(self, model: Model) -> None:
        """Goes on with the same model on another GPU."""
        if model is not self.model:
            states = self.states
            self.model = model
            self.states = self.keep(map(model.ops.to_device, states))

    def layer(self, depth: int, hooks: Hooks = NO_HOOKS) -> Layer:
        return self.model.layer(depth, hooks, self.substitutes, resident=len(self.batches) >= _PACKED_FROM)

    def forward(
        self, module: Callable[[Tensor, TokenBatch], Tensor], depth: int, advance: Advance = no_progress
    ) -> None:
        """Moves the states through a layer or a sublayer. That advances the progress by 1 in all.

        It does not wait for the device. Call `require_finite` before anything rests on the results.
        """
        for index, batch in enumerate(self.batches):
            x = module(self.states[index], batch)
            self._check_later(x, depth)
            self.states[index] = x
            advance(1 / len(self.batches))

    def _check_later(self, x: Tensor, depth: int | None) -> None:
        ops = self.model.ops
        self._unchecked.append((ops.download(ops.amax(float_bytes(x), F32)), depth))

    def require_finite(self) -> None:
        """Refuses a model if any states that `forward` has given since the last call were not finite."""
        unchecked = self._unchecked
        self._unchecked = []
        for amax, depth in unchecked:
            if not amax.result().isfinite():
                self.model.refuse_overflow(depth)

    def backward(self, layer: Layer, inputs: Iterable[Tensor], advance: Advance) -> None:
        """Turns the states from the gradients of a layer's outputs into those of its `inputs`."""
        for index, (batch, given) in enumerate(zip(self.batches, inputs, strict=True)):
            x = given.clone().requires_grad_()
            backpropagate(layer(x, batch), self.states[index])
            assert x.grad is not None
            self.states[index] = x.grad
            advance(1 / len(self.batches))

    def normed(self) -> Iterator[Tensor]:
        """Each batch's states after the final norm, as the head takes them."""
        for x in self.states:
            normed = self.model.final_norm(x)
            self._check_later(normed, None)
            yield normed
        self.require_finite()

    def step(self, hooks: Hooks = NO_HOOKS, advance: Advance = no_progress) -> None:
        """Moves the states through the next layer."""
        self.forward(self.layer(self.layers_done, hooks), self.layers_done, advance)
        self.require_finite()
        self.layers_done += 1

    def finish(
        self,
        title: str,
        hooks: Hooks = NO_HOOKS,
        snapshot: Snapshot | None = None,
        checked_for: Mapping[str, Layout] | None = None,
        *,
        head_follows: bool = False,
    ) -> States:
        """Runs the remaining layers, and gives each batch's normed last states, [tokens, hidden].

        With hooks, the MTP layers run too. With `checked_for`, each layer's weights must be finite, and must
        fit any type that is given for them there. If the `head_follows`, a GPU gets it during the last layer,
        and holds it until the caller's next `read_ahead`.
        """
        model = self.model
        read_until = model.depth + (head_follows and model.memory.on_gpu)
        if snapshot and self.layers_done < snapshot.steps_done:
            self.layers_done = snapshot.resume(model.depth)
        with progress(title, model.depth - self.layers_done) as advance:
            for depth in range(self.layers_done, model.depth):
                model.read_ahead(*range(depth, read_until)[:2])
                if checked_for is not None:
                    model.check_weights(depth, checked_for)
                self.step(hooks, advance)
                if snapshot:
                    snapshot.offer(self.layers_done)
        model.read_ahead(*range(model.depth, read_until))
        if hooks is not NO_HOOKS:
            drafts = self.states
            for depth in model.blueprint.mtp_depths:
                drafts = self.keep(map(self.layer(depth, hooks), drafts, self.batches))
        for index, x in enumerate(self.normed()):
            self.states[index] = x
        return self.states

    def save(self) -> Iterator[Floats]:
        return self.states.save()

    def restore(self, batches: Iterable[Floats]) -> None:
        self.states = self.keep()
        self.states.restore(batches)


def _in_groups(model: Model, batches: list[TokenBatch]) -> list[list[TokenBatch]]:
    """The batches in groups whose states stay on a GPU.

    Each group takes a pass of its own, which uploads the layers again. That is less traffic than moving the
    states to the host and back at every layer, unless a layer is larger than they are.
    """
    room = model.memory.states_on_gpu
    if not model.memory.on_gpu or model.reader.largest_layer_bytes > room:
        return [batches]
    groups: list[list[TokenBatch]] = [[]]
    used = 0
    for batch in batches:
        size = 4 * batch.tokens.numel() * model.settings.hidden
        if groups[-1] and used + size > room:
            groups.append([])
            used = 0
        groups[-1].append(batch)
        used += size
    return groups


def last_states(
    model: Model,
    batches: list[TokenBatch],
    title: str,
    hooks: Hooks = NO_HOOKS,
    *,
    head_follows: bool = False,
) -> Iterator[Tensor]:
    """Each batch's normed last states, [tokens, hidden]. The arguments are those of `Sweep.finish`."""
    groups = _in_groups(model, batches)
    for number, group in enumerate(groups, 1):
        own_title = title if len(groups) == 1 else f"{title}, part {number} of {len(groups)}"
        is_last = number == len(groups)
        yield from Sweep(model, group).finish(own_title, hooks, head_follows=head_follows and is_last)
