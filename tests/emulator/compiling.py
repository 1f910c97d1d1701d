"""Builds GPU source as a library for this processor. Builds are kept in build/, by their content."""

import ctypes
import functools
import hashlib
import os
import re
import secrets
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build/emulator"
COMMON = [
    os.environ.get("CXX", "c++"),
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-math-errno",
]
KERNEL = [
    *("-O1", "-w", "-pipe", "-nostdlib", "-fno-exceptions", "-fno-strict-aliasing", "-fno-stack-protector"),
    *("-fvisibility=hidden", "-fsanitize=thread,alignment,bounds", f"-I{HERE / 'include'}"),
]


def _build(prefix, key, arguments, source=None):
    path = BUILD / f"{prefix}-{hashlib.sha256(repr((key, arguments, source)).encode()).hexdigest()[:20]}.so"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{secrets.token_hex(4)}")
        command = [*COMMON, *arguments, "-o", partial]
        done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr[:6000]
        partial.replace(path)
    return ctypes.CDLL(str(path))


@functools.cache
def runtime():
    files = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h"), *HERE.glob("include/*")])
    sources = [str(file) for file in files if file.suffix == ".cpp"]
    library = _build("runtime", [file.read_bytes() for file in files], ["-O2", "-Wl,-Bsymbolic", *sources])
    library.launch.restype = ctypes.c_char_p
    return library


def _call_for(statement):
    """One PTX instruction as a call of the function in include/cuda.h that has its name."""
    template, *sections = re.split(r'(?<=["\s):]):(?=\s)', statement[1])
    name, _, operands = "".join(re.findall(r'"([^"]*)"', template)).rstrip(";").partition(" ")
    values = re.findall(r'"[=+]?\w"(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))', " ".join(sections))
    if operands.startswith("{"):  # a vector that is written
        written, _, rest = operands.partition("}")
        operands = written.replace("%", "&%") + "}" + rest
    operands = re.sub(r"%(\d+)", lambda number: values[int(number[1])], re.sub(r"[][]", "", operands))
    return f"ptx::{name.replace('.', '_')}({operands});"


@functools.cache
def library(source, architecture=None, *options):
    """CUDA source for an architecture such as 90, or else Metal source. `options` are the compiler's."""
    if architecture:
        source = re.sub(r"(?s)\basm(?: volatile)?\((\".*?)\);", _call_for, source)
        source = source.replace("*(Type*)arena", "*(Type*)emulator::shared_memory()")
        source = f'#define __CUDA_ARCH__ {architecture}0\n#include "cuda.h"\n{source}'
    else:
        source = source.replace("threadgroup Type name", "Type& name = *(Type*)emulator::shared_memory()")
    source += "".join(f"EXPORT({name})\n" for name in re.findall(r"(?m)^KERNEL\((\w+)", source))
    return _build(
        "kernel", None, [*KERNEL, *options, "-x", "c++", "-", "-x", "none", runtime()._name], source
    )
