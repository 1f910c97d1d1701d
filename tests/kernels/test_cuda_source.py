"""NVRTC turns every CUDA variant into machine code, without a warning."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from emulator.drivers import SHARED
from support.gpu_programs import every_program, label
from support.nvrtc import compile_cuda

from ggufsmith.base.machine import thread_count
from ggufsmith.formats.blocks import TYPES
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.cuda import limits_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC comes for Linux")
CAPABILITIES = [70, 75, 80, 90]


@pytest.mark.parametrize(
    "capability",
    [pytest.param(x, marks=[pytest.mark.full] * (x != 70), id=f"sm_{x}") for x in CAPABILITIES],
)
@pytest.mark.parametrize("part", ["covering", pytest.param("rest", marks=pytest.mark.full)])
def test_nvrtc_compiles_every_variant(capability, part):
    """The covering part gives each variant to one architecture, in turn, but only one type's encoders."""

    def covering(index, program):
        slow = program.body in ("encode", "feedback") and dict(program.constants)["TYPE"] != "IQ4_XS"
        return CAPABILITIES[index % len(CAPABILITIES)] == capability and not slow

    largest = every_program(limits_of(capability, SHARED[90], 1), encoders=True)
    chosen = [
        program
        for index, program in enumerate(largest)
        if program.shared <= SHARED[capability] and covering(index, program) == (part == "covering")
    ]
    with ThreadPoolExecutor(thread_count(None)) as pool:
        results = pool.map(lambda program: compile_cuda(program.source("cuda"), capability), chosen)
    faults = {
        label(p): log for p, (ok, log) in zip(chosen, results, strict=True) if not ok or "warning" in log
    }
    assert len(chosen) > 50
    assert faults == {}


def test_nvrtc_refuses_an_instruction_that_the_card_lacks():
    source = programs.stage(0).source("cuda").replace("__CUDA_ARCH__ >= 800", "1")
    assert compile_cuda(source, 80)[0]
    assert not compile_cuda(source, 75)[0]


@pytest.mark.parametrize(
    "type",
    [
        pytest.param(type, id=name, marks=[pytest.mark.full] * (name not in ("Q4_K", "IQ2_S")))
        for name, type in TYPES.items()
        if type.quantized
    ],
)
@pytest.mark.parametrize("program", [programs.encode, programs.feedback])
def test_an_encoder_keeps_no_block_on_its_stack(program, type):
    """The driver sets a stack aside for every thread that a GPU can hold."""
    log = compile_cuda(program(type).source("cuda"), 89, "--ptxas-options=-v")[1]
    assert sum(map(int, stacks := re.findall(r"(\d+) bytes stack frame", log))) <= 512
    assert stacks
