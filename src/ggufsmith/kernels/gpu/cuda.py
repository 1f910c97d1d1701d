"""A CUDA device. torch owns its memory and stream, and CuPy compiles and launches."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.kernels.gpu.device import Argument, Grid, Limits, Program

# A multiplication is fused only where the source says so, or the encoders would leave the CPU's bytes.
OPTIONS = ("--std=c++17", "--fmad=false")


def limits_of(capability: int, shared: int, processors: int) -> Limits:
    """`capability` is 75 for 7.5. Older cards use wmma, with its stricter alignment and opaque tiles."""
    return Limits(shared, processors, 8, 16) if capability >= 75 else Limits(shared, processors, 16, 1024)


def _import_cupy() -> Any:
    try:
        import cupy
    except Exception as error:  # besides ImportError, whatever a mismatched driver or library raises
        major = str(torch.version.cuda).split(".")[0]
        raise UnsupportedError(
            f"CUDA needs CuPy, which cannot be imported ({' '.join(str(error).split())[:200]})",
            f"Run: pip install 'cupy-cuda{major}x[ctk]>=14'",
        ) from error
    return cupy


def _scalar(argument: Argument) -> np.generic:
    if isinstance(argument, Tensor):
        return np.uint64(argument.data_ptr())
    if argument is None:
        return np.uint64(0)
    return np.float32(argument) if isinstance(argument, float) else np.int32(argument)


class CudaDevice:
    name = "cuda"

    def __init__(self) -> None:
        if torch.version.hip:  # ROCm's torch calls its GPUs cuda too
            raise UnsupportedError(
                f"torch {torch.__version__} is built for ROCm, and our kernels are not", "Use --device cpu."
            )
        if not torch.cuda.is_available():
            cause = "finds no NVIDIA GPU" if torch.version.cuda else "was built without CUDA"
            raise UnsupportedError(
                f"torch {torch.__version__} {cause}",
                "Use --device cpu. Or, with an NVIDIA driver in place, install a CUDA build of torch and "
                "CuPy: pip install --force-reinstall torch 'cupy-cuda13x[ctk]>=14' "
                "(cupy-cuda12x for CUDA 12).",
            )
        self._cupy, self._index = _import_cupy(), torch.cuda.current_device()
        card = torch.cuda.get_device_properties(self._index)
        if card.major < 7:
            raise UnsupportedError(
                f"{card.name} has compute capability {card.major}.{card.minor}, below 7.0",
                "Use --device cpu.",
            )
        self.description = f"{card.name}, torch {torch.__version__}, CuPy {self._cupy.__version__}"
        shared = self._cupy.cuda.Device(self._index).attributes["MaxSharedMemoryPerBlockOptin"]
        self.limits = limits_of(10 * card.major + card.minor, shared, card.multi_processor_count)
        torch.set_float32_matmul_precision("highest")  # NVIDIA's containers choose TF32, which has 11 bits
        self._kernels: dict[tuple[Program, str], Any] = {}

    def place(self, x: Tensor) -> Tensor:
        return x.to(torch.device("cuda", self._index))

    def free_memory(self) -> int:
        kept = torch.cuda.memory_reserved(self._index) - torch.cuda.memory_allocated(self._index)
        return torch.cuda.mem_get_info(self._index)[0] + kept

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def _on_torchs_stream(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        stack.enter_context(self._cupy.cuda.Device(self._index))
        stack.enter_context(self._cupy.cuda.Stream.from_external(torch.cuda.current_stream(self._index)))
        return stack

    def launch(self, program: Program, kernel: str, grid: Grid, *arguments: Argument) -> None:
        with self._on_torchs_stream():
            if (function := self._kernels.get((program, kernel))) is None:
                function = self._cupy.RawKernel(program.source("cuda"), kernel, options=OPTIONS)
                function.max_dynamic_shared_size_bytes = program.shared
                self._kernels[program, kernel] = function
                # At a first launch the driver may need gigabytes for stacks, which torch's cache would hold.
                torch.cuda.empty_cache()
            function(grid, (program.threads, 1, 1), tuple(map(_scalar, arguments)), shared_mem=program.shared)
