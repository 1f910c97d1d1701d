"""The rules of conversion: what llama.cpp computes otherwise is expressed, narrowed, measured or refused."""

import json

import numpy as np
import pytest
import torch
from support.checkpoints import ENCODERS, edit_json, load, their_logits
from support.ggufs import rewrite
from support.models import DAMPED, MODELS, YARN
from support.newest import Refused
from support.older import OLDER
from support.running import our_logits

import ggufsmith
from ggufsmith import OptionError, UnsupportedError, convert_model, measure_perplexity

TOKENS = torch.randint(800, (1, 70), generator=torch.Generator().manual_seed(0))
GROUPS = {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}


@pytest.fixture
def changed(editable):
    def change(name, **settings):
        folder = editable(name)
        edit_json(folder / "config.json", settings)
        return folder

    return change


def assert_close(found, expected, most=1e-4):
    assert (torch.as_tensor(found) - expected).square().mean(-1).sqrt().max() < most


@pytest.mark.parametrize(
    ("name", "settings", "accepted", "said"),
    [
        ("mistral", {"sliding_window": 32}, [], "a context of 32 tokens"),
        ("gpt-oss", {"rope_parameters": YARN | {"truncate": False}}, [], "YaRN's truncate"),
        ("deepseek2", GROUPS, [], "by their best two"),
        ("phi3", {"original_max_position_embeddings": 128}, [], "LongRoPE's long factors"),
        ("gptneox", {}, [], "tanh form"),
        ("qwen3moe", {"norm_topk_prob": False}, ["norm_topk_prob"], "always scales"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 2}}, ["beta_fast"], "YaRN's beta_fast"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reference_follows_the_checkpoint(changed, text, out, name, settings, accepted, said):
    folder = changed(name, **settings)
    for setting in accepted:
        with pytest.raises(UnsupportedError, match=f"because of its {setting}") as refusal:
            ggufsmith.quantize_model(folder, out)
        assert f"--accept-difference {setting}" in refusal.value.hint
        assert not list(out.parent.iterdir())
    assert said in "".join(convert_model(folder, out, accept_differences=accepted).differences)
    assert_close(our_logits(folder, TOKENS, as_original=True), their_logits(folder, TOKENS), 2e-5)
    options = {"chunks": 1, "context": 70, "cache_type": "f16"}
    # GELU's two forms diverge by less than float32 resolves, but the change in probabilities shows them.
    changed_by = measure_perplexity(out, text, reference=folder, **options).delta_p_rms
    assert changed_by > measure_perplexity(out, text, reference=out, **options).delta_p_rms


def test_validation_counts_an_accepted_difference(changed, text, out):
    folder = changed("qwen3moe", norm_topk_prob=False)
    options = {"preset": "F32", "text": text, "validation_chunks": 1, "accept_differences": "norm_topk_prob"}
    assert not ggufsmith.quantize_model(folder, out, max_kld=1e-4, **options).passed


def test_a_window_that_llama_cpp_ignores_is_the_files_context(changed, out):
    convert_model(changed("mistral", sliding_window=32), out)
    assert ggufsmith.inspect_model(out).metadata["llama.context_length"] == 32


@pytest.mark.parametrize("name", ["gptj", pytest.param("persimmon", marks=pytest.mark.full)])
def test_a_family_that_llama_cpp_lacks_is_written_only_on_request(checkpoint, out, name):
    with pytest.raises(UnsupportedError, match=f"does not load {name}"):
        convert_model(checkpoint(name), out)


@pytest.mark.parametrize(
    ("name", "rope"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}),
        ("llama", YARN | {"beta_fast": 2.0, "truncate": False}),
        ("mistral3", DAMPED | {"beta_fast": 4.0, "llama_4_scaling_beta": 0.2}),
    ],
    ids=["dynamic", "by a table", "by a key"],
)
def test_a_position_rule_is_expressed(evaluator, changed, out, name, rope):
    folder = changed(name, rope_parameters=rope)
    assert not [text for text in convert_model(folder, out).differences if "YaRN" in text]
    assert_close(our_logits(out, TOKENS), their_logits(folder, TOKENS))
    evaluator.agrees(out, lambda tokens: their_logits(folder, tokens))


