"""The faults of a reply, which of two replies is worse, and what chance explains."""

import pytest

from ggufsmith import Replies
from ggufsmith.evaluate.faults import Reply, find_faults
from ggufsmith.evaluate.greedy import Written
from ggufsmith.evaluate.likelihood import mean_log_prob
from ggufsmith.evaluate.verdicts import Assessment, judge, sign_test


def reply(text="Fine.", ids=range(20), cut_short=False):
    return Reply([*ids], text, cut_short, -1.0)


@pytest.mark.parametrize(
    ("found", "standard", "faults"),
    [
        (reply(), "Good.", ()),
        (reply(ids=[*range(30), *[1, 2, 3] * 20], cut_short=True), "Good.", ("loops",)),
        (reply(ids=[*range(30), *range(10)]), "Good.", ()),
        (reply(ids=range(40), cut_short=True), "Good.", ("runs on",)),
        (reply('{"a": ', ids=range(30), cut_short=True), '{"a": 1}', ()),
        (reply('{"a": '), '{"a": 1}', ("is not valid JSON",)),
        (reply('```json\n{"a": 2}\n```'), '{"a": 1}', ("puts its JSON in a code block",)),
        (reply("Sunny."), '{"name": "weather", "arguments": {}}', ("calls no tool",)),
        (reply(""), "Good.", ("is empty",)),
        (reply("```python\nx = 1"), "Good.", ("leaves a code block open",)),
        (reply("<think>Hm"), "Good.", ("leaves its reasoning open",)),
        (reply("caf\ufffd"), "Good.", ("has broken characters",)),
    ],
)
def test_faults(found, standard, faults):
    assert find_faults(found, standard, reply()) == faults


def test_a_loop_does_not_make_a_reply_likely():
    assert mean_log_prob(Written([7] * 100, [-3.0] * 6 + [0.0] * 94)) == -3


@pytest.mark.parametrize(
    ("worse", "better", "reason"),
    [
        ((False, (), 0), (True, ("loops",), -3), "is not as expected"),
        ((None, (), -3), (None, ("loops",), -1), "is far less likely"),
        ((False, ("loops",), -0.5), (False, (), -1), "loops"),
        ((None, (), -1.4), (None, (), -1), "is less likely"),
    ],
)
def test_the_same_rules_hold_for_both_replies(worse, better, reason):
    worse, better = Assessment(*worse), Assessment(*better)
    ours, theirs = judge(worse, better, only_scorer=False), judge(better, worse, only_scorer=False)
    assert (ours.name, ours.reason) == ("worse", f"this file's reply {reason}")
    assert (theirs.name, theirs.reason) == ("better", f"the original's reply {reason}")
    is_gross = reason in ("is not as expected", "is far less likely")
    assert judge(worse, better, only_scorer=True).name == ("worse" if is_gross else "different")


def test_a_near_tie_is_only_different():
    assert judge(Assessment(None, (), -1.1), Assessment(None, (), -1), only_scorer=False).name == "different"


@pytest.mark.parametrize(
    ("worse", "better", "p"), [(0, 0, 1), (5, 0, 1 / 32), (2, 8, 56 / 1024), (1500, 1500, 0.5073)]
)
def test_the_sign_test_gives_the_binomial_tail(worse, better, p):
    assert sign_test(worse, better) == pytest.approx(p, abs=1e-4)


@pytest.mark.parametrize(
    ("replies", "worse", "better", "conclusion"),
    [
        (40, 3, 2, "Nothing got worse beyond chance (p = 0.5)."),
        (40, 9, 1, "This file is worse than the original, beyond chance (p = 0.011)."),
        (40, 0, 12, "This file is better than the original, beyond chance (p < 0.001)."),
        (4, 4, 0, "4 of 4 replies got worse. So few cannot tell a loss from chance"),
    ],
)
def test_the_conclusion(replies, worse, better, conclusion):
    found = Replies(replies, 0, 0, 0, worse=worse, better=better, p_value=sign_test(worse, better))
    assert found.conclusion.startswith(conclusion)


def test_the_counts_in_a_released_report_still_show():
    stored = {"replies": 30, "expected": 28, "reference_expected": 29, "identical": 29, "changed": None}
    assert (
        str(Replies(**stored)) == "replies  28 of 30 replies are as expected; the original has 29; 1 changed"
    )
