"""Calibration protects the key and the value of an attention sink, which is one token in hundreds."""

import numpy as np
import pytest
from support import golden
from support.ggufs import rewrite

import ggufsmith
from ggufsmith.formats.source import constant_tensor
from ggufsmith.kernels.codec import decode


def plant_sink(metadata, tensors):
    """Makes each head attend mostly to the BOS, whose embedding is unlike any other token's.

    Ordinary tokens fill the first half of the channels, and the BOS the second. Channel 0 is constant, and
    gives each query a large part in its head's slowest pair of RoPE, where the BOS's key has a large one too.
    """

    def values(name):
        return decode(tensors[name].read_all(), tensors[name].type)

    tensors["output.weight"] = tensors["token_embd.weight"]
    embedding = values("token_embd.weight")
    half = embedding.shape[1] // 2
    bos = metadata.read("tokenizer.ggml.bos_token_id", int)
    sink = embedding[bos].copy()
    sink[:half] = 0
    embedding[:, half:] = 0
    embedding[:, 0] = 0.1
    embedding[bos] = sink
    tensors["token_embd.weight"] = constant_tensor(embedding)
    metadata.put("tokenizer.ggml.add_bos_token", True)

    head_dim = embedding.shape[1] // metadata.read("llama.attention.head_count", int)
    for layer in range(metadata.read("llama.block_count", int)):
        queries = values(f"blk.{layer}.attn_q.weight")
        keys = values(f"blk.{layer}.attn_k.weight")
        queries[head_dim - 1 :: head_dim, 0] = 2
        keys[head_dim - 1 :: head_dim] += 0.5 * sink / np.linalg.norm(sink)
        tensors[f"blk.{layer}.attn_q.weight"] = constant_tensor(queries)
        tensors[f"blk.{layer}.attn_k.weight"] = constant_tensor(keys)


@pytest.fixture
def divergence(tmp_path, monkeypatch):
    """Rounds only the keys and the values, with an empty cache, and gives the file's KL divergence."""
    model = rewrite(golden.build("dense", tmp_path), tmp_path / "sink.gguf", plant_sink)

    def measure(name):
        monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / name))
        options = {"preset": "F32", "tensor_types": ["attn_[kv]=Q2_K"], "chunks": 4, "validation_chunks": 2}
        return ggufsmith.quantize_model(model, tmp_path / f"{name}.gguf", **options).validation.kld

    return measure


def test_the_weight_of_the_first_token_removes_most_of_the_divergence(divergence, monkeypatch):
    weighted = divergence("weighted")
    monkeypatch.setattr("ggufsmith.calibrate.hessian._SINK_WEIGHT", 1)
    assert weighted < 0.2 * divergence("plain")  # measured: 0.03 of it
