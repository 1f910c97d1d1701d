import json
import shutil

import pytest
from support.checkpoints import edit_json
from support.texts import HARD, PROSE
from support.tokenizers import VOCABULARY, save_tokenizer
from transformers import AutoTokenizer

from ggufsmith import InputError, UnsupportedError, tokenize_file
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.tokenizer.chat import encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.huggingface import read_vocabulary

RULES = ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken"]
CHAT = [{"role": "user", "content": "Call <tool> now"}]


def ours(folder, **options):
    return Tokenizer(read_vocabulary(folder, {}, 0, **options).to_metadata())


@pytest.mark.parametrize("kind", [*RULES, "tokenizer.model", "tokenizer.json"])
def test_ids_match_transformers(tmp_path, kind, caplog):
    save_tokenizer(tmp_path, kind)
    tokenizer, theirs = ours(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in [*HARD, "A" + PROSE[100_000:110_000]]:
        if kind == "tekken" and "नमस्ते" in text:
            assert "rule cuts some words" in caplog.text  # and interop/ holds us to llama.cpp's ids
        else:
            assert tokenizer.prefix + tokenizer.encode(text) == theirs.encode(text)
    if kind in RULES:
        assert tokenizer.vocabulary.split_rule == kind
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert encode_chat(tokenizer, CHAT, prompt_reply=True) == expected


@pytest.mark.parametrize("name", ["llama-spm", "falcon", "deepseek-coder"])
def test_llama_cpps_own_test_vocabularies(public_data, name):
    path = public_data / f"vocab/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(read_gguf(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().split("\n")[: len(texts)]
    assert [tokenizer.encode(text) for text in texts] == [list(map(int, line.split())) for line in lines]


def test_other_spellings_of_one_tokenizer_give_the_same_vocabulary(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    expected = ours(tmp_path).vocabulary
    content = json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))
    merges = [" ".join(pair) for pair in content["model"]["merges"]]
    edit_json(tmp_path / "tokenizer.json", lambda content: content["model"].update(merges=merges))
    edit_json(
        tmp_path / "tokenizer_config.json", {"chat_template": (tmp_path / "chat_template.jinja").read_text()}
    )
    (tmp_path / "chat_template.jinja").unlink()
    assert ours(tmp_path).vocabulary == expected

    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.json").write_text(json.dumps(content["model"]["vocab"]))
    (tmp_path / "merges.txt").write_text(
        "\n".join(["#version: 0.2", *merges]), encoding="utf-8", newline="\r\n"
    )
    edit_json(
        tmp_path / "tokenizer_config.json",
        {"added_tokens_decoder": {token["id"]: token for token in content["added_tokens"]}},
    )
    assert ours(tmp_path).vocabulary == expected


def test_control_tokens_need_parsing_and_added_ones_do_not(checkpoint, tmp_path):
    (tmp_path / "t").write_text("<|turn|><tool>")
    assert tokenize_file(checkpoint("llama3"), tmp_path / "t") == [0, 2, VOCABULARY - 1]
    plain = tokenize_file(checkpoint("llama3"), tmp_path / "t", special=False)
    assert plain[-1] == VOCABULARY - 1
    assert not {0, 2} & set(plain)


def test_an_empty_file_gives_no_ids(checkpoint, tmp_path):
    (tmp_path / "t").touch()
    assert tokenize_file(checkpoint("llama1"), tmp_path / "t", special=False) == []


def test_stop_tokens_and_named_templates_carry_over(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    (tmp_path / "additional_chat_templates").mkdir()
    shutil.copy(tmp_path / "chat_template.jinja", tmp_path / "additional_chat_templates/tool_use.jinja")
    metadata = read_vocabulary(tmp_path, {}, 0).to_metadata()
    assert metadata["tokenizer.ggml.eot_token_id"].data == 2
    assert metadata["tokenizer.chat_templates"].data == ["tool_use"]
    assert metadata["tokenizer.chat_template.tool_use"] == metadata["tokenizer.chat_template"]


def test_an_unknown_split_rule_is_refused_unless_one_is_named(tmp_path):
    save_tokenizer(tmp_path, r"\w+|\W")
    with pytest.raises(UnsupportedError, match="splits text by a rule") as refusal:
        ours(tmp_path)
    assert "--split-rule" in refusal.value.hint
    assert ours(tmp_path, split_rule="qwen2").vocabulary.split_rule == "qwen2"


def test_a_normalizer_that_llama_cpp_lacks_is_refused(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    edit_json(tmp_path / "tokenizer.json", {"normalizer": {"type": "Lowercase"}})
    with pytest.raises(UnsupportedError, match="Lowercase"):
        ours(tmp_path)


def test_a_template_runs_in_a_sandbox(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match="unsafe"):
        encode_chat(ours(tmp_path), CHAT, prompt_reply=False)
