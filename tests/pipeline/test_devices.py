"""Whole commands on a GPU, and what happens where one is missing, broken or too small."""

import functools
import importlib
import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from emulator.drivers import emulate
from support.checkpoints import edit_json
from support.running import run, sweep
from support.texts import PROSE

import ggufsmith
from ggufsmith.cli.commands import commands
from ggufsmith.data.built_in.drawings import drawing
from ggufsmith.data.texts import Texts
from ggufsmith.formats import blocks as t
from ggufsmith.formats.imatrix import read_imatrix
from ggufsmith.kernels import backends, races, torch_matmul
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.gpu.device import Program
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.backward import backward
from ggufsmith.kernels.suite.rows import small_ops
from ggufsmith.kernels.suite.weights import dequant
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.layers import moe
from ggufsmith.runtime.model import Model

REAL = backends.visible_gpu()
GPUS = [
    pytest.param("cuda", marks=pytest.mark.emulated),
    pytest.param("metal", marks=pytest.mark.emulated),
    pytest.param(
        "hardware", marks=[pytest.mark.hardware, pytest.mark.skipif(not REAL, reason="needs a GPU")]
    ),
]
SHORT = {"context": 48, "chunks": 2}


@pytest.fixture
def one_check(monkeypatch):
    monkeypatch.setattr(selections, "brief", lambda: [dequant(t.Q4_K, 2, 256)])


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch, one_check):
    return backends.open_device(REAL) if request.param == "hardware" else emulate(monkeypatch, request.param)


@pytest.fixture
def cuda(monkeypatch, one_check):
    return emulate(monkeypatch, "cuda")


@pytest.fixture
def quantized(gguf_of, tmp_path):
    def quantize(name, preset):
        options = {"preset": preset, "calibration": "none", "validate": False, "device": "cpu"}
        return ggufsmith.quantize_model(gguf_of(name), tmp_path / "quantized.gguf", **options).path

    return quantize


def break_kernels(monkeypatch, right="- 8388736.0f", wrong="- 8388735.0f"):
    source = Program.source
    monkeypatch.setattr(Program, "source", lambda *arguments: source(*arguments).replace(right, wrong))


# A rounding that falls the other way moves an int8 activation or a cached code by a whole step.
@pytest.mark.parametrize(
    ("name", "preset", "options", "tolerance"),
    [
        ("llama3", "Q4_K_M", {"activations": "float"}, 1e-3),
        ("granitemoe", "IQ4_XS", {}, 5e-3),
        ("odd", "Q5_0", {"activations": "float", "memory": 1}, 1e-3),
        ("qwen35moe", "Q8_0", {"activations": "float"}, 1e-3),
        pytest.param("mistral", "Q8_0", {"cache_type": "q8_0"}, 5e-3, marks=pytest.mark.full),
    ],
)
@pytest.mark.usefixtures("any_memory")
def test_perplexity_matches_the_cpus(gpu, quantized, gguf_of, text, name, preset, options, tolerance):
    path, options = quantized(name, preset), {"reference": gguf_of(name), **SHORT, **options}
    ours, expected = (
        ggufsmith.measure_perplexity(path, text, device=d, **options) for d in (gpu.name, "cpu")
    )
    assert (ours.device, expected.device) == (gpu.name, "cpu")
    assert ours.ppl == pytest.approx(expected.ppl, rel=tolerance)
    assert ours.reference_ppl == pytest.approx(expected.reference_ppl, rel=1e-3)
    assert ours.kld == pytest.approx(expected.kld, rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        *("gemma4", "gemma4-moe", "deepseek3", "gpt-oss", "mamba", "nemotron-latent"),
        *("lfm2", "bloom", "gpt2", "mistral3", "laguna", "llama4"),
        *(
            "kimi-linear",
            "glm-dsa-sparse",
            "qwen4exp-sparse",
            "deepseek4-sparse",
            "deepseek41",
            "glm5-next-sparse",
            "gemma3n",
            "falcon-h1",
            "inkling2",
            "inkling2-loop",
        ),
    ],
)
def test_every_part_matches_the_cpus_token_by_token(gpu, gguf_of, name, monkeypatch):
    """Half precision can flip a close choice of expert, so the GPU is given the CPU's choices. Its own must
    nearly always be the same."""
    source = open_model(gguf_of(name))
    tokens = torch.randint(800, (2, 48), generator=torch.Generator().manual_seed(0))
    top_k = moe.stable_topk
    cpus_choices, flipped = [], []

    def recording(scores, count):
        cpus_choices.append(top_k(scores, count))
        return cpus_choices[-1]

    def replaying(scores, count):
        choice = cpus_choices.pop(0)
        own = top_k(scores, count).cpu()
        flipped.extend((own.sort(1).values != choice.sort(1).values).any(1).tolist())
        return gpu.to_device(choice)

    monkeypatch.setattr(moe, "stable_topk", recording)
    expected = sweep(Model(source, CpuOps(1, False)), tokens)[0]
    monkeypatch.setattr(moe, "stable_topk", replaying)
    ours = sweep(Model(source, GpuOps(gpu, False)), tokens)[0].cpu()

    errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.005
    assert not cpus_choices
    assert sum(flipped) <= 0.02 * len(flipped)


