from itertools import repeat
from types import SimpleNamespace

import numpy as np
import pytest
from support.checkpoints import edit_weights

from ggufsmith import OptionError
from ggufsmith.data.own_text import _Chunk, own_text
from ggufsmith.kernels.native import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.encoder import Tokenizer


def written(path, counts, seed=0, memory=1 << 30):
    source = open_model(path)
    return own_text(Model(source, CpuOps(2, True)), Tokenizer(source.metadata), counts, 48, seed, memory)


def test_a_models_own_text_depends_on_the_seed_alone(gguf_of, tmp_path, monkeypatch):
    first = written(gguf_of("llama3"), {"calibration": 4, "validation": 2})
    chunks = first["calibration"] + first["validation"]
    assert len(set(map(tuple, chunks))) == 6
    assert {(chunk[0], len(chunk)) for chunk in chunks} == {(0, 48)}
    assert first["calibration"][2][1] == 2  # a chat, which opens with <|turn|>
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path))
    assert written(gguf_of("llama3"), {"validation": 1}) == {"validation": first["validation"][:1]}
    assert written(gguf_of("llama3"), {"validation": 1}, seed=1) != {"validation": first["validation"][:1]}


def test_own_text_is_cached_until_a_weight_changes(editable, monkeypatch):
    folder = editable()
    first = written(folder, {"validation": 1})
    monkeypatch.setattr(Decoder, "step", lambda *arguments: 1 / 0)
    assert written(folder, {"validation": 1}) == first
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"][900, 3].add_(1))
    with pytest.raises(ZeroDivisionError):
        written(folder, {"validation": 1})


def test_a_model_too_large_to_sample_asks_for_texts(gguf_of):
    with pytest.raises(OptionError, match="to write its own text") as refusal:
        written(gguf_of("llama"), {"validation": 1}, memory=1000)
    assert "--calibration" in refusal.value.hint


def test_a_chunk_draws_by_probability_and_starts_again_after_a_stop():
    tokenizer = SimpleNamespace(stop_ids={3}, vocabulary=SimpleNamespace(suppressed=[1]))
    writer = _Chunk(repeat([7, 8]), 5000, tokenizer, np.random.default_rng(0), lambda amount: None)
    while not writer.ended_by:
        writer.advance(SimpleNamespace(probabilities=np.float32([[0.3, 0.5, 0.15, 0.05]])), 0)
    counts = np.bincount(writer.tokens)
    np.testing.assert_allclose(counts[:4] / counts[:4].sum(), [0.6, 0, 0.3, 0.1], atol=0.02)
    stop = writer.tokens.index(3)
    assert writer.tokens[:2] == writer.tokens[stop + 1 : stop + 3] == [7, 8]
