import math

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.codec import encode, every_type, round_trip

from ggufsmith.formats import blocks as t
from ggufsmith.kernels.codebooks import codebook
from ggufsmith.kernels.codec import decode, instruction_sets, transcode
from ggufsmith.kernels.suite.weights import oracle_decode

RANDOM = np.random.default_rng(0)
WEIGHTS = (RANDOM.standard_t(5, (37, 512)) * 0.02).astype(np.float32)
IMPORTANCE = np.exp(2 * RANDOM.standard_normal(512)).astype(np.float32)


def allowance(type):
    """The RMS error allowed, as a share of the largest value: one step of a plain quantizer of that width."""
    bits = {"F32": 24, "F16": 11, "BF16": 8, "MXFP4": 3, "NVFP4": 3}.get(type.name) or math.floor(
        8 * type.bytes / type.size
    )
    return min(2.0 ** (1 - bits), 0.7)


@every_type
@pytest.mark.parametrize("isa", instruction_sets())
def test_any_bytes_decode_as_the_gguf_package_decodes_them(type, isa, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_ISA", isa)
    rows = np.random.default_rng(1).integers(0, 256, (200, type.row_bytes(512)), np.uint8)
    with np.errstate(all="ignore"):
        expected = oracle_decode(rows, type)
    found, numbers = decode(rows, type), ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(found), ~numbers)
    np.testing.assert_array_equal(found.view(np.uint32)[numbers], expected.view(np.uint32)[numbers])


@every_type
def test_bytes_are_the_same_on_every_instruction_set_and_beside_any_rows(type, monkeypatch):
    values = WEIGHTS * np.logspace(-9, 7, len(WEIGHTS), dtype=np.float32)[:, None]
    expected = np.concatenate([encode(row[None], type, IMPORTANCE) for row in values])
    for isa in instruction_sets():
        monkeypatch.setenv("GGUFSMITH_ISA", isa)
        np.testing.assert_array_equal(encode(values, type, IMPORTANCE), expected)


SHAPES = {
    "normal": lambda random, size: random.standard_normal(size),
    "heavy tails": lambda random, size: random.standard_t(2, size),
    "sparse": lambda random, size: random.standard_normal(size) * (random.random(size) < 0.02),
    "positive": lambda random, size: random.random(size) + 1,
    "negative": lambda random, size: -random.random(size),
    "constant": lambda random, size: np.full(size, random.choice([-1, 1])),
    "uneven": lambda random, size: (
        random.standard_normal(size) * np.repeat(10 ** random.uniform(-4, 0, 32), 16)
    ),
}


@every_type
@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from(list(SHAPES)),
    exponent=st.integers(-9, 4),
    skew=st.sampled_from([0, 0.5]),
)
def test_finite_input_gives_output_close_to_it(type, seed, shape, exponent, skew):
    random = np.random.default_rng(seed)
    if type == t.NVFP4:  # a tensor's scale brings it into the range of E4M3 scales
        exponent = exponent % 4
    values = SHAPES[shape](random, (3, 512))
    values = (values * 10.0**exponent / np.abs(values).max()).astype(np.float32)
    importance = np.exp(skew * random.standard_normal(512)).astype(np.float32) if skew else None
    error = oracle_decode(encode(values, type, importance), type) - values
    # Half-precision scales cannot tell apart values much below 2^-24 times the largest code.
    assert np.sqrt(np.mean(error.astype(float) ** 2)) <= allowance(type) * np.abs(values).max() + 2e-7


FINITE = st.floats(width=32, allow_nan=False, allow_infinity=False)


@every_type
@settings(max_examples=40)
@given(
    values=st.lists(FINITE, min_size=1, max_size=9),
    importance=st.lists(FINITE.map(abs), min_size=1, max_size=5),
)
def test_extreme_values_and_importances_give_finite_output(type, values, importance):
    rows, columns = np.resize(np.float32(values), (2, 256)), np.resize(np.float32(importance), 256)
    assert np.isfinite(oracle_decode(encode(rows, type, columns), type)).all()


@every_type
def test_zeros_stay_zeros(type):
    assert np.abs(round_trip(np.zeros((1, 256)), type, np.zeros(256, np.float32))).max() == 0


@every_type
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_reported(type, bad):
    values = WEIGHTS.copy()
    assert transcode(values.view(np.uint8), t.F32, type)[1] == np.abs(values).max()
    values[-1, -1] = bad
    assert not math.isfinite(transcode(values.view(np.uint8), t.F32, type)[1])


@pytest.mark.parametrize("type", [type for type in t.TYPES.values() if type.quantized], ids=str)
def test_importance_lowers_the_weighted_error(type):
    with_it, without = (
        np.sum(IMPORTANCE * (round_trip(WEIGHTS, type, q) - WEIGHTS) ** 2) for q in (IMPORTANCE, None)
    )
    assert with_it < without


@pytest.mark.parametrize("type", [t.F16, t.BF16], ids=str)
def test_floats_round_to_nearest_even_at_any_width(type):
    values = (RANDOM.standard_normal((50, 37)) * np.logspace(-9, 4, 37)).astype(np.float32)
    values[0, :4] = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8]
    np.testing.assert_array_equal(
        encode(values, type), gguf.quantize(values, gguf.GGMLQuantizationType(type.id)).view(np.uint8)
    )


@pytest.mark.parametrize("type", [t.TQ1_0, t.TQ2_0, t.Q1_0, t.Q2_0, t.MXFP4, t.NVFP4], ids=str)
def test_a_model_trained_in_the_type_is_kept_exactly(type):
    levels = {t.Q1_0: [-1, 1], t.MXFP4: codebook(t.MXFP4), t.NVFP4: codebook(t.NVFP4)}.get(type, [-1, 0, 1])
    values = (np.random.default_rng(2).choice(levels, (9, 512)) / 64).astype(np.float32)
    np.testing.assert_array_equal(round_trip(values, type, IMPORTANCE), values)


def test_nvfp4_keeps_its_levels_under_every_scale():
    blocks = np.random.default_rng(3).integers(0, 256, (126, t.NVFP4.bytes), np.uint8)
    blocks[:, :4] = np.arange(1, 127)[:, None]
    blocks[:, 4::8] = 7  # each sub-block has the top level
    values = oracle_decode(blocks, t.NVFP4)
    np.testing.assert_array_equal(round_trip(values, t.NVFP4), values)


def test_nvfp4_comes_within_a_percent_of_its_best_scales():
    values = WEIGHTS * 1000
    scales = gguf.quants.NVFP4.ue4m3_to_fp32(np.arange(1, 127))
    points = scales[:, None] * codebook(t.NVFP4)[:8]  # [scales, levels]
    sub_blocks = np.abs(values[:4]).reshape(-1, 16, 1, 1)
    least = ((sub_blocks - points) ** 2).min(3).sum(1).min(1).sum()
    found = ((round_trip(values[:4], t.NVFP4) - values[:4]) ** 2).sum()
    assert np.sqrt(found / least) < 1.01
