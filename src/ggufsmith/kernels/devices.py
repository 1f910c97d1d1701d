"""The devices that torch computes on. kernels/gpu has those that can also launch our own kernels."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.errors import GgufsmithError, UnsupportedError

_moments = count()  # orders the downloads and the waits of all threads


class Download:
    """A tensor on its way from a device to the host.

    Asking for the result waits for the device, unless anyone has waited for it since the download began. So
    downloads that are all begun before the first is asked for take one wait together.
    """

    def __init__(self, device: "Device", x: Tensor) -> None:
        self._device = device
        self._on_host = device.start_download(x.detach())
        self._began = next(_moments)

    @property
    def is_ready(self) -> bool:
        return not self._device.queues_downloads or self._began < self._device.last_wait

    def result(self) -> Tensor:
        if not self.is_ready:
            wait_began = next(_moments)
            self._device.synchronize()
            self._device.last_wait = wait_began
        return self._on_host

    def array(self) -> NDArray[Any]:
        return self.result().numpy()


class Device:
    """The CPU, and the base of every GPU.

    `name` is the kind of device, as in --device. `description` tells versions of hardware and software apart.
    `half` is the type in which torch multiplies there. A `unified` device has no memory but the host's.
    """

    name = "cpu"
    description = "CPU"
    half = torch.bfloat16
    unified = False
    # Why our kernels cannot run there, and what to do about it. None where they can.
    without_kernels: str | None = None
    queues_downloads = False  # whether `start_download` returns before its copy is done
    last_wait = -1  # when the latest wait for a download began

    def to_device(self, x: Tensor) -> Tensor:
        """A tensor from the host, or from another GPU of this kind, on this device."""
        return x

    def pin(self, x: Tensor) -> Tensor:
        """A tensor of the host, in the memory from which this device copies without the host's help."""
        return x

    def upload_rows(self, shape: tuple[int, int], tiles: Iterable[Tensor]) -> Tensor:
        """The bytes [rows, row_bytes] of consecutive pinned tiles, on this device.

        A thread that reads ahead calls this, while another thread queues the device's work.
        """
        return self.to_device(torch.cat([*tiles]))

    def start_download(self, x: Tensor) -> Tensor:
        return x.cpu()

    def download(self, x: Tensor) -> Download:
        """Begins to copy a tensor to the host. The tensor must not be changed afterwards."""
        return Download(self, x)

    def free_memory(self) -> int | None:
        """The free bytes of a GPU."""
        return None

    def synchronize(self) -> None:
        """Waits for all work that was queued."""

    def padded_length(self, length: int) -> int:
        """The length to pad a dimension to, where that differs from call to call."""
        return length

    def scatter_rows(self, out: Tensor, indices: Tensor, rows: Tensor) -> None:
        """out[indices] = rows, for indices that are all different."""
        out.index_copy_(0, indices, rows)


HOST = Device()


def is_out_of_memory(error: Exception) -> bool:
    """torch's CUDA allocator, its MPS one and the CUDA driver each raise their own type of error."""
    return not isinstance(error, GgufsmithError) and "out of memory" in str(error).lower()


@contextmanager
def explaining_memory(name: str) -> Iterator[None]:
    """Turns a device's running out of memory into an error with a hint."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise GgufsmithError(
            f"the {name} device ran out of memory",
            "It must hold one layer and one batch. Close other programs that use it, "
            "lower --context or --memory, or use --device cpu.",
        ) from error


def require_index(name: str, index: int, visible: int) -> None:
    """Refuses a GPU's number that is past those that torch sees."""
    if index >= visible:
        raise UnsupportedError(
            f"there is no {name}:{index}, since torch sees {visible} such GPUs",
            f"They are numbered from {name}:0.",
        )


class XpuDevice(Device):
    """An Intel GPU."""

    name = "xpu"
    half = torch.float16
    without_kernels = "we have none for Intel GPUs"

    def __init__(self, index: int | None = None) -> None:
        if not torch.xpu.is_available():
            raise UnsupportedError(
                f"torch {torch.__version__} finds no Intel GPU",
                "Use --device cpu. For an Intel GPU, pip install the XPU build of torch from pytorch.org.",
            )
        self._index = torch.xpu.current_device() if index is None else index
        require_index(self.name, self._index, torch.xpu.device_count())
        self.description = f"{torch.xpu.get_device_name(self._index)}, torch {torch.__version__}"

    def to_device(self, x: Tensor) -> Tensor:
        return x.to(torch.device("xpu", self._index))

    def free_memory(self) -> int:
        """Not every driver tells what other programs have taken, so that is not counted."""
        total: int = torch.xpu.get_device_properties(self._index).total_memory
        return total - torch.xpu.memory_allocated(self._index)

    def synchronize(self) -> None:
        torch.xpu.synchronize(self._index)
