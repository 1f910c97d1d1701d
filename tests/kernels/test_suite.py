"""The op suite on every backend: each instruction set, each emulated GPU, and any real one."""

import os
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from string import digits

import pytest
import torch
from emulator.drivers import emulate, emulate_xpu
from support.hardware import Isolated, check_on_hardware
from support.op_cases import BRIEF, COVERING, EVERY_CASE, assert_close

from ggufsmith.formats import blocks as t
from ggufsmith.kernels import backends
from ggufsmith.kernels.codec import instruction_sets
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.ops import Ops
from ggufsmith.kernels.self_check import with_two_processors
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.weights import matmul


def on_old_gpus(case):
    """They differ in their tiles, their copies and their conversions."""
    return case.op in ("matmul", "attention") and case.type in (t.F16, t.Q4_K)


def cases(backend, covering=COVERING):
    device = {"metal": "mps"}.get(backend, backend.rstrip(digits))
    return [
        pytest.param(
            backend, case, id=f"{backend}-{case}", marks=() if case in covering else pytest.mark.full
        )
        for case in EVERY_CASE
        if selections.applies(case, device) and (backend[-1].isalpha() or on_old_gpus(case))
    ]


@pytest.mark.parametrize(("backend", "case"), cases("cpu"))
def test_every_instruction_set_and_thread_count_gives_the_same_right_bits(monkeypatch, backend, case):
    expected = assert_close(case, CpuOps(1, case.rounding))
    for threads, isa in enumerate(instruction_sets(), 2):
        monkeypatch.setenv("GGUFSMITH_ISA", isa)
        assert torch.equal(case.result(CpuOps(threads, case.rounding)), expected)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *cases("cuda"),
        *cases("metal"),
        *cases("cuda75", BRIEF),
        *cases("cuda70", BRIEF),
    ],
)
def test_emulated(monkeypatch, backend, case):
    assert_close(case, GpuOps(with_two_processors(emulate(monkeypatch, backend)), case.rounding))


@pytest.mark.parametrize(("backend", "case"), cases("torch", BRIEF))
def test_torch_alone_in_each_precision(monkeypatch, backend, case):
    """FP16 runs on a stand-in for a GPU, which refuses host tensors and float64."""
    result = assert_close(case, Ops(round_activations=case.rounding))
    if case.op == "matmul" and result.numel() <= 3:
        return  # so few sums may all cancel, and then no bound holds for half precision's relative error
    assert_close(case, Ops(round_activations=case.rounding, half=torch.bfloat16))
    assert_close(case, Ops(emulate_xpu(monkeypatch), round_activations=case.rounding, half=torch.float16))


@pytest.mark.emulated
def test_a_consumer_gpu_gets_tiles_that_fit_its_shared_memory(monkeypatch):
    case = matmul(t.Q4_K, 260, 131, 256, rounding=True)
    assert_close(case, GpuOps(with_two_processors(emulate(monkeypatch, "cuda89")), case.rounding))


@pytest.mark.emulated
def test_a_cuda_device_turns_tf32_off(monkeypatch):
    torch.set_float32_matmul_precision("high")
    emulate(monkeypatch, "cuda")
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.fixture(scope="module")
def isolated():
    with closing(Isolated()) as run:
        yield run


def test_a_failure_spoils_no_later_case(isolated):
    first = isolated(os.getpid)
    assert isolated(os.getpid) == first != os.getpid()
    with pytest.raises(BrokenProcessPool):
        isolated(os._exit, 1)
    assert isolated(os.getpid) != first


def test_the_isolated_process_runs_a_case(isolated):
    assert isolated(check_on_hardware, None, 0, False) is None


REAL = backends.visible_gpu()


@pytest.mark.hardware
@pytest.mark.parametrize(
    ("index", "narrow"),
    [
        pytest.param(index, narrow, id=f"{case}{'-narrow' * narrow}")
        for index, case in enumerate(EVERY_CASE)
        for narrow in (False, True)
        if REAL and selections.applies(case, REAL)
    ]
    or [pytest.param(0, False, marks=pytest.mark.skip("needs a GPU"))],
)
def test_hardware(isolated, index, narrow):
    isolated(check_on_hardware, REAL, index, narrow)