@pytest.mark.parametrize("name", ["odd", pytest.param("qwen35", marks=pytest.mark.full)])
def test_generating_with_a_shift_and_a_saved_state_matches_the_cpus(gpu, gguf_of, out, caplog, name):
    caplog.set_level(logging.INFO)

    def written(device, **options):
        prompts, limits = ["The loop ends", "x"], {"tokens": 7, "context": 10, "keep": 1, "ignore_eos": True}
        return ggufsmith.generate_text(gguf_of(name), prompts, device=device, **limits, **options).sequences

    ours = written(gpu.name, save_state=out)
    for found, expected in zip(ours, written("cpu"), strict=True):
        assert (found.ids, found.probs) == (expected.ids, pytest.approx(expected.probs, rel=0.02))
    assert written(gpu.name, load_state=out) == ours
    assert "without a CUDA graph" not in caplog.text


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    ["qwen3vl", "gemma3", "gemma4", "gemma4-unified", "pixtral", "qwen4exp", "inkling2", "qwen2.5vl", "lfm3"],
)
def test_an_answer_about_an_image_matches_the_cpus(gpu, vision_model, tmp_path, name):
    folder = shutil.copytree(vision_model(name), tmp_path / name)
    edit_json(folder / "preprocessor_config.json", {"max_soft_tokens": 12})
    size = (252, 28) if name == "qwen2.5vl" else (40, 32)  # two whole windows, and part of a third
    drawing(size, 0).save(tmp_path / "p.png")
    ours, expected = (
        ggufsmith.generate_text(folder, "Why?", images=tmp_path / "p.png", tokens=2, device=d).sequences[0]
        for d in (gpu.name, "cpu")
    )
    assert (ours.ids, ours.probs) == (expected.ids, pytest.approx(expected.probs, rel=0.02))


def test_the_imatrix_matches_the_cpus(gpu, gguf_of, tmp_path):
    (text := tmp_path / "text").write_text(
        PROSE[:400], encoding="utf-8"
    )  # one chunk, with no close choice of expert
    options = {"texts": text, "process_output": True, "activations": "float", **SHORT}
    ours, expected = (
        read_imatrix(
            ggufsmith.compute_imatrix(gguf_of("granitemoe"), tmp_path / d, device=d, **options).path
        ).entries
        for d in (gpu.name, "cpu")
    )
    assert ours.keys() == expected.keys()
    for name, entry in expected.items():
        np.testing.assert_array_equal(ours[name].counts, entry.counts)
        assert np.linalg.norm(ours[name].sums - entry.sums) < 2e-3 * np.linalg.norm(entry.sums)


def test_a_model_too_large_for_the_device_streams_through_it_to_generate(gpu, gguf_of, monkeypatch):
    loads, layer = [], Model.layer
    monkeypatch.setattr(Model, "layer", lambda self, i, **how: loads.append(i) or layer(self, i, **how))

    def write():
        loads.clear()
        return ggufsmith.generate_text(gguf_of("odd"), "a", tokens=3, ignore_eos=True, device=gpu.name)

    whole = write()
    assert loads == [0, 1]
    monkeypatch.setattr(type(gpu), "free_memory", lambda self: 200_000)
    assert write() == whole
    assert loads[-6:] == [0, 1] * 3


