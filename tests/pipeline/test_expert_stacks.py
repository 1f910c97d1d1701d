"""On a GPU, a layer's experts are measured and rounded together."""

import functools
from collections import Counter

import pytest
from emulator import drivers, tensors
from support import checkpoints
from support.models import MODELS

import ggufsmith
from ggufsmith.calibrate.calibration import InputGroup
from ggufsmith.data.texts import Texts
from ggufsmith.kernels.suite import selections

pytestmark = pytest.mark.emulated

SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
BLOCKING = "cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__"


@pytest.fixture
def quantize(monkeypatch, tmp_path, text, held_out):
    """On the emulator. Gives the result, and how often each kernel and each function of torch ran there."""
    monkeypatch.setattr(selections, "brief", list)
    monkeypatch.setattr("ggufsmith.pipeline.options.Texts", functools.partial(Texts, context=64))
    device, counts = type(drivers.emulate(monkeypatch, "cuda")), Counter()
    launch, place, call = device.launch, device.to_device, tensors.OnDevice.__torch_function__.__func__

    def counted(cls, function, *rest):
        counts[getattr(function, "__name__", "")] += 1
        return call(cls, function, *rest)

    monkeypatch.setattr(device, "launch", lambda *a: counts.update(["launch"]) or launch(*a))
    monkeypatch.setattr(device, "to_device", lambda *a: counts.update(["upload"]) or place(*a))
    download = device.download
    monkeypatch.setattr(device, "download", lambda *a: counts.update(["download"]) or download(*a))
    monkeypatch.setattr(tensors.OnDevice, "__torch_function__", classmethod(counted))

    def run(experts, name, **options):
        monkeypatch.setitem(
            MODELS, name, ("mixtral", "tokenizer.json", SMALL | {"num_local_experts": experts})
        )
        (folder := tmp_path / name).mkdir()
        checkpoints.build(name, folder)
        counts.clear()
        given = {"preset": "Q4_0", "calibration": text, "text": held_out, "chunks": 3, "device": "cuda"}
        return ggufsmith.quantize_model(folder, tmp_path / f"{name}.gguf", **given | options), counts.copy()

    return run


@pytest.mark.full
def test_launches_and_transfers_are_the_same_for_8_experts_and_128(quantize):
    few, many = (quantize(n, f"{n}", validate=False, text=None)[1] for n in (8, 128))
    for kind in ("launch", "upload", "matmul", "linalg_cholesky_ex", "download"):
        assert few[kind] == many[kind] > 0, kind
    assert [few[name] for name in BLOCKING] == [many[name] for name in BLOCKING]


def in_slices(group, size, *_):
    return [slice(start, min(start + size, group.matrices)) for start in range(0, group.matrices, size)]


@pytest.mark.full
def test_stacks_of_any_size_come_as_close_as_the_cpu(quantize, monkeypatch):
    expected = quantize(8, "cpu", device="cpu")[0].validation
    for size in (3, 8):
        monkeypatch.setattr(InputGroup, "slices", functools.partialmethod(in_slices, size))
        ours = quantize(8, f"{size}")[0].validation
        assert abs(ours.kld - expected.kld) < 3 * expected.kld_error
