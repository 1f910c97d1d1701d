"""Embedders as sentence-transformers saves them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import edit_json, edit_weights, load

import ggufsmith
from ggufsmith import UnsupportedError, convert_model, embed_texts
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
