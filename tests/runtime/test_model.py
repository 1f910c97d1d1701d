import numpy as np
import pytest
import torch
from support.running import our_logits

from ggufsmith import quantize_model
from ggufsmith.formats.blocks import F16
from ggufsmith.kernels.native import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.basics import Span
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sampling import Decoder, Writer

TOKENS = torch.randint(1000, (2, 150), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_states_spilled_to_disk_give_the_same_bits(gguf_of, name):
    tokens = TOKENS.repeat(8, 1)
    assert torch.equal(our_logits(gguf_of(name), tokens, memory=0), our_logits(gguf_of(name), tokens))


@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        "granitemoe",
        "mistral3",
        "phi3",
        "qwen35moe",
        "gemma4",
        "deepseek3",
        "lfm2",
        "mamba",
        "nemotron_h",
        "gpt2",
        "bloom",
    ],
)
def test_the_cache_gives_the_bits_of_a_whole_pass(gguf_of, name, out):
    quantize_model(gguf_of(name), out, calibration="none", validate=False)
    ops = CpuOps(2, round_activations=True)
    expected = our_logits(out, TOKENS, ops, F16)[1]
    decoder = Decoder(Model(open_model(out), ops))
    cache = decoder.new_cache()
    for start, stop in [(0, 47), (47, 48), (48, 49), (49, 149), (149, 150)]:
        assert torch.equal(
            decoder.step(Span(TOKENS[1:, start:stop], start, 150), cache)[0], expected[stop - 1]
        )


def test_a_writer_draws_by_probability_and_starts_again_after_a_stop():
    writer = Writer(lambda: [7, 8], {3}, np.random.default_rng(0))
    for _ in range(5000):
        writer.extend(np.float32([0.6, 0, 0.3, 0.1]))
    counts = np.bincount(writer.tokens)
    np.testing.assert_allclose(counts[:4] / counts[:4].sum(), [0.6, 0, 0.3, 0.1], atol=0.02)
    stop = writer.tokens.index(3)
    assert writer.tokens[:2] == writer.tokens[stop + 1 : stop + 3] == [7, 8]
