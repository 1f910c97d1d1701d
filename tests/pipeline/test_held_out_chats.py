"""Chats that are given only to calibrate on validate the file too."""

import pytest
from support.chats import chat, json_lines
from support.jobs import write_job
from support.texts import PROSE

import ggufsmith
from ggufsmith.evaluate import replies

QUICK = {"preset": "Q4_0", "effort": "fast"}
QUESTIONS = [" ".join(PROSE[at : at + 200].split()) for at in range(0, 10_000, 200)]


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    monkeypatch.setattr("ggufsmith.evaluate.replies._LEAST_LIMIT", 4)


def chats(folder, questions):
    return json_lines(folder / "chats.jsonl", [chat(question, "no") for question in questions])


def test_a_fifth_validates_and_the_file_is_the_same_without_validation(gguf_of, tmp_path):
    path = chats(tmp_path, QUESTIONS)
    model = gguf_of("llama")
    file = ggufsmith.quantize_model(model, tmp_path / "a.gguf", calibration=path, max_worse=50, **QUICK)
    assert file.validation_text == "the held-out part of chats.jsonl"
    assert 10 <= file.replies.replies < 20  # calibration also leaves what fills no chunk
    assert file.passed
    assert file.sample is None

    four_fifths = [chat(question, "no") for number, question in enumerate(QUESTIONS) if number % 5 != 1]
    for name, options in (
        ("b.gguf", {"calibration": path, "validate": False}),
        ("c.gguf", {"calibration": four_fifths, "text": [chat("Hello?", "no")]}),
    ):
        other = ggufsmith.quantize_model(model, tmp_path / name, **options, **QUICK)
        assert other.path.read_bytes() == file.path.read_bytes()


@pytest.mark.full
@pytest.mark.parametrize(
    "questions",
    [[PROSE[:3000]] * 2, ["a", PROSE[:3000], "b", "c", "d"], QUESTIONS[:1] * 50],
    ids=["too few", "too short without the fifth", "all alike"],
)
def test_chats_that_cannot_be_divided_leave_validation_to_the_built_in_text(
    gguf_of, tmp_path, out, questions
):
    file = ggufsmith.quantize_model(gguf_of("llama"), out, calibration=chats(tmp_path, questions), **QUICK)
    assert (file.validation_text, file.replies) == ("model-written text", None)


@pytest.mark.full
def test_a_job_holds_out_the_same_chats(gguf_of, tmp_path, out):
    path = chats(tmp_path, QUESTIONS)
    file = ggufsmith.quantize_model(gguf_of("llama"), out, calibration=path, **QUICK)
    model = {"source": gguf_of("llama"), "presets": ["Q4_0"]}
    [made] = ggufsmith.run_batch(write_job(tmp_path / "job", model, calibration=path, effort="fast"))
    assert made.path.read_bytes() == out.read_bytes()
    assert made.validation.kld == file.validation.kld
    assert "tokens of user-supplied text" in (made.path.parent / "README.md").read_text()


def test_held_out_replies_are_short_unless_a_gate_counts_them(gguf_of, tmp_path, out, monkeypatch):
    monkeypatch.setattr("ggufsmith.evaluate.replies._LEAST_LIMIT", 40)
    limits = []
    complete = replies.greedy_completions

    def noting(model, tokenizer, guesses, title):
        limits.append({guess.limit for guess in guesses})
        return complete(model, tokenizer, guesses, title)

    monkeypatch.setattr(replies, "greedy_completions", noting)
    options = {"calibration": chats(tmp_path, QUESTIONS[:15]), "preset": "Q8_0", "force": True}
    for gate, limit in (({}, 32), ({"max_worse": 9}, 40)):
        ggufsmith.quantize_model(gguf_of("llama"), out, **options, **gate)
        assert limits[-1] == {limit}
