import json

import numpy as np
import pytest

from ggufsmith import quantize_model
from ggufsmith.data.built_in import _packed, _passages, _plain, built_in_chunks
from ggufsmith.data.calibration import Calibration
from ggufsmith.pipeline.opening import open_model
from ggufsmith.tokenizer.detokenizer import Detokenizer
from ggufsmith.tokenizer.encoder import Tokenizer


def tokenizer_of(path):
    return Tokenizer(open_model(path).metadata)


def spelled(tokenizer, chunks):
    return "".join(map(Detokenizer(tokenizer.vocabulary), (token for chunk in chunks for token in chunk)))


def test_chunks_are_whole_and_chats_go_through_the_models_template(gguf_of):
    tokenizer = tokenizer_of(gguf_of("llama3"))
    chunks = built_in_chunks(tokenizer, "calibration", 32, 512, 0)
    assert len(set(map(tuple, chunks))) == 32
    assert {(chunk[0], len(chunk)) for chunk in chunks} == {(0, 512)}
    assert chunks[2][1] == 2  # a chat, which opens with <|turn|>
    assert built_in_chunks(tokenizer, "calibration", 1, 512, 2) == chunks[2:3]


def test_validation_shares_no_run_of_tokens_with_calibration(gguf_of):
    tokenizer = tokenizer_of(gguf_of("llama3"))
    seen = Calibration(built_in_chunks(tokenizer, "calibration", 999, 512, 0))
    assert seen.saw(np.array(seen.chunks[5]))
    assert not any(seen.saw(np.array(each)) for each in built_in_chunks(tokenizer, "validation", 99, 512, 0))


@pytest.mark.parametrize(("purpose", "chunks"), [("calibration", 32), ("validation", 8)])
def test_the_default_counts_are_filled_at_over_four_characters_a_token(purpose, chunks):
    assert sum(len(_plain(each)) for each in _passages(purpose)) > 4.5 * 512 * chunks


def test_packing_loses_less_than_a_chunk():
    passages = [[*range(100 * n, 100 * n + size)] for n, size in enumerate([25, 3, 10, 4, 4, 31])]
    chunks = [*_packed(passages, 10)]
    assert [chunk[0] for chunk in chunks[:3]] == [0, 100, 200]
    assert len({token for chunk in chunks for token in chunk}) == 70


def test_more_than_there_is_gives_what_there_is(gguf_of, caplog):
    tokenizer = tokenizer_of(gguf_of("llama3"))
    assert 8 <= len(built_in_chunks(tokenizer, "validation", 999, 512, 0)) < 999
    assert "and not 999; give a text for more" in caplog.text
    assert [*map(len, built_in_chunks(tokenizer, "validation", 1, 99_999, 0))] == [99_999]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}[{{ m.reasoning_content }}]{{ m.content }}{% endfor %}", "[Okay, so this"),
        ("{{ raise_exception('no') }}", "Question: A tank"),
        ("{{ raise_exception('no') if messages[1:] else messages[0].content }}", "Question: A tank"),
    ],
)
def test_a_template_shows_reasoning_or_is_done_without(editable, template, expected):
    (folder := editable("llama3")).joinpath("chat_template.jinja").write_text(template)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    tokenizer = tokenizer_of(folder)
    assert expected in spelled(tokenizer, built_in_chunks(tokenizer, "calibration", 1, 512, 6))


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
@pytest.mark.usefixtures("any_memory")
def test_the_default_takes_any_memory_and_gives_the_same_file(gguf_of, tmp_path, monkeypatch, name):
    def make(memory):
        monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / f"cache-{memory}"))
        return quantize_model(gguf_of(name), tmp_path / f"{memory}.gguf", chunks=2, memory=memory)

    small, large = make("100kB"), make("4GB")
    assert small.path.read_bytes() == large.path.read_bytes()
    assert small.validation == large.validation
