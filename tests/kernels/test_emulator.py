"""The emulator notices what a GPU would punish only now and then."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from emulator import tensors
from emulator.drivers import KernelFault, emulate
from emulator.graphs import CaptureError

from ggufsmith.formats import blocks as t
from ggufsmith.kernels import self_check
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.cuda import CudaDevice
from ggufsmith.kernels.gpu.device import FOLDER, Program
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.suite.attention import attention
from ggufsmith.kernels.suite.rows import small_ops
from ggufsmith.kernels.suite.weights import dequant, matmul

pytestmark = pytest.mark.emulated

MATMUL = matmul(t.Q4_K, 23, 45, 768, rounding=True)
ATTENTION = attention(t.F16, 51, 100, (4, 2), (64, 64))
RMS_NORM = small_ops(2, 301)[0]
STEP = "        finish_copies();\n        barrier();\n        if ("

# name: case, the right text, the wrong text, and the fault
MISTAKES = {
    "matmul-barrier": (MATMUL, STEP, "finish_copies(); if (", "race|before it is written"),
    "attention-barrier": (
        ATTENTION,
        STEP + "tile < end",
        "finish_copies(); if (tile < end",
        "race|before it is written",
    ),
    "reduction-barrier": (RMS_NORM, "= x;\n    barrier();", "= x;", "race|before it is written"),
    "matmul-write-overrun": (
        MATMUL,
        "token[side] < end && output < rows",
        "token[side] < end",
        "overrun: a write",
    ),
    "matmul-read-overrun": (
        MATMUL,
        "vmin(first_row + THREAD / 2, rows - 1)",
        "first_row + THREAD / 2",
        "overrun: a read",
    ),
    "dequant-alignment": (dequant(t.Q8_0, 2, 64), "#define ALIGNMENT 2", "#define ALIGNMENT 4", "misaligned"),
    "attention-divergence": (
        ATTENTION,
        "any_lane(fade[0] != 1 || fade[1] != 1)",
        "lane < 4 && any_lane(true)",
        "do not reach",
    ),
    "argument-type": (RMS_NORM, "INT columns, REAL epsilon", "INT columns, INT epsilon", "argument 4"),
}


def run_changed(monkeypatch, backend, case, right, wrong):
    source = Program.source
    monkeypatch.setattr(Program, "source", lambda *arguments: source(*arguments).replace(right, wrong))
    return case.error(case.result(GpuOps(emulate(monkeypatch, backend), case.rounding)))


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("backend", ["cuda", "metal"])
def test_a_planted_mistake_is_caught(monkeypatch, backend, mistake):
    *change, fault = MISTAKES[mistake]
    with pytest.raises(KernelFault, match=fault):
        run_changed(monkeypatch, backend, *change)


@pytest.mark.parametrize(
    ("backend", "right", "wrong"),
    [
        ("cuda", "finish_copies();\n        barrier();", "barrier();"),
        ("metal", "store_sums(c, scratch.cell);\n    warp_barrier();", "store_sums(c, scratch.cell);"),
    ],
    ids=["cuda-copy", "metal-warp"],
)
def test_a_matmul_that_does_not_wait_is_caught(monkeypatch, backend, right, wrong):
    with pytest.raises(KernelFault, match="race"):
        run_changed(monkeypatch, backend, MATMUL, right, wrong)


@pytest.mark.parametrize(
    ("right", "wrong"), [("{%4, %5, %6, %7}", "{%4, %6, %5, %7}"), ("%0, %2, %1;", "%0, %1, %2;")]
)
def test_the_order_of_cuda_operands_counts_in_attention(monkeypatch, right, wrong):
    assert run_changed(monkeypatch, "cuda", ATTENTION, right, wrong) > 0.5


@pytest.mark.parametrize("backend", ["cuda", "metal"])
def test_the_brief_suite_reaches_every_kernel_and_tile(monkeypatch, backend):
    gpu, launched = emulate(monkeypatch, backend), set()
    monkeypatch.setattr(
        type(gpu), "launch", lambda self, program, kernel, *_: launched.add((program, kernel))
    )
    self_check.check_briefly(gpu, 1, with_kernels=True)
    sources = [path.read_text() for path in (FOLDER / "bodies").iterdir()]
    kernels = {
        line[7:].split(",")[0] for text in sources for line in text.splitlines() if line.startswith("KERNEL(")
    }
    assert {kernel for _, kernel in launched} == kernels - (
        {"encode", "feedback"} if backend == "metal" else set()
    )
    tiles = {(p.threads // 2, p["TOKENS"]) for p, kernel in launched if kernel == "matmul"}
    assert tiles == set(programs.MATMUL_TILES[: 1 if backend == "metal" else None])
    tiles = {(p.threads // 32, p["STRIPS"]) for p, kernel in launched if kernel == "attention"}
    assert tiles == set(programs.ATTENTION_TILES[: 2 if backend == "metal" else None])


def test_a_tensor_on_the_emulated_device_does_not_mix_with_the_hosts(monkeypatch):
    x = emulate(monkeypatch, "cuda").to_device(torch.ones(3))
    with pytest.raises(RuntimeError, match="two devices"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="array"):
        (x * 2).numpy()
    assert (x.cpu() + torch.ones(3)).numpy().sum() == 6


def test_a_replay_has_the_tensors_of_the_moment_and_the_scalars_of_the_capture(monkeypatch):
    gpu = emulate(monkeypatch, "cuda")
    x = gpu.to_device(torch.ones(1, 2))
    total = gpu.to_device(torch.zeros(1, 2))
    factor = 2
    ops = GpuOps(gpu, False)
    ops.cumsum(x)

    replay = gpu.capture(lambda: total.add_(ops.cumsum(x * factor)) + 1)
    assert total.tolist() == [[0, 0]]
    factor = 100
    x.fill_(3)
    assert replay().tolist() == [[7, 13]]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: x.repeat_interleave(x.long()),
        lambda x: tensors.to_device(torch.ones(1)),
        lambda x: torch.cuda.synchronize(0),
        lambda x: torch.cuda.empty_cache(),
    ],
)
def test_a_capture_fails_on_what_cuda_forbids(monkeypatch, misuse):
    gpu = emulate(monkeypatch, "cuda")
    x = gpu.to_device(torch.ones(2))
    misuse(x)
    with pytest.raises(CaptureError, match="previous error during capture"):
        gpu.capture(lambda: misuse(x))


def test_a_replay_of_freed_memory_is_caught(monkeypatch):
    gpu = emulate(monkeypatch, "cuda")
    inputs = [gpu.to_device(torch.ones(2))]
    replay = gpu.capture(lambda: inputs.pop() + 1)
    with pytest.raises(CaptureError, match="freed"):
        replay()


def test_threads_launch_on_two_gpus_at_once(monkeypatch):
    emulate(monkeypatch, "cuda")

    def sums(index):
        ops = GpuOps(CudaDevice(index), False)
        x = ops.to_device(torch.full((1, 3), index + 1.0))
        return [ops.cumsum(x).tolist() for _ in range(20)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sums, (0, 1))) == [[[[1, 2, 3]]] * 20, [[[2, 4, 6]]] * 20]
