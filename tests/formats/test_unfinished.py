"""A download that set its file's size and stopped, against sound files that end in zeros."""

import os

import numpy as np
import pytest

from ggufsmith import InputError
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout, gguf_writer
from ggufsmith.formats.imatrix import Entry, Imatrix, read_imatrix, write_imatrix
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import constant_tensor

FULL = np.ones((256, 256), np.float32)


def write(path, last, kind="model"):
    metadata = Metadata()
    metadata.put("general.type", kind)
    arrays = {"blk.0.ffn_down.weight": FULL, "blk.0.ffn_gate.weight": FULL, **last}
    tensors = {name: constant_tensor(values) for name, values in arrays.items()}
    with gguf_writer(path, GgufLayout(metadata, tensors)) as write_rows:
        for name, tensor in tensors.items():
            write_rows(name, 0, tensor.read_all())
    return path


def stop_early(path, missing):
    size = path.stat().st_size
    os.truncate(path, size - missing)
    os.truncate(path, size)
    return size - missing


def ending_in_zeros(rows):
    return np.concatenate([FULL[rows:], 0 * FULL[:rows]])


@pytest.mark.parametrize(
    ("last", "missing", "tensor"),
    [
        ("blk.0.ffn_up.weight", 5000, "ffn_up"),
        ("blk.0.ffn_up.weight", 1 << 16, "ffn_up"),
        ("blk.0.ffn_up.weight", FULL.nbytes + 1024, "ffn_gate"),
        ("blk.0.ffn_up.weight", 2 * FULL.nbytes, "ffn_down"),
        ("output.weight", 100_000, "output"),
    ],
)
def test_a_zero_tail_is_refused_with_its_start(out, last, missing, tensor):
    start = stop_early(write(out, {last: FULL}), missing)
    with pytest.raises(InputError, match=f"unfinished download.* byte {start:,}, in .*{tensor}"):
        read_gguf(out)


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("model", {"output.bias": np.zeros(50_000)}),
        ("model", {"blk.0.ffn_up.weight": 0 * FULL, "blk.0.ffn_up.bias": np.zeros(256)}),
        ("model", {"output.weight": ending_in_zeros(100), "output.bias": np.zeros(256)}),
        ("model", {"blk.0.ffn_up.weight": ending_in_zeros(8)}),
        ("model", {"blk.0.ffn_up_exps.weight": np.stack([FULL, 0 * FULL])}),
        ("adapter", {"a.lora_b": 0 * FULL, "b.lora_b": 0 * FULL}),
    ],
    ids=["bias", "untrained", "spare tokens", "padded width", "unused expert", "adapter"],
)
def test_a_sound_file_may_end_in_zeros(out, kind, last):
    assert last.keys() < read_gguf(write(out, last, kind)).tensors.keys()


@pytest.mark.parametrize(("name", "message"), [("i.gguf", "sums over no tokens"), ("i.dat", "ends in zeros")])
def test_an_imatrix_may_end_in_idle_experts_but_not_inside_an_entry(tmp_path, name, message):
    entries = {"a": Entry(FULL, FULL[0]), "b": Entry(ending_in_zeros(100), ending_in_zeros(100)[:, 0])}
    write_imatrix(Imatrix("", entries, ("text",), 1, 512), path := tmp_path / name)
    assert read_imatrix(path).entries["b"].means().min() == 1
    stop_early(path, 200_000)
    with pytest.raises(InputError, match=message):
        read_imatrix(path)
