"""The same records give the same tokens, or the same refusal, in every container."""

import base64
import csv
import datetime
import json
import re

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.chats import WITH_TOOLS, chat, json_lines, their_score

from ggufsmith import InputError, measure_perplexity
from ggufsmith.data import files
from ggufsmith.data.built_in.drawings import drawing
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.image_files import read_image
from ggufsmith.data.records import Text, read_records, read_table
from ggufsmith.pipeline.opening import open_tokenizer
from ggufsmith.tokenizer.encoder import Tokenizer


def columns_of(records):
    return [*dict.fromkeys(key for record in records for key in record)]


def as_json(path, records):
    path.write_text(json.dumps(records, indent=1, ensure_ascii=False), encoding="utf-8")


def as_csv(path, records, spell=json.dumps):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns_of(records))
        writer.writeheader()
        for record in records:
            writer.writerow({k: spell(v) if isinstance(v, list | dict) else v for k, v in record.items()})


def table_of(records):
    """A column that no plain Arrow type holds has the type JSON, as `datasets` writes it."""
    columns = {}
    for name in columns_of(records):
        values = [record.get(name) for record in records]
        try:
            column = pyarrow.array(values)
            is_exact = repr(column.to_pylist()) == repr(values)
        except (pyarrow.ArrowException, OverflowError):
            is_exact = False
        columns[name] = column if is_exact else pyarrow.array(map(json.dumps, values), pyarrow.json_())
    return pyarrow.table(columns)


def as_arrow(path, table):
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "c.jsonl": json_lines,
    "c.json": as_json,
    "c.csv": as_csv,
    "printed.csv": lambda path, records: as_csv(path, records, repr),
    "c.parquet": lambda path, records: pyarrow.parquet.write_table(table_of(records), path),
    "c.arrow": lambda path, records: as_arrow(path, table_of(records)),
}


def written(folder, name, records):
    WRITERS[name](folder / name, records)
    return folder / name


def contents(path):
    return [record if isinstance(record, str) else record.messages for record in read_table(path)]


@pytest.fixture(scope="module")
def encoder(gguf_of):
    metadata = open_tokenizer(gguf_of("llama"))
    metadata.put("tokenizer.chat_template", WITH_TOOLS)
    return TextEncoder(Tokenizer(metadata), None)


def outcome(encoder, path):
    """Each record's tokens, or the refusal without its place."""
    try:
        return [
            [*encoder.texts([record], False)] if isinstance(record, Text) else encoder.chat(record)
            for record in read_records(path)
        ]
    except InputError as error:
        return re.sub(r"^.*?, (line|row|record) \d+", "", str(error)), error.hint


