"""The cache's operations against recomputing from scratch, and batch invariance."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import edit_json, edit_weights, load
from support.running import our_logits

from ggufsmith import OptionError, quantize_model
from ggufsmith.formats.blocks import F16, F32, Q4_0, Q8_0
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.kv_cache import KvCache
from ggufsmith.runtime.model import Model

IDS = torch.randint(800, (150,), generator=torch.Generator().manual_seed(0)).tolist()
OPS = CpuOps(1, round_activations=True)
KINDS = "llama3", "granitemoe", "mistral3", "phi3", "qwen35moe", "gemma4", "deepseek3", "lfm2", "mamba"
KINDS += "nemotron_h", "gpt2", "bloom", "lfm3"
RECENT = "kimi-linear", "glm-dsa-sparse", "qwen4exp-sparse", "deepseek4-sparse", "glm5-next-sparse"
RECENT += "gemma3n", "falcon-h1", "mimo2", "inkling2-loop"


def in_full(*names):
    return [pytest.param(name, marks=pytest.mark.full) for name in names]


@pytest.fixture(scope="module")
def quantized(gguf_of, tmp_path_factory):
    options = {"calibration": "none", "validate": False}
    folder = tmp_path_factory.mktemp("quantized")
    return functools.cache(lambda name: quantize_model(gguf_of(name), folder / name, **options).path)


def running(path, type=F16, slots=3, capacity=150):
    model = Model(open_model(path), OPS, type)
    return Decoder(model), KvCache(model, slots, capacity, 150)


def after(decoder, cache, slot, ids):
    return decoder.step(cache, [slot], torch.tensor([ids]))[0]


def afresh(decoder, ids):
    return after(decoder, KvCache(decoder.model, 1, 150), 0, ids)


@pytest.mark.parametrize("name", [*KINDS, *in_full(*RECENT)])
def test_steps_give_the_bits_of_a_whole_pass(quantized, name):
    expected = our_logits(quantized(name), [IDS], OPS, F16)[0]
    decoder, cache = running(quantized(name))
    for start, stop in [(0, 47), (47, 48), (48, 49), (49, 149), (149, 150)]:
        assert torch.equal(after(decoder, cache, 1, IDS[start:stop]), expected[stop - 1])


@pytest.mark.parametrize(
    ("name", "type"),
    [
        ("llama3", Q4_0),
        ("granitemoe", Q8_0),
        *((name, F16) for name in ("qwen35moe", "gemma4", "deepseek3", "nemotron_h")),
        *(pytest.param(name, F16, marks=pytest.mark.full) for name in RECENT),
    ],
    ids=str,
)
@settings(max_examples=6)
@given(
    slots=st.permutations(range(20)),
    lengths=st.lists(st.integers(0, 60), min_size=1, max_size=20),
    count=st.integers(1, 3),
)
def test_logits_do_not_depend_on_the_slot_or_the_other_sequences(
    quantized, name, type, slots, lengths, count
):
    decoder, cache = running(quantized(name), type, slots=20)
    texts = [IDS[i : i + length + count] for i, length in enumerate(lengths)]
    for slot, ids in zip(slots, texts, strict=False):
        decoder.prefill(cache, slot, ids[:-count])
    together = decoder.step(cache, slots[: len(texts)], torch.tensor([ids[-count:] for ids in texts]))
    for index in {0, len(texts) - 1}:
        assert torch.equal(together[index], afresh(decoder, texts[index]))


@pytest.mark.parametrize(
    "name", ["llama3", "gemma4", "deepseek3", "gpt2", *in_full("glm-dsa-sparse", "deepseek4-sparse")]
)
def test_removing_a_tail_and_copying_a_head_are_exact(quantized, name):
    decoder, cache = running(quantized(name))
    decoder.prefill(cache, 0, IDS[:90])
    cache.copy(0, 2, 0, 60)
    cache.remove(0, 40)
    assert torch.equal(after(decoder, cache, 2, IDS[:3]), afresh(decoder, IDS[:60] + IDS[:3]))
    assert torch.equal(after(decoder, cache, 0, IDS[:3]), afresh(decoder, IDS[:40] + IDS[:3]))
    cache.remove(0)
    cache.remove(2, 10)
    assert cache.view() == "slot 0: empty\nslot 1: empty\nslot 2: cells 0-9 at positions 0-9"
    assert torch.equal(after(decoder, cache, 2, IDS[:3]), afresh(decoder, IDS[:10] + IDS[:3]))


@pytest.mark.parametrize("name", ["llama3", "qwen35moe", "mamba", *in_full(*RECENT)])
def test_a_sequence_is_copied_saved_and_restored_whole(quantized, name):
    decoder, cache = running(quantized(name))
    decoder.prefill(cache, 0, IDS[:50])
    cache.copy(0, 1)
    saved = cache.save(0)
    expected = afresh(decoder, IDS[:55])
    decoder.prefill(cache, 2, IDS[70:80])
    cache.restore(2, saved)
    for slot in range(3):
        assert torch.equal(after(decoder, cache, slot, IDS[50:55]), expected)
    cache.remove(1)
    assert torch.equal(after(decoder, cache, 1, IDS[5:9]), afresh(decoder, IDS[5:9]))


def first_layer_only(folder):
    """Its keys and values depend on no earlier token, so any edit of the cache can be recomputed."""
    edit_weights(
        folder, lambda x: [x.pop(name) for name in list(x) if ".layers.1." in name or ".h.1." in name]
    )

    def change(config):
        config["n_layer" if "n_layer" in config else "num_hidden_layers"] = 1
        config.update({"layer_types": config["layer_types"][:1]} if "layer_types" in config else {})

    edit_json(folder / "config.json", change)
    return folder


@pytest.mark.parametrize(
    ("name", "type", "allowed"),
    [
        *((name, F32, 1e-4) for name in ("llama3", "qwen3", "phi3", "deepseek3", "gemma2", "bloom")),
        ("llama3", F16, 0.005),
        ("llama3", Q8_0, 0.05),
    ],
    ids=str,
)
def test_a_context_shift_equals_reading_what_is_left(editable, name, type, allowed):
    decoder, cache = running(first_layer_only(editable(name)), type)
    decoder.prefill(cache, 1, IDS[:100])
    cache.remove(1, 4, 80)
    cache.shift(1, -76, 80)
    assert cache.view().splitlines()[1] == "slot 1: cells 0-3 at positions 0-3, cells 80-99 at positions 4-23"
    expected = afresh(decoder, IDS[:4] + IDS[80:120])
    torch.testing.assert_close(after(decoder, cache, 1, IDS[100:120]), expected, atol=allowed, rtol=0)
    assert cache.view().splitlines()[1] == "slot 1: cells 0-43 at positions 0-43"


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
@pytest.mark.full
def test_divided_positions_match_transformers_given_those_positions(editable, name):
    folder = first_layer_only(editable(name))
    decoder, cache = running(folder, F32)
    decoder.prefill(cache, 0, IDS[:100])
    cache.divide(0, 4, 8, 88)
    cache.shift(0, -60, 88)
    positions = torch.tensor([*range(8), *(8 + i // 4 for i in range(80)), *range(28, 45)])
    distances = positions[:, None] - positions
    seen = torch.ones(105, 105).tril().bool() & (distances < (32 if name == "gemma2" else 1000))
    with torch.no_grad():
        mask = torch.where(seen, 0, -torch.inf)[None, None]
        expected = load(folder)(torch.tensor([IDS[:105]]), mask, position_ids=positions[None]).logits
    torch.testing.assert_close(after(decoder, cache, 0, IDS[100:105]), expected[0, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gemma4", *in_full(*RECENT[:-1])])
def test_shifting_a_whole_sequence_changes_nothing(gguf_of, name):
    decoder, cache = running(gguf_of(name), F32)
    decoder.prefill(cache, 0, IDS[:60])
    cache.shift(0, 37)
    torch.testing.assert_close(
        after(decoder, cache, 0, IDS[60:64]), afresh(decoder, IDS[:64]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "refused", "message"),
    [
        (
            "llama3",
            lambda decoder, cache: decoder.step(cache, [0, 1], torch.ones(2, 15).long()),
            "cache is full",
        ),
        ("llama3", lambda decoder, cache: cache.shift(1, -1), "no position is negative"),
        ("gpt2", lambda decoder, cache: cache.shift(1, 1), "adds positions to its embeddings"),
        ("mamba", lambda decoder, cache: cache.remove(1, 30), "go back to an earlier token"),
        ("qwen35moe", lambda decoder, cache: cache.copy(1, 0, 0, 30), "go back to an earlier token"),
    ],
)
def test_a_refusal_leaves_every_sequence_intact(quantized, name, refused, message):
    decoder, cache = running(quantized(name), capacity=50)
    decoder.prefill(cache, 0, IDS[:10])
    decoder.prefill(cache, 1, IDS[:40])
    positions = cache.positions.copy()
    with pytest.raises(OptionError, match=message):
        refused(decoder, cache)
    np.testing.assert_array_equal(cache.positions, positions)
    for slot, length in enumerate((10, 40)):
        assert torch.equal(
            after(decoder, cache, slot, IDS[length : length + 2]), afresh(decoder, IDS[: length + 2])
        )
