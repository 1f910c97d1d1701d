"""How much the model's predictions depend on each matrix's outputs, from one backward pass.

The pass starts from noise whose covariance is the Fisher information of the predictions. So if a matmul's
result moves by d, where its gradient is g, the KL divergence grows by about half the expected square of
their dot product.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ggufsmith.base.progress import progress
from ggufsmith.cache.snapshot import Resumable, Snapshot
from ggufsmith.calibrate.capture import Capture, InputRecorder, Inputs
from ggufsmith.calibrate.host_sums import HostSums
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.autograd import backpropagate
from ggufsmith.kernels.devices import HOST
from ggufsmith.kernels.operands import Route
from ggufsmith.kernels.ops import float_bytes, with_gradients
from ggufsmith.runtime.layers.loader import Hooks
from ggufsmith.runtime.model import Model

_HEAD_ROWS = 4096  # of the head, in one tile
_MOST_HEAD_TILES = 1024
_CLIP = 20  # the most that one token counts, in times the 99th percentile of its batch
_LEAST_EXPONENT = -15  # below which subnormal numbers would make the CPU slow

# For each row of each tensor, the sum of g^2 |x|^2 over all tokens but each chunk's first. An embedding's is
# the sum of |g|^2 where the row is used, and the head's is under the name of the output even if tied. A
# hashed table has too many rows for that, and gets one sum of |g|^2 |row|^2.
Sensitivity = HostSums


def clipping_factors(sensitivities: Tensor) -> Tensor:
    """A factor for each token, which clips the largest sensitivities.

    A token on the verge of becoming an attention sink can outweigh all others a hundred times, but only to
    first order: what it can really lose is bounded.
    """
    percentile = sensitivities.sort()[0][int(0.99 * (len(sensitivities) - 1))]
    limit = _CLIP * percentile
    return torch.where((sensitivities > limit) & (limit > 0), limit / sensitivities, 1)


def _sqrt_exp(logits: Tensor, largest: Tensor) -> Tensor:
    """The square roots of softmax's numerators."""
    return ((logits - largest) / 2).clamp_(min=_LEAST_EXPONENT).exp_()


def _add_to_softmax(
    logits: Tensor, signs: Tensor, running_max: Tensor, denominator: Tensor, along_signs: Tensor
) -> list[Tensor]:
    """The last three, which are [tokens, 1], after one more tile of logits and signs [tokens, tile].

    `along_signs` is the sum of the signs, each times the square root of its numerator.
    """
    new_max = torch.maximum(running_max, logits.amax(1, keepdim=True))
    rescale = ((running_max - new_max) / 2).exp()
    roots = _sqrt_exp(logits, new_max)
    new_denominator = denominator * rescale.square() + roots.square().sum(1, keepdim=True)
    new_along_signs = along_signs * rescale + (roots * signs).sum(1, keepdim=True)
    return [new_max, new_denominator, new_along_signs]


def _logit_gradient(
    logits: Tensor, signs: Tensor, largest: Tensor, denominator: Tensor, along_signs: Tensor
) -> list[Tensor]:
    """The gradient of one tile of logits, given the figures of `_add_to_softmax` after all tiles."""
    sqrt_p = _sqrt_exp(logits, largest) / denominator.sqrt()
    return [sqrt_p * (signs - sqrt_p * along_signs / denominator.sqrt())]


