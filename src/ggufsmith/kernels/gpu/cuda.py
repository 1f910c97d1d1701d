"""A GPU that torch calls CUDA, which includes AMD's. torch owns its memory and stream, and CuPy launches."""

import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.kernels.devices import require_index
from ggufsmith.kernels.gpu.device import Argument, Grid, KernelDevice, Limits, Program

# A multiplication is fused only where the source says so, or the encoders would leave the CPU's bytes.
OPTIONS = ("--std=c++17", "--fmad=false")

# By GPU and address. They are kept for good, since dropping one may destroy torch's stream.
_cupy_streams: dict[tuple[int, int], Any] = {}
_NEW_STREAM = threading.Lock()
_ONE_CAPTURE = threading.Lock()  # torch allows one at a time in a process


def limits_of(capability: int, shared: int, processors: int) -> Limits:
    """`capability` is 75 for 7.5. Older GPUs use wmma, with its stricter alignment and opaque tiles."""
    return Limits(shared, processors, 8, 16) if capability >= 75 else Limits(shared, processors, 16, 1024)


def _scalar(argument: Argument) -> np.generic:
    """An argument as CuPy passes it by value. numpy refuses an integer that does not fit 32 bits."""
    if isinstance(argument, Tensor):
        return np.uint64(argument.data_ptr())
    if argument is None:
        return np.uint64(0)
    return np.float32(argument) if isinstance(argument, float) else np.int32(argument)


class CudaDevice(KernelDevice):
    name = "cuda"
    queues_downloads = True
    has_graphs = True

    def __init__(self, index: int | None = None) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            cause = "finds no GPU" if torch.version.cuda or torch.version.hip else "was built without CUDA"
            raise UnsupportedError(
                f"torch {torch.__version__} {cause}",
                "Use --device cpu. Or, with an NVIDIA driver in place, install a CUDA build of torch and "
                "CuPy: pip install --force-reinstall torch 'cupy-cuda13x[ctk]>=14' "
                "(cupy-cuda12x for CUDA 12). An AMD GPU needs the ROCm build of torch, from pytorch.org.",
            )
        self._index = torch.cuda.current_device() if index is None else index
        require_index(self.name, self._index, torch.cuda.device_count())
        properties = torch.cuda.get_device_properties(self._index)
        self.description = f"{properties.name}, torch {torch.__version__}"
        torch.set_float32_matmul_precision("highest")  # NVIDIA's containers choose TF32, which has 11 bits
        self._kernels: dict[tuple[Program, str], Any] = {}
        self.without_kernels = self._start_cupy(properties)

    def _start_cupy(self, properties: Any) -> str | None:
        """Prepares to launch our kernels, or says why they cannot run."""
        if torch.version.hip:
            return "we have none for ROCm"
        if properties.major < 7:
            return f"they need compute capability 7.0, and it has {properties.major}.{properties.minor}"
        try:
            import cupy

            shared = cupy.cuda.Device(self._index).attributes["MaxSharedMemoryPerBlockOptin"]
        except Exception as error:  # besides ImportError, whatever a mismatched driver or library raises
            cause = " ".join(str(error).split())[:200]
            major = str(torch.version.cuda).split(".")[0]
            install = f"pip install 'cupy-cuda{major}x[ctk]>=14'"
            return f"they need CuPy, which does not start ({cause}). Run: {install}"
        self._cupy = cupy
        self.description += f", CuPy {cupy.__version__}"
        capability = 10 * properties.major + properties.minor
        self.limits = limits_of(capability, shared, properties.multi_processor_count)
        return None

    def to_device(self, x: Tensor) -> Tensor:
        if not x.is_cuda:
            self.refuse_in_capture("uploads a tensor")
        return self._copy_here(x)

    def _copy_here(self, x: Tensor) -> Tensor:
        """A copy from pageable memory would wait for all queued work, so it goes through pinned memory."""
        source = x if x.is_cuda else self.pin(x)
        return source.to(torch.device("cuda", self._index), non_blocking=True)

    def pin(self, x: Tensor) -> Tensor:
        return x.contiguous().pin_memory()

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._index)  # type: ignore[no-untyped-call]

    def upload_rows(self, shape: tuple[int, int], tiles: Iterable[Tensor]) -> Tensor:
        """The tiles go from pinned memory on a stream of their own, so the GPU computes meanwhile."""
        with torch.cuda.stream(self._copy_stream):
            rows = torch.empty(shape, dtype=torch.uint8, device=torch.device("cuda", self._index))
            start = 0
            for tile in tiles:
                rows[start : start + len(tile)].copy_(tile, non_blocking=True)
                start += len(tile)
        self._copy_stream.synchronize()
        # The allocator must not hand this memory out again while kernels that read it are queued.
        rows.record_stream(torch.cuda.default_stream(self._index))
        return rows

    def start_download(self, x: Tensor) -> Tensor:
        self.refuse_in_capture("downloads a tensor")
        on_host = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
        return on_host.copy_(x, non_blocking=True)

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self._index) - torch.cuda.memory_allocated(self._index)
        return torch.cuda.mem_get_info(self._index)[0] + cached

    def synchronize(self) -> None:
        self.refuse_in_capture("waits for the GPU")
        torch.cuda.synchronize(self._index)

    def half_product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b, out_dtype=torch.float32)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        """CUDA cannot capture the default stream."""
        return torch.cuda.Stream(self._index)  # type: ignore[no-untyped-call]

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`torch.cuda.graph` would leave its stream current if the capture failed, so this does without."""
        graph = torch.cuda.CUDAGraph()
        with _ONE_CAPTURE, torch.cuda.device(self._index), torch.cuda.stream(self._capture_stream):
            torch.cuda.synchronize(self._index)
            torch.cuda.empty_cache()  # a graph needs memory of its own, and a capture can free none
            graph.capture_begin(capture_error_mode="thread_local")
            self._capturing_thread = threading.get_ident()
            try:
                result = run()
            finally:
                self._capturing_thread = None
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _cupy_stream(self) -> Any:
        """torch's current stream, as CuPy's. The GPU must be the current one."""
        key = self._index, torch._C._cuda_getCurrentRawStream(self._index)
        if key not in _cupy_streams:
            with _NEW_STREAM:
                if key not in _cupy_streams:
                    _cupy_streams[key] = self._cupy.cuda.Stream.from_external(
                        torch.cuda.current_stream(self._index)
                    )
        return _cupy_streams[key]

    def _compile(self, program: Program, kernel: str) -> Any:
        self.refuse_in_capture("compiles a kernel")
        function = self._cupy.RawKernel(program.source("cuda"), kernel, options=OPTIONS)
        function.max_dynamic_shared_size_bytes = program.shared
        self._kernels[program, kernel] = function
        # At a first launch the driver may need gigabytes for stacks, which torch's cache would hold.
        torch.cuda.empty_cache()
        return function

    def launch(self, program: Program, kernel: str, grid: Grid, *arguments: Argument) -> None:
        """Each thread has its own current GPU, which torch and CuPy share, and its own current streams."""
        with torch.cuda.device(self._index), self._cupy_stream():
            function = self._kernels.get((program, kernel)) or self._compile(program, kernel)
            function(grid, (program.threads, 1, 1), tuple(map(_scalar, arguments)), shared_mem=program.shared)
