"""Whatever a config says, the file computes it, or the rules of conversion account for it."""

import pytest
import torch
import transformers
from support.checkpoints import ENCODERS, random_model
from support.models import MODELS
from support.newest import Refused
from support.running import our_logits
from support.variations import variations

import ggufsmith
from ggufsmith.pipeline.opening import open_model

TOKENS = torch.randint(800, (2, 80), generator=torch.Generator().manual_seed(0))
# The first of each model_type, and those whose form reads other keys.
NAMES = [*{MODELS[name][0]: name for name in reversed(MODELS)}.values()][::-1]
NAMES += ["gemma4-moe", "nemotron_h_moe", "falcon-40b"]


def distance(found, expected):
    return float((torch.as_tensor(found) - expected).square().mean(-1).sqrt().max())


def their_model(model_type, settings):
    """And its logits. None if transformers does not run such a model."""
    try:
        model = random_model(transformers.AutoConfig.for_model(model_type, **settings)).eval()
        model.set_attn_implementation("eager")
        with torch.no_grad():
            logits = model(TOKENS, use_cache=False)[0]
    except Exception:
        return None
    return (model, logits) if logits.isfinite().all() else None


def fault(folder, out, expected, logits_of):
    try:
        ggufsmith.convert_model(folder, out, force=True, accept_differences=["model_type"])
    except ggufsmith.UnsupportedError as refusal:
        return None if refusal.hint else "refused without a hint"
    except ggufsmith.InputError as error:
        return f"a sound model is blamed: {error}"
    source = open_model(folder)
    context = source.metadata[f"{source.metadata.architecture}.context_length"].data
    try:  # a close choice of expert can flip in one text, and a fault shows in both
        error = min(
            distance(logits_of(out, ids[:context].tolist()), logits[:context])
            for ids, logits in zip(TOKENS, expected, strict=True)
        )
    except Refused as log:
        return f"llama.cpp does not run it: {str(log)[-150:]!r}"
    if error < 0.005:  # llama.cpp's table for GELU, in half precision, gives up to 0.002
        return None
    if not source.original.settings:
        return f"the file is off by {error:.3f}"
    error = distance(our_logits(folder, TOKENS, as_original=True), expected)
    return None if error < 1e-4 else f"the reference is off by {error:.4f}"


def assert_every_key_is_accounted_for(name, folder, out, logits_of):
    faults = []
    tried = set()
    for key, value, settings in variations(name):
        if found := their_model(MODELS[name][0], settings):
            if hasattr(found[0], "lm_head") == (name in ENCODERS):  # the key made it another family's
                continue
            found[0].save_pretrained(folder)
            tried.add(key)
            if text := fault(folder, out, found[1], logits_of):
                faults.append(f"{key} = {value}: {text}")
    assert not faults, "\n".join(faults)
    assert len(tried) > 8


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("gptj", "persimmon")])
def test_each_key_in_llama_cpp(newest, editable, out, name):
    logits_of = newest.states if name in ENCODERS else newest.logits
    assert_every_key_is_accounted_for(name, editable(name), out, logits_of)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("mistral", marks=pytest.mark.subset),
        *(pytest.param(name, marks=pytest.mark.full) for name in ("gptj", "persimmon")),
    ],
)
def test_each_key_in_our_runtime(editable, out, name):
    assert_every_key_is_accounted_for(name, editable(name), out, lambda file, ids: our_logits(file, [ids])[0])
