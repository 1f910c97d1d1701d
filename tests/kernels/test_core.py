"""What the core has beyond the op suite, on every instruction set, against numpy."""

import numpy as np
import pytest
import torch

from ggufsmith.calibrate.coarse import COARSE
from ggufsmith.formats.blocks import BF16, F32, Q5_K, TYPES
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import decode, instruction_sets, readable, transcode

BASELINE = _core.Core("baseline", 1)


@pytest.fixture(scope="module", params=instruction_sets())
def core(request):
    return _core.Core(request.param, 3)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def stored(values, type):
    rows, _ = transcode(values.view(np.uint8), F32, type)
    return rows


def statistics(core, logits, others=None):
    out = np.empty((len(logits), 4), np.float32)
    core.softmax_statistics(logits, others, out)
    return out


@pytest.mark.parametrize(
    ("name", "columns"), [("F32", 1001), ("F16", 1001), ("BF16", 1001), ("Q8_0", 992), ("Q4_K", 1024)]
)
def test_amax_is_the_largest_decoded_magnitude(core, name, columns):
    type = TYPES[name]
    values = noise(150, columns)
    values[-1, -1] = -9
    rows = stored(values, type)
    assert core.amax(readable(type), rows, columns) == np.abs(decode(rows, type)).max()
    assert core.amax(readable(type), rows[:0], columns) == 0


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_amax_is_not_finite_if_a_value_is_not(core, name, value):
    values = noise(150, 1001)
    values[77, 5] = value
    encodings = {
        "F32": values,
        "F16": values.astype(np.float16),
        "BF16": (values.view(np.uint32) >> 16).astype(np.uint16),
    }
    assert not np.isfinite(core.amax(readable(TYPES[name]), encodings[name].view(np.uint8), 1001))


@pytest.mark.parametrize("columns", [1, 7, 2048, 3001])
def test_softmax_statistics_match_float64(core, columns):
    logits = 5 * noise(20, columns) - 100
    logits[3, columns // 2 :] = -50  # a tie for the maximum
    others = logits + noise(20, columns, seed=1)
    exps = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
    out = statistics(core, logits, others)
    assert np.array_equal(out[:, 0], logits.max(1))
    assert np.array_equal(out[:, 1], logits.argmax(1))
    np.testing.assert_allclose(out[:, 2], exps.sum(1), rtol=2e-6)
    np.testing.assert_allclose(out[:, 3], (exps * (logits - others)).sum(1), rtol=1e-5, atol=1e-5)
    assert np.array_equal(out, statistics(BASELINE, logits, others))
    assert not statistics(core, logits)[:, 3].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_spoils_its_rows_sum(core, value):
    logits = noise(3, 37)
    logits[0, 0] = value
    logits[2, 36] = value
    assert np.isnan(statistics(core, logits)[:, 2]).tolist() == [True, False, True]


@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda x: x[::-2, ::3]])
@pytest.mark.parametrize("takes_rows", [False, True])
@pytest.mark.parametrize("takes_columns", [False, True])
def test_gather_indexes_any_view(core, view, takes_rows, takes_columns):
    x = view(noise(150, 531))
    random = np.random.default_rng(0)
    rows = random.integers(x.shape[0], size=517) if takes_rows else None
    columns = random.integers(x.shape[1], size=133) if takes_columns else None
    expected = x[rows] if takes_rows else x
    expected = expected[:, columns] if takes_columns else expected
    padded = np.zeros((expected.shape[0], expected.shape[1] + 2), np.float32)
    core.gather(x, rows, columns, padded[:, 1:-1])
    assert np.array_equal(padded, np.pad(expected, [(0, 0), (1, 1)]))


def test_gather_refuses_an_index_out_of_range(core):
    with pytest.raises(ValueError, match="out of range"):
        core.gather(noise(4, 3), None, np.array([3]), noise(4, 1))


def test_add_rounds_the_product_and_may_write_in_place(core):
    x = noise(300, 140)
    y = noise(300, 200, seed=1)[:, :131]
    expected = x.copy()
    expected[:, 2:133] += np.float32(0.3) * y
    core.add(x[:, 2:133], y, 0.3, x[:, 2:133])
    assert np.array_equal(x, expected)


def test_add_refuses_rows_that_are_not_contiguous(core):
    with pytest.raises(ValueError, match="contiguous"):
        core.add(noise(4, 4), noise(4, 4).T, 1, noise(4, 4))


@pytest.mark.parametrize("columns", [5, 1000, 9001])
def test_add_squares_sums_in_the_order_of_the_rows(core, columns):
    x = noise(100, columns)
    token = np.random.default_rng(0).integers(100, size=120)
    sums = np.ones(columns, np.float32)
    expected = sums.copy()
    for row in x[token]:
        expected += row * row
    core.add_squares(x, token, sums)
    assert np.array_equal(sums, expected)


