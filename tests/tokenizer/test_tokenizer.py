import base64
import json
import re
import shutil
import subprocess
import sys
import tracemalloc

import pytest
import sentencepiece
import tiktoken
from gguf import TokenType
from support.checkpoints import edit_json
from support.texts import HARD, PROSE, noise
from support.tokenizers import (
    KINDS,
    LLAMA3,
    QWEN2,
    RULES,
    TEKKEN,
    VOCABULARY,
    converted,
    save_sentencepiece,
    save_tokenizer,
    tiktoken_ranks,
)
from transformers import AutoTokenizer, TokenizersBackend

from ggufsmith import InputError, UnsupportedError, tokenize_file
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.tokenizer.chat import Chat, encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer

CHAT = [{"role": "user", "content": "Call <tool> now"}]


def ours(folder, config=None, **options):
    return Tokenizer(converted(folder, config, **options)[0].to_metadata())


def differences(folder, config=None, **options):
    """Whether each is tolerated, by its text."""
    return {each.text: each.tolerated for each in converted(folder, config, **options)[1].differences}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("tiktoken", "unigram")])
def test_ids_match_transformers(tmp_path, kind):
    save_tokenizer(tmp_path, kind)
    tokenizer, theirs = ours(tmp_path, {"model_type": kind}), AutoTokenizer.from_pretrained(tmp_path)
    assert not [text for text in differences(tmp_path, {"model_type": kind}) if "ordinary text" in text]
    for text in [*HARD, "A" + PROSE[100_000:110_000]]:
        if "a" * 101 in text and kind == "wordpiece":
            continue  # llama.cpp differs, and test_against_llama_cpp.py holds us to its ids
        assert tokenizer.prefix + tokenizer.encode(text) + tokenizer.suffix == theirs.encode(text)
    if kind in RULES:
        assert tokenizer.vocabulary.split_rule == kind
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert encode_chat(tokenizer, Chat(CHAT), prompt_reply=True) == expected


@pytest.mark.parametrize("name", ["llama-spm", "falcon", "deepseek-coder", "bert-bge"])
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
    metadata = converted(tmp_path)[0].to_metadata()
    assert [metadata[f"tokenizer.ggml.{name}_token_id"].data for name in ("eot", "eom")] == [1, 2]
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


@pytest.mark.parametrize(
    ("name", "model_type", "pattern"),
    [
        ("qwen.tiktoken", "qwen", QWEN2),
        ("tiktoken.model", "qwen2", QWEN2),
        ("tokenizer.model", "llama", LLAMA3),
    ],
    ids=["qwen", "qwen2", "llama"],
)
def test_a_tiktoken_file_gives_tiktokens_ids(tmp_path, name, model_type, pattern):
    save_tokenizer(tmp_path, "tiktoken")
    (tmp_path / "qwen.tiktoken").rename(tmp_path / name)
    theirs = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=tiktoken_ranks(), special_tokens={})
    text = "".join([*HARD, PROSE[100_000:110_000], noise(3000)])
    assert ours(tmp_path, {"model_type": model_type}).encode(text) == theirs.encode(text)
    assert not differences(tmp_path, {"model_type": model_type})


def save_tekken(folder, **changes):
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for token, rank in tiktoken_ranks().items()
    ]
    controls = "<unk>", "<s>", "</s>", "[INST]", "[/INST]"
    content = {
        "config": {
            "pattern": TEKKEN,
            "default_vocab_size": 800,
            "default_num_special_tokens": 20,
            "version": "v7",
        },
        "vocab": vocab,
        "special_tokens": [
            {"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(controls)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(content | changes))


def test_a_tekken_file_gives_the_ids_that_transformers_reads_from_it(tmp_path):
    save_tekken(tmp_path)
    theirs = TokenizersBackend.from_pretrained(tmp_path)
    tokenizer, text = ours(tmp_path), f"[INST]{PROSE[100_000:110_000]}[/INST]<SPECIAL_9>"
    assert tokenizer.encode(text, parse_control=True) == theirs.encode(text, add_special_tokens=False)
    assert (len(tokenizer.vocabulary.tokens), tokenizer.prefix, tokenizer.stop_ids) == (800, [1], {2})


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"special_tokens": None}, "control tokens"), ({"config": {"pattern": "."}}, "by a rule")],
)
def test_a_tekken_file_that_llama_cpp_could_misread_is_refused(tmp_path, changes, message):
    save_tekken(tmp_path, **changes)
    with pytest.raises(UnsupportedError, match=rf"tekken\.json .* {message}"):
        ours(tmp_path)


