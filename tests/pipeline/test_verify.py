"""Faults planted in a sound file, and what llama.cpp makes of them."""

import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support.ggufs import rewrite

import ggufsmith
from ggufsmith.formats.blocks import F16
from ggufsmith.formats.metadata import Kind, Value
from ggufsmith.formats.source import LazyTensor

Q, DOWN, NORM = "blk.1.attn_q.weight", "blk.0.ffn_down_exps.weight", "blk.0.attn_norm.weight"


@pytest.fixture(scope="module")
def theirs(gguf_of, llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "q4.gguf"
    llama.run("quantize", gguf_of("mixtral"), path, "Q4_0", 1)
    return path


def key(name, kind, data):
    return lambda metadata, _: metadata.update({name: Value(kind, data)})


def rows(name, change):
    def plant(_, tensors):
        changed = np.ascontiguousarray(change(tensors[name].read_all()))
        tensors[name] = replace(tensors[name], read=lambda start, stop: changed[start:stop])

    return plant


def infinite_scale(data):
    data[3, :2] = np.array([np.inf], np.float16).view(np.uint8)
    return data


def halved_scales(data):
    data.view(np.float16)[:, ::9] /= 2
    return data


def half_norm(_, tensors):
    data = tensors[NORM].read_all().view(np.float32).astype(np.float16).view(np.uint8)
    tensors[NORM] = LazyTensor(tensors[NORM].shape, F16, lambda *_: data)


def swap_tokens(metadata, _):
    tokens = metadata["tokenizer.ggml.tokens"].data
    tokens[500], tokens[501] = tokens[501], tokens[500]


def failures(result):
    return [f"{check.check}: {check.detail}" for check in result.checks if check.status == "failed"]


def test_a_sound_file_passes_with_the_errors_that_gguf_finds(theirs, checkpoint, gguf_of):
    result = ggufsmith.verify_model(theirs, reference=checkpoint("mixtral"))
    assert result.ok
    assert [check.check for check in result.checks if check.status != "ok"] == [
        "chat template"
    ]  # it has none
    rounded, original = (
        {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
        for path in (theirs, gguf_of("mixtral"))
    )
    errors = {name: np.linalg.norm(rounded[name] - x) / np.linalg.norm(x) for name, x in original.items()}
    assert {tensor.name: tensor.error for tensor in result.tensors} == pytest.approx(errors, rel=1e-3)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (key("llama.block_count", Kind.INT32, 2), "metadata: llama.block_count is int32"),
        (key("llama.rope.freq_base", Kind.FLOAT64, 1e4), "metadata: llama.rope.freq_base is float64"),
        (key("general.name", Kind.STRING, "Phi3 tuned"), "tokenizer: llama.cpp takes the model for Phi-3"),
        (lambda metadata, _: metadata.pop("llama.attention.layer_norm_rms_epsilon"), "lacks the key"),
        (lambda _, tensors: tensors.pop(Q), f"lacks the tensor {Q}"),
        (lambda _, tensors: tensors.update({"blk.2.attn_q.weight": tensors[Q]}), "and yet blk.2"),
        (lambda _, tensors: tensors.update({"blk.0.extra.weight": tensors[Q]}), "does not use: blk.0"),
        (lambda _, tensors: tensors.update({"x" * 64: tensors[Q]}), "a name may have 63 bytes"),
        (rows(Q, infinite_scale), f"NaN or infinite: {Q}"),
        (half_norm, f"in F32: {NORM}"),
    ],
)
def test_what_llama_cpp_refuses_fails(theirs, llama, text, out, plant, message):
    result = ggufsmith.verify_model(rewrite(theirs, out, plant))
    assert not result.ok
    assert message in failures(result)[0]
    with pytest.raises(AssertionError):
        llama.log_probs(out, text)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (rows(Q, lambda data: data.reshape(2, -1, data.shape[1]).swapaxes(0, 1).reshape(data.shape)), Q),
        (rows(Q, halved_scales), f"{Q} is off by 50"),
        (rows(DOWN, lambda data: np.concatenate([data[:-256], data[:256]])), f"{DOWN}, in rows 1792 to 2047"),
        (rows(NORM, lambda data: (data.view(np.float32) + 1).view(np.uint8)), NORM),
        (key("llama.rope.freq_base", Kind.FLOAT32, 5.0), "settings: llama.rope.freq_base is 5.0"),
        (key("llama.rope.scaling.factor", Kind.FLOAT32, 4.0), "only one has: llama.rope.scaling.factor"),
        (key("tokenizer.ggml.add_bos_token", Kind.BOOL, False), "token ids: before and after a text"),
        (swap_tokens, "token ids: token 500"),
        (lambda _, tensors: tensors.pop("output.weight"), "tensor errors: output.weight"),
    ],
)
def test_what_llama_cpp_misreads_is_traced_with_a_reference(theirs, gguf_of, out, plant, message):
    assert ggufsmith.verify_model(rewrite(theirs, out, plant)).ok
    assert message in failures(ggufsmith.verify_model(out, reference=gguf_of("mixtral")))[0]


