"""Embedders as sentence-transformers saves them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.checkpoints import edit_json, edit_weights, load, random_model, settings_of
from support.models import MODELS
from support.sentence_files import as_embedder

import ggufsmith
from ggufsmith import OptionError, UnsupportedError, convert_model, embed_texts
from ggufsmith.evaluate.embedding import similarity

SENTENCE = "The first of many words that it reads, " * 4


def with_dense_modules(folder):
    """As EmbeddingGemma has them. Gives their product."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Dense": "Dense"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    up = torch.randn(512, 256, generator=torch.Generator().manual_seed(0)) / 16
    down = torch.randn(256, 512, generator=torch.Generator().manual_seed(1)) / 16
    linear = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    for path, weight in (("2_Dense", up), ("3_Dense", down)):
        (folder / path).mkdir()
        sizes = dict(zip(("out_features", "in_features"), weight.shape, strict=True))
        (folder / path / "config.json").write_text(json.dumps(linear | sizes))
        save_file({"linear.weight": weight}, folder / path / "model.safetensors")
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 256, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return down @ up


def ids_of(file, tmp_path):
    (tmp_path / "text").write_text(SENTENCE)
    return ggufsmith.tokenize_file(file, tmp_path / "text")


@pytest.mark.parametrize("runtime", ["ours", pytest.param("newest", marks=pytest.mark.full)])
def test_dense_modules_are_in_the_file(request, editable, tmp_path, out, runtime):
    mapping = with_dense_modules(folder := editable("gemma-embedding"))
    ids = ids_of(convert_model(folder, out).path, tmp_path)
    with torch.no_grad():
        expected = mapping @ load(folder)(torch.tensor([ids]))[0][0].mean(0)
    if runtime == "ours":
        found = embed_texts(out, SENTENCE, normalize=False).embeddings[0]
    else:
        found = request.getfixturevalue("newest").embedding(out, ids)
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_a_dense_module_with_an_activation_is_refused(editable, out):
    with_dense_modules(folder := editable("gemma-embedding"))
    edit_json(folder / "2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.Tanh"})
    with pytest.raises(UnsupportedError, match="does not run its Dense module"):
        convert_model(folder, out)


@pytest.mark.full
def test_measured_types_spare_the_dense_modules(editable, out):
    with_dense_modules(folder := editable("gemma-embedding"))
    preset = ggufsmith.quantize_model(folder, out, preset="Q4_K_M", chunks=4)
    measured = ggufsmith.quantize_model(folder, out, chunks=4, force=True)
    assert measured.similarity.mean > preset.similarity.mean
    assert 5 < measured.similarity.neighbours <= 10


def test_a_decoder_that_pools_needs_no_head(editable, tmp_path, out):
    folder = editable("qwen3")
    model = load(folder).model
    edit_weights(folder, lambda tensors: tensors.pop("lm_head.weight"))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    assert ggufsmith.quantize_model(folder, out, bpw=8.6, chunks=1).similarity.worst > 0.999
    convert_model(folder, out, force=True)
    with torch.no_grad():
        expected = model(torch.tensor([ids_of(out, tmp_path)]))[0][0, -1]
    np.testing.assert_allclose(embed_texts(out, SENTENCE, normalize=False).embeddings[0], expected, atol=0.01)


INSTRUCTION = "Represent the user's input."
CHAT_TEMPLATE = (
    "{% for m in messages %}<|vision_start|>{{ m.role }}\n{{ m.content[0].text }}<|vision_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|vision_start|>assistant\n{% endif %}"
)


def in_prompt(text, instruction=INSTRUCTION):
    turns = f"system\n{instruction}<|vision_end|>\n", f"user\n{text}<|vision_end|>\n", "assistant\n"
    return "".join(f"<|vision_start|>{turn}" for turn in turns)


@pytest.fixture(scope="module")
def vision_embedder(vision_model, tmp_path_factory):
    """As Qwen3-VL-Embedding: no head, and a tokenizer that closes each text. Gives its folder, its converted
    file, and a function from a prompt to its ids and transformers' embedding."""
    folder = shutil.copytree(vision_model("qwen3vl"), tmp_path_factory.mktemp("embedder") / "model")
    model = transformers.AutoModel.from_pretrained(folder)
    edit_weights(folder, lambda tensors: tensors.pop("lm_head.weight", None))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_eos_token=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    as_embedder(folder, "lasttoken", ("text", "image", "video", "message"), INSTRUCTION)

    @torch.no_grad()
    def theirs(prompt):
        ids = tokenizer.encode(prompt)
        assert ids[-1] == tokenizer.eos_token_id
        return ids, model(torch.tensor([ids]))[0][0, -1]

    return folder, convert_model(folder, folder.with_name("model.gguf")), theirs


