"""Notices the inputs on which llama.cpp would overflow, and which our runtime computes without harm."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ggufsmith.base.progress import log
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.operands import Route
from ggufsmith.kernels.ops import float_bytes
from ggufsmith.quant.input_range import LARGEST_HALF, largest_input
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.layers.loader import NO_HOOKS, Hooks
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import last_states


def watched_matrices(source: WeightSource) -> set[str]:
    """The matrices of a file whose inputs llama.cpp keeps in half precision. A checkpoint has none."""
    if source.original:
        return set()
    return {name for name, x in source.tensors.items() if largest_input(x.type) == LARGEST_HALF}


class _OverflowWatch:
    """Keeps the range of the inputs of a model's `watched_matrices`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._watched = watched_matrices(model.source)
        self._amax: dict[str, Tensor] = {}  # of each one's inputs so far, on the device

    @property
    def hooks(self) -> Hooks:
        return Hooks(matmul=self._observe) if self._watched else NO_HOOKS

    def _observe(self, name: str, x: Tensor, route: Route | None, y: Tensor | None) -> None:
        if name in self._watched and x.numel():
            amax = self._model.ops.amax(float_bytes(x), F32)
            self._amax[name] = torch.maximum(self._amax.get(name, amax), amax)

    def warn(self) -> None:
        """Warns of each matrix whose inputs have passed half precision's range."""
        source = self._model.source
        downloads = {name: self._model.ops.download(amax) for name, amax in self._amax.items()}
        for name, download in downloads.items():
            amax = float(download.result())
            if amax > LARGEST_HALF:
                log.warning(
                    f"{source.label} will not run correctly in llama.cpp, whatever is measured here: "
                    f"the inputs of {name} reach {amax:.3g}, which overflows beside "
                    f"{source.tensors[name].type}. Make it with `quantize --tensor-type {name}=BF16`."
                )


def run_watching_for_overflow(
    model: Model, batches: list[TokenBatch], title: str, *, head_follows: bool = False
) -> Iterator[Tensor]:
    """Each batch's normed last states. It warns of each matrix on whose inputs llama.cpp would overflow."""
    watch = _OverflowWatch(model)
    yield from last_states(model, batches, title, watch.hooks, head_follows=head_follows)
    watch.warn()
