"""GGUFs in which a converter has joined matrices that meet one input, or has added idle tensors."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import adapters
from support.gguf_keys import LOADED_NAMES
from support.ggufs import rewrite
from support.layouts import DEFAULT_JOINS, EXPERT_JOIN, QKV_JOIN, joined, values
from support.newest import Refused
from support.running import distance, our_logits

import ggufsmith
from ggufsmith.arch.registry import family_of_gguf, is_encoder
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import read_imatrix
from ggufsmith.formats.source import constant_tensor
from ggufsmith.quant.planner import Overrides, make_plan
from ggufsmith.quant.presets import PRESETS
from ggufsmith.verify.builds import refused_joins, strays

TOKENS = torch.randint(800, (1, 48), generator=torch.Generator().manual_seed(0))
BY_DEFAULT = ["qwen35", pytest.param("qwen4exp", marks=pytest.mark.full)]


@pytest.fixture
def joined_file(gguf_of, tmp_path):
    return lambda name, joins=DEFAULT_JOINS: rewrite(gguf_of(name), tmp_path / "joined.gguf", joined(joins))


def details(verification, status):
    return [check.detail for check in verification.checks if check.status == status]


@pytest.mark.parametrize("name", BY_DEFAULT)
def test_the_newest_converters_layout_runs_and_is_sound(joined_file, gguf_of, checkpoint, name):
    file = joined_file(name)
    assert torch.equal(our_logits(file, TOKENS), our_logits(gguf_of(name), TOKENS))
    for model, reference in ((file, checkpoint(name)), (gguf_of(name), file)):
        found = ggufsmith.verify_model(model, reference=reference)
        assert found.ok
        assert {each.name for each in found.tensors} == read_gguf(model).tensors.keys()
        assert any("joined tensors since" in text for text in details(found, "warning")) == (model == file)


def test_verify_finds_parts_that_are_joined_in_the_wrong_order(joined_file, gguf_of):
    file = joined_file("qwen35", {"ssm_beta_alpha": ("ssm_alpha", "ssm_beta")})
    [fault] = details(ggufsmith.verify_model(file, reference=gguf_of("qwen35")), "failed")
    assert fault.startswith("blk.0.ssm_beta_alpha.weight is off by")


@pytest.mark.full
@pytest.mark.parametrize("name", LOADED_NAMES)
def test_each_join_runs_and_verifies_where_llama_cpp_takes_it(newest, gguf_of, out, name):
    source = read_gguf(gguf_of(name))
    run = newest.states if is_encoder(source) else newest.logits
    assert refused_joins(source) == []
    for whole, parts in (DEFAULT_JOINS | QKV_JOIN | EXPERT_JOIN).items():
        if not any(all(f"blk.{i}.{part}.weight" in source.tensors for part in parts) for i in range(4)):
            continue
        out.unlink(missing_ok=True)
        rewrite(gguf_of(name), out, joined({whole: parts}))
        found = ggufsmith.verify_model(out, reference=gguf_of(name))
        try:
            expected = run(out, TOKENS[0].tolist())
        except Refused:
            assert not found.ok or "cannot run" in details(found, "skipped")[0], whole
            continue
        assert found.ok, whole
        assert len(found.tensors) == len(read_gguf(out).tensors)
        assert ggufsmith.verify_model(gguf_of(name), reference=out).ok
        assert distance(our_logits(out, TOKENS)[0], expected) < 0.005, whole


@pytest.mark.parametrize("name", BY_DEFAULT)
def test_an_imatrix_serves_both_layouts(joined_file, gguf_of, imatrix_of, text, out, name):
    """llama-quantize looks an entry up by its tensor's name."""
    file = joined_file(name)
    of_joined = read_imatrix(ggufsmith.compute_imatrix(file, out, texts=text, chunks=2).path).entries
    of_split = read_imatrix(imatrix_of(name)).entries
    assert of_joined.keys() == of_split.keys() >= {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_alpha.weight"}
    for key, entry in of_joined.items():
        np.testing.assert_allclose(entry.means(), of_split[key].means(), rtol=0.1, err_msg=key)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "joins"), [("qwen35", DEFAULT_JOINS), ("qwen4exp", DEFAULT_JOINS), ("kimi-linear", QKV_JOIN)]
)
def test_a_joined_file_is_quantized(newest, joined_file, text, out, name, joins):
    file = joined_file(name, joins)
    tokens = ggufsmith.tokenize_file(file, text)[:128]

    def error(**options):
        ggufsmith.quantize_model(file, out, validate=False, force=True, **options)
        assert ggufsmith.verify_model(out, reference=file).ok
        return np.median(np.square(newest.logits(out, tokens) - newest.logits(file, tokens)).mean(1))

    uncalibrated = error(preset="Q4_0", calibration="none")
    assert error(preset="Q4_0", calibration=text, chunks=8) < 0.9 * uncalibrated
    assert error(size=out.stat().st_size, calibration=text, chunks=2) < uncalibrated

    source = read_gguf(ggufsmith.convert_model(file, out, type="f16", force=True).path)
    for preset in (PRESETS[key] for key in ("Q4_K_M", "Q3_K_M", "Q2_K", "IQ4_XS")):
        plan = make_plan(source, preset, Overrides(), has_imatrix=False).tensors
        assert {key: x.type.name for key, x in plan.items()} == newest.planned_types(out, preset.file_type)


