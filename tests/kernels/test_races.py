"""The vendor's BLAS and SDPA in place of our kernels, and the races that choose between them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from click.testing import CliRunner
from emulator.drivers import emulate
from support.op_cases import assert_close

from ggufsmith.base.memory import MemoryBudget
from ggufsmith.cli.commands import commands
from ggufsmith.formats import blocks as t
from ggufsmith.kernels import backends, races
from ggufsmith.kernels.checks import Crossovers, Race
from ggufsmith.kernels.gpu.cuda import CudaDevice
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.attention import attention
from ggufsmith.kernels.suite.case import CaseInputs
from ggufsmith.kernels.suite.weights import dequant, matmul

pytestmark = pytest.mark.emulated

CROSSOVERS = Crossovers(blas=20, sdpa=128)


def recording(monkeypatch, gpu):
    """The list to which each launch adds its kernel's name."""
    kernels = []
    launch = type(gpu).launch

    def record(self, program, kernel, *rest):
        kernels.append(kernel)
        launch(self, program, kernel, *rest)

    monkeypatch.setattr(type(gpu), "launch", record)
    return kernels


@pytest.mark.parametrize(
    "case",
    [
        matmul(t.Q4_K, 23, 45, 768, rounding=True),
        matmul(t.Q4_K, 23, 45, 768, rounding=False),
        matmul(t.Q8_0, 20, 5, 96, rounding=True),
        *(matmul(t.Q4_K, 20, 5, 256, rounding=False, spread=spread) for spread in (1e-12, 1e12)),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["cuda", "metal"])
def test_the_blas_gives_the_right_product(monkeypatch, backend, case):
    gpu = emulate(monkeypatch, backend)
    kernels = recording(monkeypatch, gpu)
    assert_close(case, GpuOps(gpu, case.rounding, crossovers=CROSSOVERS))
    assert kernels == ["stage_halves", "dequantize_halves", "scale_rows_by"]


def test_a_large_matrix_is_dequantized_in_tiles(monkeypatch):
    gpu = emulate(monkeypatch, "cuda")
    kernels = recording(monkeypatch, gpu)
    monkeypatch.setattr(MemoryBudget, "dequantized_weights", 20 * 768)
    assert_close(matmul(t.Q4_K, 23, 45, 768, rounding=True), GpuOps(gpu, True, crossovers=CROSSOVERS))
    assert kernels.count("dequantize_halves") == 3


@pytest.mark.parametrize(
    ("case", "ours"),
    [
        (matmul(t.Q4_K, 19, 45, 256, rounding=True), True),
        (matmul(t.Q4_K, 30, 70, 256, rounding=True, counts=(37, 0, 1, 12)), True),
        (attention(t.F16, 128, 0, (4, 2), (64, 64)), False),
        (attention(t.F16, 128, 0, (4, 2), (64, 64), "bidirectional"), False),
        (attention(t.F16, 128, 3, (1, 1), (64, 64)), True),
        (attention(t.F16, 130, 0, (1, 1), (64, 64)), True),
        (attention(t.F16, 128, 0, (1, 1), (64, 64), "window"), True),
        (attention(t.F16, 128, 0, (1, 1), (64, 64), "sinks"), True),
    ],
    ids=str,
)
def test_our_kernels_keep_what_a_library_would_do_badly(monkeypatch, case, ours):
    gpu = emulate(monkeypatch, "cuda")
    kernels = recording(monkeypatch, gpu)
    assert_close(case, GpuOps(gpu, case.rounding, crossovers=CROSSOVERS))
    assert (case.op in kernels) == ours


def test_the_blas_does_not_wait_for_the_device(monkeypatch):
    """A capture fails at any wait."""
    gpu = emulate(monkeypatch, "cuda")
    case = matmul(t.Q4_K, 23, 45, 768, rounding=True)
    run = case.prepare(CaseInputs(GpuOps(gpu, True, crossovers=CROSSOVERS)))
    expected = run()
    assert torch.equal(gpu.capture(run)(), expected)


@pytest.mark.parametrize(
    ("library_seconds", "crossover"),
    [((2, 0.5, 0.5), 512), ((0.5, 0.5, 0.5), 128), ((0.5, 2, 0.5), 2048), ((0.5, 0.5, 0.99), None)],
)
def test_a_library_takes_over_where_it_wins_from_then_on(library_seconds, crossover):
    found = [
        Race("BLAS", n, 1, seconds) for n, seconds in zip((128, 512, 2048), library_seconds, strict=True)
    ]
    assert races.crossovers_of(found) == Crossovers(blas=crossover)


@pytest.fixture
def small_races(monkeypatch):
    """A GPU with one race, on a clock by which the library is twice as fast."""
    gpu = emulate(monkeypatch, "cuda")
    kernels = recording(monkeypatch, gpu)
    monkeypatch.setattr(selections, "brief", lambda: [dequant(t.Q4_K, 2, 256)])
    monkeypatch.setattr(
        selections, "races", lambda: [("BLAS", 23, matmul(t.Q4_K, 23, 5, 256, rounding=True))]
    )
    monkeypatch.setattr(races, "seconds_per_call", lambda *_: 2 if kernels[-1] == "matmul" else 1)
    return kernels


def test_the_winner_is_remembered_and_is_part_of_the_identity(small_races):
    gpu, checked = backends.choose_device("cuda")
    assert checked.crossovers == Crossovers(blas=23)
    small_races.clear()
    assert backends.choose_device("cuda")[1] == checked
    assert not small_races
    chosen = backends.make_ops(gpu, 1, True, crossovers=checked.crossovers)
    assert chosen.identity != backends.make_ops(gpu, 1, True).identity


def test_doctor_shows_the_races_and_later_runs_go_by_them(small_races):
    shown = CliRunner().invoke(commands, ["doctor", "--device", "cuda"]).stdout
    assert " ".join(shown.splitlines()[-1].split()) == "cuda BLAS 23 2000.000 ms 1000.000 ms BLAS"
    small_races.clear()
    assert backends.choose_device("cuda")[1].crossovers == Crossovers(blas=23)
    assert not small_races


def test_runs_that_start_together_share_one_race(small_races):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(backends.choose_device, ("cuda:0", "cuda:1"))
    assert first[1] == second[1]
    assert small_races.count("dequantize_halves") == 1


def test_the_sdpa_race_takes_both_paths(monkeypatch):
    """The real races differ from this one only in their sizes."""
    gpu = emulate(monkeypatch, "cuda")
    kernels = recording(monkeypatch, gpu)
    case = attention(t.F16, 128, 0, (2, 1), (64, 64), sequences=1)
    monkeypatch.setattr(selections, "races", lambda: [("SDPA", 128, case)])
    monkeypatch.setattr(races, "seconds_per_call", lambda *_: 2 if kernels[-1] == "attention" else 1)
    assert races.run_races(gpu, []) == [Race("SDPA", 128, 2, 1)]
    assert races.run_races(gpu, ["attention"]) == []


def refuse(*_):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


@pytest.mark.parametrize("product", [refuse, lambda self, a, b: 2 * a.float() @ b.float()])
def test_a_library_that_fails_or_errs_is_not_used(small_races, monkeypatch, product):
    monkeypatch.setattr(CudaDevice, "half_product", product)
    checked = backends.choose_device("cuda")[1]
    assert "dequantize_halves" in small_races
    assert (checked.crossovers, checked.failed_overrides) == (Crossovers(), [])
