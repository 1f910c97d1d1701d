"""Checkpoints as trainers leave them: with odd prefixes, without optional parts, and in many shards."""

import json
import resource
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file, save_file
from support.adapters import train
from support.checkpoints import edit_weights
from support.running import run

from ggufsmith import InputError, OptionError, UnsupportedError, convert_model, tokenize_file
from ggufsmith.base.inputs import InputFile
from ggufsmith.formats.gguf_reader import read_gguf


def rename(folder, new_name, file="model.safetensors"):
    tensors = {new_name(name): tensor.clone() for name, tensor in load_file(folder / file).items()}
    save_file(tensors, folder / file, {"format": "pt"})


def remove(folder, part):
    edit_weights(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name])


def converted(folder, into, **options):
    into.mkdir()
    return [path.read_bytes() for path in convert_model(folder, into, **options).files]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("qwen35", "model.visual.", "model.language_model.visual."),
        ("qwen35", "model.language_model.", "model.language_model.language_model.language_model."),
        ("qwen35", "model.", "model.model."),
        pytest.param("idefics3", "model.connector.", "model.text_model.connector.", marks=pytest.mark.full),
    ],
)
def test_a_tower_is_found_under_any_prefix(vision_model, tmp_path, name, old, new):
    folder = shutil.copytree(vision_model(name), tmp_path / name)
    rename(folder, lambda tensor: new + tensor.removeprefix(old) if tensor.startswith(old) else tensor)
    assert (
        load_file(folder / "model.safetensors").keys()
        != load_file(vision_model(name) / "model.safetensors").keys()
    )
    files = converted(folder, tmp_path / "found")
    assert len(files) == 2
    assert files == converted(vision_model(name), tmp_path / "expected")
    assert len(converted(folder, tmp_path / "alone", mmproj=False)) == 1


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
    ],
)
def test_a_trainers_wrappers_change_nothing(editable, gguf_of, out, wrapped):
    rename(folder := editable(), wrapped)
    assert convert_model(folder, out).path.read_bytes() == gguf_of("llama").read_bytes()


def test_two_tensors_of_one_name_are_refused(editable, out):
    folder = editable()
    edit_weights(folder, lambda x: x.update({"_orig_mod.model.norm.weight": 2 * x["model.norm.weight"]}))
    with pytest.raises(InputError, match=r"does not use: _orig_mod\.model\.norm"):
        convert_model(folder, out)


def test_a_tower_without_weights_is_not_there(vision_model, tmp_path, out):
    remove(folder := shutil.copytree(vision_model("qwen35"), tmp_path / "text"), ".visual.")
    (folder / "preprocessor_config.json").unlink()
    file = convert_model(folder, out)
    assert file.files == (out,)
    assert any("vision projector has no weights" in text for text in file.differences)


@pytest.mark.full
def test_one_tower_is_kept_without_the_other(vision_model, tmp_path, out):
    remove(folder := shutil.copytree(vision_model("gemma4"), tmp_path / "deaf"), ".audio_tower.")
    file = convert_model(folder, out)
    assert file.projector.kinds == ("gemma4v",)
    assert any("takes no audio" in text for text in file.differences)


@pytest.mark.parametrize(
    ("name", "tensor"), [("qwen35", "mtp.norm.weight"), ("deepseek3", "model.layers.{}.enorm.weight")]
)
def test_incomplete_mtp_layers_are_left_out(editable, gguf_of, out, caplog, name, tensor):
    folder = editable(name)
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]

    def add_a_part(tensors):
        norm = next(x for name, x in tensors.items() if name.endswith("layers.0.input_layernorm.weight"))
        tensors[tensor.format(layers)] = norm.clone()
        if name == "qwen35":
            tensors["mtp.layers.0.input_layernorm.weight"] = norm.clone()

    edit_weights(folder, add_a_part)
    assert convert_model(folder, out).path.read_bytes() == gguf_of(name).read_bytes()
    assert "MTP layers are left out" in caplog.text


