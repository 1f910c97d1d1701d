"""A cached result belongs to the contents that it was made from, and the cache harms no run and no file."""

import errno
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support.checkpoints import edit_json, edit_weights
from support.ggufs import rewrite

from ggufsmith import manage_cache, quantize_model
from ggufsmith.cache.keys import source_key
from ggufsmith.pipeline.opening import open_model

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def snapshot(tmp_path):
    (folder := tmp_path / "models--org--tiny/snapshots" / ("1" * 40)).mkdir(parents=True)
    return folder


@pytest.fixture
def result(text, out):
    def quantize(model, **more):
        options = {"calibration": text, "chunks": 1, "effort": "fast", "force": True}
        return quantize_model(model, out, **options | more).validation, out.read_bytes()

    return quantize


def assert_is_as_without_a_cache(result, model):
    found = result(model)
    manage_cache("clear")
    assert found == result(model)


def test_two_files_of_one_snapshot_share_no_result(gguf_of, snapshot, result):
    def swap(metadata, tensors):
        gate, up = "blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"
        tensors[gate], tensors[up] = tensors[up], tensors[gate]

    result(shutil.copy(gguf_of("llama"), snapshot / "a.gguf"))
    assert_is_as_without_a_cache(result, rewrite(gguf_of("llama"), snapshot / "b.gguf", swap))


def test_weights_saved_over_a_snapshot_share_no_result(checkpoint, snapshot, result):
    result(shutil.copytree(checkpoint("llama"), snapshot, dirs_exist_ok=True))
    edit_weights(snapshot, lambda tensors: tensors[UP].neg_())
    assert_is_as_without_a_cache(result, snapshot)


def test_a_key_says_which_file_of_a_folder_was_read(editable):
    tensors = load_file((folder := editable()) / "model.safetensors")
    save_file(tensors | {UP: -tensors[UP]}, folder / "tuned.safetensors")
    edit_json(folder / "config.json", {"transformers_weights": "tuned.safetensors"})
    before = source_key(open_model(folder))
    for old, new in (("model", "was"), ("tuned", "model"), ("was", "tuned")):
        (folder / f"{old}.safetensors").rename(folder / f"{new}.safetensors")
    assert source_key(open_model(folder)) != before


def test_only_what_we_made_is_removed(gguf_of, result):
    result(gguf_of("llama"))
    cache, entry = Path(os.environ["GGUFSMITH_CACHE"]), manage_cache().entries[0].path
    mine = [entry / "notes.txt", cache / "costs" / ("a" * 32) / "book.txt", cache / "digests/list.json"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    assert manage_cache("clear").entries == ()
    assert [path for path in mine if not path.exists()] == []


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_a_run_goes_on_when_the_caches_disk_fills(gguf_of, result, monkeypatch, caplog, effort):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected = result(gguf_of("llama"), effort=effort)
    manage_cache("clear")
    monkeypatch.setattr(zipfile._ZipWriteFile, "write", full)
    assert result(gguf_of("llama"), effort=effort) == expected
    assert "No space left on device, so the run goes on without the cache" in caplog.text


@pytest.mark.usefixtures("any_memory")
def test_states_spill_elsewhere_when_the_cache_cannot_be_written(gguf_of, text, result, monkeypatch):
    options = {"text": text, "chunks": 2, "effort": "balanced"}
    expected = result(gguf_of("llama"), **options)
    monkeypatch.setenv("GGUFSMITH_CACHE", str(text / "cache"))
    assert result(gguf_of("llama"), memory="1MB", **options) == expected
