"""Where models run and are rounded: a device, threads and memory. Importing this imports torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from ggufsmith.base.allocator import return_freed_memory
from ggufsmith.base.errors import OptionError, nearest
from ggufsmith.base.machine import Resources
from ggufsmith.formats.blocks import CACHE_TYPES
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.kernels.algebra import Algebra, CpuAlgebra
from ggufsmith.kernels.backends import choose_gpu, explaining_memory, make_ops
from ggufsmith.kernels.codec import Encoder
from ggufsmith.kernels.gpu.algebra import GpuAlgebra
from ggufsmith.kernels.gpu.encoder import GPU_TILE, GpuEncoder
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.gallery import Gallery, Views
from ggufsmith.runtime.memory_limit import require_memory
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.needs import Estimator

_CACHE_TYPES = {type.name.lower(): type for type in CACHE_TYPES}
_MOST_GPU_FEEDERS = 3  # threads that read tiles for the GPU, each with one in its memory


@dataclass(frozen=True)
class Backend:
    ops: Ops
    encoder: Encoder
    algebra: Algebra
    resources: Resources
    gallery: Gallery | None = None

    @property
    def memory(self) -> int:
        return self.resources.working_memory

    @property
    def activations(self) -> str:
        return self.resources.activations

    def model(self, source: WeightSource, cache_type: str = "f16") -> Model:
        if (type := _CACHE_TYPES.get(cache_type.lower())) is None:
            raise OptionError(f"there is no cache type {cache_type!r}", nearest(cache_type, _CACHE_TYPES))

        def peak(allowed: Resources) -> int:
            return Estimator(source, 1, allowed.working_memory, self.ops.name != "cpu").reference(0).memory

        require_memory(peak, self.resources)
        return Model(source, self.ops, type, memory=self.memory, gallery=self.gallery)

    def stack_size(self, tensors: Sequence[Layout], tokens: int) -> int:
        """How many experts of tensors that share their input are measured and rounded at once. A CPU gains
        nothing by more than one. A GPU takes as many as a quarter of its memory holds, if each met every
        token."""
        if (free := self.ops.free_memory()) is None:
            return 1
        columns, rows = tensors[0].columns, max(tensor.rows // tensor.matrices for tensor in tensors)
        return max(1, min(free, self.memory) // 4 // (4 * columns * (3 * columns + 2 * tokens + 5 * rows)))


@contextmanager
def quiet_torch() -> Iterator[None]:
    """torch keeps to one thread meanwhile: its idle threads would spin on the core's processors."""
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(torch_threads)


@contextmanager
def open_backend(resources: Resources, views: Views | None = None) -> Iterator[Backend]:
    """Its models can read the pictures that those `views` are of."""
    return_freed_memory(resources.memory_budget)
    with quiet_torch():
        gpu = choose_gpu(resources.device)
        with explaining_memory(gpu.name) if gpu else nullcontext():
            threads = resources.thread_count
            ops = make_ops(gpu, threads, resources.activations == "int8", resources.working_memory)
            encoder = Encoder(threads)
            if isinstance(ops, GpuOps) and ops.name == "cuda":
                encoder = Encoder(min(threads, _MOST_GPU_FEEDERS), GpuEncoder(ops).transcode, GPU_TILE)
            algebra = GpuAlgebra(ops, threads) if isinstance(ops, GpuOps) else CpuAlgebra(threads)
            yield Backend(
                ops,
                encoder,
                algebra,
                resources,
                Gallery(views, ops) if views else None,
            )
