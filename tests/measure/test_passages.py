"""Chats, and long texts."""

import json
import math
import tracemalloc

import pytest
import torch
import transformers
from support.texts import HARD, PROSE, noise

from ggufsmith import InputError, measure_perplexity
from ggufsmith.measure import corpus, perplexity
from ggufsmith.measure.passages import read_passages
from ggufsmith.pipeline.opening import open_tokenizer
from ggufsmith.tokenizer.encoder import Tokenizer


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]


CHATS = [
    chat("What is a list?", "A sequence of objects.", "And a tuple?", "zero or more of them, fixed"),
    [{"role": "system", "content": "Be brief."}, *chat("Say it back", "Say it back", "Thanks")],
    chat("Nobody answers"),
]
MARKED = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}"
    "{% endfor %}"
)


def lines(path, chats, *more):
    path.write_text("\n".join(map(json.dumps, [*({"messages": each} for each in chats), *more])))
    return path


def test_replies_are_scored_as_transformers_marks_and_predicts_them(checkpoint, tmp_path):
    folder, losses = checkpoint("llama"), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for messages in CHATS:
        found = tokenizer.apply_chat_template(
            messages, chat_template=MARKED, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        ids, mask = found["input_ids"][0], found["assistant_masks"][0].bool()
        logits = model(ids[None]).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[mask[1:]].tolist()
    ours = measure_perplexity(folder, lines(tmp_path / "c.jsonl", CHATS), cache_type="f32", reference=folder)
    assert ours.tokens == len(losses)
    assert ours.ppl == pytest.approx(math.exp(sum(losses) / len(losses)), 1e-4)


def test_a_template_that_writes_the_last_turn_differently(gguf_of, tmp_path):
    metadata = open_tokenizer(gguf_of("llama"))
    metadata.put(
        "tokenizer.chat_template",
        "{% for m in messages %}<|turn|>{% if loop.revindex <= 2 %}Lately:\n{% endif %}{{ m.content }}"
        "<|end|>{% endfor %}",
    )
    tokenizer = Tokenizer(metadata)
    (passage,) = read_passages(tokenizer, [lines(tmp_path / "c.jsonl", CHATS[:1])], 512, None)
    assert [passage.tokens[run].tolist() for run in passage.scored] == [
        tokenizer.encode(f"{message['content']}<|end|>", parse_control=True) for message in CHATS[0][1::2]
    ]


def test_chats_are_cut_counted_and_mixed_with_text(gguf_of, tmp_path, caplog):
    tokenizer = Tokenizer(open_tokenizer(gguf_of("llama")))
    path = lines(tmp_path / "c.jsonl", [chat("Go", PROSE[:900])] * 3, {"text": PROSE[:900]})
    assert [len(each.tokens) for each in read_passages(tokenizer, [path], 64, 2)] == [64, 64]
    assert "2 of 2 chats are longer" in caplog.text
    *chats, plain = read_passages(tokenizer, [path], 64, 4)
    assert (len(chats), plain.scored) == (3, (slice(33, None),))
    with pytest.raises(InputError, match="has a reply in its first 64 tokens"):
        read_passages(tokenizer, [lines(path, [CHATS[2], chat(PROSE[:900], "Late")])], 64, None)


@pytest.mark.parametrize("name", ["llama3", "llama1", "bert"])
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(gguf_of, tmp_path, monkeypatch, name):
    monkeypatch.setattr(corpus, "_PIECE", 300)
    text = (PROSE[:6000] + noise(4000, ["<tool>"]) + " ".join(HARD) * 3).replace("\r", "")
    (tmp_path / "t").write_text(text, encoding="utf-8")
    tokenizer = Tokenizer(open_tokenizer(gguf_of(name)))
    whole = tokenizer.with_prefix(tokenizer.encode(text))
    assert corpus.read_chunks(tokenizer, [tmp_path / "t"], len(whole), None) == [whole]


def test_a_long_text_costs_a_few_bytes_a_token(gguf_of, tmp_path):
    tokenizer = Tokenizer(open_tokenizer(gguf_of("llama3")))
    (tmp_path / "t").write_text(PROSE[:20_000] * 25, encoding="utf-8")
    tracemalloc.start()
    tokens = 512 * len(read_passages(tokenizer, [tmp_path / "t"], 512, None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * tokens


def test_the_figures_do_not_depend_on_memory_or_rounds(gguf_of, text, monkeypatch):
    options = {"context": 300, "chunks": 4, "reference": gguf_of("llama"), "cache_type": "q8_0"}
    expected = measure_perplexity(gguf_of("llama"), text, **options)
    monkeypatch.setattr(perplexity, "_ROUND", 200)
    assert measure_perplexity(gguf_of("llama"), text, memory=1, **options) == expected
