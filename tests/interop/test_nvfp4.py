"""Rounding to NVFP4, whose matrices each have a `.scale` tensor."""

import functools

import gguf
import numpy as np
import pytest
import torch
from support import adapters
from support.families import family_of
from support.ggufs import rewrite
from support.layouts import DEFAULT_JOINS, EXPERT_JOIN, QKV_JOIN, joined
from support.models import MODELS
from support.running import our_logits

import ggufsmith
from ggufsmith.arch.tensor_scales import ARCHITECTURES
from ggufsmith.formats.blocks import NVFP4
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.source import constant_tensor
from ggufsmith.kernels.codec import decode, instruction_sets
from ggufsmith.quant.model import QuantizedModel

full = pytest.mark.full
TOKENS = torch.randint(800, (1, 32), generator=torch.Generator().manual_seed(0))
UP = "blk.0.ffn_up.weight"
EXPERTS = "blk.0.ffn_up_exps.weight"
PLAIN = {"preset": "NVFP4", "calibration": "none", "validate": False, "force": True}
# The first has biases, and the second has widths that 64 does not divide.
NAMES = [x for x in MODELS if family_of(x).name in ARCHITECTURES and x not in ("llama2-linear", "odd")]


@pytest.fixture
def calibrated(text):
    return {**PLAIN, "calibration": text, "chunks": 2}


def weights(file, name):
    """A tensor times its scales, by the gguf package alone: [matrices, rows, columns]."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    values = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
    values = values.reshape(-1, *values.shape[-2:]).astype(np.float64)
    scales = tensors.get(name.replace("weight", "scale"))
    return values * scales.data[:, None, None] if scales else values


def relative_errors(file, original, name):
    exact = weights(original, name)
    return np.linalg.norm(weights(file, name) - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))


def multiplied(part, factors):
    """A change that multiplies the matrices of each tensor with that `part` in its name, in turn."""

    def change(metadata, tensors):
        for name in [name for name, x in tensors.items() if part in name and len(x.shape) > 1]:
            tensor = tensors[name]
            values = decode(tensor.read_all(), tensor.type).reshape(tensor.matrices, -1)
            values = values * np.resize(np.float32(factors), (tensor.matrices, 1))
            tensors[name] = constant_tensor(values.reshape(tensor.shape))

    return change


def assert_runs_alike(newest, file):
    """What remains is llama.cpp's rounding of activations. A scale that it ignored would leave about 1."""
    errors = newest.logits(file, TOKENS[0].tolist()) - our_logits(file, TOKENS)[0].numpy()
    assert np.median(np.sqrt((errors**2).mean(-1))) < 0.08


def assert_runs_alike_in_9222(evaluator, file):
    assert np.median(evaluator.errors(file, functools.partial(our_logits, file))) < 0.08


def test_build_9222_runs_the_preset(evaluator, gguf_of, out):
    file = ggufsmith.quantize_model(gguf_of("qwen3moe"), out, **PLAIN)
    assert file.size == out.stat().st_size
    assert ggufsmith.inspect_model(out).preset == "NVFP4"
    assert read_gguf(out).tensors[EXPERTS].type == NVFP4
    assert_runs_alike_in_9222(evaluator, out)


@full
@pytest.mark.parametrize("name", NAMES)
def test_both_builds_apply_every_scale(newest, evaluator, gguf_of, tmp_path, out, name):
    """Experts differ in size, since a norm would hide a scale that they all share."""
    original = rewrite(gguf_of(name), tmp_path / "uneven.gguf", multiplied("_exps.weight", [1, 0.2, 0.45]))
    file = ggufsmith.quantize_model(original, out, **PLAIN)
    assert sum(x.type == "NVFP4" for x in file.tensors) > 3
    assert ggufsmith.verify_model(out, reference=original).ok
    assert_runs_alike(newest, out)
    if not family_of(name).since:
        assert_runs_alike_in_9222(evaluator, out)


