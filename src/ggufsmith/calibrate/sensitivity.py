"""How much the model's predictions depend on each matrix's outputs, from one pass backward.

The pass starts from noise whose covariance is the Fisher information of the predictions. So if a matmul's
result moves by d, where its gradient is g, the KL divergence grows by about half the expected square of
their dot product.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ggufsmith.cache.snapshot import Resumable, Snapshot, Table
from ggufsmith.calibrate.capture import Capture, Inputs
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.gradients import GradientOps
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.model import Model

_HEAD_ROWS = 4096
_MOST = 20  # that one token counts, in times the 99th percentile of its batch

# For each row of each tensor, the sum of g^2 |x|^2 over all tokens but each chunk's first. An embedding's is
# the sum of |g|^2 where the row is used, and the head's is under the name of the output even if tied. A
# hashed table has too many rows for that, and gets one sum of |g|^2 |row|^2.
Sensitivity = Table


@contextmanager
def _with_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def tamed(sensitivities: Tensor) -> Tensor:
    """A factor for each token. One on the verge of becoming an attention sink can outweigh all others a
    hundred times, but only to first order: what it can really lose is bounded."""
    most = _MOST * sensitivities.sort()[0][int(0.99 * (len(sensitivities) - 1))]
    return torch.where((sensitivities > most) & (most > 0), most / sensitivities, 1)


class _Backward:
    def __init__(self, model: Model, algebra: Algebra, context: int) -> None:
        self.ops, self.algebra, self.context = GradientOps(model.ops, algebra), algebra, context
        self.sensitivity = Sensitivity()
        self.model = Model(
            model.source,
            self.ops,
            lookup_observer=self.observe_lookup,
            memory=model.memory,
            gallery=model.gallery,
        )

    def add(self, name: str, rows: Tensor) -> None:
        self.sensitivity[name] = self.sensitivity.get(name, 0) + rows.flatten().cpu().double().numpy()

    def observe(self, name: str, x: Tensor, route: Route | None) -> None:
        sizes = x.detach().square().sum(1)
        sizes = sizes if not route or route.tokens is None else sizes[route.tokens]
        self.ops.on_gradient = partial(self._tally, name, sizes, route)

    def observe_lookup(self, name: str, ids: Tensor, rows: Tensor) -> None:
        def tally(gradient: Tensor) -> None:
            squares = gradient.as_subclass(Tensor).square().sum(1).cpu()
            if self.model.blueprint.is_hashed(name):
                lengths = rows.detach().as_subclass(Tensor).square().sum(1).cpu()
                self.add(name, (squares * lengths).sum())
                return
            firsts = squares[:: self.context]  # one odd first token can outweigh all the rest
            firsts.clamp_(max=firsts.median())
            self.add(name, torch.bincount(ids, squares, self.model.source.tensors[name].rows))

        rows.requires_grad_().register_hook(tally)  # type: ignore[no-untyped-call]

    def _tally(self, name: str, sizes: Tensor, route: Route | None, gradient: Tensor) -> None:
        if route and route.owners is not None:
            tokens, offsets = route.owners, route.offsets.tolist()
        else:
            tokens, offsets = self.ops.place(torch.arange(len(sizes))), [0, len(sizes)]
        squares, sizes = gradient.square(), sizes * (tokens % self.context > 0)
        weights = sizes * tamed(squares.sum(1) * sizes)
        sums = self.algebra.zeros(len(offsets) - 1, 1, gradient.shape[1])
        self.algebra.add_grouped(sums, weights[:, None], squares, offsets)
        self.add(name, sums)

    def through_head(self, x: Tensor, seed: int) -> Tensor:
        """The gradient of the last states. For probabilities p and random signs z, that of the logits is
        sqrt(p) z - p (sqrt(p) . z)."""
        model, random = self.model, torch.Generator().manual_seed(seed)
        x = x.clone().requires_grad_()
        normed = model.final_norm(x)
        h = normed.detach().requires_grad_()
        signs = self.ops.place(
            torch.randint(2, (len(x), _HEAD_ROWS + 1024), generator=random).float() * 2 - 1
        )
        if not model.used_head:  # an encoder's cost is 1 less the cosine of its states
            turns = torch.randn(h.shape, generator=random)
            return torch.autograd.grad(
                normed, x, self.ops.place(turns) / h.detach().norm(dim=1, keepdim=True)
            )[0]

        def noise(start: int, logits: Tensor) -> Tensor:  # each slice takes another window of the signs
            return signs[:, start // _HEAD_ROWS :][:, : logits.shape[1]]

        top, total, along = (x.new_full((len(x), 1), value) for value in (-1e30, 0, 0))
        with torch.no_grad():
            for start, head in model.head_tiles(_HEAD_ROWS):
                logits = head(h)
                fade, top = ((top - (raised := top.maximum(logits.amax(1, keepdim=True)))) / 2).exp(), raised
                roots = ((logits - top) / 2).clamp_(min=-15).exp_()
                total = total * fade.square() + roots.square().sum(1, keepdim=True)
                along = along * fade + (roots * noise(start, logits)).sum(1, keepdim=True)
        rows, sizes = [], h.detach().square().sum(1, keepdim=True)
        for start, head in model.head_tiles(_HEAD_ROWS):
            logits = head(h)
            roots = ((logits.detach() - top) / 2).clamp_(min=-15).exp_() / total.sqrt()
            gradient = roots * (noise(start, logits) - roots * along / total.sqrt())
            rows.append((gradient.square() * sizes).sum(0) / model.stream.logit_divisor**2)
            logits.backward(gradient)  # type: ignore[no-untyped-call]
        self.add(Role.OUTPUT.tensor(), torch.cat(rows))
        return torch.autograd.grad(normed, x, h.grad)[0]


class Trace(Capture):
    """Keeps each layer's inputs on the way forward, and runs that layer again on the way back."""

    def __init__(self, model: Model, backend: Backend, chunks: Chunks) -> None:
        super().__init__(model, backend, chunks)
        with _with_gradients():
            self._back = _Backward(model, backend.algebra, len(chunks[0]))
        self.sensitivity, self._inputs = self._back.sensitivity, self.keep([])

    @property
    def parts(self) -> dict[str, Resumable]:
        """For a snapshot."""
        return {"states": self, "inputs": self._inputs, "sensitivity": self.sensitivity}

    def back(self, snapshot: Snapshot) -> Iterator[Inputs]:
        """What each matrix was applied to, as soon as its `sensitivity` is known. That of embeddings is known
        at the end. The steps are the layers, the head, and the layers again."""
        back, layers, count = self._back, self.model.depth, len(self.batches)
        done = snapshot.resume(2 * layers + 1)
        for depth in self.depths("Keeping inputs", range(done, layers + 1)):
            if depth < layers:
                for x in self.states:
                    self._inputs.append(x)
                self.forward(self.layer(depth), depth)
            else:
                head = [each for captured in self._head() for each in captured.inputs]
                with _with_gradients():
                    self.states = self.keep(back.through_head(x, seed) for seed, x in enumerate(self.states))
                yield from head
            snapshot.offer(depth + 1)
        for depth in self.depths("Measuring sensitivity", range(min(layers - 1, 2 * layers - done), -1, -1)):
            self._through_layer(depth, (self._inputs[depth * count + index] for index in range(count)))
            if not self.model.blueprint.order[depth].lap:  # the first lap is the last on the way back
                yield from self._found.values()
            self._found = {}
            snapshot.offer(2 * layers + 1 - depth)
        with _with_gradients():
            for batch, gradient in zip(self.batches, self.states, strict=True):
                back.model.embed(batch).backward(gradient)  # type: ignore[no-untyped-call]

    def _through_layer(self, depth: int, inputs: Iterator[Tensor]) -> None:
        with _with_gradients():
            model, scores = self._back.model, self._record_scores
            self.backward(model.layer(depth, self._observe, self.instead, score_observer=scores), inputs)

    def _observe(self, name: str, x: Tensor, route: Route | None) -> None:
        self._record(name, x.detach(), route)
        self._back.observe(name, x, route)