def test_a_turn_marker_that_is_special_only_in_the_json_is_a_control(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    marker = {"id": VOCABULARY, "content": "[TURN]", "special": True}
    edit_json(
        tmp_path / "tokenizer.json",
        lambda file: file["added_tokens"].append(file["added_tokens"][0] | marker),
    )
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}[TURN]{{ m.content }}{% endfor %}")
    tokenizer = ours(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT)["input_ids"]
    assert encode_chat(tokenizer, Chat(CHAT), prompt_reply=False) == expected
    assert tokenizer.vocabulary.types[expected[0]] == TokenType.CONTROL


def test_an_eos_that_the_vocabulary_lacks_is_not_tolerated(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    edit_json(tmp_path / "tokenizer_config.json", {"eos_token": "<|End|>"})
    assert ours(tmp_path, {"eos_token_id": 2}).stop_ids == {2}
    assert differences(tmp_path) == {"The tokenizer's eos_token '<|End|>' is not in the vocabulary.": False}


def test_qwens_special_tokens_follow_its_ranks(tmp_path):
    save_tokenizer(tmp_path, "tiktoken")
    tokenizer, first = ours(tmp_path), len(tiktoken_ranks())
    assert tokenizer.encode("<|im_end|><|extra_204|>", parse_control=True) == [first + 2, VOCABULARY - 1]
    assert (tokenizer.prefix, tokenizer.stop_ids) == ([], {first})


@pytest.mark.parametrize(("end", "message"), [(2000, "lacks a token for some bytes"), (-5, "line 816")])
def test_a_tiktoken_file_cut_short_is_refused(tmp_path, end, message):
    save_tokenizer(tmp_path, "tiktoken")
    data = (tmp_path / "qwen.tiktoken").read_bytes()[:end]
    (tmp_path / "qwen.tiktoken").write_bytes(data.rpartition(b"\n")[0] if end > 0 else data)
    with pytest.raises(InputError, match=message):
        ours(tmp_path)


def test_unigram_gives_sentencepieces_ids(tmp_path):
    save_tokenizer(tmp_path, "unigram")
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    tokenizer, text = ours(tmp_path), "".join([*HARD, PROSE[100_000:103_000], " ﬁne cafe\u0301"])
    assert tokenizer.vocabulary.model == "t5"
    assert tokenizer.encode(text) == theirs.encode(text)
    assert all(differences(tmp_path).values())


def test_unigram_that_spells_line_breaks_in_bytes_keeps_them_and_is_not_tolerated(tmp_path):
    save_sentencepiece(tmp_path, "tokenizer.model", model_type="unigram", vocab_size=800)
    tokenizer = ours(tmp_path)
    assert tokenizer.vocabulary.tokens[tokenizer.encode("\n")[-1]] == "<0x0A>"
    assert not all(differences(tmp_path).values())


def test_a_sentencepiece_model_needs_none_of_its_custom_class(tmp_path):
    save_sentencepiece(
        tmp_path, "tokenizer.model", add_dummy_prefix=False, user_defined_symbols=("<h1>", "▁▁▁")
    )
    (tmp_path / "tokenization_own.py").write_text("raise SystemExit")
    custom = {"AutoTokenizer": ["tokenization_own.Own", None]}
    edit_json(tmp_path / "tokenizer_config.json", {"auto_map": custom, "add_bos_token": False})
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    tokenizer, text = ours(tmp_path), "".join([*HARD, "a<h1>b"])
    assert tokenizer.prefix + tokenizer.encode(text) == theirs.encode(text)
    assert all(differences(tmp_path).values())


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("absent", ["vocab.txt", "tokenizer.json"])
def test_wordpiece_comes_from_either_file_and_keeps_its_case(tmp_path, absent, lowercase):
    save_tokenizer(tmp_path, "wordpiece")
    edit_json(tmp_path / "tokenizer.json", lambda content: content["normalizer"].update(lowercase=lowercase))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lowercase}))
    expected = AutoTokenizer.from_pretrained(tmp_path, tokenizer_type="bert").encode("Défaults, [MASK] 中")
    (tmp_path / absent).unlink()
    tokenizer = ours(tmp_path, {"type_vocab_size": 3})
    ids = tokenizer.encode("Défaults, [MASK] 中", parse_control=True)
    assert tokenizer.prefix + ids + tokenizer.suffix == expected
    assert tokenizer.vocabulary.to_metadata()["tokenizer.ggml.token_type_count"].data == 3
    assert all(differences(tmp_path).values())


