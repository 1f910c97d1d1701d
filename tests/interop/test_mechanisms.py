"""Indexers that make real choices, loops, hashed tables, and their families' packed forms."""

import shutil

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, edit_weights, their_logits
from support.ggufs import rewrite
from support.models import SPARSE
from support.running import our_logits
from transformers.core_model_loading import Inkling2LoopDequantizeExperts
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import ggufsmith
from ggufsmith.arch.views import join_rows, reshape
from ggufsmith.base.machine import Resources
from ggufsmith.calibrate.capture import Capture, layer_groups
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.backend import open_backend

TOKENS = torch.randint(800, (2, 270), generator=torch.Generator().manual_seed(0))
TOKENS[0, [5, 40, 41]] = 44  # which ends qwen4exp's n-grams


@pytest.mark.parametrize("name", SPARSE)
def test_an_indexer_chooses_as_in_transformers(checkpoint, gguf_of, name):
    expected = their_logits(checkpoint(name), TOKENS)
    torch.testing.assert_close(our_logits(gguf_of(name), TOKENS), expected, atol=1e-4, rtol=0)
    assert (our_logits(gguf_of(name.removesuffix("-sparse")), TOKENS) - expected).abs().max() > 0.1


@pytest.mark.full
@pytest.mark.parametrize("name", SPARSE)
def test_an_indexer_chooses_as_in_llama_cpp(newest, gguf_of, name):
    found = newest.logits(gguf_of(name), TOKENS[0].tolist())
    assert np.abs(found - our_logits(gguf_of(name), TOKENS[:1])[0].numpy()).max() < 0.005


@pytest.mark.full
@pytest.mark.parametrize("name", [*SPARSE, "kimi-linear", "inkling2-loop"])
def test_a_budget_makes_a_recipe_that_gives_the_same_file(gguf_of, text, out, name):
    options = {"calibration": text, "chunks": 1, "validate": False}
    bpw = 10 if name == "glm5-next-sparse" else 7.5  # whose indexer llama.cpp leaves unquantized
    first = ggufsmith.quantize_model(gguf_of(name), out, bpw=bpw, **options)
    assert {x.type for x in first.tensors if ".indexer" in x.name} <= {"Q8_0", "F32"}
    again = ggufsmith.quantize_model(gguf_of(name), out.with_name("again.gguf"), recipe=out, **options)
    assert [x.type for x in again.tensors] == [x.type for x in first.tensors]
    assert ggufsmith.verify_model(out, reference=gguf_of(name)).ok


def test_a_looped_matrix_is_calibrated_on_every_iteration(gguf_of):
    with open_backend(Resources()) as backend:
        model = backend.model(open_model(gguf_of("inkling2-loop")))
        capture = Capture(model, TOKENS[:, :20].tolist())
        rows = [
            (x.names[0], sum(map(len, x.batches)))
            for depths in layer_groups(model)
            for captured in capture.sublayers(depths)
            for x in captured.inputs
            if x.names[0].endswith("attn_q.weight")
        ]
    assert rows == [(f"blk.{layer}.attn_q.weight", count) for layer, count in enumerate((40, 120, 120))]


def padded(*names):
    def change(metadata, tensors):
        for name in names:
            table = tensors[name]
            tensors[name] = join_rows([table, table], (2 * table.rows, table.columns))

    return change


def joined(metadata, tensors):
    tensors |= {
        name: reshape(x, (x.rows, x.columns)) for name, x in tensors.items() if "attn_output_a" in name
    }
    metadata.put("deepseek4.attention.compress_ratios", [0, 4, 128, 0])
    metadata.put("deepseek4.swiglu_clamp_exp", [1.5] * 3)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen4exp", padded("per_layer_token_embd.weight")),
        ("inkling2", padded("token_embd.weight", "output.weight")),
        ("deepseek4", joined),
    ],
)
def test_the_layout_of_llama_cpps_converter_is_run_and_quantized(gguf_of, text, out, name, change):
    file = rewrite(gguf_of(name), out.with_name("theirs.gguf"), change)
    assert torch.equal(our_logits(file, TOKENS), our_logits(gguf_of(name), TOKENS))
    assert ggufsmith.quantize_model(file, out, calibration=text, chunks=2).validation.kld < 0.05


