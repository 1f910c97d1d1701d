import numpy as np
import pytest
import torch
from support.checkpoints import MODELS, their_logits
from support.running import our_logits

from ggufsmith import quantize_model
from ggufsmith.formats.blocks import F16
from ggufsmith.kernels.native import CpuOps
from ggufsmith.kernels.reference import ReferenceOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sampling import Decoder, Writer

TOKENS = torch.randint(1000, (2, 150), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(checkpoint, gguf_of, name):
    expected = their_logits(checkpoint(name), TOKENS)
    found = our_logits(gguf_of(name), TOKENS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        our_logits(checkpoint(name), TOKENS, ReferenceOps()), expected, atol=1e-4, rtol=0
    )
    assert torch.equal(our_logits(checkpoint(name), TOKENS), found)


def test_states_spilled_to_disk_give_the_same_bits(gguf_of):
    tokens = TOKENS.repeat(8, 1)
    assert torch.equal(our_logits(gguf_of("llama"), tokens, memory=0), our_logits(gguf_of("llama"), tokens))


@pytest.mark.parametrize("name", ["llama3", "granitemoe"])
def test_the_cache_gives_the_bits_of_a_whole_pass(gguf_of, name, out):
    quantize_model(gguf_of(name), out, calibration="none", validate=False)
    ops = CpuOps(2, round_activations=True)
    expected = our_logits(out, TOKENS, ops, F16)[1]
    decoder = Decoder(Model(open_model(out), ops))
    cache = decoder.new_cache(1, 150)
    for start, stop in [(0, 47), (47, 48), (48, 49), (49, 149), (149, 150)]:
        assert torch.equal(decoder.step(TOKENS[1:, start:stop], start, cache)[0], expected[stop - 1])


def test_a_writer_draws_by_probability_and_starts_again_after_a_stop():
    writer = Writer(lambda: [7, 8], {3}, np.random.default_rng(0))
    for _ in range(5000):
        writer.extend(np.float32([0.6, 0, 0.3, 0.1]))
    counts = np.bincount(writer.tokens)
    np.testing.assert_allclose(counts[:4] / counts[:4].sum(), [0.6, 0, 0.3, 0.1], atol=0.02)
    stop = writer.tokens.index(3)
    assert writer.tokens[:2] == writer.tokens[stop + 1 : stop + 3] == [7, 8]
