"""A stack of experts that is too large for memory, and passes through it a few at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ggufsmith.kernels.ops import Ops, Route, Weight


@dataclass(frozen=True)
class Paged(Weight):
    """It has no `data`, and serves only matmul. `load` gives each of its pages in turn."""

    load: Callable[[], Iterator[Weight]]


def pages(weight: Weight) -> Iterator[tuple[int, Weight]]:
    """Each with the number of its first matrix. Any other weight is one page."""
    first = 0
    for page in weight.load() if isinstance(weight, Paged) else [weight]:
        yield first, page
        first += page.matrices


def paged_matmul(ops: Ops, weight: Paged, x: Tensor, route: Route | None) -> Tensor:
    assert route, "a stack needs one"
    offsets, results = route.offsets.tolist(), []
    for first, page in pages(weight):
        start, stop = offsets[first], offsets[first + page.matrices]
        if start < stop:
            own = route.offsets[first : first + page.matrices + 1] - start
            if route.tokens is None:
                results.append(ops.matmul(page, x[start:stop], Route(own)))
            else:
                results.append(ops.matmul(page, x, Route(own, route.tokens[start:stop])))
    return torch.cat(results)
