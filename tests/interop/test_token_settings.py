"""What a checkpoint's files say of its tokens reaches llama.cpp."""

import json
import math

import pytest
import torch
import transformers
from support.chats import chat, json_lines
from support.checkpoints import edit_json, load
from support.ggufs import rewrite
from support.texts import HARD
from support.tokenizers import LLAMA3, TEKKEN, save_tokenizer

import ggufsmith
from ggufsmith import convert_model, inspect_model

HINDI = "नमस्ते दुनिया, किताबें पढ़िए"


@pytest.fixture(params=["ours", pytest.param("newest", marks=pytest.mark.full)])
def ids_of(request, tmp_path):
    def ours(file, text):
        (tmp_path / "text").write_bytes(text.encode())
        return ggufsmith.tokenize_file(file, tmp_path / "text")

    return ours if request.param == "ours" else request.getfixturevalue("newest").tokenize


def their_ids(folder, text):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(text)


def with_pattern(pattern):
    return lambda file: file["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": pattern})


@pytest.mark.parametrize(("lowercase", "strip_accents"), [(False, None), (False, True), (True, False)])
def test_a_bert_keeps_its_case_and_accents(editable, ids_of, out, lowercase, strip_accents):
    options = {"do_lower_case": lowercase, "strip_accents": strip_accents}
    folder = editable("bert")
    edit_json(folder / "tokenizer_config.json", options)
    text = "The café and the Default"
    assert ids_of(convert_model(folder, out).path, text) == their_ids(folder, text)


@pytest.mark.parametrize("name", ["mistral", "gpt-oss"])
def test_combining_marks_stay_in_their_words(checkpoint, gguf_of, ids_of, name):
    text = HINDI + next(text for text in HARD if "नमस्ते" in text)
    assert ids_of(gguf_of(name), text) == their_ids(checkpoint(name), text)


def test_tekken_json_overrules_a_mistaken_pattern(editable, checkpoint, ids_of, out):
    folder = editable("mistral")
    edit_json(folder / "tokenizer.json", with_pattern(LLAMA3))
    (folder / "tekken.json").write_text(json.dumps({"config": {"pattern": TEKKEN}}))
    text = "".join(HARD)
    expected = their_ids(checkpoint("mistral"), text)
    assert their_ids(folder, text) != expected
    assert ids_of(convert_model(folder, out).path, text) == expected


@pytest.mark.parametrize(
    ("name", "rule"), [("mistral", "pixtral"), ("llama3", "glm4"), ("deepseek3", "joyai-llm")]
)
def test_another_name_for_a_rule_gives_its_ids(checkpoint, gguf_of, ids_of, out, name, rule):
    rewrite(gguf_of(name), out, lambda metadata, _: metadata.put("tokenizer.ggml.pre", rule))
    text = "".join(HARD)
    assert ids_of(out, text) == their_ids(checkpoint(name), text)


def test_a_pattern_is_known_by_what_it_does(editable, out):
    spelled = LLAMA3.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)", "'(?i:[sdmt]|ll|ve|re)").replace(
        "]+|\\s+(", "]|\\s+("
    )
    folder = editable("lfm2")
    edit_json(folder / "tokenizer.json", with_pattern(spelled))
    assert inspect_model(convert_model(folder, out).path).metadata["tokenizer.ggml.pre"] == "lfm2"


def test_other_ids_in_ordinary_text_are_refused_or_measured(editable, text, out):
    folder = editable("qwen2")
    options = {"preset": "F32", "text": text, "chunks": 1, "force": True}
    assert ggufsmith.quantize_model(folder, out, **options).validation.kld < 1e-6
    assert ggufsmith.quantize_model(folder, out, split_rule="gpt-2", **options).validation.kld > 1e-3
    edit_json(folder / "tokenizer.json", lambda file: file["model"].update(dropout=1.0))
    with pytest.raises(ggufsmith.UnsupportedError, match="some ordinary text other tokens"):
        convert_model(folder, out, force=True)


def test_suppressed_tokens_are_never_written(editable, gguf_of, tmp_path, out):
    usual = ggufsmith.generate_text(gguf_of("llama"), "Once", tokens=12, ignore_eos=True).sequences[0].ids
    folder = editable()
    edit_json(folder / "generation_config.json", {"suppress_tokens": [*usual[:3]]})
    (tmp_path / "t").write_text("Once")
    prompt = torch.tensor([ggufsmith.tokenize_file(convert_model(folder, out).path, tmp_path / "t")])
    expected = load(folder).generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
    found = ggufsmith.generate_text(out, "Once", tokens=12, ignore_eos=True, cache_type="f32")
    assert [*found.sequences[0].ids] == expected.tolist() != [*usual]


@pytest.mark.full
def test_llama_cpp_reads_the_suppressed_tokens(newest, editable, out):
    folder = editable()
    edit_json(folder / "generation_config.json", {"suppress_tokens": [7, 9]})
    assert newest.special_ids(convert_model(folder, out).path)["suppressed"] == [7, 9]


def test_a_tokenizer_left_to_append_eos_gives_a_file_that_chats_and_scores(
    llama, editable, text, tmp_path, out
):
    def append_eos(file):
        file["post_processor"]["single"].append({"SpecialToken": {"id": "<|end|>", "type_id": 0}})
        file["post_processor"]["special_tokens"]["<|end|>"] = {
            "id": "<|end|>",
            "ids": [1],
            "tokens": ["<|end|>"],
        }

    folder = editable("llama3")
    edit_json(folder / "tokenizer.json", append_eos)
    assert their_ids(folder, "a")[-1] == 1
    assert "an EOS after each text" in "".join(convert_model(folder, out).differences)
    assert math.isfinite(llama.log_probs(out, text)[1].sum())
    assert llama.tokenize(out, text)[-1] != 1
    asked = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat("Why?"), add_generation_prompt=True
    )
    reply = ggufsmith.generate_text(out, files=json_lines(tmp_path / "c.jsonl", [chat("Why?")]), tokens=1)
    assert reply.sequences[0].prompt_tokens == len(asked["input_ids"])


@pytest.mark.parametrize(
    ("stops", "turn_end", "eos"),
    [
        (["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], "<|eot_id|>", "<|eot_id|>"),
        (["<eos>", "<turn|>", "<|tool_response>"], "<turn|>", "<eos>"),
    ],
    ids=["Llama 3.1", "Gemma 4"],
)
def test_the_end_of_turn_id_is_the_token_that_ends_a_turn(editable, out, stops, turn_end, eos):
    folder = editable("odd")
    save_tokenizer(folder, "gpt-2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": eos, "extra_special_tokens": stops})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|end|>", turn_end)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", {"eos_token_id": tokenizer.convert_tokens_to_ids(stops)})
    written = inspect_model(convert_model(folder, out).path).metadata["tokenizer.ggml.eot_token_id"]
    assert tokenizer.convert_ids_to_tokens(written) == turn_end
