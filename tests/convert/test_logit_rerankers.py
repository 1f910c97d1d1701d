"""Language models that score by the logits of given tokens, in families that llama.cpp has no head for."""

import numpy as np
import pytest
import torch
import transformers
from support.adapters import train
from support.checkpoints import edit_json, edit_weights, load
from support.sentence_files import PAIR_TEMPLATE, as_cross_encoder

import ggufsmith
from ggufsmith import OptionError, UnsupportedError, convert_model, rerank_passages
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.pairs import encode_pair

QUERY = "what do names refer to"
PASSAGES = ["names refer to objects", "the value of the first object is returned", "a b"]
PROMPT = "query: {query}\ndocument: {document}\nRelevance:"
NAMED = {"answer_tokens": ["1", "0"], "rerank_prompt": PROMPT}


def pairs_of(folder, prompt=PROMPT):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = (prompt.format(query=QUERY, document=passage) for passage in PASSAGES)
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


@torch.no_grad()
def their_logits(folder, pairs, tokens):
    """The last token's, [tokens, pairs]."""
    model = load(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(tokens)
    return torch.stack([model(torch.tensor([pair])).logits[0, -1, ids] for pair in pairs]).T


def our_scores(model):
    passages = rerank_passages(model, QUERY, PASSAGES).passages
    return [each.score for each in sorted(passages, key=lambda each: each.index)]


@pytest.mark.parametrize("false_id", [40, None])
def test_qwen2_is_scored_as_its_logit_score_module_says(editable, out, false_id):
    as_cross_encoder(folder := editable("qwen2"), 50, false_id)
    pairs = pairs_of(folder, "system: Find the definition\nquery: {query}\ndocument: {document}\nRelevant?")
    tokens = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens([50, 40])
    true, false = their_logits(folder, pairs, tokens)
    file = convert_model(folder, out)
    np.testing.assert_allclose(our_scores(out), true - false if false_id else true, atol=3e-3)
    assert any("build 9222" in text for text in file.differences)
    assert ggufsmith.verify_model(out).ok


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen2", "llama", "llama2-linear", "mixtral", "qwen3moe", "gemma", "phi3"])
def test_llama_cpp_gives_the_difference_of_the_logits(newest, editable, out, name):
    folder = editable(name)
    if name == "phi3":  # llama.cpp picks LongRoPE's factors in another way than transformers
        edit_json(folder / "config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}})
    convert_model(folder, out, **NAMED)
    pairs = pairs_of(folder)
    true, false = their_logits(folder, pairs, ["1", "0"])
    np.testing.assert_allclose([newest.score(out, ids) for ids in pairs], true - false, atol=3e-3)
    np.testing.assert_allclose(newest.scores(out, pairs), true - false, atol=3e-3)


@pytest.mark.full
def test_llama_cpp_scores_with_qwen2_as_sentence_transformers(newest, editable, tmp_path, out):
    library = pytest.importorskip("sentence_transformers", reason="needs the oracles extra")
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := editable("qwen2"))
    tokenizer.chat_template = PAIR_TEMPLATE
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    answers = LogitScore(*tokenizer.convert_tokens_to_ids(["1", "0"]))
    modules = [Transformer(str(folder), transformer_task="text-generation"), answers]
    model = library.CrossEncoder(modules=modules, activation_fn=torch.nn.Identity())
    model.save_pretrained(str(saved := tmp_path / "saved"), create_model_card=False)
    expected = library.CrossEncoder(str(saved)).predict([(QUERY, each) for each in PASSAGES])
    convert_model(saved, out, pad_embeddings=True)  # for a token that transformers has added
    tokenizer = Tokenizer(read_gguf(out).metadata)
    pairs = [encode_pair(tokenizer, QUERY, each) for each in PASSAGES]
    np.testing.assert_allclose(newest.scores(out, pairs), expected, atol=3e-3)


@pytest.mark.full
def test_named_tokens_come_before_qwen3s_own(llama, checkpoint, out):
    folder = checkpoint("qwen3")
    convert_model(folder, out, **NAMED)
    true, false = their_logits(folder, pairs_of(folder), ["1", "0"])
    np.testing.assert_allclose(llama.rerank(out, QUERY, PASSAGES), (true - false).sigmoid(), atol=3e-3)


@pytest.mark.full
def test_it_is_quantized_and_validated_by_order(newest, checkpoint, out):
    folder = checkpoint("qwen2")
    file = ggufsmith.quantize_model(folder, out, bpw=8.6, chunks=1, **NAMED)
    assert file.ordering.same_order > 0.8
    true, false = their_logits(folder, pairs := pairs_of(folder), ["1", "0"])
    np.testing.assert_allclose(newest.scores(out, pairs), true - false, atol=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"answer_tokens": ["1", "0"]}, "states no prompt"),
        ({"rerank_prompt": PROMPT}, "does not say which tokens"),
        (NAMED | {"rerank_prompt": "{query}"}, "lacks {query} or {document}"),
        (NAMED | {"answer_tokens": ["1", "1"]}, "two different ones"),
        (NAMED | {"answer_tokens": ["1", "not at all"]}, r"'not at all' is \d+ tokens"),
    ],
)
def test_what_the_user_leaves_open_is_refused(checkpoint, out, options, message):
    with pytest.raises(OptionError, match=message):
        convert_model(checkpoint("qwen2"), out, **options)


def test_a_model_whose_score_cannot_be_moved_is_refused(checkpoint, editable, out):
    with pytest.raises(UnsupportedError, match="cannot score by the logits"):
        convert_model(checkpoint("gemma2"), out, **NAMED)
    edit_json((folder := editable("qwen2")) / "config.json", {"is_causal": False})
    with pytest.raises(UnsupportedError, match="cannot score by the logits"):
        convert_model(folder, out, **NAMED)


def test_answers_with_equal_rows_are_refused(editable, out):
    as_cross_encoder(folder := editable("qwen2"), 50, 40)
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"].fill_(1))
    with pytest.raises(ggufsmith.InputError, match="equal logits"):
        convert_model(folder, out)


@pytest.mark.full
def test_an_adapter_of_its_own_is_refused(editable, tmp_path, out):
    train(folder := editable("qwen2"), tmp_path / "adapter")
    as_cross_encoder(folder, 50, 40)
    with pytest.raises(UnsupportedError, match="transformed weights"):
        convert_model(tmp_path / "adapter", out, base=folder, adapter_only=True)
