"""Builds the core with the address and undefined-behaviour sanitizers, and runs its tests on that build.

    python tests/fuzz/sanitize.py [pytest's arguments]

It needs Linux and GCC. The installed core is left as it is.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/sanitized"
TESTS = [
    *(f"tests/kernels/test_{name}.py" for name in ("algebra", "codec", "ops")),
    "tests/kernels/test_suite.py::test_every_instruction_set_and_thread_count_gives_the_same_right_bits",
    "tests/fuzz/test_runtime.py",
    "--deselect=tests/kernels/test_ops.py::test_a_signal_stops",  # it times the optimized build
]


def output(*command):
    return subprocess.check_output(command, text=True).strip()


def build():
    """Returns the environment in which Python can load the result."""
    compiler = os.environ.get("CXX", "g++")
    tools = os.environ | {"CXX": compiler, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    nanobind = output(sys.executable, "-m", "nanobind", "--cmake_dir")
    options = [
        "-DGGUFSMITH_SANITIZE=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind}",
    ]
    subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *options], env=tools, check=True)
    subprocess.run(["cmake", "--build", BUILD], env=tools, check=True)
    # The second lets the first intercept C++ exceptions, in an interpreter that is not linked to it.
    preloaded = (output(compiler, f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    return os.environ | {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python frees little at its exit
        "UBSAN_OPTIONS": os.environ.get("UBSAN_OPTIONS", "halt_on_error=1:print_stacktrace=1"),
    }


def run_tests(arguments):
    import pytest

    spec = importlib.util.spec_from_file_location("ggufsmith.kernels._core", next(BUILD.glob("_core*.so")))
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    os.chdir(ROOT)
    return pytest.main(["--capture=sys", *(arguments or TESTS)])  # the sanitizers write to descriptor 2


if __name__ == "__main__":
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        os.execve(sys.executable, [sys.executable, *sys.argv], build())
    sys.exit(run_tests(sys.argv[1:]))
