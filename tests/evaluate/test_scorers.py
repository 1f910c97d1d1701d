"""What each scorer takes for a right reply."""

import pytest
from support.chats import chat

from ggufsmith import GgufsmithError, OptionError
from ggufsmith.evaluate.scorers import Scorer, find_scorer
from ggufsmith.tokenizer.chat import Chat

CHAT = Chat(chat("How many?", "Two."), place="chats.jsonl, line 3")


@pytest.mark.parametrize(
    ("scorer", "expected", "right", "wrong"),
    [
        (
            None,
            '{"a": 1, "b": [true, "é"]}',
            ['{"b":[true,"\\u00e9"],\n "a":1.0}', '<think>So.</think> {"a":1,"b":[true,"é"]}'],
            [
                '{"a": 1, "b": [1, "é"]}',
                '{"a": 1, "b": ["é", true]}',
                '```json\n{"a": 1, "b": [true, "é"]}\n```',
            ],
        ),
        ("json", '```json\n{"a": 1}\n```', ['```\n{"a":1}```'], ['{"a": 1}', '```json\n{"a": "1"}\n```']),
        ("json", "1.10", [" 1.10\n"], ["1.1"]),
        ("EXACT", '{"a": 1}', [' {"a": 1}\n'], ['{"a":1}']),
        (
            "number",
            "6 + 6 = 12. #### 1,200",
            ["It costs $1200.00.", "3-1200"],
            ["1200 or 7", "-1200", "1,2,00", "no"],
        ),
        ("number", "-0.5", ["It is −.50", "-$0.5"], ["0.5", "-5"]),
        ("contains", "no", ["No, never.", "I say: no"], ["I know", "nothing", "<think>no</think>yes"]),
        ("contains", "New York", ["in new\nyork."], ["New Yorker"]),
        ("contains", "北京", ["首都是北京。"], ["上海"]),
        (r"regex:^SELECT\b", "anything", ["SELECT 1"], ["select 1", "Use SELECT"]),
        (r"regex:Answer: (\w)", "B", ["Answer: A? Answer: B"], ["B", "Answer: A"]),
        (r"regex:Answer: (\w)", "So, Answer: B", ["Answer: B."], ["Answer: C"]),
    ],
)
def test_a_built_in_scorer(scorer, expected, right, wrong):
    found = find_scorer(scorer) or Scorer()
    verdicts = {reply: found.is_right(reply, expected, CHAT) for reply in right + wrong}
    assert verdicts == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)


def test_a_function_in_a_file_can_import_its_neighbours_and_see_the_prompt(tmp_path):
    (tmp_path / "neighbour_of_checks.py").write_text("WORD = 'many'\n")
    (tmp_path / "checks.py").write_text(
        "from neighbour_of_checks import WORD\n"
        "def is_right(reply, expected, messages):\n"
        "    return reply == expected.lower() and WORD in messages[-1]['content']\n"
    )
    scorer = find_scorer(f"{tmp_path / 'checks.py'}:is_right")
    assert scorer.is_right("<think>Hm.</think> two.", "Two.", CHAT)
    assert not scorer.is_right("three.", "Two.", CHAT)


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ("numbr", "Did you mean number"),
        ("regex:(", "not a regular expression"),
        ("regex:", "no pattern"),
        ("checks.py", "names no function"),
        ("absent.py:f", "cannot read"),
        ("checks.py:is_rigth", "Did you mean is_right"),
        ("broken.py:f", "cannot be run: SyntaxError"),
        (lambda reply: True, "cannot be called"),
    ],
)
def test_a_scorer_that_cannot_work_is_refused(tmp_path, monkeypatch, scorer, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checks.py").write_text("def is_right(reply, expected): return True")
    (tmp_path / "broken.py").write_text("def")
    with pytest.raises(GgufsmithError, match=message):
        find_scorer(scorer)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda reply, expected: int(reply), "raised ValueError"),
        (lambda reply, expected: None, "returned None"),
        (lambda reply, expected: 0.4, "returned 0.4"),
    ],
)
def test_a_function_that_gives_no_verdict_is_an_error_that_names_the_chat(function, message):
    with pytest.raises(OptionError, match=f"{message}.* for chats.jsonl, line 3"):
        find_scorer(function).is_right("two", "2", CHAT)
