"""The newest llama.cpp loads every family, and agrees on logits, token ids and presets."""

import numpy as np
import pytest
import torch
from support.checkpoints import their_logits
from support.models import MODELS
from support.older import OLDER
from support.running import our_logits
from support.texts import HARD, PROSE, noise

import ggufsmith
from ggufsmith.arch.registry import is_encoder
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.quant.planner import Overrides, make_plan
from ggufsmith.quant.presets import PRESETS

pytestmark = pytest.mark.full
every_family = pytest.mark.parametrize(
    "name", [n for n in (*MODELS, *OLDER) if n not in ("gptj", "persimmon")]
)

TOKENS = torch.randint(800, (1, 150), generator=torch.Generator().manual_seed(0))


@every_family
def test_its_logits_are_transformers(newest, checkpoint, gguf_of, name):
    """Ours stand in for the two families that no class of transformers computes."""
    file = gguf_of(name)
    if name in OLDER and not OLDER[name].computes_alike:
        expected = our_logits(file, TOKENS)[0]
    else:
        expected = their_logits(checkpoint(name) / "donor" if name in OLDER else checkpoint(name), TOKENS)[0]
    found = (newest.states if is_encoder(read_gguf(file)) else newest.logits)(file, TOKENS[0].tolist())
    assert np.sqrt(((found - expected.numpy()) ** 2).mean(-1)).max() < 0.005


@every_family
def test_its_token_ids_are_ours(newest, gguf_of, tmp_path, name):
    text = "".join([" <|turn|> a<tool>b </s>c<s>", *HARD, PROSE[:1000], noise(2000), "."])
    (tmp_path / "text").write_bytes(text.encode())
    for special in (True, False):
        ours = ggufsmith.tokenize_file(gguf_of(name), tmp_path / "text", special=special)
        assert ours == newest.tokenize(gguf_of(name), text, special=special)


@every_family
@pytest.mark.parametrize("has_imatrix", [False, True])
def test_its_presets_are_ours(newest, gguf_of, out, name, has_imatrix):
    source = read_gguf(ggufsmith.convert_model(gguf_of(name), out, type="f16").path)
    flat = {
        key: np.ones(x.matrices * x.columns, np.float32) for key, x in source.tensors.items() if x.rows > 1
    }
    differences = {}
    for preset in PRESETS.values():
        if preset.name == "NVFP4":
            continue  # llama-quantize has no such preset
        if preset.name == "Q1_0" and any(x.columns % 128 for x in source.tensors.values() if x.rows > 1):
            continue  # llama.cpp has no substitute for it, and fails
        plan = make_plan(source, preset, Overrides(), has_imatrix=has_imatrix).tensors
        theirs = newest.planned_types(out, preset.file_type, flat if has_imatrix else None)
        if wrong := [
            (key, x.type.name, theirs[key]) for key, x in plan.items() if x.type.name != theirs[key]
        ]:
            differences[preset.name] = wrong[:3]
    assert not differences
