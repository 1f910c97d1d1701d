"""Shards, judged by the gguf package and by llama.cpp."""

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith import OptionError, OutputError


def stored(*paths):
    return {
        t.name: (t.tensor_type, t.data.tobytes()) for path in paths for t in gguf.GGUFReader(path).tensors
    }


def test_shards_keep_to_their_size_and_run_as_the_whole_file_does(gguf_of, llama, text, out):
    whole = gguf_of("llama")
    file = ggufsmith.convert_model(whole, out, split_max_size="1.5MB")
    assert list(file.files) == sorted(out.parent.iterdir())
    assert file.path.name == f"model-00001-of-{len(file.files):05}.gguf"
    sizes = [path.stat().st_size for path in file.files]
    assert max(sizes) <= 1_500_000 < file.size == sum(sizes)
    assert stored(*file.files) == stored(whole)
    assert np.array_equal(llama.log_probs(file.path, text)[1], llama.log_probs(whole, text)[1])


def test_a_tensor_larger_than_a_shard_has_its_own(gguf_of, out, caplog):
    file = ggufsmith.convert_model(gguf_of("llama"), out, split_max_size="600kB")
    assert "token_embd.weight cannot be divided" in caplog.text
    large = [path for path in file.files if path.stat().st_size > 600_000]
    assert {len(stored(path)) for path in large} == {1}


def test_a_model_that_fits_in_one_shard_is_a_plain_file(gguf_of, out):
    assert ggufsmith.convert_model(gguf_of("llama"), out, split_max_size="1GB").files == (out,)


def test_a_budget_holds_for_the_shards_together(gguf_of, text, out):
    options = {"calibration": text, "text": text, "chunks": 1, "split_max_size": "100kB"}
    file = ggufsmith.quantize_model(gguf_of("llama"), out, size="900kB", **options)
    assert len(file.files) > 5
    assert 850_000 < file.size == sum(path.stat().st_size for path in file.files) <= 900_000
    assert 0 < file.validation.kld < 1


def test_no_shard_is_written_if_one_is_in_the_way(gguf_of, out):
    planned = ggufsmith.quantize_model(
        gguf_of("llama"), out, preset="Q8_0", split_max_size="1MB", dry_run=True
    )
    planned.files[-1].write_bytes(b"older")
    with pytest.raises(OutputError, match=f"{planned.files[-1].name} already exists"):
        ggufsmith.convert_model(gguf_of("llama"), out, type="q8_0", split_max_size="1MB")
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"older"]


def test_a_size_without_its_unit_is_refused(gguf_of, out):
    with pytest.raises(OptionError, match="only 48 bytes"):
        ggufsmith.convert_model(gguf_of("llama"), out, split_max_size="48")
