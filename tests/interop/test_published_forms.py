"""The forms in which families are published: multimodal, with MTP layers, or by other converters."""

import functools
import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import add_token, edit_json, edit_weights, random_model, settings_of, their_logits
from support.ggufs import rewrite
from support.layouts import EXPERT_JOIN, joined
from support.models import DAMPED, MODELS, SLIDING, YARN
from support.running import our_logits
from support.tokenizers import save_tokenizer

import ggufsmith
from ggufsmith.pipeline.opening import open_model

TOKENS = torch.randint(800, (1, 70), generator=torch.Generator().manual_seed(0))
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("wrapper", "name", "vision"),
    [
        ("gemma3", "gemma3", VISION),
        ("mistral3", "mistral3", VISION | {"model_type": "pixtral"}),
        ("mistral3", "mistral", VISION | {"model_type": "pixtral"}),
        ("qwen3_5", "qwen35", {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}),
        ("gemma4", "gemma4", VISION | {"num_key_value_heads": 2}),
        ("lfm2_vl", "lfm2", VISION),
        ("idefics3", "llama", VISION),
        pytest.param("muse_glimmer", "muse-glimmer", VISION, marks=pytest.mark.full),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, wrapper, name, vision):
    model_type, tokenizer, changes = MODELS[name]
    text = {"model_type": model_type, **settings_of(changes), "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(vision))
    model = random_model(config, transformers.AutoModelForImageTextToText).eval()
    save_tokenizer(tmp_path, tokenizer)
    model.save_pretrained(tmp_path)
    tokens = TOKENS.clamp(min=20)  # past the id that stands for an image
    with torch.no_grad():
        torch.testing.assert_close(our_logits(tmp_path, tokens), model(tokens).logits, atol=1e-4, rtol=0)
    file = ggufsmith.convert_model(tmp_path, tmp_path / "text.gguf", mmproj=False)
    assert any("so the file takes no images" in text for text in file.differences)


@pytest.mark.full
def test_qwen3_vls_experts_may_be_stored_with_their_inputs_first(editable, checkpoint):
    def transpose(tensors):
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            tensors[name] = tensors[name].mT.contiguous()
            transposed.append(name)

    transposed = []
    folder = editable("qwen3vlmoe")
    edit_weights(folder, transpose)
    assert len(transposed) == 4
    assert torch.equal(our_logits(folder, TOKENS), our_logits(checkpoint("qwen3vlmoe"), TOKENS))


def without(*keys, **others):
    def change(config):
        for key in keys:
            del config[key]
        config.update(others)

    return change


def renamed(config, **names):
    config.update({published: config.pop(saved) for saved, published in names.items()})


def as_inkling_2_mini(config):
    renamed(config, max_position_embeddings="model_max_length", moe_intermediate_size="intermediate_size")
    renamed(config, conv_kernel_size="sconv_kernel_size")
    config.update(local_layer_ids=[i for i, x in enumerate(config["layer_types"]) if x != "hybrid"])
    config.update(q_bias=False, o_bias=False, n_shared_experts=0, use_value_norm_no_gamma=True)
    config["loop_config"] = {
        "core_start": config.pop("loop_layer_index_start"),
        "core_end": config.pop("loop_layer_index_end"),
        "num_passes": config.pop("loop_num_passes"),
        "gate_rank": config.pop("loop_gate_rank"),
        "is_varloop": False,
    }


def as_deepseek_v4_flash(config):
    for key in (
        "rope_parameters",
        "layer_types",
        "mlp_layer_types",
        "compress_rates",
        "partial_rotary_factor",
    ):
        config.pop(key, None)
    config.update(compress_ratios=[0, 4, 128, 0, 0], num_hash_layers=1, qk_rope_head_dim=32)
    config.update(rope_scaling={"type": "yarn"} | {k: v for k, v in YARN.items() if k != "rope_type"})


def as_kimi_linear(config):
    kinds = config.pop("layer_types")
    config["linear_attn_config"] = {
        "head_dim": config.pop("linear_head_dim"),
        "num_heads": config.pop("linear_num_heads"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
        "kda_layers": [i + 1 for i, x in enumerate(kinds) if x != "full_attention"],
        "full_attn_layers": [i + 1 for i, x in enumerate(kinds) if x == "full_attention"],
    }


def as_mimo_v2_flash(config):
    ropes = config.pop("rope_parameters")
    config.update(
        rope_theta=ropes["full_attention"]["rope_theta"],
        swa_rope_theta=ropes["sliding_attention"]["rope_theta"],
        partial_rotary_factor=ropes["full_attention"]["partial_rotary_factor"],
        hybrid_layer_pattern=[int(x == "sliding_attention") for x in config.pop("layer_types")],
        moe_layer_freq=[int(x == "sparse") for x in config.pop("mlp_layer_types")],
    )
    renamed(config, rms_norm_eps="layernorm_epsilon")


PUBLISHED = {
    "mimo2": as_mimo_v2_flash,
    "inkling2-loop": as_inkling_2_mini,
    "deepseek4": as_deepseek_v4_flash,
    "kimi-linear": as_kimi_linear,
    "glm-dsa": without("mlp_layer_types", index_topk_pattern=None, indexer_rope_interleave=True),
    "qwen4exp": without(layer_types=["linear_attention", "full_attention"]),
}


@pytest.mark.parametrize(
    ("name", "older_config"),
    [
        ("gptneox", without("rope_parameters", rotary_pct=0.25, rotary_emb_base=10000)),
        ("qwen3", without("rope_parameters", rope_theta=5e4, rope_scaling={**YARN, "type": "yarn"})),
        (
            "gemma3",
            without(
                "rope_parameters",
                "layer_types",
                sliding_window_pattern=2,
                rope_theta=1e6,
                rope_local_base_freq=1e4,
                rope_scaling={"rope_type": "linear", "factor": 8.0},
            ),
        ),
        ("gemma4-moe", without("per_layer_config", global_head_dim=64, num_global_key_value_heads=1)),
        ("lfm2", without("layer_types", "intermediate_size", full_attn_idxs=[1], block_ff_dim=512)),
        ("nemotron_h", without("layers_block_type", hybrid_override_pattern="M-*M")),
        ("qwen4exp", without(layer_types=["linear_attention", "qwen_sparse_attention"])),
        ("glm4moe", without(num_nextn_predict_layers=1)),
        *(pytest.param(name, change, marks=pytest.mark.full) for name, change in PUBLISHED.items()),
    ],
)
def test_an_older_spelling_of_a_config_gives_the_same_file(editable, gguf_of, out, name, older_config):
    folder = editable(name)
    edit_json(folder / "config.json", older_config)
    assert ggufsmith.convert_model(folder, out).path.read_bytes() == gguf_of(name).read_bytes()


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_a_tied_head_that_is_stored_too_is_left_out(editable, gguf_of, out, name):
    folder = editable(name)
    edit_weights(folder, lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"].clone()}))
    assert ggufsmith.convert_model(folder, out).path.read_bytes() == gguf_of(name).read_bytes()


def test_a_text_only_gemma3_loses_its_token_for_images(editable, gguf_of, out):
    folder = editable("gemma3")
    add_token(folder, "<image_soft_token>", special=True)
    assert ggufsmith.convert_model(folder, out).path.read_bytes() == gguf_of("gemma3").read_bytes()


def test_padding_reaches_the_bias_of_the_head(editable, out):
    folder = editable("phi2")
    add_token(folder)
    logits = our_logits(ggufsmith.convert_model(folder, out, pad_embeddings=True).path, [[5, 1024, 7]])
    torch.testing.assert_close(logits[..., -1], logits[..., :-1].mean(-1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("deepseek3", {"rope_parameters": YARN}, "mscale"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": SLIDING["layer_types"][::-1]}, "layer_types"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        ("nemotron_h", {"layers_block_type": ["mlp", "moe"]}, "layers_block_type"),
        ("falcon", {"alibi": True}, "alibi"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
    ],
)
def test_a_setting_that_llama_cpp_cannot_take_is_refused_by_name(editable, name, change, message):
    folder = editable(name)
    edit_json(folder / "config.json", change)
    with pytest.raises(ggufsmith.UnsupportedError, match=f"has {message} = "):
        open_model(folder)


fuse = joined(EXPERT_JOIN)


def test_experts_with_gate_and_up_in_one_tensor_run_as_in_llama_cpp(evaluator, gguf_of, out):
    evaluator.agrees(rewrite(gguf_of("qwen35moe"), out, fuse), functools.partial(our_logits, out))
    assert torch.equal(our_logits(out, TOKENS), our_logits(gguf_of("qwen35moe"), TOKENS))


def test_an_imatrix_serves_experts_in_either_layout(llama, gguf_of, text, tmp_path, out):
    """IQ2_XS is refused for a matrix that the imatrix lacks."""
    files = gguf_of("qwen35moe"), rewrite(gguf_of("qwen35moe"), tmp_path / "fused.gguf", fuse)
    ours = tmp_path / "ours.gguf"
    theirs = tmp_path / "theirs.gguf"
    for measured, other in (files, files[::-1]):
        llama.run("imatrix", "-m", measured, "-f", text, "-o", theirs, "--chunks", 1, "--no-ppl", "-t", 1)
        ggufsmith.quantize_model(other, out, preset="IQ2_XS", imatrix=theirs, validate=False, force=True)
        ggufsmith.compute_imatrix(measured, ours, texts=text, chunks=1, force=True)
        done = llama.run("quantize", "--imatrix", ours, other, out, "Q4_0", 1)
        assert not re.search(r"did not find weights for \S+_exps", done.stdout + done.stderr)


def test_verify_says_that_build_9222_ignores_an_array_of_sliding_layers(evaluator, gguf_of, out):
    """We obey it, as the newest llama.cpp does in test_gguf_keys.py."""
    key = "olmo2.attention.sliding_window_pattern"
    rewrite(gguf_of("olmo3"), out, lambda metadata, _: metadata.put(key, [False, True] * 2))
    evaluator.agrees(out, functools.partial(our_logits, gguf_of("olmo3")))
    assert not torch.equal(our_logits(out, TOKENS), our_logits(gguf_of("olmo3"), TOKENS))
    [warning] = [check.detail for check in ggufsmith.verify_model(out).checks if check.status == "warning"]
    assert key in warning
    assert "9222" in warning


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss"])
def test_converting_many_experts_holds_a_few_and_not_a_layer(checkpoint, tmp_path, out, name):
    """A layer here has 100 MB, and an expert 0.8."""
    model_type, _, changes = MODELS[name]
    sizes = {"num_hidden_layers": 1, "intermediate_size": 256, "moe_intermediate_size": 256}
    count = {"num_experts" if name == "qwen3moe" else "num_local_experts": 128}
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    random_model(
        transformers.AutoConfig.for_model(model_type, **settings_of(changes | sizes | count))
    ).save_pretrained(folder)
    tracemalloc.start()
    try:
        ggufsmith.convert_model(folder, out, threads=1)
        assert tracemalloc.get_traced_memory()[1] < 12e6 < out.stat().st_size / 8
    finally:
        tracemalloc.stop()


def test_an_encoder_takes_its_pooling_and_says_what_it_cannot_do(editable, text, out):
    folder = editable("bert")
    folder.joinpath("1_Pooling").mkdir()
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False, "include_prompt": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    with pytest.raises(ggufsmith.OptionError, match="an encoder makes none"):
        ggufsmith.quantize_model(folder, out, max_kld=1)
    file = ggufsmith.quantize_model(folder, out, chunks=1)
    assert file.validation is None
    assert 0.9 < file.similarity.worst < file.similarity.mean < 1
    assert ggufsmith.embed_texts(out, "a text").pooling == "cls"
    assert open_model(out).metadata["bert.pooling_type"].data == 2
    with pytest.raises(ggufsmith.OptionError, match="predicts no tokens"):
        ggufsmith.measure_perplexity(out, text)


def test_a_context_past_the_learned_positions_is_refused(gguf_of, text):
    with pytest.raises(ggufsmith.OptionError, match="has learned 1024 positions, and not 2048"):
        ggufsmith.measure_perplexity(gguf_of("gpt2"), text, context=2048)


@pytest.mark.full
def test_llama_4_past_the_end_of_its_first_chunk(newest, editable, out):
    folder = editable("llama4")
    edit_json(folder / "config.json", {"max_position_embeddings": 16384})
    tokens = torch.randint(800, (1, 8240), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        expected = model(tokens, use_cache=False).logits[0, 8180:]
    file = ggufsmith.convert_model(folder, out).path
    for found in (our_logits(file, tokens)[0], torch.from_numpy(newest.logits(file, tokens[0].tolist()))):
        assert (found[8180:] - expected).square().mean(-1).sqrt().max() < 0.005


@pytest.mark.full
def test_kimi_k2_is_deepseek_v3_with_a_ramp_of_its_own(newest, editable, out):
    ramp = DAMPED | {"beta_fast": 1.0, "beta_slow": 1.0}
    folder = editable("deepseek3")
    edit_json(folder / "config.json", {"rope_parameters": ramp})
    expected = their_logits(folder, TOKENS)
    edit_json(folder / "config.json", {"model_type": "kimi_k2"})
    with pytest.raises(ggufsmith.UnsupportedError, match="beta_fast"):
        ggufsmith.convert_model(folder, out)
    torch.testing.assert_close(our_logits(folder, TOKENS, as_original=True), expected, atol=1e-4, rtol=0)
    file = ggufsmith.convert_model(folder, out, accept_differences=["beta_fast"]).path
    np.testing.assert_allclose(
        newest.logits(file, TOKENS[0].tolist()), our_logits(file, TOKENS)[0], atol=0.005
    )
