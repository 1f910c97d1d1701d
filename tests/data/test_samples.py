"""Validation says how much of a given text it took, and with all chunks it drops nothing in silence."""

import logging

import pytest
from support.chats import chat, json_lines
from support.texts import PROSE

from ggufsmith.base.machine import Resources
from ggufsmith.data.texts import Texts
from ggufsmith.pipeline.opening import open_model
from ggufsmith.pipeline.workspace import Workspace


@pytest.fixture
def load(gguf_of):
    def load_datasets(*paths, model="llama", chunks=None, context=64):
        texts = Texts(validation=paths, validation_chunks=chunks, context=context)
        with Workspace(open_model(gguf_of(model)), Resources()) as workspace:
            return workspace.load(texts, ["validation"])

    return load_datasets


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def test_a_sample_of_chats_is_counted(load, tmp_path):
    chats = [chat(f"Question {number}?", f"Answer {number}.") for number in range(150)]
    path = json_lines(tmp_path / "c.jsonl", [*chats, chat("Nobody answers")])

    some = load(path)
    assert len(some.passages) < 150
    assert str(some.sample) == f"{len(some.passages)} of 150 chats"

    whole = load(path, chunks="all")
    assert len(whole.exchanges) == 150
    assert whole.sample is None


def test_the_chunks_of_a_large_text_are_estimated(load, tmp_path):
    path = written(tmp_path / "t.txt", "It goes on and on, and then it stops.\n" * 30_000)
    sample = load(path).sample
    assert str(sample).startswith("8 of about ")
    assert sample.available == pytest.approx(len(load(path, chunks="all").passages), rel=0.02)


def test_the_built_in_text_is_no_sample(load):
    assert load().sample is None
    assert load(model="bert").sample is None


def test_a_short_text_beside_a_long_one_is_scored_and_a_remainder_is_named(load, tmp_path, caplog):
    long = written(tmp_path / "long.txt", PROSE[:2100])
    short = written(tmp_path / "short.txt", PROSE[3000:3060])
    with caplog.at_level(logging.INFO, "ggufsmith"):
        both = load(long, short, chunks="all")
    assert len(both.passages) == len(load(long, chunks="all").passages) + 1
    assert f"tokens of {long} fill no chunk" in caplog.text


def test_an_embedders_texts_are_counted_and_those_that_are_cut_are_named(load, tmp_path, caplog):
    lines = [f"This is line {number} of the text." for number in range(99)]
    path = written(tmp_path / "t.txt", "\n".join([*lines, "word " * 200]))

    some = load(path, model="bert", chunks=1)
    assert str(some.sample) == f"{len(some.sentences)} of 100 texts"

    whole = load(path, model="bert", chunks="all")
    assert len(whole.sentences) == 100
    assert whole.sample is None
    assert "1 of 100 texts are cut" in caplog.text
