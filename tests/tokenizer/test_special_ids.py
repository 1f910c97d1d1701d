"""Special tokens whose ids are outside the vocabulary, or are not named at all."""

import pytest
import transformers
from support.checkpoints import edit_json

from ggufsmith import InputError, UnsupportedError, convert_model
from ggufsmith.formats.gguf_reader import read_gguf


def post_processor(token, id, side):
    special = {"SpecialToken": {"id": token, "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    single = [special, text] if side == "bos" else [text, special]
    named = {token: {"id": token, "ids": [id], "tokens": [token]}}
    template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": named}
    return {"post_processor": template}


@pytest.mark.parametrize("side", ["bos", "eos"])
def test_an_id_outside_the_vocabulary_is_the_named_tokens(llama, editable, tmp_path, out, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := editable("qwen2"))
    edit_json(folder / "tokenizer.json", post_processor(tokenizer.eos_token, 128_000, side))
    metadata = read_gguf(convert_model(folder, out).path).metadata
    assert metadata[f"tokenizer.ggml.{side}_token_id"].data == tokenizer.eos_token_id
    (text := tmp_path / "text.txt").write_text("a text")
    opening = [tokenizer.eos_token_id] if side == "bos" else []
    assert llama.tokenize(out, text) == opening + tokenizer.encode("a text", add_special_tokens=False)


def test_berts_ids_are_the_named_tokens(llama, editable, tmp_path, out):
    expected = transformers.AutoTokenizer.from_pretrained(folder := editable("bert")).encode("a text")
    processor = {"type": "BertProcessing", "cls": ["[CLS]", 50_281], "sep": ["[SEP]", 50_282]}
    edit_json(folder / "tokenizer.json", {"post_processor": processor})
    (text := tmp_path / "text.txt").write_text("a text")
    assert llama.tokenize(convert_model(folder, out).path, text) == expected


def test_a_token_that_is_not_there_at_all_is_refused(editable, out):
    edit_json((folder := editable("qwen2")) / "tokenizer.json", post_processor("<|gone|>", 128_000, "bos"))
    with pytest.raises(InputError, match=r"adds '<\|gone\|>' with the id 128000"):
        convert_model(folder, out)


def test_no_word_is_taken_for_the_eos(editable, out):
    folder = editable("qwen2")
    eos = transformers.AutoTokenizer.from_pretrained(folder).eos_token_id
    edit_json(folder / "tokenizer_config.json", {"eos_token": None})
    edit_json(folder / "config.json", {"eos_token_id": 128_001})
    edit_json(folder / "generation_config.json", {"eos_token_id": 128_001})
    with pytest.raises(UnsupportedError, match="names no eos_token"):
        convert_model(folder, out)
    edit_json(folder / "generation_config.json", {"eos_token_id": eos})
    assert read_gguf(convert_model(folder, out).path).metadata["tokenizer.ggml.eos_token_id"].data == eos
