"""Decoding steps as replays of a captured graph, on the emulated GPU."""

import gc
import logging
import weakref
from collections import Counter

import pytest
import torch
from emulator import graphs
from emulator.drivers import emulate

import ggufsmith
from ggufsmith.formats import blocks as t
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.gpu.cuda import CudaDevice
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.weights import dequant
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.layers import attention
from ggufsmith.runtime.model import Model

pytestmark = pytest.mark.emulated

NOTE = "generating without a CUDA graph"


@pytest.fixture
def gpu(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(selections, "brief", lambda: [dequant(t.Q4_K, 2, 256)])
    with torch.inference_mode():
        yield emulate(monkeypatch, "cuda")


@pytest.fixture
def counts(gpu, monkeypatch):
    """How often the host launches, uploads, captures and replays."""
    counts = Counter()

    def count(owner, name, applies=lambda *_: True):
        original = getattr(owner, name)

        def counted(*arguments):
            counts[name] += applies(*arguments)
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(CudaDevice, "launch")
    count(CudaDevice, "capture")
    count(CudaDevice, "to_device", lambda _, x: not x.is_cuda)
    count(graphs.Graph, "replay")
    return counts


def started(path, ops, resident=None):
    """A decoder, and a cache whose slots 0, 2 and 3 have prompts of different lengths."""
    model = Model(open_model(path), ops)
    decoder = Decoder(model, resident)
    cache = KvCache(model, 4, 16)
    for slot, length in ((0, 3), (2, 1), (3, 2)):
        decoder.prefill(cache, slot, list(range(10 * slot, 10 * slot + length)))
    return decoder, cache


def steps(decoder, cache, *slots_of_each):
    """The logits of a step for each list of slots. No two steps have the same tokens."""
    logits = []
    for slots in slots_of_each:
        tokens = torch.tensor([[50 * slot + cache.used(slot)] for slot in slots])
        logits.append(decoder.step(cache, slots, tokens).cpu())
    return torch.cat(logits)


def assert_like_the_cpu(path, ops, *slots_of_each, resident=None):
    ours = steps(*started(path, ops, resident), *slots_of_each)
    expected = steps(*started(path, CpuOps(1, False)), *slots_of_each)
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.005


def test_a_captured_generation_gives_the_tokens_of_an_eager_one(
    counts, gguf_of, tmp_path, monkeypatch, caplog
):
    """The model is quantized, its sequences are padded from three to four, and their contexts shift."""
    options = {"preset": "Q8_0", "calibration": "none", "validate": False}
    path = ggufsmith.quantize_model(gguf_of("odd"), tmp_path / "quantized.gguf", **options).path

    def generate():
        limits = {"tokens": 7, "context": 10, "keep": 1, "ignore_eos": True, "activations": "float"}
        return ggufsmith.generate_text(path, ["The loop ends", "x", "a b"], device="cuda", **limits).sequences

    captured = generate()
    assert (counts["capture"], counts["replay"]) == (1, 6)
    monkeypatch.setattr(CudaDevice, "has_graphs", False)
    for ours, eager in zip(captured, generate(), strict=True):
        assert (ours.ids, ours.probs) == (eager.ids, pytest.approx(eager.probs, rel=1e-3))
    assert counts["replay"] == 6
    assert NOTE not in caplog.text


def test_a_step_is_one_replay_and_one_upload(gpu, counts, gguf_of):
    decoder, cache = started(gguf_of("odd"), GpuOps(gpu, False))
    steps(decoder, cache, [0, 2, 3], [0, 2, 3])
    counts.clear()
    steps(decoder, cache, [3, 1, 0, 2])
    assert +counts == {"replay": 1, "to_device": 1}


def test_an_eager_step_uploads_its_rope_table_once(gpu, counts, gguf_of):
    decoder, cache = started(gguf_of("odd"), GpuOps(gpu, False))
    counts.clear()
    decoder.step(cache, [0], torch.tensor([[5, 6]]))
    assert counts["to_device"] == 3  # the embeddings' rows, their order, and the table


def test_the_graph_follows_the_slots_and_the_count_of_sequences(gpu, counts, gguf_of):
    slots_of_each = [0, 2, 3], [3, 2, 1], [1, 0, 2], [2], [0], [3]
    assert_like_the_cpu(gguf_of("odd"), GpuOps(gpu, False), *slots_of_each)
    assert (counts["capture"], counts["replay"]) == (2, 4)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        "granitemoe",
        "gemma4",
        "gemma4-moe",
        "deepseek3",
        "gpt-oss",
        "bloom",
        "gpt2",
        "mistral3",
        "laguna",
        "llama4",
    ],
)
def test_a_family_is_captured(gpu, counts, gguf_of, caplog, name):
    assert_like_the_cpu(gguf_of(name), GpuOps(gpu, False), [0, 2], [3, 0], [2, 3])
    assert NOTE not in caplog.text
    assert counts["replay"] == 2


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["mamba", "lfm2", "glm-dsa-sparse", "deepseek4-sparse", "deepseek41", "inkling2"]
)
def test_a_family_that_needs_the_host_is_never_replayed(gpu, counts, gguf_of, name):
    assert_like_the_cpu(gguf_of(name), GpuOps(gpu, False), [0, 2], [3, 0])
    assert counts["replay"] == 0


