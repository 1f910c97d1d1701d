"""Stand-ins for CuPy and torch.mps, with their calling conventions and their limits."""

import ctypes
import mmap
import sys
import threading
from types import SimpleNamespace

import numpy as np
import torch

from emulator import compiling, graphs, tensors
from ggufsmith.kernels import autograd
from ggufsmith.kernels.devices import Device, XpuDevice
from ggufsmith.kernels.gpu import cuda
from ggufsmith.kernels.gpu.cuda import CudaDevice
from ggufsmith.kernels.gpu.device import KernelDevice
from ggufsmith.kernels.gpu.metal import MetalDevice
from ggufsmith.kernels.suite import selections

# The most shared memory that a block can have, by compute capability.
SHARED = {70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
MEMORY = 1 << 30
_ONE_AT_A_TIME = threading.Lock()
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # which the mmap module has from Python 3.13


class KernelFault(Exception):
    pass


class _Argument(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_longlong) for name in ("kind", "integer", "bytes")),
        ("real", ctypes.c_double),
    )


def _kind(x):
    return ord({torch.float32: "F", torch.int64: "L"}.get(x.dtype, "B"))


def _buffer(x):
    assert isinstance(x, tensors.OnDevice), "an argument is on the host"
    assert x.is_contiguous(), "an argument is not contiguous"
    return _Argument(_kind(x), x.data_ptr(), x.nbytes)


def _scalar(value):
    if isinstance(value, np.float32):
        return _Argument(ord("r"), real=value)
    return _Argument(ord("i" if isinstance(value, np.int32) else "l"), int(value))


def _run(library, name, grid, threads, shared, arguments, first=(0, 0, 0)):
    assert min(grid) > 0
    entry, packed = library[f"run_{name}"], (_Argument * len(arguments))(*arguments)
    with _ONE_AT_A_TIME:
        fault = compiling.runtime().launch(
            entry,
            (ctypes.c_uint * 3)(*first),
            (ctypes.c_uint * 3)(*grid),
            threads,
            shared,
            packed,
            len(packed),
        )
        if fault:
            raise KernelFault(f"{name}: {fault.decode()}")