def with_modules(folder, *kinds, mode="mean_tokens"):
    modules = [
        {"path": f"{index}_{kind}" * bool(index), "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(("Transformer", *kinds))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    return folder


@pytest.mark.parametrize("runtime", ["ours", pytest.param("newest", marks=pytest.mark.full)])
@pytest.mark.parametrize(("causal", "mode"), [(False, "mean_tokens"), (True, "lasttoken")])
def test_a_decoder_embeds_as_its_files_say(request, changed, tmp_path, out, runtime, causal, mode):
    folder = with_modules(changed("qwen3", is_causal=causal), "Pooling", "Normalize", mode=mode)
    sentence = "The first of many words that it reads."
    (tmp_path / "t").write_text(sentence)
    ids = ggufsmith.tokenize_file(convert_model(folder, out).path, tmp_path / "t")
    with torch.no_grad():
        states = load(folder).model(torch.tensor([ids]))[0][0]
    if runtime == "ours":
        found = ggufsmith.embed_texts(out, sentence, normalize=False).embeddings[0]
    else:
        found = request.getfixturevalue("newest").embedding(out, ids)
    assert_close(found, states[-1] if causal else states.mean(0), 0.002)


def test_a_decoder_that_looks_ahead_is_validated_by_cosine(changed, text, out):
    file = ggufsmith.quantize_model(changed("llama", is_causal=False), out, preset="Q8_0", chunks=1)
    assert file.similarity.worst > 0.99
    with pytest.raises(OptionError, match="sees those after it"):
        measure_perplexity(out, text)


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_a_module_that_llama_cpp_cannot_run_is_refused(editable, out, name):
    with pytest.raises(UnsupportedError, match="does not run its Dense module"):
        convert_model(with_modules(editable(name), "Pooling", "Dense"), out)


# Keys that llama.cpp's loader reads for some family, with values that would show.
_KEYS = {
    **{"attention.causal": False, "attention.scale": 0.3, "attention.clamp_kqv": 0.5},
    **{"attention.sliding_window": 16, "attention.sliding_window_pattern": 3},
    **{"attention.max_alibi_bias": 4.0, "attention.temperature_scale": 0.5},
    **{"attn_logit_softcapping": 1.0, "final_logit_softcapping": 1.0},
    **{"logit_scale": 2.0, "residual_scale": 0.5, "embedding_scale": 2.0, "use_parallel_residual": True},
    **{"rope.freq_base": 500.0, "rope.freq_base_swa": 500.0, "rope.scale_linear": 2.0},
    **{"rope.scaling.factor": 3.0, "rope.scaling.attn_factor": 1.3, "rope.scaling.type": "none"},
    **{"rope.scaling.yarn_beta_fast": 2.0, "rope.scaling.yarn_beta_slow": 0.25},
    **{"rope.scaling.yarn_log_multiplier": 0.05, "rope.scaling.yarn_attn_factor": 1.3},
    **{"rope.scaling.yarn_ext_factor": 0.5, "rope.scaling.original_context_length": 48},
    **{"expert_weights_scale": 2.0, "expert_weights_norm": False, "expert_gating_func": 1},
}


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in (*MODELS, *OLDER) if name not in ("gptj", "persimmon")])
def test_a_key_of_a_gguf_that_changes_the_graph_is_obeyed_or_refused(newest, gguf_of, out, name):
    faults = []
    compared = 0
    theirs = newest.states if name in ENCODERS else newest.logits
    for key, value in _KEYS.items():
        rewrite(gguf_of(name), out, lambda keys, _, k=key, v=value: keys.put(f"{keys.architecture}.{k}", v))
        try:
            found = our_logits(out, TOKENS)[0]
            expected = theirs(out, TOKENS[0].tolist())
        except (ggufsmith.GgufsmithError, Refused):
            continue
        compared += 1
        if (error := np.sqrt(((found.numpy() - expected) ** 2).mean(-1)).max()) > 0.005:
            faults.append(f"{key}: {error:.3f}")
    assert not faults
    assert compared > len(_KEYS) - 6
