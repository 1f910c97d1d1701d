"""NVFP4's tensor scales on an emulated GPU. tests/interop/test_nvfp4.py has them on the CPU."""

import functools

import pytest
from emulator.drivers import emulate

import ggufsmith
from ggufsmith.data.texts import Texts
from ggufsmith.formats.blocks import Q4_K
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.weights import dequant

pytestmark = [pytest.mark.full, pytest.mark.emulated]
OPTIONS = {"tensor_types": ["blk.0.ffn_up_exps=NVFP4"], "preset": "F16", "validate": False}


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that an emulated CUDA device has run."""
    monkeypatch.setattr(selections, "brief", lambda: [dequant(Q4_K, 2, 256)])
    device = type(emulate(monkeypatch, "cuda"))
    launch = device.launch
    kernels = set()
    monkeypatch.setattr(device, "launch", lambda *given: kernels.add(given[2]) or launch(*given))
    return kernels


def test_rounding_to_nearest_gives_the_cpus_bytes(launched, gguf_of, imatrix_of, tmp_path, caplog):
    options = {**OPTIONS, "imatrix": imatrix_of("qwen3moe")}
    on_gpu, on_cpu = (
        ggufsmith.quantize_model(gguf_of("qwen3moe"), tmp_path / device, device=device, **options).path
        for device in ("cuda", "cpu")
    )
    assert on_gpu.read_bytes() == on_cpu.read_bytes()
    assert "encode" in launched
    assert "differently" not in caplog.text


def test_gptq_scales_a_stack_of_experts(launched, gguf_of, text, out, monkeypatch, caplog):
    monkeypatch.setattr("ggufsmith.pipeline.options.Texts", functools.partial(Texts, context=64))
    ggufsmith.quantize_model(gguf_of("qwen3moe"), out, device="cuda", calibration=text, chunks=1, **OPTIONS)
    assert "feedback" in launched
    assert "differently" not in caplog.text
    assert ggufsmith.verify_model(out, reference=gguf_of("qwen3moe"), threads=1).ok