CALL = {"name": "add", "arguments": {"a": 2**70, "b": None}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

texts = st.text(
    st.sampled_from([*"ab 1,;\t\"'\\\n\r[]{}:", "é", "\u2028", "😀"]), max_size=8
) | st.sampled_from(["", "null", "007", "[1, 2]", '{"role": "user", "id": 7}', '[{"from": "a", "value": 5}]'])
numbers = st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.booleans()
parts = st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": texts}), min_size=1, max_size=2)
roles = st.sampled_from(["user", "assistant"] * 4 + ["system", "tool_response", "narrator"])
openai = st.fixed_dictionaries({"role": roles, "content": texts | parts | numbers})
sharegpt = st.fixed_dictionaries({"from": st.sampled_from(["human", "gpt"]), "value": texts})
calling = st.sampled_from([{"role": "tool_call", "content": form} for form in (CALL, json.dumps(CALL))])
messages = st.lists(openai | sharegpt | calling, min_size=1, max_size=3)
turns = st.one_of(texts, texts, numbers, messages, sharegpt, parts)
FIELDS = {
    "messages": messages | st.just([]),
    "prompt": turns,
    "question": turns,
    "completion": turns,
    "solution": turns,
    "chosen": turns,
    "input": texts,
    "system": texts,
    "text": texts | numbers,
    "history": st.lists(st.lists(texts, min_size=2, max_size=2), max_size=2),
    "tools": st.sampled_from([TOOLS, []]),
    "id": numbers,
    "antwort": texts,
}
SHAPES = [
    ["messages"],
    ["messages", "chosen"],
    ["prompt", "completion"],
    ["question", "solution"],
    ["question", "antwort"],
    ["text"],
]


@st.composite
def tables(draw):
    """Records of one shape, with any other fields. A field may be null, or absent from some records."""
    names = draw(st.sampled_from(SHAPES)) + draw(st.lists(st.sampled_from([*FIELDS]), max_size=3))
    fields = {name: st.one_of(FIELDS[name], FIELDS[name], st.none()) for name in names}
    whole = st.fixed_dictionaries(fields)
    partial = st.fixed_dictionaries({}, optional=fields)
    return draw(st.permutations([draw(whole), *draw(st.lists(whole | partial, max_size=3))]))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(records=tables())
def test_any_records_mean_the_same_in_every_container(encoder, tmp_path_factory, records):
    folder = tmp_path_factory.mktemp("tables")
    outcomes = {name: outcome(encoder, written(folder, name, records)) for name in WRITERS}
    assert outcomes == dict.fromkeys(WRITERS, outcomes["c.jsonl"])


ASKED = chat("Why?")
ANSWERED = chat("Why?", "Because.")
HUMAN = {"from": "human", "value": "Why?"}
MEANINGS = {
    "solution": ([{"question": "Why?", "solution": "Because."}], [ANSWERED]),
    "lists of messages": ([{"prompt": ASKED, "completion": ANSWERED[1:]}], [ANSWERED]),
    "a reply that is JSON": (
        [{"prompt": "Who?", "completion": '[{"role": "user", "id": 7}]'}],
        [chat("Who?", '[{"role": "user", "id": 7}]')],
    ),
    "ShareGPT's preference": (
        [
            {
                "conversations": [HUMAN],
                "chosen": {"from": "gpt", "value": "Because."},
                "rejected": {"from": "gpt", "value": "No."},
            }
        ],
        [ANSWERED],
    ),
    "a preference without a prompt": ([{"chosen": ANSWERED, "rejected": chat("Why?", "No.")}], [ANSWERED]),
    "a preference that repeats": ([{"messages": ANSWERED, "chosen": ANSWERED}], [ANSWERED]),
    "a response to messages": ([{"messages": ASKED, "response": "Because."}], [ANSWERED]),
    "system_prompt": (
        [{"system_prompt": "Be brief.", "question": "Why?", "response": "Because."}],
        [[{"role": "system", "content": "Be brief."}, *ANSWERED]],
    ),
    "numbers": (
        [{"id": 2**70, "question": 12, "answer": 0}, {"id": 1, "question": "Big?", "answer": 10**30}],
        [chat("12", "0"), chat("Big?", str(10**30))],
    ),
    "empty cells": (
        [
            {"id": 1, "question": "Why?"},
            {"id": 2, "question": "Why?", "answer": "Because."},
            {"id": 3, "question": None, "answer": ""},
            {"id": 4, "question": "", "answer": "Because."},
        ],
        [ASKED, ANSWERED, "Because."],
    ),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("case", MEANINGS)
def test_what_records_mean(tmp_path, name, case):
    records, expected = MEANINGS[case]
    assert contents(written(tmp_path, name, records)) == expected


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"question": "Why?", "antwort": "Darum."}], "has question, but no reply .* antwort"),
        ([{"frage": "Warum?", "answer": "Because."}], "is neither .* 'answer', 'frage'"),
        ([{"text": "Fine."}, {"frage": "Warum?"}], "is neither .* 'frage'"),
    ],
)
def test_a_part_under_an_unknown_name_is_refused(tmp_path, name, records, message):
    with pytest.raises(InputError, match=message):
        contents(written(tmp_path, name, records))


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [1, 2, 3], "prompt": ["a", "b", "c"], "completion": ["x", "y", "z"]},
        {"prompt": {"0": "a", "1": "b", "2": "c"}, "completion": {"0": "x", "1": "y", "2": "z"}},
        {"messages": [chat("a", "x"), chat("b", "y"), chat("c", "z")]},
    ],
    ids=["lists", "pandas", "chats"],
)
def test_an_object_of_columns_is_its_records(tmp_path, columns):
    as_json(tmp_path / "c.json", columns)
    assert contents(tmp_path / "c.json") == [chat("a", "x"), chat("b", "y"), chat("c", "z")]


