"""The builds that an x86 machine without AVX-512 cannot run, under emulation, against its AVX2 build.

On Debian the tools are: g++-aarch64-linux-gnu qemu-user libsimde-dev clang.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from ggufsmith.calibrate.coarse import COARSE
from ggufsmith.formats.blocks import TYPES
from ggufsmith.kernels.codebooks import codebook, search_program
from ggufsmith.kernels.codec import instruction_sets

pytestmark = pytest.mark.full

CPU = Path(__file__).parents[2] / "src/ggufsmith/kernels/cpu"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
ARM = "aarch64-linux-gnu-g++"

# SIMDe stands in for the intrinsics. It lacks one, misdeclares one, and its multiply-add rounds twice.
SIMDE = """
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps fused
inline simde__m512 fused(simde__m512 a, simde__m512 b, simde__m512 c) {
    for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}
#define _mm512_cvtph_ps widened
inline simde__m512 widened(__m256i halves) {
    simde__m512 x;
    for (int i = 0; i < 16; i++) x[i] = _cvtsh_ss(((__v16hu)halves)[i]);
    return x;
}
"""


def digests(folder, compiler, isa, *flags, runner=()):
    if missing := [tool for tool in (compiler, *runner) if not shutil.which(tool)]:
        pytest.skip(f"needs {missing[0]}")
    options = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread", f"-I{CPU}"]
    sources = [
        Path(__file__).with_name("digest.cpp"),
        CPU / "pool.cpp",
        CPU / "processor.cpp",
        CPU / "backend.cpp",
    ]
    subprocess.run(
        [
            compiler,
            *options,
            f"-DGS_ISA={isa}",
            f"-DGS_{isa.upper()}",
            *flags,
            *sources,
            "-o",
            folder / "run",
        ],
        check=True,
    )
    tables = [
        [type.id, codebook(type).size, *codebook(type).flat, search_program(type).size, *search_program(type)]
        for type in (*TYPES.values(), COARSE)
    ]
    numbers = " ".join(str(number) for table in tables for number in table)
    return subprocess.check_output([*runner, folder / "run"], input=numbers, text=True).splitlines()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    if "avx2" not in instruction_sets():
        pytest.skip("needs an x86 processor with AVX2")
    lines = digests(tmp_path_factory.mktemp("avx2"), "g++", "avx2", *AVX2)
    assert len(lines) > 4 * len(TYPES)
    return lines


@pytest.mark.parametrize(("isa", "flags"), [("baseline", []), ("neon", ["-march=armv8.2-a+dotprod"])])
def test_arm_under_qemu(expected, tmp_path, isa, flags):
    assert digests(tmp_path, ARM, isa, "-O3", "-static", *flags, runner=["qemu-aarch64"]) == expected


def test_avx512_through_simde(expected, tmp_path):
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("needs SIMDe's headers")
    (tmp_path / "simde.h").write_text(SIMDE)
    assert (
        digests(tmp_path, "g++", "avx512", "-O1", "-Wno-psabi", *AVX2, "-include", tmp_path / "simde.h")
        == expected
    )


def test_clang(expected, tmp_path):
    assert digests(tmp_path, "clang++", "avx2", *AVX2) == expected


def test_the_core_links_for_apple_silicon(tmp_path):
    """Zig brings macOS's headers. Nothing here can run the result."""
    pytest.importorskip("ziglang", reason="needs `pip install ziglang`")
    nanobind = Path(pytest.importorskip("nanobind").include_dir()).parent
    compiler = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", "-std=c++17", "-O1", "-w"]
    for isa, processor in (("baseline", "generic"), ("neon", "apple_m1")):
        options = [f"-mcpu={processor}", f"-DGS_ISA={isa}", f"-DGS_{isa.upper()}", "-ffp-contract=off"]
        subprocess.run(
            [*compiler, *options, "-c", CPU / "backend.cpp", "-o", tmp_path / f"{isa}.o"], check=True
        )

    # Debian's pyconfig.h only includes the one for the processor.
    python = Path(sysconfig.get_path("include"))
    shutil.copytree(python, tmp_path / "python")
    shutil.copy(sysconfig.get_config_h_filename(), tmp_path / "python")
    for config in python.parent.glob(f"*-linux-gnu/{python.name}/pyconfig.h"):
        shutil.copy(config, tmp_path / "python")
    includes = [f"-I{tmp_path / 'python'}", f"-I{nanobind / 'include'}"]
    sources = [CPU / name for name in ("bindings.cpp", "pool.cpp", "processor.cpp")]
    linking = ["-shared", "-undefined", "dynamic_lookup", *tmp_path.glob("*.o"), "-o", tmp_path / "core.so"]
    subprocess.run([*compiler, *includes, *sources, *linking], check=True)
    core = (tmp_path / "core.so").read_bytes()
    assert core.startswith(bytes.fromhex("cffaedfe0c000001"))  # Mach-O, for arm64
    assert b"_PyInit__core" in core


@pytest.mark.parametrize(("isa", "flags"), [("baseline", []), ("avx512", AVX512)])
def test_clang_cl_compiles_the_kernels_without_its_runtime(tmp_path, isa, flags):
    """Microsoft's headers and libraries are not here, so that is as far as this build can be tested."""
    if not shutil.which("clang") or not shutil.which("nm"):
        pytest.skip("needs clang and nm")
    options = [f"/clang:{x}" for x in ("-O1", "-ffreestanding", "-ffp-contract=off", *flags)]
    command = ["clang", "--driver-mode=cl", "/std:c++17", f"/DGS_ISA={isa}", f"/DGS_{isa.upper()}", *options]
    subprocess.run([*command, "/c", f"/Fo{tmp_path / 'core.obj'}", "--", CPU / "backend.cpp"], check=True)
    needed = subprocess.check_output(["nm", "--undefined-only", tmp_path / "core.obj"], text=True)
    assert "run_tasks" in needed
    assert not re.search(r"__cpu_|hf2|sf2|ti3", needed)  # such names are compiler-rt's