@full
@pytest.mark.parametrize(
    ("name", "joins"),
    [
        *((name, QKV_JOIN) for name in ("llama", "qwen3", "qwen3moe", "nemotron_h")),
        *((name, EXPERT_JOIN) for name in ("qwen35moe", "gemma4-moe")),
    ],
)
def test_joined_matrices_run_in_both_builds(newest, evaluator, gguf_of, tmp_path, out, name, joins):
    ggufsmith.quantize_model(rewrite(gguf_of(name), tmp_path / "joined.gguf", joined(joins)), out, **PLAIN)
    assert_runs_alike(newest, out)
    assert_runs_alike_in_9222(evaluator, out)


@full
def test_the_newest_converters_layout_runs(newest, gguf_of, tmp_path, out):
    original = rewrite(gguf_of("qwen35"), tmp_path / "joined.gguf", joined(DEFAULT_JOINS))
    ggufsmith.quantize_model(original, out, **PLAIN)
    assert_runs_alike(newest, out)


@full
def test_an_adapter_counts_in_full_in_the_newest_build(newest, checkpoint, gguf_of, tmp_path, out):
    adapters.train(checkpoint("llama"), tmp_path / "adapter")
    lora = ggufsmith.convert_model(tmp_path / "adapter", tmp_path / "lora.gguf", adapter_only=True).path
    ggufsmith.quantize_model(gguf_of("llama"), out, **PLAIN)
    tokens = TOKENS[0].tolist()
    exact, rounded = (
        np.linalg.norm(newest.logits(file, tokens, lora) - newest.logits(file, tokens))
        for file in (gguf_of("llama"), out)
    )
    assert rounded == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("effort", ["fast", pytest.param("balanced", marks=full)])
def test_experts_of_any_size_lose_as_little(gguf_of, calibrated, tmp_path, out, effort):
    """E4M3 scales alone would round the smallest to zero, and clip the largest."""
    change = multiplied(EXPERTS, [1, 1e-3, 1e-9, 1e5])
    original = rewrite(gguf_of("qwen3moe"), tmp_path / "uneven.gguf", change)
    ggufsmith.quantize_model(original, out, **(PLAIN if effort == "fast" else calibrated))
    assert relative_errors(out, original, EXPERTS).max() < (0.09 if effort == "fast" else 0.15)


@full
def test_each_effort_comes_closer(newest, gguf_of, calibrated, held_out, out):
    options = {**calibrated, "chunks": 8, "validate": True, "text": held_out}
    divergences = []
    for effort in ("fast", "balanced", "best"):
        file = ggufsmith.quantize_model(gguf_of("llama"), out, **options, effort=effort)
        divergences.append(file.validation.kld)
        assert ggufsmith.verify_model(out, reference=gguf_of("llama")).ok
        assert_runs_alike(newest, out)
    fast, balanced, best = divergences
    assert best < balanced < 0.8 * fast


@full
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_rotated_matrices_keep_their_scales(newest, gguf_of, calibrated, tmp_path, out, effort):
    def with_outliers(metadata, tensors):  # so that rotation gains
        values = decode(tensors[UP].read_all(), tensors[UP].type)
        values[:, ::8] *= 4
        tensors[UP] = constant_tensor(values)

    original = rewrite(gguf_of("llama"), tmp_path / "outliers.gguf", with_outliers)
    file = ggufsmith.quantize_model(original, out, **calibrated, effort=effort, rotate=True)
    assert any(x.rotated and x.type == "NVFP4" for x in file.tensors)
    assert ggufsmith.verify_model(out, reference=original).ok
    assert_runs_alike(newest, out)


@full
def test_a_file_has_the_same_bytes_on_every_instruction_set(gguf_of, calibrated, tmp_path, out, monkeypatch):
    contents = set()
    for isa in instruction_sets():
        monkeypatch.setenv("GGUFSMITH_ISA", isa)
        monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / isa))
        ggufsmith.quantize_model(gguf_of("llama"), out, **{**calibrated, "chunks": 1})
        contents.add(out.read_bytes())
    assert len(contents) == 1


