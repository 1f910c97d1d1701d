"""Chats, and long texts."""

import tracemalloc

import pytest
from support.chats import chat, json_lines, their_score
from support.texts import HARD, PROSE, noise

from ggufsmith import InputError, measure_perplexity, quantize_model
from ggufsmith.data import chunks
from ggufsmith.data.chunks import TextEncoder, gathered
from ggufsmith.data.passages import first_passages
from ggufsmith.data.records import read_records
from ggufsmith.evaluate import perplexity
from ggufsmith.pipeline.opening import open_tokenizer
from ggufsmith.tokenizer.encoder import Tokenizer

CHATS = [
    chat("What is a list?", "A sequence of objects.", "And a tuple?", "zero or more of them, fixed"),
    [{"role": "system", "content": "Be brief."}, *chat("Say it back", "Say it back", "Thanks")],
    chat("Nobody answers"),
]


def test_replies_are_scored_as_transformers_marks_and_predicts_them(checkpoint, tmp_path):
    folder, path = checkpoint("llama"), json_lines(tmp_path / "c.jsonl", CHATS)
    ours = measure_perplexity(folder, path, cache_type="f32", reference=folder)
    assert (ours.tokens, ours.ppl) == pytest.approx(their_score(folder, CHATS), 1e-4)


def test_a_chat_longer_than_a_chunk_is_validated_whole(checkpoint, tmp_path, out):
    folder, chats = checkpoint("llama"), [chat(PROSE[:1500], PROSE[1500:2000])]
    file = quantize_model(folder, out, preset="Q8_0", text=json_lines(tmp_path / "c.jsonl", chats))
    assert (file.validation.tokens, file.validation.reference_ppl) == pytest.approx(
        their_score(folder, chats), 1e-3
    )


def test_a_template_that_writes_the_last_turn_differently(gguf_of, tmp_path):
    metadata = open_tokenizer(gguf_of("llama"))
    metadata.put(
        "tokenizer.chat_template",
        "{% for m in messages %}<|turn|>{% if loop.revindex <= 2 %}Lately:\n{% endif %}{{ m.content }}"
        "<|end|>{% endfor %}",
    )
    tokenizer = Tokenizer(metadata)
    (passage,) = first_passages(
        TextEncoder(tokenizer, None), json_lines(tmp_path / "c.jsonl", CHATS[:1]), 512, None, 512
    )
    assert [passage.tokens[run].tolist() for run in passage.scored] == [
        tokenizer.encode(f"{message['content']}<|end|>", parse_control=True) for message in CHATS[0][1::2]
    ]


def encoder_of(path):
    return TextEncoder(Tokenizer(open_tokenizer(path)), None)


def test_chats_are_cut_counted_and_mixed_with_text(gguf_of, tmp_path, caplog):
    encoder = encoder_of(gguf_of("llama"))
    path = json_lines(tmp_path / "c.jsonl", [*[chat("Go", PROSE[:900])] * 3, {"text": PROSE[:900]}])
    assert [len(each.tokens) for each in first_passages(encoder, path, 64, 2, 64)] == [64, 64]
    assert "2 of 2 chats are cut" in caplog.text
    *chats, plain = first_passages(encoder, path, 64, 4, 64)
    assert (len(chats), plain.scored) == (3, (slice(33, None),))
    with pytest.raises(InputError, match="has a reply in its first 64 tokens"):
        first_passages(encoder, json_lines(path, [CHATS[2], chat(PROSE[:900], "Late")]), 64, None, 64)


@pytest.mark.parametrize("name", ["llama3", "llama1", "bert"])
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(gguf_of, tmp_path, monkeypatch, name):
    monkeypatch.setattr(chunks, "_PIECE", 300)
    text = (PROSE[:6000] + noise(4000, ["<tool>"]) + " ".join(HARD) * 3).replace("\r", "")
    (tmp_path / "t").write_text(text, encoding="utf-8")
    encoder = encoder_of(gguf_of(name))
    whole = encoder.tokenizer.with_prefix(encoder.tokenizer.encode(text))
    assert gathered(encoder.texts(read_records(tmp_path / "t"), False)).tolist() == whole


def test_a_long_text_costs_a_few_bytes_a_token(gguf_of, tmp_path):
    encoder = encoder_of(gguf_of("llama3"))
    (tmp_path / "t").write_text(PROSE[:20_000] * 25, encoding="utf-8")
    tracemalloc.start()
    tokens = 512 * len(first_passages(encoder, tmp_path / "t", 512, None, 512))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * tokens


@pytest.mark.usefixtures("any_memory")
def test_the_figures_do_not_depend_on_memory_or_rounds(gguf_of, text, monkeypatch):
    options = {"context": 300, "chunks": 4, "reference": gguf_of("llama"), "cache_type": "q8_0"}
    expected = measure_perplexity(gguf_of("llama"), text, **options)
    monkeypatch.setattr(perplexity, "_ROUND", 200)
    assert measure_perplexity(gguf_of("llama"), text, memory=1, **options) == expected
