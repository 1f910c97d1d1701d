"""llama.cpp rounds some matrices' inputs to half precision, which large activations overflow."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.checkpoints import edit_weights, their_logits
from support.multimodal import load_vision_model, their_embeddings

from ggufsmith import OptionError, convert_model, quantize_model
from ggufsmith.data.built_in.drawings import drawing
from ggufsmith.formats.gguf_reader import read_gguf


def in_bf16(path):
    return {name for name, tensor in read_gguf(path).tensors.items() if tensor.type.name == "BF16"}


def amplify(folder, names, factor):
    edit_weights(folder, lambda tensors: [tensors[name].mul_(factor) for name in names])


@pytest.fixture
def loud_tower(vision_model, tmp_path):
    """Its weights are in half precision's range, and the inputs of its last ffn_down are not."""
    folder = shutil.copytree(vision_model("idefics3"), tmp_path / "loud")
    amplify(folder, ["model.vision_model.encoder.layers.1.mlp.fc1.weight"], 5e4)
    return folder


@pytest.fixture
def loud_layer(editable):
    """Its weights are in half precision's range, and the inputs of its last ffn_down are far past it."""
    folder = editable()
    amplify(folder, [f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up")], 300)
    return folder


def test_only_the_matrix_with_large_inputs_is_bf16(loud_tower, out):
    projector = convert_model(loud_tower, out).projector
    assert in_bf16(projector.path) == {"v.blk.1.ffn_down.weight"}
    assert (projector.path.name, projector.size) == ("mmproj-loud-F16.gguf", projector.path.stat().st_size)
    written = projector.path.stat().st_mtime_ns
    convert_model(loud_tower, out.with_name("other.gguf"), name="Other")
    assert projector.path.stat().st_mtime_ns == written


@pytest.mark.full
@pytest.mark.parametrize(("type", "factor"), [("f16", 1), ("q8_0", 200)])
def test_llama_cpp_sees_through_such_a_tower(newest, loud_tower, out, type, factor):
    amplify(loud_tower, ["model.vision_model.encoder.layers.1.mlp.fc1.weight"], factor)
    image = drawing((64, 64), 5)
    file = convert_model(loud_tower, out, mmproj_type=type)
    assert file.projector.size == file.projector.path.stat().st_size
    found = newest.projected(*file.files, np.array(image))
    expected = their_embeddings("idefics3", load_vision_model(loud_tower), image)
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.full
def test_build_9222_answers_through_such_a_tower(llama, loud_tower, tmp_path):
    drawing((64, 64), 5).save(image := tmp_path / "image.png")

    def reply(type):
        file = convert_model(loud_tower, tmp_path / f"{type}.gguf", mmproj_type=type)
        files = "-m", file.path, "--mmproj", file.projector.path, "--image", image
        options = "-p", "What?", "-n", 3, "--temp", 0, "-t", 1, "--jinja"
        # On a busy machine, llama.cpp may exit before its logger has printed the whole reply.
        return max((llama.run("mtmd-cli", *files, *options).stdout for _ in range(4)), key=len)

    assert reply("f16") == reply("f32")


@pytest.mark.full
def test_an_audio_matrix_is_bf16_unless_its_clamp_bounds_it(vision_model, tmp_path, out):
    folder = shutil.copytree(vision_model("gemma4"), tmp_path / "model")
    clamp = "model.audio_tower.layers.1.feed_forward1.ffw_layer_2.input_max"
    amplify(folder, [clamp], np.inf)
    assert in_bf16(convert_model(folder, out).projector.path) == {"a.blk.1.ffn_down.weight"}


@pytest.mark.full
def test_torch_is_imported_only_to_run_a_tower(vision_model, out):
    def imports_torch(type):
        script = (
            "import sys, ggufsmith;"
            "ggufsmith.convert_model(*sys.argv[1:3], mmproj_type=sys.argv[3], force=True);"
            "print('torch' in sys.modules)"
        )
        return subprocess.check_output(
            [sys.executable, "-c", script, vision_model("idefics3"), out, type]
        ).strip()

    assert [*map(imports_torch, ("bf16", "f16", "f16"))] == [b"False", b"True", b"False"]


def test_measured_types_give_such_a_matrix_bf16(loud_layer, out):
    quantize_model(loud_layer, out, bpw=16.03, chunks=1, effort="fast", validate=False)
    assert in_bf16(out) == {"blk.1.ffn_down.weight"}
    with pytest.raises(OptionError, match=r"blk\.1\.ffn_down\.weight is to be F16"):
        quantize_model(loud_layer, out, bpw=12, chunks=1, tensor_types="ffn_down=F16", force=True)


@pytest.mark.full
def test_llama_cpp_runs_those_measured_types(llama, loud_layer, text, out):
    quantize_model(loud_layer, out, bpw=16.03, chunks=1, effort="fast", validate=False)
    tokens, found = llama.log_probs(out, text, flags=("-ub", 16))  # BLAS takes larger batches in float32
    expected = their_logits(loud_layer, tokens).log_softmax(-1)[:, -found.shape[1] - 1 : -1].numpy()
    assert (np.exp(expected) * (expected - found)).sum(-1).mean() < 1e-3


@pytest.mark.full
def test_validation_warns_of_a_presets_overflow(loud_layer, out, caplog):
    quantize_model(loud_layer, out, preset="F16", chunks=1)
    assert "the inputs of blk.1.ffn_down.weight reach" in caplog.text
    caplog.clear()
    quantize_model(
        loud_layer, out, preset="F16", tensor_types="blk.1.ffn_down.weight=BF16", chunks=1, force=True
    )
    assert "llama.cpp" not in caplog.text
