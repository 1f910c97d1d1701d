"""Imatrix files as the newest llama-imatrix and ik_llama.cpp write them."""

from dataclasses import replace

import numpy as np
import pytest
from support.gguf_keys import LOADED_NAMES
from support.ggufs import rewrite, stored
from support.layouts import joined

import ggufsmith
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import Entry, Imatrix, read_imatrix, write_imatrix
from ggufsmith.formats.source import constant_tensor
from ggufsmith.quant.importance import fit_entries


def quantized(model, imatrix, out):
    ggufsmith.quantize_model(model, out, preset="Q4_0", imatrix=imatrix, validate=False, force=True)
    return stored(out)


def test_entries_that_are_of_no_weight_are_passed_over(llama, gguf_of, imatrix_of, tmp_path, out):
    model = gguf_of("deepseek3")
    rest = read_imatrix(imatrix_of("deepseek3"))
    odd = rest.entries.pop("blk.0.attn_k_b.weight")
    extra = dict.fromkeys(("blk.0.attn_k_b.weight (reshaped)", "blk.0.attn_kv_b.weight"), odd)
    write_imatrix(rest, tmp_path / "rest.dat")
    write_imatrix(replace(rest, entries=rest.entries | extra), tmp_path / "ik.dat")
    llama.run("quantize", "--imatrix", tmp_path / "ik.dat", model, tmp_path / "theirs.gguf", "Q4_0", 1)
    assert quantized(model, tmp_path / "ik.dat", out) == quantized(model, tmp_path / "rest.dat", out)


def test_the_newest_forms_statistics_are_passed_over(gguf_of, imatrix_of, tmp_path, out):
    def add_statistics(metadata, tensors):
        metadata.put("imatrix.stats_schema", ["sum_sq", "mean", "gain"])
        for name in [name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")]:
            tensors[f"{name}.in_sum"] = constant_tensor(-np.ones(tensors[f"{name}.in_sum2"].shape))
            tensors[f"{name}.stats"] = constant_tensor(np.array([1, -1, np.nan]))

    newer = rewrite(imatrix_of("llama"), tmp_path / "newer.gguf", add_statistics)
    assert quantized(gguf_of("llama"), newer, out) == quantized(gguf_of("llama"), imatrix_of("llama"), out)


def collected(newest, file):
    entries = newest.imatrix(file, [*range(10, 58)])
    return Imatrix("theirs", {k: Entry(*map(np.float32, pair)) for k, pair in entries.items()}, (), 1, 48)


@pytest.mark.full
@pytest.mark.parametrize("name", LOADED_NAMES)
def test_all_that_the_newest_collects_is_used(newest, gguf_of, name):
    imatrix = collected(newest, gguf_of(name))
    assert fit_entries(imatrix, read_gguf(gguf_of(name)).tensors).keys() == imatrix.entries.keys()


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen35", "qwen4exp"])
def test_what_it_collects_in_one_layout_serves_the_other(newest, gguf_of, out, name):
    files = gguf_of(name), rewrite(gguf_of(name), out, joined())
    for measured, other in (files, files[::-1]):
        found = fit_entries(collected(newest, measured), read_gguf(other).tensors)
        expected = collected(newest, other).entries
        assert found.keys() == expected.keys()
        for key, entry in expected.items():
            np.testing.assert_allclose(found[key].ravel(), entry.means().ravel(), rtol=0.01)
