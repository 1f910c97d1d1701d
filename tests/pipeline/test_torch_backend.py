"""Whole commands on the torch backend alone, with no compiled matmul or attention."""

import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from emulator.drivers import emulate_xpu
from support import checkpoints, golden
from support.ggufs import rewrite
from support.models import MODELS
from support.older import OLDER

import ggufsmith
from ggufsmith.base.memory import MemoryBudget
from ggufsmith.formats.blocks import BF16, F16, F32, Q8_0
from ggufsmith.formats.source import Layout, constant_tensor
from ggufsmith.kernels.codec import decode, transcode
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.ops import Ops
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.backward import backward
from ggufsmith.quant import layerwise
from ggufsmith.runtime.follower import Follower

COVERING = "qwen35moe", "gpt-oss", "bert"


@pytest.fixture
def without_kernels(monkeypatch):
    """Any use of an override's class then fails."""
    monkeypatch.setenv("GGUFSMITH_KERNELS", "off")
    for kind in (CpuOps, GpuOps):
        monkeypatch.setattr(kind, "__init__", None)


@pytest.fixture
def stand_in(monkeypatch):
    """A GPU without our kernels, which refuses host tensors and float64."""
    monkeypatch.setattr(selections, "brief", lambda: [backward(BF16)])
    return emulate_xpu(monkeypatch).name


def headline(file):
    """A figure that is 0 for a file that is its model."""
    return file.validation.kld if file.validation else 1 - file.similarity.mean


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in COVERING else [pytest.mark.full]) for name in (*MODELS, *OLDER)],
)
def test_the_default_command_runs_on_every_family(checkpoint, text, held_out, tmp_path, stand_in, name):
    """The stand-in multiplies in FP16. The CPU core measures its file beside the core's own."""
    options = {"calibration": text, "text": held_out, "chunks": 1}
    options["accept_differences"] = checkpoints.accepted_for(name)
    ours = ggufsmith.quantize_model(checkpoint(name), tmp_path / "torch.gguf", device=stand_in, **options)
    expected = ggufsmith.quantize_model(checkpoint(name), tmp_path / "core.gguf", **options)
    assert ours.types == "measured"
    assert (ours.validation or ours.similarity).device == stand_in
    assert 0.5 < headline(ours) / headline(expected) < 2


@pytest.mark.parametrize("name", ["llama3", "qwen35moe"])
def test_perplexity_and_generate_match_the_cores(gguf_of, text, out, stand_in, name):
    ggufsmith.quantize_model(gguf_of(name), out, preset="Q4_K_M", calibration="none", validate=False)
    options = {"reference": gguf_of(name), "chunks": 2, "context": 48, "activations": "float"}
    ours, expected = (ggufsmith.measure_perplexity(out, text, device=d, **options) for d in (stand_in, "cpu"))
    assert ours.ppl == pytest.approx(expected.ppl, rel=1e-3)
    assert ours.kld == pytest.approx(expected.kld, rel=0.1)

    options = {"tokens": 7, "context": 10, "keep": 1, "activations": "float"}
    ours, expected = (
        ggufsmith.generate_text(out, ["The loop ends", "x"], device=d, **options).sequences
        for d in (stand_in, "cpu")
    )
    for found, wanted in zip(ours, expected, strict=True):
        assert (found.ids, found.probs) == (wanted.ids, pytest.approx(wanted.probs, rel=0.02))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("type", "largest_weight"), [(BF16, 1e9), (F16, 6e4), (Q8_0, 1e6)], ids=str)
def test_outliers_past_half_precisions_range_do_not_overflow(half, type, largest_weight):
    torch.manual_seed(0)
    x = torch.randn(5, 64)
    x[0, 3] = 1e7
    weights = torch.randn(8, 64)
    weights[2, 3] = largest_weight
    rows, _ = transcode(weights.numpy().view(np.uint8), F32, type)
    ops = Ops(half=half)
    ours = ops.matmul(ops.load(Layout((8, 64), type), rows), x)
    expected = x.double() @ torch.from_numpy(decode(rows, type)).double().T
    assert ((ours - expected).norm(dim=1) < 2**-7 * expected.norm(dim=1)).all()


def test_the_cpu_in_bf16_quantizes_a_model_with_such_outliers(tmp_path, request):
    def amplify_feed_forward(metadata, tensors):
        for role, factor in (("ffn_up", 2.0**20), ("ffn_down", 2.0**-20)):
            tensor = tensors[f"blk.0.{role}.weight"]
            tensors[f"blk.0.{role}.weight"] = constant_tensor(decode(tensor.read_all(), tensor.type) * factor)

    amplified = rewrite(golden.build("dense", tmp_path), tmp_path / "amplified.gguf", amplify_feed_forward)
    model = ggufsmith.convert_model(amplified, tmp_path / "bf16.gguf", type="bf16").path
    options = {"chunks": 1, "tensor_types": ["blk.0.ffn_(up|down)=BF16"]}
    expected = ggufsmith.quantize_model(model, tmp_path / "core.gguf", **options).validation.kld
    request.getfixturevalue("without_kernels")
    ours = ggufsmith.quantize_model(model, tmp_path / "torch.gguf", **options).validation.kld
    assert ours == pytest.approx(expected, rel=0.3)


def test_a_macs_memory_is_counted_once():
    budget = MemoryBudget(12 * 10**9)
    unified = budget.with_gpu(11 * 10**9, unified=True)
    assert unified.host + unified.gpu == budget.host
    assert unified.generation + unified.host < budget.host
    assert budget.with_gpu(11 * 10**9, unified=False).host == budget.host


def test_stages_call_down_and_nothing_calls_back(gguf_of, out, monkeypatch):
    stacks = {}

    def noting(owner, name):
        function = getattr(owner, name)

        def noted(*arguments):
            frames = [Path(frame.filename) for frame in traceback.extract_stack()]
            stacks[name] = {f"{path.parent.name}/{path.stem}" for path in frames if "ggufsmith" in path.parts}
            return function(*arguments)

        monkeypatch.setattr(owner, name, noted)

    noting(layerwise, "try_factorizing")
    noting(Follower, "advance")
    ggufsmith.quantize_model(gguf_of("llama"), out, chunks=1)
    api = {"base/options", "pipeline/in_memory", "batch/quantize"}
    above = api | {"pipeline/quantize", "pipeline/stages", "pipeline/layer_loop"}
    assert stacks["try_factorizing"] == above | {"pipeline/layer_workers", "quant/layerwise"}
    assert stacks["advance"] == above