def test_quantize_writes_the_cpus_bytes(gpu, gguf_of, imatrix_of, tmp_path, monkeypatch, caplog):
    kernels, launch = set(), type(gpu).launch
    monkeypatch.setattr(type(gpu), "launch", lambda *a: kernels.add(a[2]) or launch(*a))
    options = {"preset": "Q3_K_M", "imatrix": imatrix_of("llama3"), "validate": False}
    ours, expected = (
        ggufsmith.quantize_model(gguf_of("llama3"), tmp_path / d, device=d, **options)
        for d in (gpu.name, "cpu")
    )
    assert ours.path.read_bytes() == expected.path.read_bytes()
    assert ("encode" in kernels) == (gpu.name == "cuda")
    assert "differently" not in caplog.text


@pytest.mark.parametrize(
    "name", ["odd", *(pytest.param(x, marks=pytest.mark.full) for x in ("qwen35", "gpt2"))]
)
@pytest.mark.full
def test_gptq_and_a_budget_work_on_the_device(
    gpu, gguf_of, text, held_out, tmp_path, monkeypatch, caplog, name
):
    monkeypatch.setattr("ggufsmith.pipeline.options.Texts", functools.partial(Texts, context=64))
    # Error feedback turns a last-bit difference into other codes, so two files are independent draws, which
    # deviate by 3%. The CPU scores three of each, on many chunks.
    scoring = {"context": 64, "chunks": 40, "reference": gguf_of(name)}
    divergences = {gpu.name: 0, "cpu": 0}
    for seed in range(3):
        options = {
            "bpw": 9,
            "effort": "best",
            "calibration": text,
            "text": held_out,
            "chunks": 1,
            "seed": seed,
        }
        ours, expected = (
            ggufsmith.quantize_model(gguf_of(name), tmp_path / f"{device}-{seed}", device=device, **options)
            for device in divergences
        )
        assert sum(a.type != b.type for a, b in zip(ours.tensors, expected.tensors, strict=True)) <= 2
        for device, file in zip(divergences, (ours, expected), strict=True):
            divergences[device] += ggufsmith.measure_perplexity(file.path, held_out, **scoring).kld
    assert divergences[gpu.name] == pytest.approx(divergences["cpu"], rel=0.08)
    assert ours.validation.device == gpu.name
    assert "differently" not in caplog.text


@pytest.mark.emulated
def test_a_cuda_encoder_that_errs_does_not_reach_the_file(cuda, gguf_of, quantized, out, monkeypatch, caplog):
    break_kernels(monkeypatch, ".bytes[i % TYPE::bytes];", ".bytes[i % TYPE::bytes] ^ (i == 9);")
    ggufsmith.quantize_model(
        gguf_of("odd"), out, preset="Q4_0", calibration="none", validate=False, device="cuda"
    )
    assert out.read_bytes() == quantized("odd", "Q4_0").read_bytes()
    assert "the GPU rounded Q4_0 differently" in caplog.text


@pytest.mark.emulated
def test_auto_checks_a_cuda_device_once(cuda, caplog):
    caplog.set_level(logging.INFO)
    assert [backends.choose_device("auto")[0].name for _ in range(2)] == ["cuda", "cuda"]
    assert caplog.text.count("checking Emulator") == 1


