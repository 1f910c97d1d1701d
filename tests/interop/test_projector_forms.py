"""Towers as they are published, with their other settings, and with those that llama.cpp cannot follow."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.checkpoints import edit_json, edit_weights
from support.multimodal import (
    VISION_MODELS,
    build_vision_model,
    error,
    load_vision_model,
    our_embeddings,
    processor_of,
    their_embeddings,
)

import ggufsmith
from ggufsmith.arch.projectors.registry import vision_tower
from ggufsmith.data.built_in.drawings import drawing
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.pipeline.opening import open_model

full = pytest.mark.full


@pytest.fixture
def copy_of(vision_model, tmp_path):
    return lambda name: shutil.copytree(vision_model(name), tmp_path / name)


def assert_same_files(folder, other, tmp_path):
    """The two checkpoints give the same model and the same projector."""
    (tmp_path / "first").mkdir()
    (tmp_path / "second").mkdir()
    first = ggufsmith.convert_model(folder, tmp_path / "first").files
    second = ggufsmith.convert_model(other, tmp_path / "second").files
    assert len(first) == 2
    for one, two in zip(map(read_gguf, first), map(read_gguf, second), strict=True):
        assert one.metadata == two.metadata
        assert one.tensors.keys() == two.tensors.keys()
        assert all(
            np.array_equal(x.read_all(), two.tensors[name].read_all()) for name, x in one.tensors.items()
        )


@pytest.mark.parametrize("name", ["qwen2vl", pytest.param("qwen2.5vl", marks=full)])
def test_qwen2_vls_flat_config_gives_the_same_files(vision_model, copy_of, tmp_path, name):
    """The published vision_config of Qwen2-VL has no hidden_act, and the text model's must not stand in."""
    path = copy_of(name) / "config.json"
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    del text["layer_types"]
    text["rope_theta"] = rope["rope_theta"]
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    for key in ("hidden_act", "model_type", "rope_parameters", "in_channels"):
        del config["vision_config"][key]
    config["vision_config"] |= {"in_chans": 3, "spatial_patch_size": 14}
    path.write_text(json.dumps(text | config))
    assert_same_files(path.parent, vision_model(name), tmp_path)


@full
def test_kimis_published_form_gives_the_same_files(vision_model, copy_of, tmp_path):
    def rename(tensors):
        for name in [*tensors]:
            published = name.replace("model.blocks.", "model.layers.").replace(
                "encoder.patch_embed", "patch_embed"
            )
            tensors[published.removeprefix("model.")] = tensors.pop(name)

    folder = copy_of("kimi-k2.5")
    edit_weights(folder, rename)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["model_type"] = "kimi_k2"
    config["vision_config"] = {
        "vt_hidden_size": 96,
        "vt_intermediate_size": 160,
        "vt_num_hidden_layers": 2,
        "vt_num_attention_heads": 4,
        "init_pos_emb_height": 10,
        "init_pos_emb_width": 10,
        "init_pos_emb_time": 4,
        "patch_size": 4,
        "merge_kernel_size": [2, 2],
        "merge_type": "sd2_tpool",
        "pos_emb_type": "divided_fixed",
        "mm_hidden_size": 96,
        "mm_projector_type": "patchmerger",
        "projector_hidden_act": "gelu",
        "projector_ln_eps": 1e-5,
        "text_hidden_size": 256,
    }
    (folder / "config.json").write_text(json.dumps(config))
    normal = {key: VISION_MODELS["kimi-k2.5"].preparation[key] for key in ("image_mean", "image_std")}
    limits = {"in_patch_limit": 512, "patch_limit_on_one_side": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": normal | limits}))
    assert_same_files(folder, vision_model("kimi-k2.5"), tmp_path)


@full
@pytest.mark.parametrize(
    ("name", "changes", "size"),
    [
        ("lfm2", {"outer": {"projector_use_layernorm": False, "projector_bias": False}}, (64, 64)),
        ("lfm2", {"vision": {"vision_use_head": True}, "preparation": {"resample": 3}}, (300, 211)),
        ("lfm2", {"preparation": {"do_image_splitting": False}}, (300, 211)),
        ("lfm3", {"outer": {"projector_bias": False}, "preparation": {"resample": 2}}, (77, 30)),
        ("qwen2.5vl", {"vision": {"fullatt_block_indexes": [7], "hidden_act": "gelu"}}, (168, 140)),
    ],
)
def test_other_settings_are_followed(newest, tmp_path, out, name, changes, size):
    usual = VISION_MODELS[name]
    form = replace(usual, **{field: getattr(usual, field) | values for field, values in changes.items()})
    (folder := tmp_path / "model").mkdir()
    build_vision_model(name, folder, form)
    files = ggufsmith.convert_model(folder, out, mmproj_type="f32").files
    image = drawing(size, 0)
    expected = their_embeddings(name, load_vision_model(folder), image, form)
    assert error(our_embeddings(read_gguf(files[1]), image), expected) < 0.002
    assert error(newest.projected(*files, np.array(image)), expected) < 0.002


@full
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2.5vl", "window_size", 56),
        ("qwen2.5vl", "fullatt_block_indexes", [1, 2]),
        ("lfm3", "conv_kernel_size", 5),
        ("lfm3", "rope_parameters", {"rope_type": "axial", "rope_theta": 1e4}),
        ("muse-glimmer", "layer_types", ["full_attention"] * 6),
        ("muse-glimmer", "layer_norm_eps", 1e-3),
        ("kimi-k2.5", "merge_kernel_size", [1, 4]),
    ],
)
def test_a_setting_that_llama_cpp_lacks_leaves_the_projector_out(copy_of, caplog, name, key, value):
    path = copy_of(name) / "config.json"
    edit_json(path, {"vision_config": json.loads(path.read_text())["vision_config"] | {key: value}})
    assert not open_model(path.parent).projector
    assert "projector is left out" in caplog.text
    assert "which is not supported" in caplog.text


@full
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lfm2", {"max_tiles": 10}),
        ("lfm2", {"use_thumbnail": False}),
        ("muse-glimmer", {}),
        ("kimi-k2.5", {}),
    ],
)
def test_images_of_many_shapes_get_the_processors_sizes(copy_of, name, changes):
    folder = copy_of(name)
    edit_json(folder / "preprocessor_config.json", changes)
    form = replace(VISION_MODELS[name], preparation=VISION_MODELS[name].preparation | changes)
    processor = processor_of(name, form)
    projector = open_model(folder).projector()
    tower = vision_tower(projector)
    settings = tower.check(projector)
    sides = 3, 12, 20, 50, 77, 128, 190, 333, 600
    for size in [(width, height) for width in sides for height in sides]:
        inputs = processor(images=[Image.new("RGB", size)], return_tensors="pt")
        grids = inputs["spatial_shapes"] if name == "lfm2" else inputs["image_grid_thw"][:, 1:]
        expected = [(4 * columns, 4 * rows) for rows, columns in grids.tolist()]
        assert [view.size for view in tower.sizing.views(settings, size)] == expected, size


@full
def test_muse_glimmers_file_differs_only_past_its_position_table_and_says_so(newest, vision_model, out):
    model = load_vision_model(vision_model("muse-glimmer"))
    file = ggufsmith.convert_model(vision_model("muse-glimmer"), out, mmproj_type="f32")

    def error_at(size):
        image = drawing(size, 0)
        expected = their_embeddings("muse-glimmer", model, image)
        return error(newest.projected(*file.files, np.array(image)), expected)

    assert error_at((56, 32)) < 0.002 < error_at((80, 64)) < 0.02
    assert any("position table" in text for text in file.projector.differences)
