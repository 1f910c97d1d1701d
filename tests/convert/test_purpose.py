"""What a checkpoint is for follows from its files: its card, its templates and sentence-transformers'."""

import functools
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import add_token, edit_json, random_model
from support.sentence_files import PAIR_TEMPLATE, as_cross_encoder

from ggufsmith import InputError, UnsupportedError, convert_model, quantize_model, rerank_passages
from ggufsmith.arch.registry import is_reranker
from ggufsmith.formats.gguf_reader import read_gguf

QUERY = "what do names refer to"
PASSAGES = ["names refer to objects", "the value of the first object is returned", "a b"]
QWEN3_VL_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a search query, retrieve relevant candidates that answer the query."
    "<Query>:{}\n<Document>:{}<|im_end|>\n<|im_start|>assistant\n"
)


def state_task(folder, task, rest=""):
    (folder / "README.md").write_text(f"---\npipeline_tag: {task}\n---\n{rest}")


@pytest.fixture(scope="module")
def with_answers(checkpoint, vision_model, tmp_path_factory):
    """A language model that has tokens for yes and no."""

    @functools.cache
    def build(name):
        is_vision = name == "qwen3vl"
        folder = shutil.copytree(
            (vision_model if is_vision else checkpoint)(name), tmp_path_factory.mktemp(name) / "model"
        )
        config = transformers.AutoConfig.from_pretrained(folder)
        text = config.get_text_config()
        for word in sorted({"yes", "no"} - transformers.AutoTokenizer.from_pretrained(folder).vocab.keys()):
            add_token(folder, word, text.vocab_size)
            text.vocab_size += 1
        random_model(config, transformers.AutoModelForImageTextToText if is_vision else None).save_pretrained(
            folder
        )
        return folder

    return build


@pytest.fixture
def qwen3(with_answers, tmp_path):
    return shutil.copytree(with_answers("qwen3"), tmp_path / "model")


@torch.no_grad()
def last_logits(model, tokenizer, prompts):
    ids = (tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts)
    return torch.stack([model(torch.tensor([each])).logits[0, -1] for each in ids])


def our_scores(model):
    passages = rerank_passages(model, QUERY, PASSAGES).passages
    return [each.score for each in sorted(passages, key=lambda each: each.index)]


@pytest.fixture(scope="module")
def vision_reranker(with_answers, tmp_path_factory):
    """Its folder, its file, and transformers' scores."""
    folder = shutil.copytree(with_answers("qwen3vl"), tmp_path_factory.mktemp("vision") / "model")
    state_task(folder, "text-ranking")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    logits = last_logits(model, tokenizer, [QWEN3_VL_PROMPT.format(QUERY, each) for each in PASSAGES])
    expected = logits[:, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(1)[:, 0]
    return folder, convert_model(folder, folder.with_name("model.gguf")).path, expected


def test_qwen3_vl_is_a_reranker_by_its_cards_task(vision_reranker):
    _, file, expected = vision_reranker
    np.testing.assert_allclose(our_scores(file), expected, atol=3e-3)


@pytest.mark.full
def test_llama_cpp_scores_with_qwen3_vl(llama, newest, vision_reranker):
    _, file, expected = vision_reranker
    np.testing.assert_allclose(llama.rerank(file, QUERY, PASSAGES), expected, atol=3e-3)
    pairs = [newest.tokenize(file, QWEN3_VL_PROMPT.format(QUERY, each)) for each in PASSAGES]
    np.testing.assert_allclose([newest.score(file, ids) for ids in pairs], expected, atol=3e-3)


@pytest.mark.full
def test_qwen3_vl_is_validated_by_order(vision_reranker, out):
    assert quantize_model(vision_reranker[0], out, preset="Q8_0", chunks=1).ordering.same_order > 0.8


@pytest.mark.full
def test_qwen3_vl_may_have_a_template_for_messages_in_parts(with_answers, vision_reranker, tmp_path, out):
    folder = shutil.copytree(with_answers("qwen3vl"), tmp_path / "model")
    answers = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["yes", "no"])
    as_cross_encoder(folder, *answers)
    inputs = {
        "modality_config": {"text": {}, "image": {}, "message": {"format": "structured"}},
        "processing_kwargs": {"chat_template": {"chat_template": "reranker", "add_generation_prompt": True}},
    }
    edit_json(folder / "sentence_bert_config.json", inputs)
    edit_json(folder / "config_sentence_transformers.json", {"default_prompt_name": None})
    texts = (f"{{{{ messages[{index}].content[0].text }}}}" for index in (0, 1))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/reranker.jinja").write_text(QWEN3_VL_PROMPT.format(*texts) + "\n")
    np.testing.assert_allclose(our_scores(convert_model(folder, out).path), vision_reranker[2], atol=3e-3)