@pytest.mark.parametrize("prompt", ["a", ["a", "b", "c"]])
def test_a_list_of_texts_is_not_glued_into_one(tmp_path, prompt):
    as_json(tmp_path / "c.json", {"prompt": prompt, "completion": ["x", "y"]})
    with pytest.raises(InputError, match=r"record 1, has a list of \d values as its"):
        contents(tmp_path / "c.json")


def test_json_is_read_alike_wherever_its_pieces_end(tmp_path, monkeypatch):
    records = [
        {"text": 'A "quote" 😀', "loss": float("nan"), "flags": [True, None, -1.5e-7]},
        {"text": 2**70},
    ]
    (tmp_path / "c.json").write_text(json.dumps(records, indent=1))
    for size in range(1, 30):
        monkeypatch.setattr(files, "PIECE", size)
        assert contents(tmp_path / "c.json") == ['A "quote" 😀', str(2**70)]


def test_lists_as_numpy_prints_them_into_a_csv(tmp_path):
    """That is what `datasets` and pandas write of a list in an Arrow table."""
    parts = np.array([{"type": "text", "text": "Be"}, {"type": "text", "text": "cause."}], object)
    nested = np.array([ASKED[0], {"role": "assistant", "content": parts}], object)
    spelled = np.array([json.dumps(message) for message in ANSWERED], object)
    as_csv(tmp_path / "c.csv", [{"messages": str(nested)}, {"messages": str(spelled)}])
    assert contents(tmp_path / "c.csv") == [ANSWERED, ANSWERED]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("c.csv", "sep=;\nprompt;completion\nWhy?;Because.\n", [ANSWERED]),
        ("c.csv", 'text\nOne, two\n"Three; four"\n', ["One, two", "Three; four"]),
        ("c.tsv", "text\nOne, two\n", ["One, two"]),
        ("c.csv", "id,prompt,completion\n1,,Because.\n", ["Because."]),
    ],
    ids=["sep", "one column", "one column of tabs", "an empty column"],
)
def test_what_spreadsheets_write(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert contents(tmp_path / name) == expected


def test_the_nan_of_pandas_is_no_content(tmp_path):
    with pytest.raises(InputError, match="message of the assistant without content"):
        contents(json_lines(tmp_path / "c.jsonl", [chat("Why?", float("nan"))]))


def json_messages(chats):
    """A table of the type that `datasets` calls List(Json())."""
    spelled = pyarrow.array([[json.dumps(message) for message in messages] for messages in chats])
    return pyarrow.table({"messages": spelled.cast(pyarrow.list_(pyarrow.json_()))})


def save_to_disk(folder, table):
    """The files of a DatasetDict with one split, which `map` has been run on."""
    (folder / "train").mkdir(parents=True)
    (folder / "dataset_dict.json").write_text('{"splits": ["train"]}')
    (folder / "train/dataset_info.json").write_text('{"citation": "", "features": {}}')
    (folder / "train/state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    as_arrow(folder / "train/data-00000-of-00001.arrow", table)
    as_arrow(folder / "train/cache-80b4ce96fce33af3.arrow", table)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("c.parquet", lambda path, table: pyarrow.parquet.write_table(table, path)),
        ("c.feather", lambda path, table: pyarrow.feather.write_feather(table, path)),
        ("saved", save_to_disk),
    ],
)
def test_what_datasets_writes_scores_as_in_transformers(checkpoint, tmp_path, name, write):
    chats = [ANSWERED, chat("Add 2 and 3.", "5")]
    write(tmp_path / name, json_messages(chats))
    found = measure_perplexity(checkpoint("llama"), tmp_path / name, cache_type="f32")
    assert (found.tokens, found.ppl) == pytest.approx(their_score(checkpoint("llama"), chats), 1e-4)


def test_a_date_in_a_tables_message_reaches_no_traceback(encoder, tmp_path):
    dated = [message | {"timestamp": datetime.datetime(2024, 5, 1), "hash": b"\xff"} for message in ANSWERED]
    pyarrow.parquet.write_table(pyarrow.table({"conversation": [dated]}), tmp_path / "c.parquet")
    plain = json_lines(tmp_path / "c.jsonl", [ANSWERED])
    assert outcome(encoder, tmp_path / "c.parquet") == outcome(encoder, plain)


