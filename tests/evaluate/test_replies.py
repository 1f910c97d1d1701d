"""`evaluate` on chats, and the counts that a validation gives."""

import json
import re
from dataclasses import astuple, replace

import pytest
import torch
import transformers
from support.chats import WITH_TOOLS, chat, json_lines
from support.checkpoints import load
from support.jobs import contents, write_job
from support.running import run
from support.talkative import talkative
from support.texts import PROSE

import ggufsmith
from ggufsmith.evaluate import greedy
from ggufsmith.evaluate.meaning import meaning
from ggufsmith.runtime.model import Model

LIMIT = 12
QUESTIONS = [" ".join(PROSE[at : at + 60].split()) for at in range(0, 9000, 300)]


@pytest.fixture(scope="module")
def models(gguf_of, tmp_path_factory):
    """A tiny model that ends its turn after a few tokens, and a rounded copy."""
    folder = tmp_path_factory.mktemp("replies")
    original = talkative(gguf_of("llama"), folder)
    return original, ggufsmith.quantize_model(
        original, folder, preset="Q4_0", calibration="none", validate=False
    ).path


def written(model, path, prompts):
    found = ggufsmith.generate_text(model, files=json_lines(path, prompts), tokens=LIMIT).sequences
    return [(each.text, each.ended_by) for each in found]


@pytest.fixture(scope="module")
def chats(models, tmp_path_factory):
    """Most expect what the original writes. Each has two replies."""
    folder = tmp_path_factory.mktemp("chats")
    turns = [[question] for question in QUESTIONS[:15]]
    for then in (QUESTIONS[15:], None):
        replies = written(models[0], folder / "prompts.jsonl", [chat(*each) for each in turns])
        for at, (each, (reply, ended_by)) in enumerate(zip(turns, replies, strict=True)):
            each += [
                reply if at % 5 and reply and ended_by == "token" else " no",
                *([then[at]] if then else []),
            ]
    return json_lines(folder / "chats.jsonl", [chat(*each) for each in turns]), turns


@pytest.mark.parametrize("checks_guesses", [True, False])
def test_the_counts_are_those_of_writing_each_reply(models, chats, tmp_path, monkeypatch, checks_guesses):
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(greedy, "_is_worth_checking", lambda *_: checks_guesses)
    (original, copy), (path, turns) = models, chats
    prompts = [chat(*each[:count]) for each in turns for count in (1, 3)]
    expected = [each[count].strip() for each in turns for count in (1, 3)]
    theirs, ours = ([text.strip() for text, _ in written(x, tmp_path / "p.jsonl", prompts)] for x in models)
    started, run_them = [], greedy.Generator.run
    monkeypatch.setattr(
        greedy.Generator, "run", lambda self, all: started.append(len(all)) or run_them(self, all)
    )
    found = ggufsmith.evaluate_replies(copy, path, reference=original, tokens=LIMIT)

    def alike(one, other):
        return sum(a == b for a, b in zip(one, other, strict=True))

    assert (found.replies, found.expected) == (30, alike(ours, expected))
    assert (found.reference_expected, found.identical) == (alike(theirs, expected), alike(ours, theirs))
    assert 0 < found.expected < found.reference_expected < 30
    changed = [(a, b, c) for a, b, c in zip(ours, theirs, expected, strict=True) if a != b]
    assert sorted((each.reply, each.reference_reply, each.expected) for each in found.changed) == sorted(
        changed
    )
    assert started == (
        [30 - found.reference_expected, len(changed)] if checks_guesses else [30, 30, len(changed)]
    )
    assert found.worse + found.better + found.different == len(changed)
    assert found.worse >= found.reference_expected - found.expected

    alone = ggufsmith.evaluate_replies(copy, path, tokens=LIMIT)
    assert (alone.expected, alone.identical, len(alone.changed)) == (
        found.expected,
        None,
        30 - found.expected,
    )


@pytest.fixture
def tokens_run(monkeypatch):
    """The number of tokens in each batch that a model takes."""
    counts = []
    embed = Model.embed

    def counting(model, batch):
        counts.append(batch.tokens.numel())
        return embed(model, batch)

    monkeypatch.setattr(Model, "embed", counting)
    return counts