@pytest.mark.full
def test_pairs_outside_the_sections_still_rotate_in_llama_cpp(newest, editable, out):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [24, 12, 12]}
    folder = editable("qwen3vl")
    edit_json(folder / "config.json", {"rope_parameters": rope})
    found = newest.logits(ggufsmith.convert_model(folder, out).path, TOKENS[1].tolist())
    assert np.abs(found - their_logits(folder, TOKENS)[1].numpy()).max() < 0.005
    assert open_model(folder).original.settings == {"sections": (24, 12, 12)}


def test_a_table_of_experts_that_are_not_there_is_refused(editable, out):
    folder = editable("deepseek4")
    edit_weights(folder, lambda x: x["model.layers.0.ffn.gate.tid2eid"][7].fill_(4))
    with pytest.raises(ggufsmith.InputError, match=r"tid2eid.* experts"):
        ggufsmith.convert_model(folder, out)


def unpacks_alike(editable, name, pack):
    """`pack` gives a tensor's parts by name and what they stand for, or None."""
    torch.manual_seed(0)
    folder = editable(name)
    decoded = {}

    def packed(tensors):
        for key in [*tensors]:
            if found := pack(key, tensors[key]):
                tensors |= found[0]
                decoded[key] = found[1]

    plain = folder.with_name("plain")
    shutil.copytree(folder, plain)
    edit_weights(folder, packed)
    edit_weights(plain, lambda tensors: tensors.update(decoded))
    assert decoded
    return folder, our_logits(plain, TOKENS[:, :30])


def test_deepseek_4s_experts_keep_their_four_bits(editable, out):
    def pack(key, weight):
        stem = key.removesuffix("weight")
        (rows, columns) = weight.shape if weight.ndim == 2 else (0, 0)
        if ".experts." in key:
            codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            grid = (rows, columns // 32)
        elif key.endswith("wkv.weight"):
            codes = (weight * 64).to(torch.float8_e4m3fn)
            grid = (rows // 128, columns // 128)
        else:
            return None
        scales = torch.randint(119, 122, grid, dtype=torch.uint8)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {key: codes, f"{stem}scale": scales.view(torch.float8_e8m0fnu)}, values

    folder, expected = unpacks_alike(editable, "deepseek4", pack)
    edit_json(folder / "config.json", {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"})
    torch.testing.assert_close(our_logits(folder, TOKENS[:, :30]), expected, atol=1e-4, rtol=0)
    ggufsmith.quantize_model(folder, out, preset="Q8_0", calibration="none", validate=False)
    assert {x.type.name for name, x in read_gguf(out).tensors.items() if "_exps" in name} == {"MXFP4"}


def test_inklings_experts_are_decoded_as_in_transformers(editable):
    def pack(key, weight):
        if not key.endswith(("w13_weight", "w2_weight")):
            return None
        names = [key + end for end in ("", "_scale", "_amax", "_outer_scale_denominator")]
        (experts, rows, columns) = weight.shape
        byte = {"dtype": torch.uint8}
        if "w13" in key:
            scales = torch.randint(1, 9, (experts, rows, columns // 16)).to(torch.float8_e4m3fn)
            factors = 2.0 ** -torch.arange(experts), torch.tensor(64.0)
            parts = torch.randint(256, (experts, rows, columns // 2), **byte), scales, *factors
        else:
            parts = (
                (weight * 64).to(torch.float8_e4m3fn),
                torch.randint(119, 122, (experts, rows, columns // 32), **byte),
            )
        stored = dict(zip(names, parts, strict=False))
        return stored, Inkling2LoopDequantizeExperts().convert(stored, names, ["x"])["x"].float()

    folder, expected = unpacks_alike(editable, "inkling2-loop", pack)
    (folder / "hf_quant_config.json").write_text('{"model": {"parameter_groups": []}}')
    torch.testing.assert_close(our_logits(folder, TOKENS[:, :30]), expected, atol=1e-4, rtol=0)
