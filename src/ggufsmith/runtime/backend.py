"""Where models run and are rounded: a device, threads and memory. Importing this imports torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from ggufsmith.base.errors import OptionError, nearest
from ggufsmith.base.machine import Resources
from ggufsmith.base.progress import log
from ggufsmith.base.system.allocator import return_freed_memory
from ggufsmith.formats.blocks import CACHE_TYPES
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.backends import choose_device, make_ops, uses_kernels
from ggufsmith.kernels.device_names import listed_devices
from ggufsmith.kernels.devices import HOST, explaining_memory
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.image_cache import ImageEmbeddingCache, Views
from ggufsmith.runtime.memory_limit import require_memory
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.needs import Estimator

_CACHE_TYPES = {type.name.lower(): type for type in CACHE_TYPES}


@dataclass(frozen=True)
class ComputeBackend:
    """The backend's operations, with what all models of one run share."""

    ops: Ops
    resources: Resources
    image_cache: ImageEmbeddingCache | None = None
    other_gpus: Sequence[Ops] = ()  # that --device lists after the first, and that only round layers

    @property
    def activations(self) -> str:
        return self.resources.activations

    def model(self, source: WeightSource, cache_type: str = "f16") -> Model:
        """A model on this backend. It is refused if one of its layers cannot keep to --memory."""
        type = _CACHE_TYPES.get(cache_type.lower())
        if type is None:
            raise OptionError(f"there is no cache type {cache_type!r}", nearest(cache_type, _CACHE_TYPES))

        def peak(allowed: Resources) -> int:
            return Estimator(source, 1, allowed.working_memory, self.ops.name).reference(0).memory

        require_memory(peak, self.resources)
        return Model(source, self.ops, type, image_cache=self.image_cache)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Within the block, torch has that many threads, and is in inference mode."""
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(earlier)


@contextmanager
def open_backend(resources: Resources, views: Views | None = None) -> Iterator[ComputeBackend]:
    """Opens the backend that the resources ask for. Its models can read the images of those `views`."""
    return_freed_memory(resources.memory_budget)
    with torch_threads(1):
        names = listed_devices(resources.device)
        chosen = [choose_device(name) for name in names]
    device, _ = chosen[0]
    if len(names) > 1:
        log.info(
            f"{len(names)} GPUs round the layers of `--effort balanced`, and all else runs on {names[0]}"
        )
    # Beside the core, torch keeps to one thread, since its idle threads would spin on the core's processors.
    torch_computes = device is HOST and not uses_kernels()
    with (
        torch_threads(resources.thread_count if torch_computes else 1),
        nullcontext() if device is HOST else explaining_memory(device.name),
    ):
        memory = resources.working_memory
        if device is not HOST:  # all GPUs get the same budget, so that each cuts its work up alike
            free = min(gpu.free_memory() or 0 for gpu, _ in chosen)
            memory = memory.with_gpu(free, unified=device.unified, gpus=len(chosen))
        round_activations = resources.activations == "int8"
        threads = resources.thread_count
        ops, *other_gpus = (
            make_ops(each, threads, round_activations, memory, checked.failed_overrides, checked.crossovers)
            for each, checked in chosen
        )
        yield ComputeBackend(ops, resources, ImageEmbeddingCache(views, ops) if views else None, other_gpus)