def test_the_roles_of_calls_and_responses_score_as_in_transformers(editable, tmp_path):
    folder = editable("llama")
    (folder / "chat_template.jinja").write_text(WITH_TOOLS)
    calls = [{"name": "add", "arguments": {"a": a, "b": 3}} for a in (2, 4)]
    given = [
        *chat("Add them.", "I will."),
        *({"role": "tool_call", "content": json.dumps(call)} for call in calls),
        {"role": "tool_response", "content": "5"},
        {"role": "tool_response", "content": {"sum": 7}},
        {"role": "assistant", "content": "5 and 7."},
    ]
    meant = [
        given[0],
        given[1] | {"tool_calls": [{"type": "function", "function": call} for call in calls]},
        {"role": "tool", "content": "5"},
        {"role": "tool", "content": '{"sum": 7}'},
        given[-1],
    ]
    path = json_lines(tmp_path / "c.jsonl", [{"messages": given, "tools": json.dumps(TOOLS)}])
    found = measure_perplexity(folder, path, cache_type="f32")
    assert (found.tokens, found.ppl) == pytest.approx(their_score(folder, [meant], tools=TOOLS), 1e-4)


@pytest.mark.parametrize("name", ["c.json", "c.jsonl", "c.csv", "c.parquet"])
@pytest.mark.parametrize("depth", [40, 5000])
def test_deep_nesting_meets_the_stated_limit(tmp_path, name, depth):
    messages = '[{"role": "user", "content": ' + "[" * depth + '"a"' + "]" * depth + "}]"
    path = tmp_path / name
    if name == "c.csv":
        as_csv(path, [{"messages": messages}])
    elif name == "c.parquet":
        pyarrow.parquet.write_table(
            pyarrow.table({"messages": pyarrow.array([messages], pyarrow.json_())}), path
        )
    else:
        path.write_text(f'{{"messages": {messages}}}')
    with pytest.raises(InputError, match="nested too deeply: the limit is 32 levels"):
        contents(path)


def test_an_image_in_a_record_is_seen_as_its_file_is(vision_model, tmp_path):
    def with_part(part):
        return chat([part, {"type": "text", "text": "What is it?"}], "A drawing.")

    drawing((40, 30), 0).save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    row = {"question": "What is it?", "answer": "A drawing.", "image": {"bytes": content, "path": "old.png"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "bytes.parquet")
    paths = [
        json_lines(tmp_path / "file.jsonl", [with_part({"type": "image", "path": "a.png"})]),
        json_lines(tmp_path / "url.jsonl", [with_part({"type": "image_url", "image_url": {"url": url}})]),
        tmp_path / "bytes.parquet",
    ]
    of_file, *of_others = (measure_perplexity(vision_model("idefics3"), path) for path in paths)
    assert of_others == [of_file, of_file]

    damaged = json_lines(tmp_path / "url.jsonl", [with_part({"type": "image", "url": url[:200]})])
    with pytest.raises(InputError, match="line 1: an embedded image is cut short or damaged"):
        measure_perplexity(vision_model("idefics3"), damaged)


def tiff(folder, values, dtype):
    Image.fromarray(np.array([values], dtype)).save(folder / "a.tif")
    return folder / "a.tif"


@pytest.mark.parametrize(("dtype", "scale"), [("<u2", 257), (">u2", 257), ("i4", 1), ("f4", 1)])
def test_a_deep_tiff_keeps_its_greys(tmp_path, dtype, scale):
    path = tiff(tmp_path, [0, 100 * scale, 255 * scale], dtype)
    assert np.asarray(read_image(path))[0].tolist() == [[0] * 3, [100] * 3, [255] * 3]


@pytest.mark.parametrize(
    ("dtype", "values", "message"),
    [
        ("i4", [300, 70_000], "integers from 300 to 70000"),
        ("i4", [-1000, 200], "integers from -1000 to 200"),
        ("f4", [0, 0.5, 1], "floats from 0 to 1"),
        ("f4", [0, 4000], "floats from 0 to 4000"),
        ("f4", [float("nan"), 100], "floats from nan"),
    ],
)
def test_a_tiff_that_would_turn_white_or_black_is_refused(tmp_path, dtype, values, message):
    with pytest.raises(InputError, match=f"a.tif holds {message}"):
        read_image(tiff(tmp_path, values, dtype))
