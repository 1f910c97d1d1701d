from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufsmith.formats import blocks as t
from ggufsmith.formats.source import Layout
from ggufsmith.quant.allocation import Candidate, _without_hopeless, allocate, allocate_in_time
from ggufsmith.quant.budget import candidates

CHOICES = st.lists(
    st.builds(Candidate, st.just(t.Q4_K), st.integers(1, 300), st.integers(0, 99)), min_size=1, max_size=4
)


def totals(chosen):
    return sum(option.bytes for option in chosen), sum(option.cost for option in chosen)


@given(st.lists(CHOICES, max_size=5), st.integers(0, 900), st.integers(0, 60))
def test_the_choice_is_as_good_as_any_by_brute_force(tensors, spare, slack):
    room = spare + sum(min(option.bytes for option in options) for options in tensors)
    fitting = [total for total in map(totals, product(*tensors)) if total[0] <= room]
    full = [total for total in fitting if total[0] >= room - slack]
    size, cost = totals(allocate(dict(enumerate(tensors)), room, slack).values())
    assert size <= room
    assert size >= room - slack or not full
    assert cost == min(cost for _, cost in full or fitting)


@given(st.lists(CHOICES, min_size=1, max_size=5), st.integers(0, 900))
def test_pruning_keeps_a_cheapest_choice(tensors, spare):
    room = spare + sum(min(option.bytes for option in options) for options in tensors)

    def cheapest(options):
        return min(cost for size, cost in map(totals, product(*options)) if size <= room)

    assert cheapest(_without_hopeless(dict(enumerate(tensors)), room).values()) == cheapest(tensors)


@pytest.mark.parametrize("bits", [1.7, 3.3, 7.9])
def test_a_large_model_uses_its_budget(bits):
    random = np.random.default_rng(0)
    layouts = [Layout((int(rows), 4096), t.BF16) for rows in random.choice([1000, 4097, 14336, 150_001], 300)]
    options = {
        str(index): [
            Candidate(type, Layout(layout.shape, type).bytes, stake * 4 ** (-8 * type.bytes / type.size))
            for type in candidates(layout)
        ]
        for index, (layout, stake) in enumerate(zip(layouts, random.lognormal(size=300), strict=True))
    }
    room = int(bits * sum(layout.weights for layout in layouts) / 8)
    assert 0.995 * room < totals(allocate(options, room, room // 100).values())[0] <= room


def test_a_limit_on_time_costs_the_tensors_that_lose_least():
    options = {
        name: [Candidate(t.Q4_K, 1, gain, 1), Candidate(t.Q8_0, 2, 0, 2)]
        for name, gain in zip("abc", (1, 3, 9), strict=True)
    }
    for time, wide in ((6, "abc"), (5, "bc"), (4.5, "c"), (3, ""), (1, "")):
        chosen = allocate_in_time(options, 6, time)
        assert {name for name, option in chosen.items() if option.type == t.Q8_0} == set(wide)


def test_candidates_hold_the_width_and_are_no_larger_than_the_source():
    assert candidates(Layout((4, 200), t.F32)) == (t.F16, t.F32)
    assert candidates(Layout((4, 96), t.BF16))[-2:] == (t.Q8_0, t.BF16)
    assert candidates(Layout((4, 256), t.IQ2_XXS)) == (t.IQ1_S, t.IQ1_M, t.IQ2_XXS)