def test_a_damaged_reference_is_refused(theirs, out):
    with pytest.raises(ggufsmith.InputError, match=f"{Q} in {out} has values that are NaN"):
        ggufsmith.verify_model(theirs, reference=rewrite(theirs, out, rows(Q, infinite_scale)))


def test_a_wrong_split_rule_is_traced_to_a_text(gguf_of, out):
    rewrite(gguf_of("llama"), out, key("tokenizer.ggml.pre", Kind.STRING, "gpt-2"))
    [failure] = failures(ggufsmith.verify_model(out, reference=gguf_of("llama")))
    assert failure.startswith("token ids: in '")


@pytest.mark.parametrize("preset", ["IQ1_S", "TQ2_0", "Q8_0"])
def test_the_coarsest_and_finest_types_pass(gguf_of, imatrix_of, out, preset):
    ggufsmith.quantize_model(
        gguf_of("llama"), out, preset=preset, imatrix=imatrix_of("llama"), validate=False
    )
    assert not failures(ggufsmith.verify_model(out, reference=gguf_of("llama")))
    assert not failures(ggufsmith.verify_model(gguf_of("llama"), reference=out))


def test_a_fine_tensor_that_makes_up_for_coarse_ones_is_only_a_warning(gguf_of, text, out):
    options = {"effort": "best", "calibration": text, "chunks": 1, "validate": False}
    ggufsmith.quantize_model(
        gguf_of("llama"), out, preset="Q2_K", tensor_types=["attn_output=Q8_0"], **options
    )
    result = ggufsmith.verify_model(out, reference=gguf_of("llama"))
    assert result.ok
    assert "making up for coarser" in result.checks[-1].detail


def test_a_list_left_longer_than_the_layers_is_named(llama, gguf_of, out):
    llama.run("quantize", "--prune-layers", 3, gguf_of("nemotron_h"), out, "F16", 1)  # the last
    assert re.search(
        r"head_count_kv has 4 entries, for 3 layers", "".join(failures(ggufsmith.verify_model(out)))
    )


def test_a_table_of_integers_is_read_and_copied(tmp_path, out):
    table = np.arange(64 * 256, dtype=np.int32).reshape(64, 256)
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "xing4_0")
    writer.add_block_count(1)
    writer.add_tensor("blk.0.ffn_gate_tid2eid.weight", table)
    writer.add_tensor("blk.0.ffn_up.weight", table.astype(np.float32) / 1e4)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    ggufsmith.quantize_model(path, out, preset="Q8_0", validate=False)
    assert [tensor.type for tensor in ggufsmith.inspect_model(out).tensors] == ["I32", "Q8_0"]
    np.testing.assert_array_equal(gguf.GGUFReader(out).tensors[0].data, table)
    assert all(tensor.ok for tensor in ggufsmith.verify_model(out, reference=path).tensors)
