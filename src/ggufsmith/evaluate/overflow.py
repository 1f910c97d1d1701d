"""Notices the inputs on which llama.cpp would overflow, and which our runtime computes without harm."""

from torch import Tensor

from ggufsmith.base.progress import log
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.operands import Route
from ggufsmith.quant.input_range import LARGEST_HALF, largest_input
from ggufsmith.runtime.layers.loader import NO_HOOKS, Hooks


def overflow_hooks(source: WeightSource) -> Hooks:
    """Hooks that warn of each matrix whose inputs pass half precision's range, where llama.cpp keeps
    them in that precision. There are none for a checkpoint, and for a file without such matrices."""
    watched = {name for name, x in source.tensors.items() if largest_input(x.type) == LARGEST_HALF}
    if source.original or not watched:
        return NO_HOOKS

    def observe(name: str, x: Tensor, route: Route | None, y: Tensor | None) -> None:
        if name not in watched or not x.numel():
            return
        amax = float(x.abs().max())
        if amax > LARGEST_HALF:
            watched.remove(name)
            log.warning(
                f"{source.label} will not run correctly in llama.cpp, whatever is measured here: "
                "the inputs of "
                f"{name} reach {amax:.3g}, which overflows beside {source.tensors[name].type}. "
                f"Make it with `quantize --tensor-type {name}=BF16`."
            )

    return Hooks(matmul=observe)
