"""NVIDIA's run-time compiler, which needs no GPU. CUDA 12's still knows compute capability 7.0."""

import ctypes
import functools
from importlib.metadata import files

from ggufsmith.kernels.gpu.cuda import OPTIONS


@functools.cache
def _library():
    paths = {file.name: file.locate() for file in files("nvidia-cuda-nvrtc-cu12")}
    ctypes.CDLL(next(path for name, path in paths.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(paths["libnvrtc.so.12"])


def compile_cuda(source, capability, *more):
    """Compiles to machine code, with the options that CuPy would use.

    Gives whether it worked, and the log.
    """
    nvrtc = _library()
    program = ctypes.c_void_p()
    size = ctypes.c_size_t()
    options = [text.encode() for text in (*OPTIONS, *more, "-ftz=true", f"-arch=sm_{capability}")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    notes = [line for line in log.value.decode().splitlines() if "Architectures prior to" not in line]
    return status == 0, "\n".join(notes)
