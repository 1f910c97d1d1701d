"""Gemma 4's assistant and DFlash, beside transformers and the newest llama.cpp."""

import shutil

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, edit_weights
from support.drafters import (
    BLOCK,
    save_assistant,
    save_dflash,
    save_glimmer,
    their_assistant_logits,
    their_block_logits,
)
from support.stand_in_gpus import emulate_gpus

import ggufsmith
from ggufsmith.formats.blocks import F32
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.drafters import draft_states, load_drafter, run_target
from ggufsmith.runtime.model import Model

TOKENS = torch.randint(600, (2, 60), generator=torch.Generator().manual_seed(0))
ANCHORS = 1, 20, 58  # the last is past the window
full = pytest.mark.full


def our_drafts(target, drafter):
    """The logits after each of the anchors of the second sequence. All tokens of both are drafted for."""
    model = Model(open_model(target), CpuOps(1, False), F32)
    loaded = load_drafter(open_model(drafter), model)
    batches = [TokenBatch.whole(TOKENS)]
    anchors = torch.arange(TOKENS.shape[1]).expand(TOKENS.shape) > 0
    [x] = draft_states(loaded, batches, run_target(model, batches, loaded.depths, ""), [anchors])
    logits = torch.cat([head(x) for _, head in loaded.head_tiles(300)], 1)
    return logits.view(2, TOKENS.shape[1] - 1, -1)[1, [anchor - 1 for anchor in ANCHORS]].numpy()


def at_anchors(draft):
    return np.stack([draft(TOKENS[1:, : anchor + 1]) for anchor in ANCHORS])


def llama_cpps_drafts(newest, target, drafter):
    if open_model(drafter).metadata.architecture == "dflash":
        return at_anchors(lambda tokens: newest.block_logits(target, tokens[0].tolist(), drafter)[1])
    return at_anchors(lambda tokens: newest.assistant_logits(target, tokens[0].tolist(), drafter)[0])