@pytest.mark.parametrize("false_id", [40, None])
def test_a_cross_encoder_has_its_own_prompt_and_answers(qwen3, out, false_id):
    as_cross_encoder(qwen3, 50, false_id)
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen3)
    prompts = [f"system: Find the definition\nquery: {QUERY}\ndocument: {x}\nRelevant?" for x in PASSAGES]
    logits = last_logits(transformers.AutoModelForCausalLM.from_pretrained(qwen3), tokenizer, prompts)
    expected = (logits[:, 50] - (0 if false_id is None else logits[:, false_id])).sigmoid()
    np.testing.assert_allclose(our_scores(convert_model(qwen3, out).path), expected, atol=3e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3", "xlm-roberta"])
def test_llama_cpp_scores_as_sentence_transformers(llama, checkpoint, qwen3, tmp_path, out, name):
    library = pytest.importorskip("sentence_transformers", reason="needs the oracles extra")
    if name == "qwen3":
        (qwen3 / "chat_template.jinja").write_text(PAIR_TEMPLATE)
        eos = transformers.AutoTokenizer.from_pretrained(qwen3).eos_token
        edit_json(qwen3 / "tokenizer_config.json", {"pad_token": eos})
        model = library.CrossEncoder(str(qwen3), prompts={"a": "Find it"}, default_prompt_name="a")
    else:
        model = library.CrossEncoder(str(checkpoint(name)), num_labels=1, activation_fn=torch.nn.Identity())
    model.save_pretrained(str(saved := tmp_path / "saved"))
    (saved / "README.md").unlink()
    expected = library.CrossEncoder(str(saved)).predict([(QUERY, each) for each in PASSAGES])
    found = llama.rerank(convert_model(saved, out).path, QUERY, PASSAGES)
    np.testing.assert_allclose(found, expected, atol=3e-3)


@pytest.mark.parametrize(
    ("file", "content", "ranks"),
    [
        ("README.md", "---\npipeline_tag: text-ranking\n---\n# Sorter\n", True),
        ("README.md", "# Acme-Reranker-4B\n", True),
        ("README.md", "---\npipeline_tag: text-generation\n---\n# Qwen3-Reranker-Chat\n", False),
        ("README.md", "# Chat\nIt goes well with a reranker.\n", False),
        ("chat_template.jinja", PAIR_TEMPLATE, True),
    ],
)
def test_any_of_its_files_may_tell(qwen3, out, file, content, ranks):
    (qwen3 / file).write_text(content)
    assert is_reranker(read_gguf(convert_model(qwen3, out).path)) == ranks


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [("llama", "text-ranking", "would give no scores"), ("qwen3", "sentence-similarity", "an embedder")],
)
def test_a_task_that_the_file_would_not_do_is_refused(editable, out, name, task, message):
    state_task(folder := editable(name), task)
    with pytest.raises(UnsupportedError, match=message):
        convert_model(folder, out)
    assert convert_model(folder, out, accept_differences=["pipeline_tag"]).written


def test_a_cross_encoder_that_cannot_be_converted_is_refused(qwen3, editable, out):
    as_cross_encoder(gemma := editable("gemma2"), 50, 40)
    with pytest.raises(UnsupportedError, match="Gemma2ForCausalLM and LogitScore, whose head is not"):
        convert_model(gemma, out)
    as_cross_encoder(qwen3, 50, 40)
    (qwen3 / "chat_template.jinja").write_text(PAIR_TEMPLATE.replace("m.content", "m.content | tojson"))
    with pytest.raises(UnsupportedError, match="changes the query or the passage"):
        convert_model(qwen3, out)
    (qwen3 / "chat_template.jinja").write_text("{{ messages[1].content }}")
    with pytest.raises(InputError, match="drops the query or the passage"):
        convert_model(qwen3, out)
    (qwen3 / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    edit_json(qwen3 / "1_LogitScore/config.json", {"true_token_id": 128_000})
    with pytest.raises(InputError, match="true_token_id = 128000"):
        convert_model(qwen3, out)
