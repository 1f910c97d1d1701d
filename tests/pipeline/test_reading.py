"""How often a checkpoint is read, and how much of it is in memory."""

import threading
from collections import Counter

import pytest
from support import checkpoints
from support.models import MODELS

from ggufsmith import quantize_model
from ggufsmith.base import digests
from ggufsmith.base.inputs import InputFile
from ggufsmith.base.memory import MemoryBudget
from ggufsmith.kernels.ops import Ops
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.reader import LayerReader


@pytest.fixture
def read(monkeypatch):
    """Bytes by the file's suffix, and by whether the main thread waited for them."""
    counts, original = Counter(), InputFile.read

    def counted(file, offset, size):
        counts[file.path.suffix] += size
        counts[file.path.suffix, threading.current_thread() is threading.main_thread()] += size
        return original(file, offset, size)

    monkeypatch.setattr(InputFile, "read", counted)
    return counts


@pytest.mark.parametrize("name", ["llama", "llama3", "granitemoe"])
@pytest.mark.parametrize(("types", "most"), [("measured", 3), ("preset", 1.3)])
def test_the_default_reads_a_checkpoint_at_most_three_times(
    monkeypatch, tmp_path, out, read, name, types, most
):
    """Apart from its checksum, which is taken once in a file's life. Tiny models have few layers, and tables
    that a text reads nearly whole, so these get more layers."""
    family, tokenizer, config = MODELS[name]
    monkeypatch.setitem(MODELS, "deep", (family, tokenizer, config | {"num_hidden_layers": 6}))
    (folder := tmp_path / "deep").mkdir()
    checkpoints.build("deep", folder)
    monkeypatch.setattr(digests, "_LARGE", 0)
    [weights] = folder.glob("*.safetensors")
    digests.file_digest(weights)
    read.clear()
    assert quantize_model(folder, out, chunks=1, types=types).validation.kld > 0
    assert 1 <= read[".safetensors"] / weights.stat().st_size <= most
    assert read[".safetensors", False] > 2 * read[".safetensors", True]


def test_a_reader_holds_only_what_fits(gguf_of, read):
    stored, name = open_model(gguf_of("llama")), "blk.1.ffn_up.weight"
    layer = sum(tensor.bytes for key, tensor in stored.tensors.items() if key.startswith("blk.0."))
    expected = stored.tensors[name].read(3, 9).tobytes()
    for memory, layers in ((0, 0), (layer, 1), (2 * layer, 2)):
        reader = LayerReader(stored, 2, None, Ops(memory=MemoryBudget(6 * memory)))
        read.clear()
        reader.hold(0, 1)
        assert reader.source.tensors[name].read(3, 9).tobytes() == expected
        assert read[".gguf", False] == layers * layer
        assert (read[".gguf", True] >= len(expected)) == (layers < 2)