@pytest.mark.parametrize("as_base", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_rotated_checkpoint_is_refused(editable, tmp_path, out, as_base):
    model = editable()
    (model / "hadamard_packing.json").write_text('{"schema_version": 1, "kind": "hadamard-weight-fold"}')
    if as_base:
        train(model, model := tmp_path / "adapter")
    with pytest.raises(UnsupportedError, match="Hadamard rotation"):
        convert_model(model, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("place", "name"),
    [("out/checkpoint-26", "llama-finetune"), ("outputs", "llama-finetune"), ("sorter/final", "sorter")],
)
def test_a_model_is_not_named_for_a_trainers_folder(checkpoint, tmp_path, out, place, name):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / place)
    assert read_gguf(convert_model(folder, out).path).metadata["general.name"].data == name


@pytest.mark.full
def test_an_adapter_is_named_for_neither_its_folder_nor_a_local_base(checkpoint, tmp_path, out):
    base = shutil.copytree(checkpoint("llama"), tmp_path / "acme")
    train(base, adapter := tmp_path / "run/out/checkpoint-26")
    rename(adapter, lambda name: f"_orig_mod.{name}", "adapter_model.safetensors")
    assert read_gguf(convert_model(adapter, out).path).metadata["general.name"].data == "llama-finetune"


def test_more_shards_than_open_files(editable, gguf_of, tmp_path, out):
    folder = editable()
    tensors = load_file(folder / "model.safetensors")
    buffers = (f"model.layers.{index}.rotary_emb.inv_freq" for index in range(281 - len(tensors)))
    tensors |= dict.fromkeys(buffers, tensors["model.norm.weight"])
    shards = {name: f"model-{index:05}.safetensors" for index, name in enumerate(tensors)}
    for name, shard in shards.items():
        save_file({name: tensors[name].clone()}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "model.safetensors").unlink()
    limited = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))
    done = run("convert", folder, "-o", out, preexec_fn=limited)
    assert done.returncode == 0, done.stderr
    assert out.read_bytes() == gguf_of("llama").read_bytes()


@pytest.mark.full
def test_more_gguf_shards_than_open_files(gguf_of, tmp_path, out):
    source = gguf_of("gemma4")
    limited = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (24, 24))
    done = run("split", source, "-o", tmp_path / "part.gguf", "--split-max-tensors", 1, preexec_fn=limited)
    assert done.returncode == 0, done.stderr
    shards = sorted(tmp_path.glob("part-*.gguf"))
    assert len(shards) > 24
    done = run("merge", shards[0], "-o", out, preexec_fn=limited)
    assert done.returncode == 0, done.stderr
    assert out.read_bytes() == source.read_bytes()


def test_a_file_that_was_replaced_while_closed_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (4, 4))
    paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text(path.name)
    files = [InputFile(path) for path in paths]
    assert [file.read(0, 1).tobytes() for file in files] == [b"a", b"b", b"c"]
    shutil.copy2(paths[0], tmp_path / "copy")
    (tmp_path / "copy").replace(paths[0])
    with pytest.raises(InputError, match="changed while it was being read"):
        files[0].read(0, 1)


@pytest.mark.parametrize(
    ("model", "option", "flag"),
    [
        ("folder", {"revision": "main"}, "--revision"),
        ("folder", {"mmproj_type": "f16"}, "--mmproj-type"),
        ("folder", {"split_rule": "qwen2"}, "--split-rule"),
        ("folder", {"mmproj_type": "f32", "mmproj": False}, "--mmproj-type"),
        ("folder", {"adapter_only": True, "pad_embeddings": True}, "--pad-embeddings"),
        ("folder", {"adapter_only": True, "mtp": False}, "--no-mtp"),
        ("gguf", {"revision": "main"}, "--revision"),
        ("gguf", {"split_rule": "qwen2"}, "--split-rule"),
        ("gguf", {"pad_embeddings": True}, "--pad-embeddings"),
        ("gguf", {"accept_differences": ["rope"]}, "--accept-difference"),
        ("gguf", {"mmproj": False}, "--no-mmproj"),
    ],
)
def test_an_option_without_effect_is_refused(checkpoint, gguf_of, out, model, option, flag):
    source = (checkpoint if model == "folder" else gguf_of)("phi3")
    with pytest.raises(OptionError, match=f"{flag} would have no effect"):
        convert_model(source, out, **option)


def test_a_local_tokenizer_has_no_revision(checkpoint, text):
    with pytest.raises(OptionError, match="--revision would have no effect"):
        tokenize_file(checkpoint("llama"), text, revision="main")