def test_qwen3_vl_embeds_a_text_in_its_prompt(vision_embedder):
    _, file, theirs = vision_embedder
    own = in_prompt("a b", "Find a definition.")
    found = embed_texts(file.path, [SENTENCE, own], normalize=False)
    for embedding, prompt in zip(found.embeddings, (in_prompt(SENTENCE), own), strict=True):
        np.testing.assert_allclose(embedding, theirs(prompt)[1], atol=0.01)
    assert any(repr(in_prompt("{text}")) in text for text in file.differences)


def test_a_cut_keeps_the_end_of_the_prompt(vision_embedder):
    _, file, theirs = vision_embedder
    ids, expected = theirs(in_prompt("The first of"))
    found = embed_texts(file.path, SENTENCE, context=len(ids), normalize=False)
    np.testing.assert_allclose(found.embeddings[0], expected, atol=0.01)
    with pytest.raises(OptionError, match="leaves a text none"):
        embed_texts(file.path, SENTENCE, context=8)


@pytest.mark.full
def test_llama_cpp_embeds_with_qwen3_vl(llama, newest, vision_embedder, out):
    folder, file, theirs = vision_embedder
    ids, expected = theirs(in_prompt(SENTENCE))
    assert newest.tokenize(file.path, in_prompt(SENTENCE)) == ids
    np.testing.assert_allclose(newest.embedding(file.path, ids), expected, atol=5e-3)
    tokens, states = llama.states(file.path, SENTENCE)
    assert tokens[0].tolist() == theirs(SENTENCE)[0][:-1]  # llama-debug adds no EOS
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(folder)(torch.from_numpy(tokens))[0][0]
    np.testing.assert_allclose(states, expected, atol=5e-3)
    assert ggufsmith.quantize_model(folder, out, preset="Q8_0", chunks=1).similarity.worst > 0.999
    assert len([*out.parent.glob("mmproj-*.gguf")]) == 1


@pytest.mark.full
def test_a_chat_template_alone_closes_a_text_models_prompt(editable, out):
    folder = editable("qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_eos_token=True)
    tokenizer.chat_template = "Embed: {{ messages[-1].content }}."
    tokenizer.save_pretrained(folder)
    as_embedder(folder, "lasttoken", ("text", "message"))
    ids = tokenizer.apply_chat_template([{"role": "user", "content": SENTENCE}], return_dict=False)
    with torch.no_grad():
        expected = load(folder).model(torch.tensor([ids]))[0][0, -1]
    found = embed_texts(convert_model(folder, out).path, SENTENCE, normalize=False)
    np.testing.assert_allclose(found.embeddings[0], expected, atol=0.01)


@pytest.mark.full
def test_embedding_gemma2_as_it_is_published(newest, editable, tmp_path, out):
    folder = editable("gemma-embedding2")
    text = settings_of(MODELS["gemma-embedding2"][2]) | {"pad_token_id": 0}
    model = random_model(transformers.EmbeddingGemma2Config(text_config=text))
    model.save_pretrained(folder)
    as_embedder(folder, "mean")
    ids = ids_of(convert_model(folder, out).path, tmp_path)
    with torch.no_grad():
        expected = model(torch.tensor([ids]))[0][0].mean(0)
    np.testing.assert_allclose(embed_texts(out, SENTENCE, normalize=False).embeddings[0], expected, atol=5e-3)
    np.testing.assert_allclose(newest.embedding(out, ids), expected, atol=5e-3)
    assert ggufsmith.quantize_model(folder, out, chunks=2, force=True).similarity.mean > 0.99


def test_neighbours_are_counted():
    def on_a_circle(angles):
        return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)

    angles = np.concatenate([np.arange(11) / 100, 2 + np.arange(11) / 100])  # two clusters of eleven
    swapped = angles[[21, *range(1, 21), 0]]
    assert similarity(on_a_circle(angles), on_a_circle(angles), "", "").neighbours == 10
    assert similarity(on_a_circle(swapped), on_a_circle(angles), "", "").neighbours == pytest.approx(
        20 * 9 / 22
    )
    assert similarity(on_a_circle(angles[:11]), on_a_circle(angles[:11]), "", "").neighbours is None


@pytest.mark.full
def test_a_prompted_embedder_is_sentence_transformers(editable, tmp_path, out):
    library = pytest.importorskip("sentence_transformers", reason="needs the oracles extra")
    folder = editable("qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_eos_token=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\\n{% endfor %}"
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    model = library.SentenceTransformer(str(folder), prompts={"a": INSTRUCTION}, default_prompt_name="a")
    model.save_pretrained(str(saved := tmp_path / "saved"), create_model_card=False)
    found = embed_texts(convert_model(saved, out).path, SENTENCE, normalize=False).embeddings[0]
    np.testing.assert_allclose(found, library.SentenceTransformer(str(saved)).encode(SENTENCE), atol=0.01)