@pytest.mark.full
def test_an_adapter_of_the_separate_matrices_is_refused_as_in_llama_cpp(
    newest, joined_file, checkpoint, tmp_path, out
):
    adapters.train(checkpoint("qwen35"), tmp_path / "adapter", target_modules=["in_proj_qkv"])
    lora = ggufsmith.convert_model(tmp_path / "adapter", out, adapter_only=True).path
    file = joined_file("qwen35")
    with pytest.raises(Refused):
        newest.logits(file, [1, 2], lora)
    with pytest.raises(ggufsmith.UnsupportedError, match=r"holds those weights as blk\.0\.attn_qkv_gate"):
        ggufsmith.generate_text(file, "a", lora=[lora], tokens=1)


def with_cache_scales(metadata, tensors):
    for name in ("attn_k.k_scale", "attn_v.v_scale", "attn_k.input_scale"):
        tensors[f"blk.0.{name}"] = constant_tensor(np.array([3.0]))


def likely_shape(source, name):
    """Of a bias or a scale that a model lacks."""
    weight = source.tensors.get(f"{name.rpartition('.')[0]}.weight")
    if name.endswith(".bias") and weight:
        return weight.shape[:-1] or weight.shape
    if "_exps" in name or "exp_probs" in name:
        return (source.metadata[f"{source.metadata.architecture}.expert_count"].data,)
    return (1,)


def test_the_scales_of_an_fp8_cache_change_nothing_and_are_kept(gguf_of, tmp_path, out):
    file = rewrite(gguf_of("llama"), tmp_path / "scaled.gguf", with_cache_scales)
    assert torch.equal(our_logits(file, TOKENS), our_logits(gguf_of("llama"), TOKENS))
    ggufsmith.quantize_model(file, out, preset="Q8_0", validate=False)
    assert values(read_gguf(out).tensors["blk.0.attn_k.k_scale"]) == 3
    assert ggufsmith.verify_model(out, reference=gguf_of("llama")).ok


@pytest.mark.full
@pytest.mark.parametrize("name", LOADED_NAMES)
def test_each_optional_tensor_is_obeyed_or_refused_and_is_never_called_a_fault(newest, gguf_of, out, name):
    """Of those that llama.cpp looks for in vain, the first of each role. Where we accept one, llama.cpp must
    give our result."""
    source = read_gguf(gguf_of(name))
    absent = [key for key in newest.requested_tensors(gguf_of(name)) if key not in source.tensors]
    accepted = {}
    for key in {re.sub(r"\d+", "", key, count=1): key for key in reversed(absent)}.values():
        tensor = constant_tensor(np.random.default_rng(0).uniform(0.5, 1.5, likely_shape(source, key)))
        changed = replace(source, tensors={**source.tensors, key: tensor})
        assert strays(changed) == []
        with suppress(ggufsmith.GgufsmithError):
            family_of_gguf(source.metadata).check(changed)
            accepted[key] = tensor
    rewrite(gguf_of(name), out, lambda _, tensors: tensors.update(accepted))
    expected = (newest.states if is_encoder(source) else newest.logits)(out, TOKENS[0].tolist())
    assert distance(our_logits(out, TOKENS)[0], expected) < 0.005, accepted.keys()