@pytest.mark.full
def test_chunked_attention_is_not_captured_over_a_cache_of_several_chunks(gpu, gguf_of, monkeypatch, caplog):
    path = gguf_of("llama4")
    monkeypatch.setattr("ggufsmith.arch.parts.attention.CHUNK", 4)
    assert_like_the_cpu(path, GpuOps(gpu, False), [0, 2], [3, 0])
    assert "a step makes its attention masks on the host" in caplog.text


@pytest.mark.parametrize(("resident", "disabled"), [(1, []), (None, ["store"])])
def test_layers_or_kernels_that_are_missing_rule_a_graph_out(gpu, counts, gguf_of, resident, disabled):
    assert_like_the_cpu(gguf_of("odd"), GpuOps(gpu, False, disabled=disabled), [0, 2], resident=resident)
    assert counts["capture"] == 0


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda ops, x, batch: batch.positions, "a step reads its slots or positions on the host"),
        (lambda ops, x, batch: batch.tokens, "a step reads its tokens on the host"),
        (lambda ops, x, batch: ops.to_device(torch.ones(1)), "a step uploads a tensor"),
        (lambda ops, x, batch: x.sum().item(), "CaptureError: operation failed"),
    ],
)
def test_a_layer_that_uses_the_host_falls_back(gpu, counts, gguf_of, monkeypatch, caplog, misuse, cause):
    attend = attention.Attention.__call__

    def misusing(self, x, context):
        misuse(self.ops, x, context.batch)
        return attend(self, x, context)

    monkeypatch.setattr(attention.Attention, "__call__", misusing)
    assert_like_the_cpu(gguf_of("odd"), GpuOps(gpu, False), [0, 2], [3, 0])
    assert caplog.text.count(NOTE) == 1
    assert cause in caplog.text
    assert counts["replay"] == 0
    assert graphs.current.stream is None


def test_a_replay_that_differs_falls_back(gpu, gguf_of, monkeypatch, caplog):
    """Here the graph has missed our kernels, as if they had been launched on another stream."""
    add = graphs.Graph.add
    monkeypatch.setattr(
        graphs.Graph, "add", lambda self, node, *rest: node.__name__ == "run" or add(self, node, *rest)
    )
    assert_like_the_cpu(gguf_of("odd"), GpuOps(gpu, False), [0, 2], [3, 0], [2, 3])
    assert "a step gives other logits when it is replayed" in caplog.text


def test_positions_with_gaps_or_past_the_tables_are_right(gpu, counts, gguf_of):
    def logits(ops):
        decoder, cache = started(gguf_of("odd"), ops)
        found = [steps(decoder, cache, [0], [0])]
        cache.shift(0, 3, start=2)
        found.append(steps(decoder, cache, [0], [0]))
        cache.shift(0, 20)
        return torch.cat([*found, steps(decoder, cache, [0])])

    ours = logits(GpuOps(gpu, False))
    expected = logits(CpuOps(1, False))
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.005
    assert (counts["capture"], counts["replay"]) == (2, 2)


def test_a_graph_does_not_keep_its_cache(gpu, gguf_of):
    decoder, cache = started(gguf_of("odd"), GpuOps(gpu, False))
    steps(decoder, cache, [0], [0])
    keys = weakref.ref(cache.layers[0].keys_and_values[0].data.untyped_storage())
    del cache
    gc.collect()
    assert keys() is None
    assert not decoder._graphs