def test_a_system_prompt_that_all_chats_share_is_run_once(models, tmp_path, tokens_run):
    system = {"role": "system", "content": PROSE[:600]}
    records = [[system, *chat(f"Is it {number}?", "No.")] for number in range(20)]
    ggufsmith.evaluate_replies(models[1], json_lines(tmp_path / "one.jsonl", records[:1]), tokens=2)
    of_one = max(tokens_run)
    tokens_run.clear()
    ggufsmith.evaluate_replies(models[1], json_lines(tmp_path / "all.jsonl", records), tokens=2)
    assert sum(tokens_run) < 4 * of_one


@pytest.mark.full
def test_a_chat_costs_in_proportion_to_its_turns_if_the_template_marks_the_last(models, tmp_path, tokens_run):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}Now: {% endif %}{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    model = ggufsmith.edit_model(models[1], tmp_path / "marking.gguf", chat_template=template).path
    costs = []
    for turns in (8, 32):
        tokens_run.clear()
        path = json_lines(tmp_path / "chat.jsonl", [chat(*["Again?", "No."] * turns)])
        ggufsmith.evaluate_replies(model, path, tokens=4)
        costs.append(sum(tokens_run))
    assert costs[1] < 5 * costs[0]


def test_the_command_shows_them_side_by_side_and_gates(models, chats):
    arguments = "evaluate", models[1], "-f", chats[0], "--reference", models[0], "-n", LIMIT
    found = json.loads(run(*arguments, "--json").stdout)
    assert [*found][:5] == ["replies", "expected", "reference_expected", "identical", "changed"]
    done = run(*arguments, "--max-worse", 0)
    assert done.returncode == 3
    assert f"{found['worse']} of 30 replies are worse" in done.stderr
    conclusion, counts, worst, *_ = done.stdout.split("\n\n")
    assert "beyond chance" in conclusion
    assert (
        f"{found['expected']} of 30 replies are as expected; the original has {found['reference_expected']}; "
        f"{len(found['changed'])} changed"
    ) in counts
    place, verdict, headings, *_ = worst.splitlines()
    assert place.startswith(found["changed"][0]["place"])
    assert verdict.startswith("worse: this file's reply is not as expected")
    assert headings.replace("(cut short)", "").split() == ["expected", "original", "this", "file"]


@pytest.mark.full
def test_quantize_compare_and_a_card_have_the_counts_and_a_gate_can_require_them(models, chats, tmp_path):
    (original, copy), path = models, chats[0]
    exact = ggufsmith.evaluate_replies(copy, path, reference=original)
    counts = 30, exact.expected, exact.reference_expected, exact.identical, None, exact.worse, exact.better
    settings = {"calibration": "none", "text": path}
    for share, passed in ((exact.expected / 30, True), ((exact.expected + 1) / 30, False)):
        file = ggufsmith.quantize_model(
            original, tmp_path, preset="Q4_0", min_expected=share, force=True, **settings
        )
        assert (astuple(file.replies)[:7], file.passed) == (counts, passed)
    compared = ggufsmith.compare_models(copy, original, texts=path, output=tmp_path / "plot.png")
    assert astuple(compared.models[0].replies)[:7] == counts

    model = {
        "source": original,
        "presets": ["Q4_0", "F32"],
        "variants": [{"name": "strict", "preset": "Q4_0", "max_changed": 0}],
    }
    batch = ggufsmith.run_batch(write_job(tmp_path / "job", model, **settings))
    assert [file.status for file in batch.files] == ["ready", "ready", "rejected"]
    folder = tmp_path / "job/quants/original"
    assert f"| {exact.expected} of 30 | {exact.identical} of 30 |" in (folder / "README.md").read_text()
    assert QUESTIONS[1] not in (folder / "report.json").read_text()


def test_a_validation_writes_no_long_reply_and_then_does_not_say_what_changed(models, tmp_path, monkeypatch):
    monkeypatch.setattr(greedy, "Generator", None)
    path = json_lines(tmp_path / "long.jsonl", [chat("Go on.", PROSE[:1500])])
    file = ggufsmith.quantize_model(models[0], tmp_path, preset="Q8_0", text=path)
    assert file.replies == ggufsmith.Replies(1, 0, 0)


def test_a_greeting_is_no_reply(models, tmp_path):
    opening = [{"role": "system", "content": "Greet."}, {"role": "assistant", "content": "Welcome."}]
    path = json_lines(tmp_path / "c.jsonl", [[*opening, *chat("Hi.", "Hello.")]])
    assert [each.expected for each in ggufsmith.evaluate_replies(models[0], path, tokens=2).changed] == [
        "Hello."
    ]


def test_a_gate_on_replies_is_refused_without_chats(models, text, out):
    for given, cause in (({}, "counts the replies of chats"), ({"text": text}, "--text has none")):
        with pytest.raises(ggufsmith.OptionError, match=cause):
            ggufsmith.quantize_model(models[0], out, preset="Q8_0", min_expected=0.5, **given)
    assert not out.exists()
    with pytest.raises(ggufsmith.InputError, match="has no chat with a reply"):
        ggufsmith.evaluate_replies(models[0], text)


@pytest.mark.parametrize("template", [WITH_TOOLS, WITH_TOOLS.replace("m.tool_calls or []", "[]")])
def test_a_call_is_expected_whether_or_not_the_template_prints_it(models, tmp_path, template):
    (tmp_path / "t.jinja").write_text(template)
    model = ggufsmith.edit_model(models[0], tmp_path / "m.gguf", chat_template=tmp_path / "t.jinja").path
    call = {"type": "function", "function": {"name": "find", "arguments": '{"n": 2}'}}
    path = json_lines(
        tmp_path / "c.jsonl", [[*chat("Find two."), {"role": "assistant", "tool_calls": [call]}]]
    )
    [changed] = ggufsmith.evaluate_replies(model, path, tokens=2).changed
    assert meaning(changed.expected) == [("find", {"n": 2})]


@pytest.mark.parametrize(
    "reply",
    [
        'Wait. <tool_call>\n{"arguments": {"days": 2, "city": "Oslo"},\n "name": "weather"}\n</tool_call>',
        '<think>{"name": "other", "arguments": {}}</think>'
        '{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}',
        '[TOOL_CALLS][{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\", \\"days\\": 2}"}]',
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo", "days": 2}',
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo","days":2}',
        "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n"
        "<parameter=city>\nOslo\n</parameter>\n</function>",
        "<tool_call>weather\n<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    ],
)
def test_calls_are_compared_by_name_and_arguments(reply):
    assert meaning(reply) == [("weather", {"city": "Oslo", "days": 2})]
    for old, new in (("Oslo", "Rome"), ("weather", "climate"), ("2", "3")):
        assert meaning(reply.replace(old, new)) != meaning(reply)


@pytest.mark.parametrize("checks_guesses", [True, False])
def test_the_likelihood_shift_is_what_transformers_computes(
    checkpoint, tmp_path, monkeypatch, checks_guesses
):
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(greedy, "_is_worth_checking", lambda *_: checks_guesses)
    folder = checkpoint("llama")
    copy = ggufsmith.quantize_model(folder, tmp_path, preset="Q2_K", calibration="none", validate=False)
    prompts = QUESTIONS[:6]
    found = ggufsmith.evaluate_replies(copy, prompts, reference=folder, tokens=5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = load(folder)

    def likelihood(writer, prompt):
        [sequence] = ggufsmith.generate_text(writer, prompt, chat=True, tokens=5).sequences
        asked = tokenizer.apply_chat_template(chat(prompt), add_generation_prompt=True)["input_ids"]
        logits = model(torch.tensor([[*asked, *sequence.ids]])).logits[0, len(asked) - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(sequence.ids)).item()

    assert found.changed
    for changed in found.changed:
        assert changed.cut_short
        shift = likelihood(copy, changed.prompt) - likelihood(folder, changed.prompt)
        assert changed.likelihood_shift == pytest.approx(shift, abs=2e-3)


def test_prompts_alone_are_compared_with_the_original_in_any_form(models, tmp_path):
    original, copy = models
    lines = tmp_path / "prompts.txt"
    lines.write_text("\r\n\r\n".join(QUESTIONS), encoding="utf-8-sig", newline="")
    forms = lines, QUESTIONS, [{"prompt": each} for each in QUESTIONS], [chat(each) for each in QUESTIONS]
    results = [ggufsmith.evaluate_replies(copy, form, reference=original, tokens=LIMIT) for form in forms]
    first = results[0]
    assert first.prompts_alone
    assert 0 < first.identical == first.expected < first.reference_expected == 30
    assert {reply.expected for reply in first.changed} == {None}
    assert f"{30 - first.identical} of 30 replies changed" in str(first)
    for other in results[1:]:
        assert replace(other, changed=None) == replace(first, changed=None)
    with pytest.raises(ggufsmith.InputError, match="give the original with --reference"):
        ggufsmith.evaluate_replies(copy, lines)


def test_a_scorer_alone_decides_what_is_worse_and_a_gate_sets_passed(models, chats):
    original, copy = models
    options = {"reference": original, "tokens": LIMIT, "max_worse": 0}
    assert ggufsmith.evaluate_replies(copy, chats[0], **options).passed is False
    lenient = ggufsmith.evaluate_replies(copy, chats[0], scorer=lambda reply, expected: True, **options)
    assert (lenient.expected, lenient.worse, lenient.better, lenient.passed) == (30, 0, 0, True)
    assert lenient.different > 0
    with pytest.raises(ggufsmith.InputError, match=r"line 1, expects .* no number"):
        ggufsmith.evaluate_replies(copy, chats[0], scorer="number")


@pytest.mark.full
def test_a_job_follows_its_scorers_file_and_does_not_publish_its_name(models, chats, tmp_path):
    job = write_job(
        tmp_path,
        {"source": models[0], "presets": ["Q4_0"]},
        calibration="none",
        text=chats[0],
        scorer="secret.py:is_right",
        min_expected=1,
    )
    for verdict, status in (("False", "rejected"), ("True", "ready")):
        (tmp_path / "secret.py").write_text(f"def is_right(reply, expected):\n    return {verdict}\n")
        assert [file.status for file in ggufsmith.run_batch(job).files] == [status]
    published = b"".join(contents(tmp_path / "quants/original").values())
    assert b"scorer.py:is_right" in published
    assert b"not published: held-out.jsonl, scorer.py." in published
    assert b"secret" not in published


@pytest.mark.full
def test_a_gate_and_a_job_take_prompts_alone(models, tmp_path):
    path = json_lines(tmp_path / "prompts.jsonl", [{"prompt": each} for each in QUESTIONS])
    exact = ggufsmith.evaluate_replies(models[1], path, reference=models[0])
    settings = {"calibration": "none", "text": path}
    file = ggufsmith.quantize_model(models[0], tmp_path, preset="Q4_0", max_changed=0, **settings)
    assert (file.replies.replies, file.replies.identical, file.passed) == (30, exact.identical, False)
    assert "tokens of built-in text (model-written)" in str(file)
    ggufsmith.run_batch(write_job(tmp_path / "job", {"source": models[0], "presets": ["Q4_0"]}, **settings))
    card = (tmp_path / "job/quants/original/README.md").read_text()
    assert "tokens of built-in text (model-written)" in card
    assert "worse / better" in card


def test_a_scorer_that_matches_nothing_does_not_hide_worse_replies(models, caplog):
    options = {"file": QUESTIONS, "reference": models[0], "tokens": LIMIT, "max_worse": 0}
    ruined = {"model": models[1], "override_kv": ["llama.attention.layer_norm_rms_epsilon=float:1e-2"]}
    without = ggufsmith.evaluate_replies(**ruined, **options)
    found = ggufsmith.evaluate_replies(**ruined, scorer="regex:^never$", **options)
    assert found.worse == without.worse > 0
    assert "finds no reply of either model right" in caplog.text
    assert re.search(r"(?m)^gate +missed$", str(found))


def test_a_gate_on_a_text_of_prompts_says_how_to_give_them(models, tmp_path, out):
    (tmp_path / "prompts.txt").write_text("Why?\n")
    with pytest.raises(ggufsmith.OptionError, match='"prompt": '):
        ggufsmith.quantize_model(models[0], out, preset="Q8_0", text=tmp_path / "prompts.txt", max_worse=0)
