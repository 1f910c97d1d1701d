"""Shards, checked by the gguf package and by llama.cpp."""

from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import edit_weights
from support.ggufs import stored

import ggufsmith
from ggufsmith import OptionError, OutputError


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


@pytest.mark.parametrize("limit", [{"split_max_size": "600kB"}, {"split_max_tensors": 8}])
def test_llama_gguf_split_merges_our_shards(gguf_of, llama, out, tmp_path, limit):
    file = ggufsmith.split_model(gguf_of("llama"), out, **limit)
    llama.run("gguf-split", "--merge", file.path, tmp_path / "merged.gguf")
    assert len(file.files) > 2
    assert stored(tmp_path / "merged.gguf") == stored(gguf_of("llama"))


@pytest.mark.parametrize(
    "flags", [("--split-max-size", "2M"), ("--split-max-tensors", 8, "--no-tensor-first-split")]
)
def test_the_shards_of_llama_gguf_split_merge_to_the_original(gguf_of, llama, out, tmp_path, flags):
    llama.run("gguf-split", *flags, gguf_of("llama"), tmp_path / "model")
    file = ggufsmith.merge_model(max(tmp_path.glob("*.gguf")), out.parent)
    assert file.files == (out,)
    assert out.read_bytes() == gguf_of("llama").read_bytes()


def test_shards_by_count_are_those_of_llama_gguf_split(gguf_of, llama, out, tmp_path):
    llama.run("gguf-split", "--split-max-tensors", 8, gguf_of("llama"), tmp_path / "model")
    files = ggufsmith.split_model(gguf_of("llama"), out, split_max_tensors=8).files
    assert {p.name: stored(p) for p in files} == {p.name: stored(p) for p in tmp_path.glob("*.gguf")}


def test_splitting_never_replaces_its_own_input(gguf_of, out):
    first = ggufsmith.split_model(gguf_of("llama"), out, split_max_tensors=8).path
    with pytest.raises(OutputError, match="is the input"):
        ggufsmith.split_model(first, out, split_max_tensors=8, force=True)


@pytest.mark.parametrize("stale", [0, 1, -1])
def test_shards_of_two_runs_are_refused_together(editable, out, stale):
    files = ggufsmith.convert_model(folder := editable(), out, split_max_size="1.5MB").files
    older = files[stale].read_bytes()
    edit_weights(folder, lambda tensors: [x.neg_() for x in tensors.values()])
    ggufsmith.convert_model(folder, out, split_max_size="1.5MB", force=True)
    files[stale].write_bytes(older)
    for command in (ggufsmith.verify_model, lambda path: ggufsmith.merge_model(path, out)):
        with pytest.raises(ggufsmith.InputError, match="written by different runs"):
            command(files[0])


def test_shards_that_are_half_replaced_do_not_load_in_llama_cpp(gguf_of, out, monkeypatch):
    """It needs the first shard, so that is absent for as long as old and new lie together."""
    first = ggufsmith.convert_model(gguf_of("llama"), out, split_max_size="1.5MB").path
    rename = Path.replace
    present = []

    def watched_rename(path, target):
        if target.suffix == ".gguf":  # the record of the unfinished run is renamed too, before any shard
            present.append(first.exists())
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", watched_rename)
    ggufsmith.convert_model(gguf_of("llama"), out, split_max_size="1.5MB", force=True)
    assert present == [False] * len([*out.parent.glob("*.gguf")])
    assert first.exists()


def test_our_shards_may_be_split_anew_by_llama_gguf_split(gguf_of, llama, out, tmp_path):
    first = ggufsmith.split_model(gguf_of("llama"), out, split_max_tensors=8).path
    llama.run("gguf-split", "--merge", first, tmp_path / "merged")
    llama.run("gguf-split", "--split-max-tensors", 5, tmp_path / "merged", tmp_path / "again")
    assert ggufsmith.verify_model(min(tmp_path.glob("again*"))).ok