@full
@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_run_that_stops_between_a_scale_and_its_weight_goes_on(
    gguf_of, calibrated, tmp_path, out, monkeypatch, caplog, effort
):
    options = {**calibrated, "effort": effort}
    whole = ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "whole.gguf", **options).path
    write = QuantizedModel.write

    def stopping(self, name, start, rows):
        if name == "blk.1.ffn_up.weight":
            self.commit()
            raise KeyboardInterrupt
        write(self, name, start, rows)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(QuantizedModel, "write", stopping)
        ggufsmith.quantize_model(gguf_of("llama"), out, **options)
    with caplog.at_level("INFO"):
        ggufsmith.quantize_model(gguf_of("llama"), out, **options)
    assert "resuming" in caplog.text
    assert out.read_bytes() == whole.read_bytes()


def test_verify_finds_a_wrong_scale(gguf_of, tmp_path, out):
    def halve(metadata, tensors):
        tensors["blk.0.ffn_up.scale"] = constant_tensor(
            tensors["blk.0.ffn_up.scale"].read_all().view("f4")[0] / 2
        )

    ggufsmith.quantize_model(gguf_of("llama"), out, **PLAIN)
    for file, faults in ((out, []), (rewrite(out, tmp_path / "wrong.gguf", halve), [(UP, "NVFP4")])):
        found = ggufsmith.verify_model(file, reference=gguf_of("llama"))
        assert [(x.name, x.type) for x in found.tensors if not x.ok] == faults
        assert found.ok == (not faults)


@pytest.mark.parametrize(("preset", "error"), [("Q8_0", 0.01), ("NVFP4", 0.001)])
def test_requantizing_applies_the_scales(gguf_of, tmp_path, out, preset, error):
    ggufsmith.quantize_model(gguf_of("qwen3moe"), out, **PLAIN)
    again = tmp_path / "again.gguf"
    ggufsmith.quantize_model(out, again, **{**PLAIN, "preset": preset}, allow_requantize=True)
    assert any(name.endswith(".scale") for name in read_gguf(again).tensors) == (preset == "NVFP4")
    assert relative_errors(again, out, EXPERTS).max() < error


@full
def test_a_budget_counts_the_scales_of_overridden_tensors(gguf_of, calibrated, out):
    size = ggufsmith.quantize_model(gguf_of("qwen3moe"), out, **PLAIN).size
    options = {**calibrated, "preset": None, "size": size, "tensor_types": ["_exps=NVFP4"]}
    ggufsmith.quantize_model(gguf_of("qwen3moe"), out, **options)
    assert out.stat().st_size <= size
    assert relative_errors(out, gguf_of("qwen3moe"), EXPERTS).max() < 0.15


def test_a_matrix_without_a_scale_takes_another_type_unless_that_is_refused(gguf_of, out):
    options = {**PLAIN, "pure": True, "dry_run": True}
    planned = {x.name: x for x in ggufsmith.quantize_model(gguf_of("llama"), out, **options).tensors}
    assert planned[UP].type == "NVFP4"
    assert planned["token_embd.weight"].type == "IQ4_NL"
    assert "needs a scale" in planned["token_embd.weight"].reason
    with pytest.raises(ggufsmith.OptionError, match=r"takes none for .*token_embd"):
        ggufsmith.quantize_model(gguf_of("llama"), out, **options, strict=True)


@pytest.mark.parametrize(
    ("name", "cause"), [("qwen2", "may ignore in qwen2"), ("llama2-linear", "takes none")]
)
def test_a_model_whose_scales_a_build_would_misapply_is_refused(gguf_of, out, name, cause):
    with pytest.raises(ggufsmith.OptionError, match=cause):
        ggufsmith.quantize_model(gguf_of(name), out, **PLAIN)
    assert not out.exists()


@pytest.mark.parametrize("factor", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(gguf_of, tmp_path, out, factor):
    damaged = rewrite(gguf_of("llama"), tmp_path / "damaged.gguf", multiplied(UP, [factor]))
    with pytest.raises(ggufsmith.InputError, match=f"{UP}.*NaN or infinite"):
        ggufsmith.quantize_model(damaged, out, **PLAIN)


def test_measured_types_would_hold_none_and_are_refused(gguf_of, out):
    with pytest.raises(ggufsmith.OptionError, match="never choose NVFP4"):
        ggufsmith.quantize_model(gguf_of("llama"), out, preset="NVFP4", types="measured")
