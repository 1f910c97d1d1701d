"""The guards against what MPS is known to do, on the emulated device. No Mac has run them."""

import platform

import pytest
import torch
from emulator.drivers import MEMORY, emulate

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.base.machine import MemoryBudget
from ggufsmith.kernels import torch_attention
from ggufsmith.kernels.gpu.metal import _Canary
from ggufsmith.kernels.operands import AttentionParams
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.needs import Estimator


@pytest.mark.emulated
def test_work_that_the_gpu_drops_is_an_error(monkeypatch):
    device = emulate(monkeypatch, "metal")
    x = device.to_device(torch.ones(3))
    device.synchronize()
    with monkeypatch.context() as aborted:
        aborted.setattr(_Canary, "_mark", lambda self: setattr(self, "_on_host", self._on_host + 1))
        for _ in range(16):
            device._canary.note_launch()
    for wait in (device.synchronize, lambda: device.start_download(x)):
        with pytest.raises(GgufsmithError, match="aborted some of the GPU's work"):
            wait()


@pytest.mark.emulated
def test_the_cache_is_emptied_once_it_takes_an_eighth_of_the_memory(monkeypatch):
    device = emulate(monkeypatch, "metal")
    emptied = []
    for cached in (MEMORY // 9, MEMORY // 7):
        monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda cached=cached: cached)
        monkeypatch.setattr(torch.mps, "empty_cache", lambda cached=cached: emptied.append(cached))
        device.synchronize()
    assert emptied == [MEMORY // 7]


@pytest.mark.emulated
def test_lengths_are_padded_to_few_and_by_little(monkeypatch):
    device = emulate(monkeypatch, "metal")
    padded = {length: device.padded_length(length) for length in range(1, 4097)}
    assert len(set(padded.values())) < 50
    assert all(length <= longer <= 1.25 * length for length, longer in padded.items())


@pytest.mark.emulated
def test_a_new_macos_is_checked_anew(monkeypatch):
    descriptions = set()
    for version in ("15.4", "26.0"):
        monkeypatch.setattr(platform, "mac_ver", lambda version=version: (version, ("", "", ""), "arm64"))
        descriptions.add(emulate(monkeypatch, "metal").description)
    assert len(descriptions) == 2


def test_an_apple_gpu_is_not_expected_to_be_as_fast_as_nvidias(gguf_of):
    source = open_model(gguf_of("llama"))
    apple, nvidia = (
        Estimator(source, 2, MemoryBudget(1 << 30), x).hessians(1 << 20) for x in ("mps", "cuda")
    )
    assert apple.seconds > nvidia.seconds


def test_attention_keeps_no_scores_for_its_backward_pass(monkeypatch):
    torch.manual_seed(0)
    operands = [torch.randn(1, 2, 256, 8, requires_grad=True) for _ in range(3)]

    def kept_and_gradients():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            result = torch_attention.attention(*operands, AttentionParams(0.3, softcap=5.0), torch.float32)
        return sum(sizes), torch.autograd.grad(result.square().sum(), operands)

    all_kept, expected = kept_and_gradients()
    monkeypatch.setattr(torch_attention, "_SCORES_AT_ONCE", 2 * 256 * 64)
    kept, gradients = kept_and_gradients()
    torch.testing.assert_close(gradients, expected)
    assert kept < all_kept / 20
