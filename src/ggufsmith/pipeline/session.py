"""The options that every command which runs a model shares. Importing this imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ggufsmith.base.errors import OptionError, nearest
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.native import CpuOps
from ggufsmith.kernels.ops import Ops
from ggufsmith.pipeline.options import Resources
from ggufsmith.runtime.model import Model

_CACHE_TYPES = {"f16": torch.float16, "f32": torch.float32}


@dataclass(frozen=True)
class Session:
    ops: Ops
    memory: int
    activations: str

    def model(self, source: WeightSource, cache_type: str = "f16") -> Model:
        if (dtype := _CACHE_TYPES.get(cache_type.lower())) is None:
            raise OptionError(f"there is no cache type {cache_type!r}", nearest(cache_type, _CACHE_TYPES))
        return Model(source, self.ops, dtype)


@contextmanager
def open_session(resources: Resources) -> Iterator[Session]:
    """torch keeps to one thread meanwhile: its idle threads would spin on the core's processors."""
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            ops = CpuOps(resources.threads, round_activations=resources.activations == "int8")
            yield Session(ops, resources.memory, resources.activations)
    finally:
        torch.set_num_threads(torch_threads)