def emulate_cuda(monkeypatch, capability=90):
    """Makes this machine seem to have such a GPU."""
    monkeypatch.setattr(selections, "races", list)  # at their sizes, they would take days
    given = threading.local()  # the buffers behind the addresses of a launch
    launch = CudaDevice.launch

    def launch_with_buffers(self, program, kernel, grid, *arguments):
        given.buffers = [x if isinstance(x, torch.Tensor) else None for x in arguments]
        launch(self, program, kernel, grid, *arguments)

    def argument(value, buffer):
        if not isinstance(value, np.uint64):
            return _scalar(value)
        assert value == (0 if buffer is None else buffer.data_ptr())
        return _Argument(ord("B")) if buffer is None else _buffer(buffer)

    class RawKernel:
        max_dynamic_shared_size_bytes = 48 << 10

        def __init__(self, code, name, options):
            assert options == cuda.OPTIONS
            graphs.forbid("loading a module")
            self.library, self.name = compiling.library(code, capability), name
            self.index = graphs.current.device

        def __call__(self, grid, block, args, *, shared_mem):
            assert shared_mem <= self.max_dynamic_shared_size_bytes <= SHARED[capability]
            assert max(grid[1:]) < 1 << 16
            assert self.index == graphs.current.device, "the kernel was loaded on another GPU"
            kind = (tensors.OnDevice, tensors.OnSecondDevice)[self.index]
            assert all(x is None or type(x) is kind for x in given.buffers), (
                "an argument is on another device"
            )
            assert given.stream == graphs.current_stream(self.index).cuda_stream, "it is not torch's stream"
            arguments = list(map(argument, args, given.buffers))

            def run(_buffers):
                _run(self.library, self.name, grid, block[0], shared_mem, arguments)

            if graphs.current.capture:
                graphs.current.capture.add(run, given.buffers)
            else:
                run(given.buffers)

    class Gpu:
        def __init__(self, index):
            self.attributes = {"MaxSharedMemoryPerBlockOptin": SHARED[capability]}

    class ExternalStream:
        """It belongs to the GPU that is current when it is made."""

        def __init__(self, stream):
            self.address = stream.cuda_stream
            self.index = graphs.current.device

        def __enter__(self):
            assert self.index == graphs.current.device, "the stream is another GPU's"
            given.stream = self.address

        def __exit__(self, *_):
            given.stream = 0

    namespace = SimpleNamespace(Device=Gpu, Stream=SimpleNamespace(from_external=ExternalStream))
    monkeypatch.setitem(
        sys.modules, "cupy", SimpleNamespace(__version__="14", RawKernel=RawKernel, cuda=namespace)
    )
    properties = SimpleNamespace(
        name="Emulator", major=capability // 10, minor=capability % 10, multi_processor_count=8
    )
    answers = {
        "is_available": True,
        "current_device": 0,
        "device_count": 2,
        "get_device_properties": properties,
    }
    answers |= {
        "mem_get_info": (MEMORY, MEMORY),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    stand_ins = {
        "device": graphs.on_device,
        "stream": graphs.on_stream,
        "Stream": graphs.Stream,
        "current_stream": graphs.current_stream,
        "CUDAGraph": graphs.Graph,
        "empty_cache": lambda: graphs.forbid("freeing memory"),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(
        torch._C,
        "_cuda_getCurrentRawStream",
        lambda index: graphs.current_stream(index).cuda_stream,
        raising=False,
    )
    monkeypatch.setattr(cuda, "_cupy_streams", {})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(CudaDevice, "launch", launch_with_buffers)
    downloads = tensors.Downloads()
    monkeypatch.setattr(torch.cuda, "synchronize", downloads.complete)
    monkeypatch.setattr(CudaDevice, "start_download", lambda self, x: downloads.start(self._index, x))
    monkeypatch.setattr(CudaDevice, "_copy_here", lambda self, x: tensors.to_device(x, self._index))
    monkeypatch.setattr(CudaDevice, "pin", Device.pin)
    monkeypatch.setattr(CudaDevice, "upload_rows", Device.upload_rows)


def emulate_metal(monkeypatch):
    """Makes this machine seem to be a Mac."""
    monkeypatch.setattr(selections, "races", list)

    def argument(value, cast):
        if isinstance(value, torch.Tensor):
            return _buffer(value) if value.ndim else _Argument(ord("B"))  # the stand-in for None
        return _scalar(
            np.int32(value) if cast == "int32" else np.float32(value) if type(value) is float else value
        )

    class Library:
        def __init__(self, source):
            self.library = compiling.library(source)

        def __getattr__(self, name):
            def function(*args, threads, group_size, arg_casts):
                assert len(args) <= 31
                grid, partial = zip(*map(divmod, threads, group_size), strict=True)
                assert not any(partial)
                arguments = [argument(value, arg_casts.get(index)) for index, value in enumerate(args)]
                _run(self.library, name, grid, group_size[0], 32768, arguments)

            return function

    monkeypatch.setattr(torch.mps, "compile_shader", Library)
    for module, answers in (
        (torch.cuda, {"is_available": False}),
        (torch.backends.mps, {"is_available": True, "get_name": "Emulator", "get_core_count": 8}),
        (torch.mps, {"recommended_max_memory": MEMORY, "current_allocated_memory": 0, "synchronize": None}),
        (torch.mps, {"driver_allocated_memory": 0, "empty_cache": None}),
    ):
        for name, answer in answers.items():
            monkeypatch.setattr(module, name, lambda answer=answer: answer)
    monkeypatch.setattr(MetalDevice, "to_device", lambda self, x: tensors.to_device(x))


def emulate(monkeypatch, backend):
    """The device for "metal", "cuda" or, with a compute capability, "cuda75"."""
    tensors.keep_in_backward(monkeypatch, autograd.Matmul)
    tensors.keep_in_backward(monkeypatch, autograd.Mix)
    if backend == "metal":
        emulate_metal(monkeypatch)
        return MetalDevice()
    emulate_cuda(monkeypatch, int(backend.removeprefix("cuda") or 90))
    return CudaDevice()


class LastBlockDevice(KernelDevice):
    """An H100 for launches of any size. It runs only the last block of each, where indices are largest.

    A tensor on torch's meta device stands for zeros, and takes only the pages that the block touches. Other
    tensors are on the host. A signed integer that overflows is a fault.
    """

    name = "cuda"
    limits = cuda.limits_of(90, SHARED[90], 132)

    def __init__(self):
        super().__init__()
        self.launched = set()

    def launch(self, program, kernel, grid, *arguments):
        assert grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16, "CUDA has no such grid"
        assert grid[0] * program.threads < 1 << 32, "Metal has no such grid"
        self.launched.add(kernel)
        mappings = []

        def argument(value):
            if value is None:
                return _Argument(ord("B"))
            if not torch.is_tensor(value):
                return _scalar(cuda._scalar(value))
            assert value.is_contiguous()
            address = value.data_ptr()
            if value.is_meta:
                mappings.append(mmap.mmap(-1, value.nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE))
                address = ctypes.addressof(ctypes.c_char.from_buffer(mappings[-1]))
            return _Argument(_kind(value), address, value.nbytes)

        library = compiling.library(program.source("cuda"), 90, "-fsanitize=signed-integer-overflow")
        last = [size - 1 for size in grid]
        _run(library, kernel, grid, program.threads, program.shared, list(map(argument, arguments)), last)


def emulate_xpu(monkeypatch):
    """Makes this machine seem to have an Intel GPU, on which torch alone computes."""
    tensors.keep_in_backward(monkeypatch, autograd.Matmul)
    tensors.keep_in_backward(monkeypatch, autograd.Mix)
    answers = {
        "is_available": True,
        "current_device": 0,
        "device_count": 1,
        "get_device_name": "Emulator",
        "get_device_properties": SimpleNamespace(total_memory=MEMORY),
        "memory_allocated": 0,
        "synchronize": None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.xpu, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(XpuDevice, "to_device", lambda self, x: tensors.to_device(x))
    return XpuDevice()
