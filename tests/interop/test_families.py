"""A family is supported when llama.cpp, transformers and our runtime agree on it, token by token."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import their_logits
from support.models import MODELS
from support.older import OLDER
from support.running import our_logits
from support.texts import PROSE

import ggufsmith
from ggufsmith.arch.config import Config
from ggufsmith.arch.registry import FAMILIES, family_of_config
from ggufsmith.formats.blocks import F16
from ggufsmith.kernels.reference import ReferenceOps
from ggufsmith.pipeline.opening import open_model, open_tokenizer
from ggufsmith.tokenizer.encoder import Tokenizer

TOKENS = torch.randint(800, (2, 150), generator=torch.Generator().manual_seed(0))
NAMES = [*MODELS, *OLDER]

# Between them, these have every part. `make test-all` quantizes the others too.
COVERING = {
    "qwen35moe",
    "gemma4",
    "deepseek3",
    "gpt-oss",
    "lfm2moe",
    "nemotron-latent",
    "mamba",
    "gpt2",
    "bert",
}


def family_of(name):
    if name in OLDER:
        return family_of_config(Config(name, OLDER[name].config))
    return family_of_config(Config(name, {"model_type": MODELS[name][0], **MODELS[name][2]}))


class Judge:
    """Compares llama.cpp on a file with a function from tokens to logits, or to an encoder's states."""

    def __init__(self, llama, text, family):
        self.llama, self.text, self.is_encoder = llama, text, family.stream.head == "none"

    def errors(self, model, results_of):
        tokenizer = Tokenizer(open_tokenizer(model))
        if self.is_encoder:
            text = " ".join(PROSE[:400].split())
            expected = self.llama.states(model, text)
            found = results_of(torch.tensor([tokenizer.prefix + tokenizer.encode(text) + tokenizer.suffix]))
        else:
            tokens, expected = self.llama.log_probs(model, self.text)
            tokens[:, : len(tokenizer.prefix)] = tokenizer.prefix
            found = results_of(torch.from_numpy(tokens))[:, 64:-1].log_softmax(-1)
            found = found.maximum(found.amax(-1, keepdim=True) - 16)  # the floor of llama.cpp's file
        return np.sqrt(((found.numpy() - expected) ** 2).mean(-1)).ravel()

    def agrees(self, model, results_of, limit=0.005):
        """llama.cpp's half-precision attention can flip a close choice of expert, at a few tokens."""
        routed = any("_exps" in name for name in open_model(model).tensors)
        assert np.quantile(self.errors(model, results_of), 0.9 if routed else 1) < limit


def assert_matches_transformers(folder, donor, converted, monkeypatch):
    with monkeypatch.context() as patch:  # llama.cpp has only this form of GELU, and so do we
        gelu = torch.nn.functional.gelu
        patch.setattr(torch.nn.functional, "gelu", lambda x, approximate=None: gelu(x, approximate="tanh"))
        expected = their_logits(donor, TOKENS)
    found = our_logits(converted, TOKENS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(our_logits(folder, TOKENS, ReferenceOps()), expected, atol=1e-4, rtol=0)
    assert torch.equal(our_logits(folder, TOKENS), found)


def assert_has_the_donors_tensors(converted, donor):
    theirs = open_model(donor).tensors
    for name, tensor in open_model(converted).tensors.items():
        np.testing.assert_array_equal(tensor.read_all(), theirs[name].read_all(), name)


def cases():
    for name in NAMES:
        yield pytest.param(
            name, True, marks=[pytest.mark.full] * (name not in COVERING), id=f"{name}-quantized"
        )
        if name not in COVERING:
            yield pytest.param(name, False, marks=pytest.mark.subset, id=name)


@pytest.mark.parametrize(("name", "quantized"), list(cases()))
def test_a_family_passes_every_check(llama, checkpoint, gguf_of, text, out, monkeypatch, name, quantized):
    family, folder, converted = family_of(name), checkpoint(name), gguf_of(name)
    judge, donor = Judge(llama, text, family), folder / "donor" if name in OLDER else folder
    if name in MODELS or OLDER[name].computes_alike:
        assert_matches_transformers(folder, donor, converted, monkeypatch)
        if family.in_llama_cpp:
            judge.agrees(converted, functools.partial(their_logits, donor))
    else:
        assert_has_the_donors_tensors(converted, donor)
    if family.in_llama_cpp:
        llama.run("quantize", converted, out, "F16", 1)
        judge.agrees(out, lambda tokens: our_logits(out, tokens, cache=F16))
    if not quantized:
        return

    def distance(results_of):
        return (results_of(TOKENS) - exact).square().mean().sqrt() / exact.std()

    exact = our_logits(converted, TOKENS)
    options = {"calibration": text, "chunks": 2, "validate": False, "force": True}
    for effort in ("fast", "balanced", "best"):
        target = {"size": converted.stat().st_size // 4} if effort == "best" else {"preset": "Q5_K_M"}
        file = ggufsmith.quantize_model(folder, out, effort=effort, **target, **options)
        assert 0 < distance(functools.partial(our_logits, out)) < 0.25, effort
        if family.in_llama_cpp:
            errors = judge.errors(out, functools.partial(our_logits, out))
            assert np.median(errors) < 0.1 * exact.std(), effort
        if family.in_llama_cpp and effort == "fast":
            assert {tensor.name: tensor.type for tensor in file.tensors} == llama.planned_types(
                converted, "Q5_K_M"
            )


def test_every_family_has_a_model():
    assert {family_of(name).model_type + family_of(name).name for name in NAMES} == {
        family.model_type + family.name for family in FAMILIES
    }


def test_the_docs_list_the_registry():
    """To rewrite the table, paste what this prints."""
    rows = [
        f"| `{f.name}` | `{f.model_type}` | `{f.hf_class}` | {first} | {second} | {'yes' if f.in_llama_cpp else '–'} |"
        for f in FAMILIES
        for alike in [any(OLDER[name].computes_alike for name in OLDER if family_of(name) is f)]
        for first in ["yes" if f.in_transformers else "by a donor" if alike else "–"]
        for second in [first if f.in_llama_cpp else "–"]
    ]
    print("\n".join(rows))
    assert "\n".join(rows) in (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", MODELS)
def test_a_config_may_leave_out_what_transformers_assumes(editable, checkpoint, name):
    folder = editable(name)
    config = json.loads((folder / "config.json").read_text())
    usual = json.loads(transformers.AutoConfig.for_model(config["model_type"]).to_json_string(use_diff=False))
    sizes = "model_type", "layers_block_type"
    kept = {key: value for key, value in config.items() if key in sizes or usual.get(key, ()) != value}
    (folder / "config.json").write_text(json.dumps(kept))
    ours, expected = open_model(folder), open_model(checkpoint(name))
    assert ours.tensors.keys() == expected.tensors.keys()
    assert {k: v for k, v in ours.metadata.items() if not k.startswith("tokenizer")} == {
        k: v for k, v in expected.metadata.items() if not k.startswith("tokenizer")
    }
