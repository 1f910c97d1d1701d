"""A family is supported when llama.cpp, transformers and our runtime agree on it, token by token."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import accepted_for, their_logits
from support.evaluator import NewestEvaluator
from support.families import family_of
from support.models import FURTHER, MODELS
from support.older import OLDER
from support.running import our_logits, sweep

import ggufsmith
from ggufsmith.arch.registry import FAMILIES
from ggufsmith.formats.blocks import F16
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.ops import Ops
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.layers.loader import Hooks
from ggufsmith.runtime.model import Model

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


def assert_matches_transformers(folder, donor, converted, monkeypatch):
    with monkeypatch.context() as patch:  # llama.cpp has only this form of GELU, and so do we
        gelu = torch.nn.functional.gelu
        patch.setattr(torch.nn.functional, "gelu", lambda x, approximate=None: gelu(x, approximate="tanh"))
        expected = their_logits(donor, TOKENS)
    found = our_logits(converted, TOKENS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(our_logits(folder, TOKENS, Ops()), expected, atol=1e-4, rtol=0)
    assert torch.equal(our_logits(folder, TOKENS), found)


def assert_has_the_donors_tensors(converted, donor, added):
    theirs = open_model(donor).tensors
    for name, tensor in open_model(converted).tensors.items():
        if not re.search(added, name):
            np.testing.assert_array_equal(tensor.read_all(), theirs[name].read_all(), name)


def each_of(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(x, marks=[pytest.mark.full] * (x in FURTHER)) for x in names]
    )


def types_of(path):
    return {name: tensor.type for name, tensor in open_model(path).tensors.items()}


def cases():
    for name in NAMES:
        yield pytest.param(
            name, True, marks=[pytest.mark.full] * (name not in COVERING), id=f"{name}-quantized"
        )
        if name not in COVERING | FURTHER.keys():
            yield pytest.param(name, False, marks=pytest.mark.subset, id=name)


@pytest.mark.parametrize(("name", "quantized"), list(cases()))
def test_a_family_passes_every_check(
    request, evaluator, checkpoint, gguf_of, text, out, monkeypatch, name, quantized
):
    family = family_of(name)
    folder = checkpoint(name)
    converted = gguf_of(name)
    evaluator = (
        NewestEvaluator(request.getfixturevalue("newest"), evaluator.text) if family.since else evaluator
    )
    donor = folder / "donor" if name in OLDER else folder
    if name in MODELS or OLDER[name].computes_alike:
        assert_matches_transformers(folder, donor, converted, monkeypatch)
        if family.in_llama_cpp:
            evaluator.agrees(converted, functools.partial(their_logits, donor))
    else:
        assert_has_the_donors_tensors(converted, donor, OLDER[name].added)
    if family.in_llama_cpp:
        evaluator.quantize(converted, out, "F16")
        evaluator.agrees(out, lambda tokens: our_logits(out, tokens, cache=F16))
    if not quantized:
        return

    def loss():
        """As llama.cpp runs the file, if it can."""
        if family.in_llama_cpp:
            return np.median(evaluator.errors(out, functools.partial(our_logits, converted)))
        return (our_logits(out, TOKENS) - our_logits(converted, TOKENS)).abs().median()

    options = {"validate": False, "force": True, "accept_differences": accepted_for(name)}
    if family.in_llama_cpp:
        evaluator.quantize(converted, out, "Q5_K_M")
    else:
        ggufsmith.quantize_model(folder, out, preset="Q5_K_M", calibration="none", **options)
    plain_loss = loss()
    plain_size = out.stat().st_size
    plain_types = types_of(out)
    for effort in ("fast", "balanced", "best"):
        target = {"size": plain_size} if effort == "best" else {"preset": "Q5_K_M"}
        ggufsmith.quantize_model(folder, out, effort=effort, calibration=text, chunks=2, **target, **options)
        # Random weights leave an imatrix little to tell. Over all families, `fast` measured 0.76 to 1.06.
        assert 0 < loss() < plain_loss * (1.1 if effort == "fast" else 1)
        assert effort == "best" or types_of(out) == plain_types
    bare = ggufsmith.quantize_model(folder, out, calibration=text, chunks=2, **options)
    assert bare.types == "measured"
    assert 0 < loss() < 2.5 * plain_loss  # one bit fewer than Q5_K_M's doubles the error


def test_every_family_has_a_model():
    assert {family_of(name).model_type + family_of(name).name for name in NAMES} == {
        family.model_type + family.name for family in FAMILIES
    }


def docs_row(architecture):
    families = [family for family in FAMILIES if family.name == architecture]
    types = ", ".join(dict.fromkeys(f"`{family.model_type}`" for family in families))
    needs = families[0].since if families[0].in_llama_cpp else "No longer loads it"
    return f"| `{architecture}` | {types} | {needs} |\n".replace("|  |", "| |")


def test_the_docs_list_the_registry():
    table = "".join(map(docs_row, dict.fromkeys(family.name for family in FAMILIES)))
    docs = (Path(__file__).parents[2] / "docs/reference/models.md").read_text(encoding="utf-8")
    assert f"|---|\n{table}\n" in docs, f"docs/reference/models.md should have this table:\n{table}"


@each_of(MODELS)
def test_a_config_may_leave_out_what_transformers_assumes(editable, checkpoint, name):
    folder = editable(name)
    config = json.loads((folder / "config.json").read_text())
    usual = json.loads(transformers.AutoConfig.for_model(config["model_type"]).to_json_string(use_diff=False))
    sizes = "model_type", "layers_block_type", "n_layer"
    kept = {key: value for key, value in config.items() if key in sizes or usual.get(key, ()) != value}
    (folder / "config.json").write_text(json.dumps(kept))
    ours = open_model(folder)
    expected = open_model(checkpoint(name))
    assert ours.tensors.keys() == expected.tensors.keys()
    assert {k: v for k, v in ours.metadata.items() if not k.startswith("tokenizer")} == {
        k: v for k, v in expected.metadata.items() if not k.startswith("tokenizer")
    }


@each_of(NAMES)
def test_matrices_that_meet_one_input_in_a_row_are_declared_to_share_it(gguf_of, name):
    model = Model(open_model(gguf_of(name)), CpuOps(1, True))
    inputs = {}
    sweep(model, TOKENS[:1, :16], Hooks(matmul=lambda name, x, route, y: inputs.update({name: (x, route)})))
    first = None
    for matrix, (x, route) in inputs.items():
        if not (first and route is inputs[first][1] and torch.equal(x, inputs[first][0])):
            first = matrix
        assert model.blueprint.input_of(matrix) == first
