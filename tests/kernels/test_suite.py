"""The op suite on every backend: each instruction set, each emulated GPU, and any real one."""

import pytest
import torch
from emulator.drivers import emulate
from support import op_cases

from ggufsmith.formats import blocks as t
from ggufsmith.kernels import backends
from ggufsmith.kernels.codec import instruction_sets
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.native import CpuOps
from ggufsmith.kernels.suite import selections

BRIEF = selections.brief()
COVERING = BRIEF + op_cases.thorough()
EVERY_CASE = COVERING + op_cases.matrix()


def on_old_cards(case):
    """They differ in their tiles, their copies and their conversions."""
    return case.op in ("matmul", "attention") and case.type in (t.F16, t.Q4_K)


def cases(backend, covering=COVERING):
    device = {"metal": "mps", "cuda75": "cuda", "cuda70": "cuda"}.get(backend, backend)
    return [
        pytest.param(
            backend, case, id=f"{backend}-{case}", marks=() if case in covering else pytest.mark.full
        )
        for case in EVERY_CASE
        if selections.applies(case, device) and (backend[-1].isalpha() or on_old_cards(case))
    ]


def assert_close(case, ops):
    result = case.result(ops)
    assert case.error(result) <= case.allowed(ops)
    return result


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
    assert_close(case, GpuOps(backends.narrowed(emulate(monkeypatch, backend)), case.rounding))


@pytest.mark.hardware
@pytest.mark.skipif(not backends.visible_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("narrow", [False, True])
def test_hardware(narrow):
    gpu = backends.GPUS[backends.visible_gpu()]()
    checks = backends.run_checks(backends.narrowed(gpu) if narrow else gpu, 1, EVERY_CASE)
    assert [check for check in checks if not check.ok] == []
