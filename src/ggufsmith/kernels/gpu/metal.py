"""An Apple GPU, through torch.mps."""

import platform
from collections.abc import Callable
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from ggufsmith.base.errors import GgufsmithError, UnsupportedError
from ggufsmith.kernels.devices import require_index
from ggufsmith.kernels.gpu.device import Argument, Grid, KernelDevice, Limits, Program

_LAUNCHES_BETWEEN_MARKS = 16  # since a mark costs as much as a small kernel
_SHARE_FOR_CACHES = 8  # of the GPU's memory


def limits_of(processors: int) -> Limits:
    return Limits(32768, processors, 8, 1024)


class _Canary:
    """Counts marks on the GPU and on the host, and so finds work that the GPU has dropped.

    macOS aborts a command buffer that runs too long or lacks memory, and torch hides that (pytorch#193571).
    """

    def __init__(self, to_device: Callable[[Tensor], Tensor]) -> None:
        self._on_gpu = to_device(torch.zeros(1, dtype=torch.int32))
        self._on_host = 0
        self._launches = 0
        self._lock = Lock()

    def _mark(self) -> None:
        self._on_gpu = self._on_gpu + 1
        self._on_host += 1

    def note_launch(self) -> None:
        with self._lock:
            self._launches += 1
            if self._launches % _LAUNCHES_BETWEEN_MARKS == 0:
                self._mark()

    def require_all_done(self) -> None:
        with self._lock:
            self._mark()
            if self._on_gpu.cpu().item() != self._on_host:
                raise GgufsmithError(
                    "macOS has aborted some of the GPU's work, so its results are wrong",
                    "Close other programs that use the GPU, lower --memory, or use --device cpu.",
                )


class MetalDevice(KernelDevice):
    name = "mps"
    unified = True

    def __init__(self, index: int | None = None) -> None:
        super().__init__()
        if not torch.backends.mps.is_available():
            raise UnsupportedError(
                f"torch {torch.__version__} finds no Apple GPU",
                "Use --device cpu. Or, on a Mac with Apple silicon, take an arm64 Python and run: "
                "pip install --force-reinstall torch",
            )
        require_index(self.name, index or 0, 1)
        system = f"macOS {platform.mac_ver()[0]}"  # which brings Metal's compiler
        self.description = f"{torch.backends.mps.get_name()}, {system}, torch {torch.__version__}"
        self.limits = limits_of(max(8, torch.backends.mps.get_core_count()))
        self._unread = self.to_device(torch.tensor(0))  # Metal wants every buffer bound
        self._canary = _Canary(self.to_device)
        self._libraries: dict[Program, Any] = {}
        self._kernels: dict[tuple[Program, str], Any] = {}

    def to_device(self, x: Tensor) -> Tensor:
        return x.to("mps")

    def free_memory(self) -> int:
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()

    def synchronize(self) -> None:
        torch.mps.synchronize()
        self._after_waiting()

    def start_download(self, x: Tensor) -> Tensor:
        on_host = x.cpu()
        self._after_waiting()
        return on_host

    def _after_waiting(self) -> None:
        self._canary.require_all_done()
        # MPS keeps a graph for each shape that it has met, without any bound (pytorch#181485).
        cached = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
        if cached > torch.mps.recommended_max_memory() // _SHARE_FOR_CACHES:
            torch.mps.empty_cache()

    def padded_length(self, length: int) -> int:
        """One of four lengths between two powers of two, so that MPS meets few shapes."""
        step = 1 << max(0, length.bit_length() - 3)
        return -(-length // step) * step

    def scatter_rows(self, out: Tensor, indices: Tensor, rows: Tensor) -> None:
        out[indices] = rows  # `index_copy_` was 160 times slower than on a CPU, until pytorch#185750

    def launch(self, program: Program, kernel: str, grid: Grid, *arguments: Argument) -> None:
        function = self._kernels.get((program, kernel))
        if function is None:
            if program not in self._libraries:  # a kernel does not keep its library alive
                self._libraries[program] = torch.mps.compile_shader(program.source("metal"))
            function = self._kernels[program, kernel] = getattr(self._libraries[program], kernel)
        function(
            *(self._unread if argument is None else argument for argument in arguments),
            threads=(grid[0] * program.threads, grid[1], grid[2]),
            group_size=(program.threads, 1, 1),
            # Integers go as 64 bits unless cast. One cast for all would take the floats too.
            arg_casts={index: "int32" for index, value in enumerate(arguments) if isinstance(value, int)},
        )
        self._canary.note_launch()