def to_bfloat(x):
    return torch.from_numpy(x).bfloat16().float().numpy()


def matmul(core, type, rows, x, *, rounds=True, packed=False, offsets=None, token=None):
    """x times the transpose of stored rows, which are one matrix for each pair of offsets."""
    weights = rows.reshape(1 if offsets is None else len(offsets) - 1, -1, rows.shape[1])
    height = weights.shape[1]
    if packed:
        size = len(weights) * core.packed_bytes(readable(type), height, x.shape[1])
        aligned = torch.empty(size, dtype=torch.uint8).numpy().reshape(len(weights), 1, -1)
        core.pack(readable(type), weights, x.shape[1], aligned)
        weights = aligned
    out = np.empty((len(x if token is None else token), height), np.float32)
    core.matmul(readable(type), weights, packed, x, offsets, token, rounds, out)
    return out


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("tokens", [1, 29])
def test_a_large_bfloat_matrix_meets_activations_rounded_to_bfloat(core, packed, tokens):
    weights = to_bfloat(noise(517, 511))
    weights[40] = to_bfloat(weights[40] * np.float32(1e-39))  # denormals, which AVX512-BF16 would flush
    x = noise(tokens, 511, seed=1)
    rows = stored(weights, BF16)
    as_floats = weights.view(np.uint8)
    rounded = matmul(core, BF16, rows, x, packed=packed)
    assert rounded[:, 40].all()
    assert np.array_equal(rounded, matmul(BASELINE, F32, as_floats, to_bfloat(x)))
    exact = matmul(BASELINE, F32, as_floats, x)
    assert np.array_equal(matmul(core, BF16, rows, x, rounds=False, packed=packed), exact)
    assert np.array_equal(matmul(core, BF16, rows[:500], x, packed=packed), exact[:, :500])


@pytest.mark.parametrize("type", [BF16, COARSE], ids=str)
@pytest.mark.parametrize("bits", [0x7F800000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF])
def test_an_activation_that_is_not_finite_survives_rounding(core, type, bits):
    x = noise(2, 512, seed=1)
    x.view(np.uint32)[1, 300] = bits
    out = matmul(core, type, stored(noise(512, 512), type), x)
    assert np.isfinite(out[0]).all()
    assert not np.isfinite(out[1]).any()


@pytest.mark.parametrize("depth", [1, 301])
def test_rounded_products_are_those_of_bfloat_operands(core, depth):
    a = noise(270, depth).T
    b = noise(depth, 45, seed=1)
    found = noise(270, 45, seed=2)
    expected = found.copy()
    core.add_products(a, b, -1, False, found, round_operands=True)
    BASELINE.add_products(to_bfloat(a), to_bfloat(b), -1, False, expected)
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("has_outliers", [False, True])
def test_coarse_products_have_less_error_than_q5_k(core, has_outliers):
    weights = noise(70, 1024)
    x = noise(45, 1024, seed=1)
    if has_outliers:
        weights[:, ::97] *= 6
        x[:, ::101] *= 20
    exact = x.astype(np.float64) @ weights.T
    coarse = matmul(core, COARSE, stored(weights, COARSE), x)
    assert relative_error(coarse, exact) < relative_error(matmul(core, Q5_K, stored(weights, Q5_K), x), exact)


@pytest.mark.parametrize("mean", [0, 3])
def test_coarse_weights_have_the_error_of_normal_values_whatever_their_mean(mean):
    """Steps of about 3 / 31 standard deviations leave an error of 2.8%."""
    weights = noise(70, 1024) + mean
    assert relative_error(decode(stored(weights, COARSE), COARSE), weights) < 0.035


@pytest.mark.parametrize("packed", [False, True])
def test_coarse_experts_give_the_bits_of_single_rows(core, packed):
    rows = stored(noise(4 * 37, 512), COARSE)
    x = noise(20, 512, seed=1)
    offsets = np.array([0, 23, 23, 24, 39])
    token = np.random.default_rng(0).integers(20, size=39)
    found = matmul(core, COARSE, rows, x, packed=packed, offsets=offsets, token=token)
    for index, expert in enumerate(np.repeat(range(4), np.diff(offsets))):
        alone = matmul(BASELINE, COARSE, rows[37 * expert : 37 * (expert + 1)], x[token[index], None])
        assert np.array_equal(found[index], alone[0])


@pytest.mark.parametrize("tokens", [3, 300, 1100])
def test_moments_of_the_largest_codes_are_exact(core, tokens):
    x = 31 * np.sign(noise(tokens, 77))
    x[:, 0] = 31
    x[:, 1] = -31
    moments = np.zeros((77, 77), np.float32)
    core.add_moments(x, moments)
    assert np.array_equal(np.triu(moments), np.triu(x.T @ x))
