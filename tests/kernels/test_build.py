import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_an_instruction_sets_build_exports_its_table_alone():
    """Any other symbol could be the copy that the linker keeps for a processor that cannot run it."""
    objects = list(ROOT.glob("build/CMakeFiles/*.dir/**/backend.cpp.o"))
    if not objects or not shutil.which("nm"):
        pytest.skip("needs nm, and the object files that `make` leaves in build/")
    for path in objects:
        name = path.relative_to(ROOT).parts[2].removesuffix(".dir")
        listed = subprocess.check_output(["nm", "-C", "-g", "--defined-only", path], text=True)
        symbols = [
            line.split(maxsplit=2)[2] for line in listed.splitlines() if "__gxx_personality" not in line
        ]
        assert symbols == [f"gs::{name}::backend"]


def test_a_missing_compiler_gets_a_message_that_says_what_to_install(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    environment = os.environ | {"CXX": str(tmp_path / "no-compiler")}
    done = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode != 0
    assert "apt install g++" in done.stderr


def test_msvc_alone_gets_a_message_that_says_what_to_install(tmp_path):
    if not shutil.which("cmake") or not shutil.which("c++"):
        pytest.skip("needs cmake and a compiler")
    (tmp_path / "msvc.cmake").write_text(
        "set(CMAKE_CXX_COMPILER_ID_RUN TRUE)\n"
        "set(CMAKE_CXX_COMPILER_FORCED TRUE)\n"
        "set(CMAKE_CXX_COMPILER_ID MSVC)\n"
        "set(CMAKE_CXX_COMPILER_VERSION 19.40)\n"
    )
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "--toolchain", tmp_path / "msvc.cmake"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "MSVC lacks" in done.stderr
    assert "cmake.args=-TClangCL" in done.stderr
