"""What llama.cpp decides by a model's size or by the tensors that it has, and a family's tiny model lacks."""

import numpy as np
import pytest
import torch
from support.checkpoints import save_checkpoint, their_logits
from support.models import MODELS
from support.running import our_logits

import ggufsmith

pytestmark = pytest.mark.full

TOKENS = torch.randint(700, (1, 70), generator=torch.Generator().manual_seed(0))
NARROW = {"hidden_size": 64, "intermediate_size": 64}
CHANGES = {
    "exaone4 slides at 64 layers": NARROW
    | {"num_hidden_layers": 64, "sliding_window": 32, "sliding_window_pattern": 4, "layer_types": None},
    "gemma3n shares keys past 20 layers": NARROW
    | {
        "intermediate_size": 2048,  # llama.cpp's deviation of the gates divides by one less
        "num_hidden_layers": 22,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 11,
        "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 12,
    },
    "falcon-h1 with a tied head and no norm": {"tie_word_embeddings": True, "mamba_rms_norm": False},
}


@pytest.mark.parametrize("case", CHANGES)
def test_the_file_is_the_model(newest, tmp_path, text, out, case):
    model_type, tokenizer, changes = MODELS[case.split()[0]]
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    save_checkpoint(model_type, tokenizer, changes | CHANGES[case], folder)
    expected = their_logits(folder, TOKENS)
    converted = ggufsmith.convert_model(folder, tmp_path / "converted.gguf").path
    torch.testing.assert_close(our_logits(converted, TOKENS), expected, atol=1e-3, rtol=0)
    assert np.median(np.abs(newest.logits(converted, TOKENS[0].tolist()) - expected[0].numpy())) < 0.01

    ggufsmith.quantize_model(
        folder, out, preset="Q4_K_M", effort="balanced", calibration=text, chunks=1, validate=False
    )
    assert ggufsmith.verify_model(out, reference=folder).ok