class _Backward:
    """The model under autograd, with the hooks that add up its `sensitivity`."""

    def __init__(self, model: Model, context: int) -> None:
        self._ops = model.ops.for_autograd()
        self._context = context
        self.sensitivity = Sensitivity()
        self.model = Model(
            model.source, self._ops, hooks=Hooks(lookup=self.watch_lookup), image_cache=model.image_cache
        )

    def _add(self, name: str, rows: Tensor) -> None:
        self.sensitivity.add(name, self._ops.download(rows))

    def watch_matmul(self, name: str, x: Tensor, route: Route | None, y: Tensor | None) -> None:
        squared_lengths = self._ops.squared_norms(float_bytes(x), F32)
        if route and route.input_rows is not None:
            squared_lengths = squared_lengths[route.input_rows]
        if y is not None and y.requires_grad:
            y.register_hook(partial(self._add_matmul, name, squared_lengths, route))  # type: ignore[no-untyped-call]

    def _add_matmul(self, name: str, squared_lengths: Tensor, route: Route | None, gradient: Tensor) -> None:
        """Adds a matmul's sensitivity, from its inputs' lengths [rows] and its outputs' gradient [rows,
        outputs].
        """
        if route and route.token_indices is not None:
            tokens = route.token_indices
            offsets = route.host_offsets
        else:
            tokens = self._ops.algebra.arange(len(squared_lengths))
            offsets = [0, len(squared_lengths)]
        gradient = gradient.contiguous()
        squared_lengths = squared_lengths * (tokens % self._context > 0)
        sensitivities = self._ops.squared_norms(float_bytes(gradient), F32) * squared_lengths
        weights = squared_lengths * clipping_factors(sensitivities)
        sums = self._ops.algebra.zeros(len(offsets) - 1, gradient.shape[1])
        self._ops.algebra.add_weighted_squares(sums, gradient, weights, offsets)
        self._add(name, sums)

    def watch_lookup(self, name: str, ids: Tensor, rows: Tensor) -> None:
        hook = partial(self._add_lookup, name, ids, rows.detach())
        rows.requires_grad_().register_hook(hook)  # type: ignore[no-untyped-call]

    def _add_lookup(self, name: str, ids: Tensor, rows: Tensor, gradient: Tensor) -> None:
        squares = gradient.square().sum(1)
        if self.model.blueprint.is_hashed(name):
            self._add(name, (squares * rows.square().sum(1)).sum())
            return
        squares = squares.cpu()
        firsts = squares[:: self._context]
        firsts.clamp_(max=firsts.median())  # one odd first token can outweigh all the rest
        self.sensitivity.add(
            name, HOST.download(torch.bincount(ids, squares, self.model.source.tensors[name].rows))
        )

    def through_head(self, x: Tensor, seed: int) -> Tensor:
        """The gradient of the last states x [tokens, width]."""
        random = torch.Generator().manual_seed(seed)
        x = x.clone().requires_grad_()
        normed = self.model.final_norm(x)
        if self.model.used_head:
            bits = torch.randint(
                2, (len(x), _HEAD_ROWS + _MOST_HEAD_TILES), generator=random, dtype=torch.int8
            )
            signs = self._ops.to_device(bits * 2 - 1).float()
            gradient = self._through_logits(normed.detach().requires_grad_(), signs)
        else:  # an encoder's cost is 1 less the cosine of its states
            noise = self._ops.to_device(torch.randn(normed.shape, generator=random))
            gradient = noise / normed.detach().norm(dim=1, keepdim=True)
        backpropagate(normed, gradient)
        assert x.grad is not None
        return x.grad

    def _through_logits(self, normed: Tensor, signs: Tensor) -> Tensor:
        """The gradient of the normed states. The head is read twice, a tile at a time.

        For probabilities p and random signs z, the gradient of the logits is sqrt(p) z - p (sqrt(p) . z).
        """
        model = self.model

        def signs_of(start: int, logits: Tensor) -> Tensor:
            """Each tile takes another window of the signs."""
            return signs[:, start // _HEAD_ROWS :][:, : logits.shape[1]]

        algebra = self._ops.algebra
        tokens = len(normed)
        zeros = normed.new_zeros((tokens, 1))
        softmax: Sequence[Tensor] = [zeros - 1e30, zeros, zeros]
        with torch.no_grad():
            for start, head in model.head_tiles(_HEAD_ROWS):
                logits = head(normed.detach())
                softmax = algebra.by_rows(_add_to_softmax, logits, signs_of(start, logits), *softmax)

        weights = normed.detach().square().sum(1) / model.stream.logit_divisor**2
        rows = []
        for start, head in model.head_tiles(_HEAD_ROWS):
            logits = head(normed)
            [gradient] = algebra.by_rows(_logit_gradient, logits.detach(), signs_of(start, logits), *softmax)
            rows.append(algebra.zeros(1, gradient.shape[1]))
            algebra.add_weighted_squares(rows[-1], gradient, weights, [0, tokens])
            backpropagate(logits, gradient)
        self._add(Role.OUTPUT.tensor(), torch.cat(rows, 1))
        assert normed.grad is not None
        return normed.grad


class Trace(Capture):
    """A pass that keeps each layer's inputs on the way forward, and runs that layer again on the way back."""

    def __init__(self, model: Model, chunks: Chunks, planned: Mapping[str, Layout] | None = None) -> None:
        super().__init__(model, chunks, planned)
        with with_gradients():
            self._backward = _Backward(model, self.context)
        self.sensitivity = self._backward.sensitivity
        self.layer_inputs = self.keep()  # each layer's batches, one layer after another

    @property
    def parts(self) -> dict[str, Resumable]:
        """What a snapshot must hold, besides the `layer_inputs`."""
        return {"states": self, "sensitivity": self.sensitivity}

    def run(self, snapshot: Snapshot) -> Iterator[list[Inputs]]:
        """Gives what the matrices of each layer were applied to, as soon as their `sensitivity` is known.

        That of embeddings is known at the end. A snapshot's steps are the layers, the head, and the layers
        again.
        """
        steps_done = snapshot.resume(2 * self.model.depth + 1)
        yield from self._forward_pass(steps_done, snapshot)
        yield from self._backward_pass(steps_done, snapshot)
        with with_gradients():
            for batch, gradient in zip(self.batches, self.states, strict=True):
                backpropagate(self._backward.model.embed(batch), gradient)

    def _forward_pass(self, steps_done: int, snapshot: Snapshot) -> Iterator[list[Inputs]]:
        """Leaves the gradient of the last states in `states`, and gives the head's inputs."""
        model = self.model
        self.layers_done = steps_done
        depths = range(steps_done, model.depth + 1)
        with progress("Choosing types, pass 1 of 2", len(depths)) as advance:
            for depth in depths:
                model.read_ahead(depth, depth + 1)
                model.check_weights(depth, self.planned)
                if depth < model.depth:
                    for x in self.states:
                        self.layer_inputs.append(x)
                    self.step(advance=advance)
                else:
                    head_inputs = self.head_inputs()
                    with with_gradients():
                        gradients = (
                            self._backward.through_head(x, seed) for seed, x in enumerate(self.states)
                        )
                        self.states = self.keep(gradients)
                    if head_inputs:
                        yield [head_inputs]
                    advance(1)
                snapshot.offer(depth + 1)

    def _backward_pass(self, steps_done: int, snapshot: Snapshot) -> Iterator[list[Inputs]]:
        model = self.model
        last_step = 2 * model.depth + 1
        depths = range(min(model.depth, last_step - steps_done))[::-1]
        with progress("Choosing types, pass 2 of 2", len(depths)) as advance:
            for index, depth in enumerate(depths):
                model.read_ahead(*depths[index : index + 2])
                recorder = InputRecorder(self)
                first = depth * len(self.batches)
                inputs = (self.layer_inputs[first + batch] for batch in range(len(self.batches)))
                with with_gradients():
                    layer = self._backward.model.layer(depth, self._hooks(recorder), self.substitutes)
                    self.backward(layer, inputs, advance)
                del layer
                # A loop's first iteration is the last on the way back.
                if not model.blueprint.order[depth].iteration:
                    yield [*recorder.inputs.values()]
                snapshot.offer(last_step - depth)

    def _hooks(self, recorder: InputRecorder) -> Hooks:
        def on_matmul(name: str, x: Tensor, route: Route | None, y: Tensor | None) -> None:
            recorder.record_matmul(name, x, route, y)
            self._backward.watch_matmul(name, x, route, y)

        return Hooks(
            matmul=on_matmul, lookup=self._backward.watch_lookup, attention=recorder.record_attention
        )
