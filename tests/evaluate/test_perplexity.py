import math

import numpy as np
import pytest
import torch
from support.ggufs import rewrite
from support.running import our_logits

from ggufsmith import InputError, OptionError, measure_perplexity, quantize_model, tokenize_file
from ggufsmith.evaluate import perplexity
from ggufsmith.formats.blocks import F16
from ggufsmith.formats.source import constant_tensor


def test_figures_match_a_plain_computation_over_whole_logits(gguf_of, text, out, monkeypatch):
    monkeypatch.setattr(perplexity, "head_rows", lambda model: 300)
    original = gguf_of("llama3")
    quantize_model(original, out, preset="Q3_K_S", calibration="none", validate=False)
    found = measure_perplexity(out, text, context=101, chunks=12, reference=original, activations="float")

    tokens = torch.tensor(tokenize_file(original, text)[: 12 * 101]).view(12, 101)
    tokens[:, 0] = 0  # BOS
    q, p = (
        our_logits(path, tokens, cache=F16)[:, 50:-1].double().log_softmax(-1) for path in (out, original)
    )
    losses, divergences = -q.gather(2, tokens[:, 51:, None]), (p.exp() * (p - q)).sum(-1)
    assert found.tokens == losses.numel() == 600
    assert found.ppl == pytest.approx(losses.mean().exp().item(), 1e-5)
    assert found.ppl_error == pytest.approx(found.ppl * losses.std().item() / math.sqrt(600), 1e-4)
    assert found.kld == pytest.approx(divergences.mean().item(), 1e-4)
    assert found.kld_error == pytest.approx(divergences.std().item() / math.sqrt(600), 1e-3)
    assert found.same_top == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())
    assert found.reference_ppl == pytest.approx(
        (-p.gather(2, tokens[:, 51:, None])).mean().exp().item(), 1e-5
    )


def test_a_checkpoint_and_its_gguf_do_not_diverge(checkpoint, gguf_of, text):
    found = measure_perplexity(gguf_of("mixtral"), text, chunks=1, reference=checkpoint("mixtral"))
    assert (found.kld, found.same_top, found.tokens) == (0, 1, 255)


def test_rounding_activations_adds_divergence(gguf_of, text, out):
    quantize_model(gguf_of("llama"), out, preset="Q8_0", validate=False)
    int8, exact = (
        measure_perplexity(out, text, chunks=1, reference=gguf_of("llama"), activations=kind)
        for kind in ("int8", "float")
    )
    assert int8.kld > 1.3 * exact.kld > 0
    assert (int8.activations, exact.activations) == ("int8", "float")


def test_a_nan_in_a_quantized_model_is_named_and_not_rounded_away(gguf_of, text, tmp_path, out):
    def spoil(metadata, tensors):
        tensors["blk.0.ffn_norm.weight"] = constant_tensor(np.float32([np.nan] + [1] * 255))

    quantize_model(gguf_of("llama"), out, calibration="none", validate=False)
    with pytest.raises(InputError, match=r"blk\.0\.ffn_norm\.weight .* NaN"):
        measure_perplexity(rewrite(out, tmp_path / "bad.gguf", spoil), text, chunks=1)


def test_refusals(gguf_of, text):
    with pytest.raises(InputError, match="another vocabulary"):
        measure_perplexity(gguf_of("llama"), text, reference=gguf_of("llama1"))
    with pytest.raises(OptionError, match="context is 2"):
        measure_perplexity(gguf_of("llama"), text, context=2)
