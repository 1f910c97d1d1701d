import json

import numpy as np
import pytest
from support.checkpoints import edit_weights
from support.texts import PROSE

from ggufsmith import InputError, OptionError
from ggufsmith.kernels.native import CpuOps
from ggufsmith.measure.corpus import read_chunks
from ggufsmith.measure.own_text import own_text
from ggufsmith.pipeline.opening import open_model, open_tokenizer
from ggufsmith.runtime.decoder import Decoder
from ggufsmith.runtime.generating.writers import Writer
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.encoder import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(gguf_of):
    return Tokenizer(open_tokenizer(gguf_of("llama")))


def test_a_few_chunks_are_the_start_of_all_of_them(tokenizer, tmp_path):
    (tmp_path / "t").write_text(PROSE, encoding="utf-8")
    assert (
        read_chunks(tokenizer, [tmp_path / "t"], 64, 5)
        == read_chunks(tokenizer, [tmp_path / "t"], 64, None)[:5]
    )


def test_several_texts_take_turns_and_short_ones_are_pooled(tokenizer, tmp_path):
    for name, count in {"a": 99, "b": 99, "x": 2, "y": 2}.items():
        (tmp_path / name).write_text(f"{name}<tool>" * (count // 2))
    a, b, x, y, tool = tokenizer.encode("a<tool>b<tool>x<tool>y<tool>")[::2] + tokenizer.encode("<tool>")
    chunks = read_chunks(tokenizer, [tmp_path / name for name in "abxy"], 4, 4)
    assert chunks == [[a, tool] * 2, [b, tool] * 2, [x, tool, y, tool], [a, tool] * 2]


def test_a_folder_of_json_lines_with_texts_and_chats(tokenizer, tmp_path):
    records = [{"text": "plain"}, {"messages": [{"role": "user", "content": "hi"}]}]
    (tmp_path / "a.jsonl").write_text(
        "\n\n".join(map(json.dumps, records)), encoding="utf-8-sig", newline="\r\n"
    )
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    expected = tokenizer.encode("plain\n<|turn|>user\nhi<|end|>\n", parse_control=True)
    assert read_chunks(tokenizer, [tmp_path], len(expected), None) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t", "", "has 0 tokens, but one chunk needs 8"),
        ("t.jsonl", '{"text": "a"}\n{', "line 2"),
        ("t.jsonl", "[1]", "neither"),
        ("t.jsonl", '{"messages": [{"from": "human", "value": "hi"}]}', "neither"),
        pytest.param("t.jsonl", "[" * 100_000, "line 1, is nested too deeply", id="nested"),
    ],
)
def test_unusable_texts_are_refused(tokenizer, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_chunks(tokenizer, [tmp_path / name], 8, None)


def written(path, counts, seed=0, memory=1 << 30):
    source = open_model(path)
    return own_text(Model(source, CpuOps(2, True)), Tokenizer(source.metadata), counts, 48, seed, memory)


def test_a_models_own_text_depends_on_the_seed_alone(gguf_of, tmp_path, monkeypatch):
    first = written(gguf_of("llama3"), {"calibration": 4, "validation": 2})
    chunks = first["calibration"] + first["validation"]
    assert len(set(map(tuple, chunks))) == 6
    assert {(chunk[0], len(chunk)) for chunk in chunks} == {(0, 48)}
    assert first["calibration"][2][1] == 2  # a chat, which opens with <|turn|>
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path))
    assert written(gguf_of("llama3"), {"validation": 1}) == {"validation": first["validation"][:1]}
    assert written(gguf_of("llama3"), {"validation": 1}, seed=1) != {"validation": first["validation"][:1]}


def test_own_text_is_cached_until_a_weight_changes(editable, monkeypatch):
    folder = editable()
    first = written(folder, {"validation": 1})
    monkeypatch.setattr(Decoder, "step", lambda *arguments: 1 / 0)
    assert written(folder, {"validation": 1}) == first
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"][900, 3].add_(1))
    with pytest.raises(ZeroDivisionError):
        written(folder, {"validation": 1})


def test_a_model_too_large_to_sample_asks_for_texts(gguf_of):
    with pytest.raises(OptionError, match="to write its own text") as refusal:
        written(gguf_of("llama"), {"validation": 1}, memory=1000)
    assert "--calibration" in refusal.value.hint


def test_a_writer_draws_by_probability_and_starts_again_after_a_stop():
    writer = Writer(lambda: [7, 8], {3}, np.random.default_rng(0))
    for _ in range(5000):
        writer.extend(np.float32([0.6, 0, 0.3, 0.1]))
    counts = np.bincount(writer.tokens)
    np.testing.assert_allclose(counts[:4] / counts[:4].sum(), [0.6, 0, 0.3, 0.1], atol=0.02)
    stop = writer.tokens.index(3)
    assert writer.tokens[:2] == writer.tokens[stop + 1 : stop + 3] == [7, 8]
