"""Rerankers: their files in llama.cpp, the `rerank` command, and their validation."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from support.checkpoints import add_token, edit_json, random_model
from support.texts import PROSE

import ggufsmith
from ggufsmith import InputError, OptionError, UnsupportedError, convert_model, rerank_passages
from ggufsmith.cli.commands import commands
from ggufsmith.evaluate.ranking import ordering
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.pairs import encode_pair

QUERY = "what do names refer to"
PASSAGES = ["names refer to objects", "the value of the first object is returned", "a b"]
TYPES = ["type_vocab_size"]
Classifier = transformers.AutoModelForSequenceClassification
# name: the tiny model, and its settings as a reranker.
FORMS = {
    "bert": ("bert", {}),
    "xlm-roberta": ("xlm-roberta", {}),
    "modern-bert": ("modern-bert", {"classifier_pooling": "mean"}),
    "modern-bert-cls": ("modern-bert", {"classifier_pooling": "cls"}),
    "qwen3": ("qwen3", None),
    "qwen3-classifier": ("qwen3", {"pad_token_id": 1}),
}


@pytest.fixture(scope="module")
def reranker(checkpoint, tmp_path_factory):
    @functools.cache
    def build(form):
        name, settings = FORMS[form]
        folder = shutil.copytree(checkpoint(name), tmp_path_factory.mktemp(form) / form)
        config = transformers.AutoConfig.from_pretrained(folder, num_labels=1, **settings or {})
        if name == "qwen3":
            (folder / "README.md").write_text("# Qwen3-Reranker-0.6B\n")
            known = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
            for word in {"yes", "no"} - known.keys():
                add_token(folder, word, config.vocab_size)
                config.vocab_size += 1
        random_model(config, None if settings is None else Classifier).save_pretrained(folder)
        return folder

    return build


def pairs_of(file):
    tokenizer = Tokenizer(read_gguf(file).metadata)
    return [encode_pair(tokenizer, QUERY, passage) for passage in PASSAGES]


@torch.no_grad()
def their_scores(folder, pairs):
    """With the first token type throughout."""
    if not json.loads((folder / "config.json").read_text())["architectures"][0].endswith("LM"):
        model = Classifier.from_pretrained(folder)
        scores = torch.cat([model(torch.tensor([ids])).logits[0] for ids in pairs])
        return scores.sigmoid() if model.config.model_type == "qwen3" else scores
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    answers = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["yes", "no"])
    return torch.stack([model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[0] for ids in pairs])


def our_scores(model, **options):
    passages = rerank_passages(model, QUERY, PASSAGES, **options).passages
    assert [each.score for each in passages] == sorted((each.score for each in passages), reverse=True)
    return [each.score for each in sorted(passages, key=lambda each: each.index)]


@pytest.mark.parametrize("form", FORMS)
def test_scores_are_transformers(reranker, out, form):
    convert_model(reranker(form), out, accept_differences=TYPES)
    np.testing.assert_allclose(our_scores(out), their_scores(reranker(form), pairs_of(out)), atol=3e-3)


@pytest.mark.full
@pytest.mark.parametrize("form", FORMS)
def test_llama_cpps_scores_are_transformers(newest, llama, reranker, out, form):
    pairs = pairs_of(convert_model(reranker(form), out, accept_differences=TYPES).path)
    expected = their_scores(reranker(form), pairs)
    np.testing.assert_allclose([newest.score(out, ids) for ids in pairs], expected, atol=3e-3)
    if form != "modern-bert-cls":  # build 9222 always takes the mean
        np.testing.assert_allclose(llama.rerank(out, QUERY, PASSAGES), expected, atol=3e-3)


@pytest.mark.parametrize("form", ["bert", "xlm-roberta"])
def test_a_checkpoint_reads_a_pair_as_its_tokenizer_gives_it(reranker, out, form):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := reranker(form))
    given = [tokenizer(QUERY, passage, return_tensors="pt") for passage in PASSAGES]
    file = convert_model(folder, out, accept_differences=TYPES)
    assert pairs_of(out) == [each["input_ids"][0].tolist() for each in given]
    with torch.no_grad():
        expected = [Classifier.from_pretrained(folder)(**each).logits.item() for each in given]
    np.testing.assert_allclose(our_scores(folder), expected, atol=1e-3)
    loses_types = any("token type" in text for text in file.differences)
    assert loses_types == (form == "bert") == (not np.allclose(our_scores(out), expected, atol=3e-3))


def test_the_order_that_is_kept():
    found, exact = np.array([[1.0, 2, 3], [3, 2, 1]]), np.array([[1.0, 2, 3], [2, 3, 1]])
    kept = ordering(found, exact, "int8", "cpu")
    assert (kept.same_order, kept.same_top, kept.score_error) == pytest.approx((5 / 6, 0.5, 3**-0.5))


@pytest.mark.parametrize("form", ["xlm-roberta", pytest.param("qwen3", marks=pytest.mark.full)])
def test_a_budget_is_validated_by_order(reranker, out, form):
    small, large = (
        ggufsmith.quantize_model(reranker(form), out, bpw=bits, chunks=1, force=True) for bits in (9, 13)
    )
    assert small.types == "measured"
    assert small.validation is small.similarity is None
    assert large.ordering.score_error < small.ordering.score_error
    assert large.ordering.same_order > 0.8


def test_the_command(reranker, out, tmp_path):
    (path := tmp_path / "t.txt").write_text("\r\n\r\n".join(PASSAGES[1:]), "utf-8-sig")
    convert_model(reranker("xlm-roberta"), out, type="q8_0")
    arguments = [
        "rerank",
        out,
        "-q",
        QUERY,
        "-p",
        PASSAGES[0],
        "-f",
        path,
        "--reference",
        reranker("xlm-roberta"),
    ]
    lines = CliRunner().invoke(commands, [*map(str, arguments)]).stdout.splitlines()
    scores = our_scores(out)
    assert lines[1].split(None, 2) == [
        f"{max(scores):.6f}",
        str(1 + (best := np.argmax(scores))),
        PASSAGES[best],
    ]
    assert lines[5].startswith("same order")


@pytest.mark.parametrize("form", ["bert", "qwen3"])
def test_a_long_pair_is_refused_or_cut(reranker, form):
    with pytest.raises(InputError, match=r"text 1 has \d+ tokens"):
        rerank_passages(reranker(form), QUERY, PROSE[:20_000])
    assert rerank_passages(reranker(form), QUERY, PROSE[:20_000], context=400).passages[0].tokens == 400
    with pytest.raises(OptionError, match="leaves a passage none"):
        rerank_passages(reranker(form), PROSE[:20_000], "a", context=400)


def test_refusals(reranker, gguf_of, tmp_path, out):
    with pytest.raises(UnsupportedError, match="token type of its query"):
        convert_model(reranker("bert"), out)
    with pytest.raises(OptionError, match="not a reranker"):
        rerank_passages(gguf_of("bert"), QUERY, PASSAGES)
    with pytest.raises(OptionError, match="no passage"):
        rerank_passages(reranker("bert"), QUERY)
    with pytest.raises(OptionError, match="query is empty"):
        rerank_passages(reranker("bert"), " ", PASSAGES)
    with pytest.raises(UnsupportedError, match="is a reranker"):
        ggufsmith.embed_texts(reranker("bert"), "a")
    classifier = shutil.copytree(reranker("bert"), tmp_path / "classifier")
    edit_json(classifier / "config.json", {"id2label": {"0": "bad", "1": "good"}})
    reward = shutil.copytree(reranker("qwen3-classifier"), tmp_path / "reward")
    (reward / "README.md").write_text("# A reward model, and no Qwen3-Reranker\n")
    for folder in (classifier, reward):
        with pytest.raises(UnsupportedError, match="whose head is not converted"):
            convert_model(folder, out)