@pytest.mark.parametrize(
    ("name", "model_type", "text"),
    [
        ("gemma4", "gemma4_assistant", {}),
        pytest.param(
            "gemma4-moe",
            "gemma4_assistant",
            {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
            marks=full,
        ),
        pytest.param(
            "gemma4-unified", "gemma4_unified_assistant", {"model_type": "gemma4_unified_text"}, marks=full
        ),
    ],
)
def test_an_assistant_drafts_as_in_transformers(checkpoint, gguf_of, tmp_path, out, name, model_type, text):
    assistant = save_assistant(tmp_path / "assistant", model_type, **text)
    file = ggufsmith.convert_model(tmp_path / "assistant", out)
    expected = at_anchors(lambda tokens: their_assistant_logits(assistant, checkpoint(name), tokens))
    assert np.abs(our_drafts(gguf_of(name), out) - expected).max() < 0.001
    assert "best clusters" in file.differences[0]
    assert ggufsmith.verify_model(out, reference=tmp_path / "assistant").ok


@full
@pytest.mark.parametrize(
    ("name", "text"),
    [("gemma4", {}), ("gemma4-moe", {"attention_k_eq_v": True, "num_global_key_value_heads": 1})],
)
def test_llama_cpp_drafts_with_an_assistant(newest, gguf_of, tmp_path, out, name, text):
    assistant = save_assistant(tmp_path / "assistant", **text)
    ggufsmith.convert_model(tmp_path / "assistant", out)
    target = gguf_of(name)
    assert np.abs(llama_cpps_drafts(newest, target, out) - our_drafts(target, out)).max() < 0.005

    # The state for a second draft is the last state, projected back.
    _, state = newest.assistant_logits(target, TOKENS[1, :21].tolist(), out)
    head = assistant.lm_head.weight.detach().numpy()
    last = np.linalg.lstsq(head, our_drafts(target, out)[1], rcond=None)[0]
    assert np.abs(assistant.post_projection.weight.detach().numpy() @ last - state).max() < 0.005


DFLASH_TARGETS = [("qwen3", [0]), ("qwen35", [0]), ("gemma4", [0, 2]), ("muse-glimmer", [0])]


def dflash_for(name, layers, folder):
    if name == "muse-glimmer":
        return save_glimmer(folder, target_layer_ids=layers)
    return save_dflash(folder, layers, is_causal=False)


@pytest.mark.parametrize(
    ("name", "layers"), [DFLASH_TARGETS[0], *(pytest.param(*each, marks=full) for each in DFLASH_TARGETS[1:])]
)
def test_dflash_drafts_as_in_transformers(checkpoint, gguf_of, tmp_path, out, name, layers):
    drafter = dflash_for(name, layers, tmp_path / "dflash")
    file = ggufsmith.convert_model(tmp_path / "dflash", out, drafts_for=checkpoint(name))
    expected = at_anchors(lambda tokens: their_block_logits(drafter, checkpoint(name), tokens))
    assert np.abs(our_drafts(gguf_of(name), out) - expected).max() < 0.001
    assert not file.differences
    assert ggufsmith.verify_model(out).ok
    again = ggufsmith.convert_model(tmp_path / "dflash", tmp_path / "again.gguf", drafts_for=gguf_of(name))
    assert again.path.read_bytes() == out.read_bytes()


@full
@pytest.mark.parametrize(("name", "layers"), DFLASH_TARGETS)
def test_llama_cpp_drafts_with_dflash(newest, gguf_of, tmp_path, out, name, layers):
    dflash_for(name, layers, tmp_path / "dflash")
    target = gguf_of(name)
    ggufsmith.convert_model(tmp_path / "dflash", out, drafts_for=target)
    assert np.abs(llama_cpps_drafts(newest, target, out) - our_drafts(target, out)).max() < 0.005


@full
@pytest.mark.parametrize(
    ("changes", "is_causal", "differs"),
    [
        ({}, False, True),
        ({"use_sliding_window": False, "is_causal": True}, True, False),
        ({"layer_types": ["sliding_attention"] * 2}, True, False),
        ({"layer_types": ["full_attention"] * 2}, False, False),
        (
            {"own": {"input_embedding_scale": 3, "output_multiplier": 0.5, "final_logit_softcapping": 2}},
            False,
            True,
        ),
    ],
)
def test_llama_cpp_obeys_z_labs_settings(newest, gguf_of, tmp_path, out, changes, is_causal, differs):
    save_dflash(tmp_path / "dflash", **changes)
    target = gguf_of("qwen3")
    file = ggufsmith.convert_model(tmp_path / "dflash", out, drafts_for=target)
    assert open_model(out).metadata.read("dflash.attention.causal", bool, False) == is_causal
    assert bool(file.differences) == differs
    has_window = changes.get("use_sliding_window", changes.get("layer_types") != ["full_attention"] * 2)
    assert ("dflash.attention.sliding_window" in open_model(out).metadata) == has_window
    assert np.abs(llama_cpps_drafts(newest, target, out) - our_drafts(target, out)).max() < 0.005


@full
@pytest.mark.parametrize(("save", "name"), [(save_assistant, "gemma4"), (save_dflash, "qwen3")])
def test_a_quantized_drafter_is_measured_and_drafts(newest, gguf_of, text, tmp_path, out, caplog, save, name):
    folder = tmp_path / "drafter"
    save(folder)
    target = gguf_of(name)
    exact = ggufsmith.convert_model(folder, tmp_path / "exact.gguf", drafts_for=target).path
    file = ggufsmith.quantize_model(folder, out, drafts_for=target, chunks=1)
    assert (file.preset, file.effort) == ("Q4_K_M", "fast")
    assert "lacks" not in caplog.text
    found = ggufsmith.measure_acceptance(target, out, reference=folder, chunks=1)
    assert file.acceptance == found
    assert 0.3 < found.same_draft < 1

    ours = our_drafts(target, out)
    assert np.abs(llama_cpps_drafts(newest, target, out) - ours).mean() < 0.05 * ours.std()
    assert ggufsmith.verify_model(out, reference=exact).ok
    with pytest.raises(ggufsmith.OptionError, match="there is no imatrix"):
        ggufsmith.quantize_model(exact, out, preset="IQ2_XXS", force=True)
    options = {"calibration": text, "chunks": 1, "validate": False, "force": True}
    ggufsmith.quantize_model(exact, out, preset="IQ2_XXS", drafts_for=target, **options)
    assert np.isfinite(llama_cpps_drafts(newest, target, out)).all()


@full
def test_what_would_not_draft_is_refused(gguf_of, tmp_path, out):
    folder = tmp_path / "dflash"
    save_dflash(folder)
    save_assistant(tmp_path / "assistant")
    target = gguf_of("qwen3")

    def refused(match, model=folder, **options):
        with pytest.raises(ggufsmith.GgufsmithError, match=match):
            ggufsmith.quantize_model(model, out, **({"drafts_for": target} | options))

    refused("takes its tokenizer from the model", drafts_for=None)
    refused("is not a drafter", target)
    refused("needs a Gemma 4 model", tmp_path / "assistant")
    refused("does not match the model's last keys", tmp_path / "assistant", drafts_for=gguf_of("gemma4-moe"))
    refused("does not run without its model", tmp_path / "assistant", drafts_for=None, max_kld=1)
    refused("Ollama cannot run", modelfile=True)
    copy = shutil.copy(target, tmp_path / "target.gguf")
    with pytest.raises(ggufsmith.GgufsmithError, match="input"):
        ggufsmith.convert_model(folder, copy, drafts_for=copy, force=True)
    for options in ({"bpw": 5}, {"effort": "best"}, {"rotate": True}, {"max_kld": 1}):
        refused("is for a whole model", **options)
    for own, match in (
        ({"target_layer_ids": [1]}, "reads the input of layer 2"),
        ({"target_layer_ids": [1, 0]}, "a rising list"),
        ({"mask_token_id": 5000}, "mask_token_id"),
        ({"selector_rank": 256}, "selector_rank"),
    ):
        edit_json(folder / "config.json", {"dflash_config": BLOCK | {"target_layer_ids": [0]} | own})
        refused(match)
    edit_json(folder / "config.json", {"dflash_config": BLOCK | {"target_layer_ids": [0]}})
    edit_weights(folder, lambda tensors: tensors.update({"lm_head.weight": torch.ones(1024, 256)}))
    refused("does not use: lm_head")
    assert not out.exists()


@full
@pytest.mark.emulated
@pytest.mark.parametrize(("save", "name"), [(save_assistant, "gemma4"), (save_dflash, "qwen3")])
def test_a_stand_in_gpu_drafts_as_the_cpu(gguf_of, monkeypatch, tmp_path, out, save, name):
    emulate_gpus(monkeypatch)
    save(tmp_path / "drafter")
    options = {"drafts_for": gguf_of(name), "preset": "Q6_K", "chunks": 1}
    on_gpu = ggufsmith.quantize_model(tmp_path / "drafter", out, device="xpu", **options)
    on_cpu = ggufsmith.quantize_model(tmp_path / "drafter", tmp_path / "cpu.gguf", device="cpu", **options)
    assert on_gpu.acceptance.same_draft == pytest.approx(on_cpu.acceptance.same_draft, abs=0.1)
    expected = our_drafts(gguf_of(name), on_cpu.path)
    assert np.abs(our_drafts(gguf_of(name), out) - expected).mean() < 0.05 * expected.std()