def test_qwen2s_class_names_the_rule_of_a_vocab_json(tmp_path):
    save_tokenizer(tmp_path, "qwen2")
    AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"})
    text = HARD[1] + HARD[3]
    assert ours(tmp_path).encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)


def test_added_spaces_and_nfc_as_in_pythia_are_tolerated(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    edit_json(tmp_path / "tokenizer.json", {"normalizer": {"type": "NFC"}})
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_tokens([" " * count for count in range(24, 1, -1)])
    theirs.save_pretrained(tmp_path)
    assert ours(tmp_path).encode("".join(HARD)) == theirs.encode("".join(HARD))
    assert differences(tmp_path) == {"llama.cpp does not bring text into Unicode's NFC form.": True}


def test_gemmas_runs_of_spaces_print_as_spaces(tmp_path):
    save_tokenizer(tmp_path, "gemma")
    vocabulary = ours(tmp_path).vocabulary
    assert vocabulary.types[vocabulary.tokens.index("▁▁▁")] == TokenType.NORMAL


def test_gemma4s_markers_are_visible_to_a_chat_parser(tmp_path):
    save_tokenizer(tmp_path, "gemma4")
    vocabulary = ours(tmp_path, {"model_type": "gemma4_text"}).vocabulary
    types = dict(zip(vocabulary.tokens, vocabulary.types, strict=True))
    assert vocabulary.model == "gemma4"
    assert (types["<|channel>"], types["<|turn>"]) == (TokenType.USER_DEFINED, TokenType.CONTROL)


@pytest.mark.parametrize(
    ("kind", "given", "written"),
    [
        ("phi3", "Phi-3.5-mini", "Phi-3.5-mini"),
        ("phi3", "tuned", "tuned Phi-3"),
        ("dbrx", "phi3 14B", "phi 3 14B"),
        ("dbrx", "phi-4", "phi-4"),
    ],
)
def test_the_name_says_phi3_just_when_special_tokens_swallow_whitespace(tmp_path, kind, given, written):
    save_tokenizer(tmp_path, kind)
    metadata = converted(tmp_path)[0].to_metadata(given)
    assert metadata["general.name"].data == written
    spaced, tight = (Tokenizer(metadata).encode(f"<|end|>{gap}a", parse_control=True) for gap in ("\n ", ""))
    assert (spaced == tight) == (kind == "phi3")


def test_the_probe_reports_a_wrong_rule_with_its_first_piece(tmp_path):
    save_tokenizer(tmp_path, "qwen2")
    text, *_ = differences(tmp_path, split_rule="gpt-2")
    assert re.search(r"""the checkpoint has "'c" \(\d+\).* where llama.cpp has "'" \(\d+\)""", text)


def test_the_probe_reports_an_added_token_that_strips_spaces(tmp_path):
    save_tokenizer(tmp_path, "gpt-2")
    edit_json(tmp_path / "tokenizer.json", lambda content: content["added_tokens"][-1].update(lstrip=True))
    (text,) = differences(tmp_path)
    assert "gives text beside added tokens other tokens: in 'one<tool>" in text


def test_the_probe_imports_neither_torch_nor_transformers(tmp_path):
    save_tokenizer(tmp_path, "qwen2")
    code = "import ggufsmith, sys; ggufsmith.tokenize_file(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, tmp_path, tmp_path / "chat_template.jinja"]
    modules = set(subprocess.check_output(command, text=True).split())
    assert modules & {"tokenizers", "torch", "transformers"} == {"tokenizers"}


@pytest.mark.parametrize("kind", ["gpt-2", "tokenizer.model"])
def test_a_long_word_gives_the_same_ids_in_memory_of_its_size(tmp_path, kind):
    save_tokenizer(tmp_path, kind)
    tokenizer, word = ours(tmp_path), re.sub("[^a-z]", "", PROSE)[:30_000]
    tracemalloc.start()
    ids = tokenizer.encode(word)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tokenizer.prefix + ids == AutoTokenizer.from_pretrained(tmp_path).encode(word)
    assert peak < 100 * len(word)
