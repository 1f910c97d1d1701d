"""Chats and texts in the containers and shapes that people keep them in."""

import bz2
import csv
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from support.chats import WITH_TOOLS, chat, json_lines, their_score
from support.checkpoints import load
from support.texts import PROSE

from ggufsmith import InputError, compute_imatrix, embed_texts, generate_text, measure_perplexity
from ggufsmith.data.records import read_records

PAIRS = [("What is a list?", 'A "sequence",\nof objects; café.'), ("Add\n\n2 and 3", "5")]
CHATS = [chat(*pair) for pair in PAIRS]
MESSAGES = [{"messages": messages} for messages in CHATS]


def as_json(path, records):
    path.write_text(json.dumps(records, indent=2, ensure_ascii=False), encoding="utf-8")


def as_csv(path, records, **form):
    """As a spreadsheet saves it."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        (writer := csv.DictWriter(file, records[0], **form)).writeheader()
        writer.writerows(
            {k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records
        )


def as_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def compressed(write, compress):
    def write_compressed(path, records):
        write(path, records)
        path.write_bytes(compress(path.read_bytes()))

    return write_compressed


CONTAINERS = {
    "c.jsonl": json_lines,
    "c.json": as_json,
    "lines.json": json_lines,
    "C.CSV": as_csv,
    "semicolons.csv": lambda path, records: as_csv(path, records, delimiter=";"),
    "c.tsv": lambda path, records: as_csv(path, records, delimiter="\t"),
    "c.parquet": as_parquet,
    "c.jsonl.gz": compressed(json_lines, gzip.compress),
    "c.json.bz2": compressed(as_json, bz2.compress),
    "c.csv.xz": compressed(as_csv, lzma.compress),
    "c.jsonl.zst": compressed(json_lines, lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    "c.parquet.gz": compressed(as_parquet, gzip.compress),
}
SHAPES = {
    "messages": lambda q, a: {"id": "7", "messages": chat(q, a)},
    "parts": lambda q, a: {
        "messages": chat(*([{"type": "text", "text": part} for part in (x[:1], x[1:])] for x in (q, a)))
    },
    "roles": lambda q, a: {"messages": [{"role": "User", "content": q}, {"role": "model", "content": a}]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: dict(
        zip(("instruction", "input"), [*q.split("\n\n"), ""], strict=False), output=a
    ),
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "conversational completion": lambda q, a: {"prompt": chat(q), "completion": chat(q, a)[1:]},
}


def score(model, path):
    found = measure_perplexity(model, path, cache_type="f32")
    return found.tokens, found.ppl


@pytest.fixture(scope="module")
def expected(checkpoint):
    return pytest.approx(their_score(checkpoint("llama"), CHATS), 1e-4)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, shape) for name in CONTAINERS for shape in ("messages", "alpaca")),
        *(
            (name, shape)
            for name in ("c.jsonl", "c.parquet")
            for shape in SHAPES
            if shape not in ("messages", "alpaca")
        ),
    ],
)
def test_chats_score_as_in_transformers_however_they_are_kept(gguf_of, expected, tmp_path, name, shape):
    CONTAINERS[name](tmp_path / name, [SHAPES[shape](*pair) for pair in PAIRS])
    assert score(gguf_of("llama"), tmp_path / name) == expected


def test_every_command_reads_them_alike(gguf_of, tmp_path):
    def results(path):
        imatrix = compute_imatrix(gguf_of("llama"), tmp_path / "i.gguf", texts=path, context=16, force=True)
        replies = generate_text(gguf_of("llama"), files=path, tokens=3).sequences
        embeddings = embed_texts(gguf_of("bert"), file=path).embeddings
        return imatrix.path.read_bytes(), [reply.ids for reply in replies], embeddings.tolist()

    as_parquet(tmp_path / "c.parquet", [SHAPES["sharegpt"](*pair) for pair in PAIRS])
    assert results(tmp_path / "c.parquet") == results(json_lines(tmp_path / "c.jsonl", CHATS))


def test_a_compressed_text_and_a_column_of_text_are_that_text(gguf_of, tmp_path):
    text = PROSE[:3000]
    (tmp_path / "t.txt").write_text(text + "\n\n", encoding="utf-8")
    (tmp_path / "t.txt.gz").write_bytes(gzip.compress(f"{text}\n\n".encode()))
    as_csv(tmp_path / "t.csv", [{"id": "1", "Text": text}])
    assert len({score(gguf_of("llama"), path) for path in tmp_path.iterdir()}) == 1


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
CALLING = [
    {"role": "user", "content": "Add 2 and 3."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "It is 5."},
]


@pytest.mark.parametrize("name", ["c.jsonl", "c.csv", "c.parquet"])
@pytest.mark.parametrize("model", ["llama", "llama3"])
def test_tools_and_calls_reach_the_template(editable, tmp_path, model, name):
    (folder := editable(model)).joinpath("chat_template.jinja").write_text(WITH_TOOLS)
    CONTAINERS.get(name, as_csv)(tmp_path / name, [{"messages": CALLING, "tools": TOOLS}])
    assert score(folder, tmp_path / name) == pytest.approx(their_score(folder, [CALLING], tools=TOOLS), 1e-4)


def test_each_chat_of_a_file_gets_the_reply_that_transformers_writes(checkpoint, tmp_path):
    folder, asked = checkpoint("llama"), [CHATS[0][:1], CHATS[1][:1]]
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(folder), []
    for messages in asked:
        ids = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
        expected.append(load(folder).generate(ids, max_new_tokens=4, do_sample=False)[0, -4:].tolist())
    path = json_lines(tmp_path / "c.jsonl", [asked[0], CHATS[1]])
    found = generate_text(folder, files=path, chat=True, tokens=4, cache_type="f32").sequences
    assert [list(sequence.ids) for sequence in found] == expected


def second_line(record):
    return (
        json.dumps(MESSAGES[0]) + "\n" + json.dumps({"messages": record} if type(record) is list else record)
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t", "", "has 0 tokens, but one chunk needs 512"),
        ("t.txt", json.dumps(MESSAGES), "holds chats in JSON, but is not named so"),
        ("c.jsonl", '{"text": "a"}\n{', "line 2"),
        pytest.param("c.jsonl", "[" * 100_000, "line 1, is nested too deeply", id="nested"),
        ("c.jsonl", second_line(chat("Hi", None)), "line 2, has a message of the assistant without content"),
        ("c.jsonl", second_line([{"role": "user"}]), "line 2, has a message of the user without content"),
        ("c.jsonl", second_line([{"role": "narrator", "content": "x"}]), "line 2, has the role 'narrator'"),
        ("c.jsonl", second_line(chat([{"type": "video"}], "A cat")), "line 2, .* type 'video'"),
        ("c.jsonl", second_line({"frage": "a", "antwort": "b"}), "line 2, is neither .* 'antwort', 'frage'"),
        ("c.json", json.dumps(MESSAGES)[:-9], "record 2, is not valid JSON"),
        ("c.csv", "prompt,completion\na,b,c\n", "line 2, has 3 cells"),
        ("c.parquet", "PAR1 and no more", "not a valid Parquet file"),
        ("c.jsonl.gz", "plain", "cut short or damaged"),
    ],
    ids=lambda value: value[:24],
)
def test_what_cannot_be_read_is_refused_with_its_place(gguf_of, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message) as refusal:
        measure_perplexity(gguf_of("llama"), tmp_path / name)
    assert refusal.value.hint


def test_a_folder_from_windows_gives_the_same_figures(gguf_of, expected, tmp_path):
    lines = "\n\n".join(map(json.dumps, MESSAGES))
    (tmp_path / "chats.jsonl").write_text(lines, encoding="utf-16", newline="\r\n")
    for name in ("Thumbs.db", ".DS_Store"):
        (tmp_path / name).write_bytes(b"\0")
    assert score(gguf_of("llama"), tmp_path) == expected


def test_a_csv_typed_with_a_space_after_each_comma(tmp_path):
    (path := tmp_path / "c.csv").write_text('prompt, completion\nCount, "1, 2"\n')
    assert [record.messages for record in read_records(path)] == [chat("Count", "1, 2")]
