"""The core's reductions and copies, on every instruction set, against numpy."""

import numpy as np
import pytest

from ggufsmith.formats.blocks import TYPES
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import decode, instruction_sets, readable, transcode

BY_NAME = {type.name: type for type in TYPES.values()}


@pytest.fixture(scope="module", params=instruction_sets())
def core(request):
    return _core.Core(request.param, 3)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def stored(values, type):
    rows, _ = transcode(values.view(np.uint8), BY_NAME["F32"], type)
    return rows


def statistics(core, logits, others=None):
    out = np.empty((len(logits), 4), np.float32)
    core.softmax_statistics(logits, others, out)
    return out


@pytest.mark.parametrize(
    ("name", "columns"), [("F32", 1001), ("F16", 1001), ("BF16", 1001), ("Q8_0", 992), ("Q4_K", 1024)]
)
def test_amax_is_the_largest_decoded_magnitude(core, name, columns):
    type = BY_NAME[name]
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
    assert not np.isfinite(core.amax(readable(BY_NAME[name]), encodings[name].view(np.uint8), 1001))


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
    assert np.array_equal(out, statistics(_core.Core("baseline", 1), logits, others))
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
