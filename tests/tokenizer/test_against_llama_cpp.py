"""Given a GGUF's metadata, our tokenizer gives the ids that llama-tokenize gives."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from gguf import TokenType
from support.texts import HARD, PROSE, noise
from support.tokenizers import KINDS, converted, save_tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import ggufsmith
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.special import ALWAYS_CONTROL, ALWAYS_USER_DEFINED
from ggufsmith.tokenizer.split_rules import RULES, split_rule
from ggufsmith.tokenizer.vocabulary import Vocabulary

TEXT = "".join([*HARD, PROSE[:3000], noise(6000), "."])


# Build 9222 lacks these, or gives other ids than the newest.
NEWER = {
    *("mellum2", "laguna", "domyn-edge", "glm4", "glm5", "inkling2", "granite-embed-multi-97m", "wordpiece"),
    *(name for rule in ("tekken", "gpt-4o", "deepseek-v3") for name in split_rule(rule).names),
    *("<|eot|>", "[e~[", "<|ifm|im_end|>"),
}


def in_both_builds(names):
    newest = [pytest.param("newest", name, marks=pytest.mark.full) for name in names]
    return [*(("llama", name) for name in names if name not in NEWER), *newest]


@pytest.fixture
def oracle():
    return "llama"


@pytest.fixture
def assert_same_ids(request, oracle, tmp_path):
    def check(metadata, text, *, plain=False):
        model, path, build = tmp_path / "vocabulary.gguf", tmp_path / "text", request.getfixturevalue(oracle)
        metadata.put("general.architecture", "llama")
        model.write_bytes(GgufLayout(metadata, {}).header)
        path.write_bytes(text.encode())
        if oracle == "newest":
            theirs = build.tokenize(model, text, special=not plain)
        else:
            theirs = build.tokenize(model, path, *["--no-bos", "--no-parse-special"] * plain)
        assert ggufsmith.tokenize_file(model, path, special=not plain) == theirs

    return check


def of_pairs(text, rule, extra=()):
    """Any two bytes that are neighbours in the text merge, so that a wrong cut shows."""
    alphabet = bytes_to_unicode()
    pairs = sorted(set(pairwise(alphabet[byte] for byte in text.encode())))
    random.Random(0).shuffle(pairs)
    tokens = [*alphabet.values(), *map("".join, pairs), "Hello", *extra]
    types, merges = [TokenType.NORMAL] * len(tokens), list(map(" ".join, pairs))
    return Vocabulary("gpt2", tokens, types, [], merges, rule, {"bos": 0}, False, False, False, {})


@pytest.mark.parametrize(("oracle", "rule"), in_both_builds([name for rule in RULES for name in rule.names]))
def test_every_split_rule_and_its_defaults_match_llama_cpp(assert_same_ids, rule):
    metadata = of_pairs(TEXT, rule).to_metadata()
    del metadata["tokenizer.ggml.add_bos_token"]
    assert_same_ids(metadata, TEXT)


@pytest.mark.parametrize("rule", ["afmoe", "superbpe"])
def test_a_rule_that_we_lack_is_refused_by_name(rule):
    metadata = of_pairs("a b", "gpt-2").to_metadata()
    metadata.put("tokenizer.ggml.pre", rule)
    with pytest.raises(ggufsmith.UnsupportedError, match=rule):
        Tokenizer(metadata)


@pytest.mark.parametrize(
    ("oracle", "kind"), in_both_builds(["llama-bpe", *KINDS[KINDS.index("tokenizer.model") :]])
)
def test_every_tokenizer_model_matches_llama_cpp(assert_same_ids, tmp_path, kind):
    save_tokenizer(tmp_path, kind)
    vocabulary = converted(tmp_path, {"model_type": kind})[0]
    pairs = zip(vocabulary.tokens, vocabulary.types, strict=True)
    special = [token for token, type in pairs if type in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    text = "".join([" ", *HARD, "\n" * 20, PROSE[:3000], noise(6000, special[:12]), "."])
    assert_same_ids(vocabulary.to_metadata(), text)
    assert_same_ids(vocabulary.to_metadata(), text, plain=True)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("absent", [(), ("<|call|>", "<|calls|>", "<|tool_response>")])
@pytest.mark.parametrize("oracle", ["llama", pytest.param("newest", marks=pytest.mark.full)])
def test_tokens_that_llama_cpp_knows_by_name(assert_same_ids, oracle, absent, plain):
    absent = {*absent, *(NEWER if oracle == "llama" else ())}
    names = [name for name in (*ALWAYS_CONTROL, *ALWAYS_USER_DEFINED) if name not in absent]
    text = " and ".join(names)
    assert_same_ids(of_pairs(text, "gpt-2", names).to_metadata(), text, plain=plain)


def test_the_longer_of_two_overlapping_added_tokens_wins(assert_same_ids):
    text = "abcdefg abc cdefg"
    vocabulary = of_pairs(text, "gpt-2", ["abc", "cdefg"])
    types = [*vocabulary.types[:-2], TokenType.USER_DEFINED, TokenType.USER_DEFINED]
    assert_same_ids(replace(vocabulary, types=types).to_metadata(), text)


def test_a_model_named_phi3_loads_without_phi3s_tokens(assert_same_ids):
    assert_same_ids(of_pairs("a b", "gpt-2").to_metadata("phi3 14B"), "a b")


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "llama1", "llama2-linear", "llama3", "granite"])
def test_token_ids_match_llama_cpp(llama, gguf_of, tmp_path, name):
    path = tmp_path / "text"
    path.write_bytes("".join([" <|turn|> a<tool>b </s>c<s>", *HARD, "."]).encode())
    assert ggufsmith.tokenize_file(gguf_of(name), path) == llama.tokenize(gguf_of(name), path)
    plain = llama.tokenize(gguf_of(name), path, "--no-bos", "--no-parse-special")
    assert ggufsmith.tokenize_file(gguf_of(name), path, special=False) == plain
