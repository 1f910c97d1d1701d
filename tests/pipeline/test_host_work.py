"""What the host does for a GPU, counted on the stand-in device of benchmarks/host.py."""

import importlib
from pathlib import Path

import pytest

from ggufsmith.base import memory

GPU_MEMORY = 10**9
ALL = "quantize, in all"


@pytest.fixture
def measure(monkeypatch, tmp_path):
    """Gives what one layer adds to each stage's counts, and the bytes of a layer's weights."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    host = importlib.import_module("host")

    def run(name, chunks, **sizes):
        shapes = [host.shrunk(host.SHAPES[name], layers=layers, **sizes) for layers in (1, 2)]
        # Rounding the embedding takes a wait, so both models must do it for their difference to be a layer's.
        options = {"chunks": chunks, "token_embedding_type": "Q8_0"}
        few, more = (host.measure(shape, tmp_path, GPU_MEMORY, **options)[0] for shape in shapes)
        stored = [sum(tensor.bytes for tensor in shape.tensors().values()) for shape in shapes]
        return host.per_layer(few, more, 1), stored[1] - stored[0]

    return run


def waits(counts):
    return {stage: each["waits"] for stage, each in counts.items()}


@pytest.mark.parametrize(
    ("name", "sizes", "expected"),
    [("8B", {"inner": 2048}, 11), pytest.param("30B", {"inner": 1024}, 12, marks=pytest.mark.full)],
)
@pytest.mark.full
def test_a_layer_takes_few_waits_and_goes_up_once_in_each_pass(measure, name, sizes, expected):
    counts, layer_bytes = measure(name, chunks=1, **sizes)
    assert counts[ALL]["waits"] == expected
    assert counts["perplexity"]["waits"] == 1
    # Sensitivities take a pass each way. Rounding and the reference share one, and validation reads the file.
    assert 2 <= counts["types"]["up"] / layer_bytes < 2.5
    assert 1 <= counts["rounding"]["up"] / layer_bytes < 1.5
    assert counts["validation"]["up"] / layer_bytes < 0.7
    assert counts[ALL]["launches"] < 5000


def test_waits_do_not_grow_with_batches_or_experts(measure, monkeypatch):
    few, _ = measure("30B", chunks=4, experts=8)
    monkeypatch.setattr(memory.MemoryBudget, "expert_stack", 1 << 25)  # so that they take several slices
    many, _ = measure("30B", chunks=8, experts=16)
    assert many["rounding"]["launches"] > 2 * few["rounding"]["launches"]
    assert waits(many) == waits(few)
    assert many[ALL]["waits"] <= 20