@pytest.mark.emulated
def test_a_kernel_that_fails_falls_back_alone_until_doctor_passes_it(
    cuda, quantized, text, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(selections, "brief", lambda: [dequant(t.Q4_K, 2, 256), *small_ops(2, 32)[:2]])
    path = quantized("odd", "Q8_0")
    launched, launch = set(), type(cuda).launch
    with monkeypatch.context() as broken:
        break_kernels(broken, "* inverse * ", "* 2 * inverse * ")
        assert backends.choose_device("auto")[1].failed_overrides == ["rms_norm"]
        assert "our kernels for rms_norm failed their checks on this GPU, so torch" in caplog.text

        broken.setattr(type(cuda), "launch", lambda *a: launched.add(a[2]) or launch(*a))
        score = ggufsmith.measure_perplexity(path, text, device="cuda", **SHORT)
        assert score.ppl == pytest.approx(ggufsmith.measure_perplexity(path, text, **SHORT).ppl, rel=5e-3)
        assert {"matmul", "attention"} <= launched
        assert "rms_norm" not in launched

        result = CliRunner().invoke(commands, ["doctor"])
        assert "FAILED  cuda  rms_norm" in result.stdout
        assert result.exception.message == "1 of the checks failed, on cuda"
    assert backends.choose_device("auto")[1].failed_overrides == ["rms_norm"]
    assert ggufsmith.check_backends().ok
    assert backends.choose_device("auto")[1].failed_overrides == []


@pytest.mark.full
@pytest.mark.emulated
@pytest.mark.parametrize("override", ["dequantize", "multiply", "store", "attention", "gather_sum", "scan"])
def test_each_override_can_be_left_to_torch(cuda, quantized, override):
    source = open_model(quantized("qwen35moe", "Q8_0"))
    tokens = torch.randint(800, (1, 12), generator=torch.Generator().manual_seed(0))
    ours = sweep(Model(source, GpuOps(cuda, False, disabled=[override])), tokens)[0].cpu()
    expected = sweep(Model(source, CpuOps(1, False)), tokens)[0]
    assert (ours - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize(
    ("failed", "overrides"),
    [
        ({"gelu", "matmul", "backward"}, ["activate", "multiply"]),
        ({"attention", "attend"}, ["attention"]),
        ({"attend"}, ["attention", "store"]),
        ({"dequant", "encode"}, ["dequantize", "encode"]),
    ],
)
def test_failed_cases_blame_their_own_overrides(failed, overrides):
    assert selections.overrides_behind(failed) == overrides


@pytest.mark.emulated
def test_a_gpu_on_which_torch_fails_is_not_used(cuda, monkeypatch, caplog):
    """Here it is the backward pass that is wrong."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(selections, "brief", lambda: [backward(t.BF16)])
    product = torch_matmul.product

    def wrong_way_back(x, matrices, scale, offsets):
        is_backward = scale is not None and matrices.is_contiguous()
        return product(x, matrices, scale, offsets) * (2 if is_backward else 1)

    monkeypatch.setattr(torch_matmul, "product", wrong_way_back)
    assert backends.choose_device("auto")[0].name == "cpu"
    assert "using the CPU: torch failed 1 of its checks" in caplog.text
    with pytest.raises(ggufsmith.UnsupportedError, match="first backward BF16"):
        backends.choose_device("cuda")


@pytest.mark.emulated
def test_a_cuda_kernel_that_does_not_compile_fails_its_check(cuda, monkeypatch):
    break_kernels(monkeypatch, wrong="nonsense")
    of_torch, of_kernel = ggufsmith.check_backends(device="cuda").checks
    assert (of_torch.backend, of_torch.ok) == ("cuda/torch", True)
    assert (of_kernel.backend, of_kernel.ok) == ("cuda", False)
    assert "nonsense" in of_kernel.failure


def failing_to_start(index):
    raise RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("lack", "note"),
    [
        ("CuPy", "pip install 'cupy-cuda13x[ctk]>=14'"),
        ("a driver for CuPy", "cudaErrorInsufficientDriver"),
        ("NVIDIA", "we have none for ROCm"),
    ],
)
def test_without_our_kernels_torch_runs_on_the_gpu(cuda, gguf_of, text, monkeypatch, caplog, lack, note):
    caplog.set_level(logging.INFO)
    if lack == "a driver for CuPy":
        monkeypatch.setattr(sys.modules["cupy"].cuda, "Device", failing_to_start)
    else:
        monkeypatch.setitem(sys.modules, "cupy", None)
    if lack == "NVIDIA":
        monkeypatch.setattr(torch.version, "cuda", None)
        monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.delenv("GGUFSMITH_DEVICE")
    assert ggufsmith.measure_perplexity(gguf_of("odd"), text, **SHORT).device == "cuda"
    assert note in caplog.text
    assert ("pip install" in caplog.text) == (lack != "NVIDIA")


@pytest.mark.emulated
def test_an_error_at_the_drivers_start_leaves_auto_the_cpu(cuda, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(torch.cuda, "get_device_properties", failing_to_start)
    assert backends.choose_device("auto")[0].name == "cpu"
    assert "using the CPU: the cuda device cannot be started (RuntimeError: cudaErrorIns" in caplog.text
    assert not ggufsmith.check_backends().backends[1].available


@pytest.mark.emulated
def test_a_gpu_is_chosen_by_its_number(cuda, gguf_of, text, monkeypatch):
    asked, properties = [], torch.cuda.get_device_properties
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: asked.append(index) or properties()
    )
    assert ggufsmith.measure_perplexity(gguf_of("odd"), text, device="CUDA:1", **SHORT).device == "cuda"
    assert asked == [1]
    with pytest.raises(ggufsmith.UnsupportedError, match="there is no cuda:2"):
        ggufsmith.measure_perplexity(gguf_of("odd"), text, device="cuda:2")


@pytest.mark.emulated
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("MPS backend out of memory (...)")]
)
@pytest.mark.full
def test_running_out_of_device_memory_is_explained(cuda, gguf_of, text, out, monkeypatch, error):
    def refuse(*_):
        raise error

    backends.choose_device("cuda")
    monkeypatch.setattr(GpuOps, "dequantize", refuse)
    with pytest.raises(ggufsmith.GgufsmithError, match="the cuda device ran out of memory"):
        ggufsmith.quantize_model(gguf_of("odd"), out, calibration="none", validate=False, device="cuda")
    assert not list(out.parent.iterdir())


@pytest.mark.skipif(REAL, reason="needs a machine without a GPU")
@pytest.mark.parametrize("device", ["cuda", "mps", "xpu"])
def test_a_device_that_is_not_there_is_an_error_with_the_install_command(gguf_of, text, device):
    done = run("perplexity", gguf_of("odd"), "-f", text, "--device", device)
    error, hint = done.stderr.splitlines()
    assert (done.returncode, error[:12]) == (1, "error: torch")
    assert "pip install" in hint


@pytest.mark.hardware
@pytest.mark.skipif(not REAL, reason="needs a GPU")
def test_the_vendors_libraries_agree_with_our_kernels_in_every_race():
    gpu = backends.open_device(REAL)
    if gpu.without_kernels:
        pytest.skip(gpu.without_kernels)
    assert [race.failure for race in races.run_races(gpu, [])] == [None] * len(selections.races())


@pytest.mark.full
def test_doctor_lists_the_backends_and_checks_each_type():
    report = json.loads(run("doctor", "--json").stdout)
    assert [backend["name"] for backend in report["backends"]] == ["cpu", "cuda", "mps", "xpu"]
    assert report["ok"] and all(check["ok"] for check in report["checks"])
    ours = {(check["op"], check["type"]) for check in report["checks"] if check["backend"] == "cpu"}
    assert {(op, type) for op in ("dequant", "matmul") for type in t.TYPES} < ours


def test_doctor_times_the_operations(monkeypatch, one_check):
    monkeypatch.setattr(selections, "timed", lambda: [dequant(t.Q8_0, 4, 64)])
    last = (
        CliRunner().invoke(commands, ["doctor", "--bench", "--device", "cpu"]).stdout.splitlines()[-1].split()
    )
    assert (last[:4], last[-1]) == (["cpu", "dequant", "Q8_0", "4x64"], "ms")


@pytest.mark.emulated
def test_the_cuda_benchmark_prints_every_figure(cuda, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(races, "_SECONDS_TO_TIME", 0)
    importlib.import_module("gpu").main(["--shrink", "512"])
    figures = [line.split("|")[1].split()[0] for line in capsys.readouterr().out.splitlines()[-12:]]
    assert figures == ["matrix-vector"] * 2 + ["matmul"] * 6 + ["attention,"] * 2 + ["encoding"] * 2
