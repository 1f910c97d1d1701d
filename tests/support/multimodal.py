"""Tiny random vision models, with their processors' settings, and what transformers makes of an image."""

import copy
import json
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers

from ggufsmith.arch.projectors.registry import vision_tower
from ggufsmith.data.images import pixels_of
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.runtime.layers.vision import VisionTower
from support.checkpoints import random_model, settings_of
from support.models import MODELS
from support.processors import torchvision_processor
from support.tokenizers import save_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
)


@dataclass(frozen=True)
class VisionModel:
    """The first of its `tokens` stands for an image's. `sizes` are of a square and an oblong image that
    llama.cpp scales as transformers does. `text` are changes to the model of that name."""

    model_type: str
    name: str
    vision: dict
    processor: str
    preparation: dict
    tokens: tuple
    placeholder: str
    sizes: tuple
    outer: dict = field(default_factory=dict)
    text: dict = field(default_factory=dict)


_TOWER = {"hidden_size": 96, "intermediate_size": 160, "patch_size": 4, "initializer_range": 0.1}
_LAYERS = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 4}
_NORMAL = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_ROWS = [f"<row_{y}_col_{x}>" for y in (1, 2) for x in (1, 2)]
_QWEN = _TOWER | {"depth": 2, "num_heads": 4, "num_position_embeddings": 36, "out_hidden_size": 256}
_QWENS = (
    "Qwen2VL",
    _NORMAL | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 16384}},
    ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "<|vision_start|><|image_pad|><|vision_end|>",
    ((48, 48), (80, 32)),
)
_GEMMAS = (
    ("<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>"),
    "<|image|>",
    ((192, 192), (240, 168)),
)
_GEMMA4 = _LAYERS | {"num_key_value_heads": 4, "head_dim": 24, "position_embedding_size": 100}
_WHOLE = {"use_bidirectional_attention": "vision"}
AUDIO = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96}
AUDIO |= {"subsampling_conv_channels": [128, 8], "initializer_range": 0.1}

_QWEN2 = {"depth": 3, "num_heads": 4, "patch_size": 14, "initializer_range": 0.1}
_QWEN2S = (
    "Qwen2VL",
    _NORMAL | {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056},
    *_QWENS[2:4],
    ((168, 168), (280, 140)),  # with whole and partial windows
)
_LFM2_TILES = [f"<|img_row_{y}_col_{x}|>" for y in range(1, 5) for x in range(1, 5)]

VISION_MODELS = {
    "idefics3": VisionModel(
        "idefics3",
        "llama",
        _LAYERS | {"image_size": 32},
        "Idefics3",
        _NORMAL | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ("<image>", "<fake_token_around_image>", "<global-img>", *_ROWS),
        "<image>",
        ((64, 64), (64, 32)),
    ),
    "qwen3vl": VisionModel(
        "qwen3_vl",
        "qwen3vl",
        _QWEN | {"deepstack_visual_indexes": [0, 1]},
        *_QWENS,
        text={"num_hidden_layers": 3},
    ),
    "qwen3vlmoe": VisionModel(
        "qwen3_vl_moe", "qwen3vlmoe", _QWEN | {"deepstack_visual_indexes": [1]}, *_QWENS
    ),
    "qwen35": VisionModel(
        "qwen3_5",
        "qwen35",
        _QWEN,
        *_QWENS,
        text={"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [3, 3, 2]}},
    ),
    "qwen4exp": VisionModel(
        "qwen4_exp",
        "qwen4exp",
        _QWEN,
        *_QWENS,
        text={
            "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [11, 11, 10]},
            "indexer_budget": 16,
        },
    ),
    "inkling2": VisionModel(
        "inkling2",
        "inkling2",
        _LAYERS | {"posemb_grid_size": 6, "projection_hidden_dim": 128, "text_hidden_size": 256},
        "Inkling2",
        _NORMAL | {"size": {"height": 8, "width": 8}},
        ("<|unused_200054|>", "<|content_image|>"),
        "<|content_image|><|unused_200054|>",
        ((48, 48), (77, 30)),
    ),
    "gemma3": VisionModel(
        "gemma3",
        "gemma3",
        _LAYERS | {"image_size": 32},
        "Gemma3",
        _NORMAL | {"size": {"height": 32, "width": 32}},
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        "<start_of_image>",
        ((32, 32), (32, 16)),
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": VisionModel(
        "gemma4",
        "gemma4",
        _GEMMA4 | {"use_clipped_linears": True, "standardize": True},
        "Gemma4",
        {"patch_size": 4},
        *_GEMMAS,
        {"audio_config": AUDIO},
        _WHOLE,
    ),
    "gemma4-unified": VisionModel(
        "gemma4_unified",
        "gemma4-unified",
        {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 40},
        "Gemma4",  # with patches as large as a token's, since its own processor needs torchvision
        {"patch_size": 12, "pooling_kernel_size": 1},
        *_GEMMAS,
        {"audio_config": {}},
        _WHOLE | {"sliding_window": 512},
    ),
    "pixtral": VisionModel(
        "mistral3",
        "mistral",
        _LAYERS | {"image_size": 96, "hidden_act": "silu"},
        "Pixtral",
        _NORMAL | {"patch_size": 8, "size": {"longest_edge": 96}},
        ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        "[IMG]",
        ((48, 48), (80, 32)),
        {"multimodal_projector_bias": True},
        {"rms_norm_eps": 1e-5},
    ),
    "qwen2vl": VisionModel("qwen2_vl", "qwen2vl", _QWEN2 | {"embed_dim": 96, "hidden_size": 256}, *_QWEN2S),
    "qwen2.5vl": VisionModel(
        "qwen2_5_vl",
        "qwen2.5vl",
        _TOWER | _QWEN2 | {"out_hidden_size": 256, "fullatt_block_indexes": [1]},
        *_QWEN2S,
    ),
    "lfm2": VisionModel(
        "lfm2_vl",
        "lfm2",
        _LAYERS | {"num_patches": 256, "vision_use_head": False},
        "Lfm2Vl",
        _NORMAL | {"encoder_patch_size": 4, "tile_size": 64, "max_tiles": 4},
        ("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *_LFM2_TILES),
        "<image>",
        ((64, 64), (160, 40)),
        {"projector_hidden_size": 128},
    ),
    "lfm3": VisionModel(
        "lfm3_vl",
        "lfm3",
        _LAYERS | {"num_hidden_layers": 4, "num_key_value_heads": 2},
        *_QWENS,
        {"projector_hidden_size": 128},
    ),
    "muse-glimmer": VisionModel(
        "muse_glimmer",
        "muse-glimmer",
        _LAYERS | {"num_hidden_layers": 6, "pos_emb_height": 14, "pos_emb_width": 14},
        "MuseGlimmer",
        _NORMAL | {"patch_size": 4, "max_image_tokens": 128},
        ("<|patch|>", "<|image_start|>", "<|image_end|>"),
        "<|patch|>",
        ((48, 48), (80, 64)),
        {"out_hidden_size": 384, "projector_hidden_size": 128},
    ),
    "kimi-k2.5": VisionModel(
        "kimi_k25",
        "deepseek3",
        _LAYERS | {"pos_emb_height": 10, "pos_emb_width": 10},
        "Kimi_K25",
        _NORMAL | {"patch_size": 4, "max_patches": 512, "size": {"max_height": 32, "max_width": 32}},
        ("<|media_pad|>", "<|media_begin|>", "<|media_end|>"),
        "<|media_begin|><|media_pad|><|media_end|>",
        ((48, 48), (77, 30)),
        {"projection_hidden_size": 96, "tie_word_embeddings": False},
    ),
}


def processor_of(name, form=None):
    form = form or VISION_MODELS[name]
    if form.processor in ("Lfm2Vl", "MuseGlimmer", "Kimi_K25"):  # which have no form for Pillow
        kind = torchvision_processor(form.model_type, f"{form.processor}ImageProcessor")
    else:
        kind = getattr(transformers, f"{form.processor}ImageProcessorPil")
    return kind(**copy.deepcopy(form.preparation))


def _make_telling(model):
    """Bounds that clamp, and tables that differ by position."""
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):
            tensor.fill_(-2.5 if key.endswith("_min") else 2)
        elif key.endswith(
            ("position_embedding_table", "pos_embedding", "table.weight", "pos_emb.position_embeddings")
        ):
            tensor.normal_(0, 0.5)
        elif key.endswith(("std_bias", "std_scale")):
            tensor.normal_(1, 0.2)


def build_vision_model(name, folder, form=None):
    """A `form` replaces the usual one of that name."""
    form = form or VISION_MODELS[name]
    model_type, kind, changes = MODELS[form.name]
    save_tokenizer(folder, kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*form.tokens], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", form.placeholder)
    tokenizer.save_pretrained(folder)
    text = {"model_type": model_type, **settings_of(changes), "pad_token_id": 0, "vocab_size": len(tokenizer)}
    text |= {"vocab_size_per_layer_input": len(tokenizer)} if name == "gemma4" else {}
    text |= {"unpadded_vocab_size": len(tokenizer)} if name == "inkling2" else {}
    parts = {"text_config": text | form.text, "vision_config": form.vision, **form.outer}
    config = transformers.AutoConfig.for_model(form.model_type, **copy.deepcopy(parts))
    config.image_token_id = tokenizer.convert_tokens_to_ids(form.tokens[0])
    model = random_model(config, transformers.AutoModelForImageTextToText)
    _make_telling(model)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(form.preparation))
    return folder


def load_vision_model(folder):
    kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def load_as_stated(folder):
    """The model, with the difference that muse-glimmer's file states: its position table's edges repeat."""
    model = load_vision_model(folder)
    if model.config.model_type == "muse_glimmer":
        model.model.vision_tower.patch_embedder.interpolation_padding = "border"
    return model


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def our_embeddings(projector, image):
    tower = vision_tower(projector)
    run = VisionTower(projector, CpuOps(1, False))
    views = tower.sizing.views(tower.check(projector), image.size)
    return torch.cat([run(pixels_of(image, view, tower)) for view in views]).numpy()


def _padded_squares(image):
    """An image's squares as Inkling's processor gives them. That processor needs torchvision."""
    pixels = np.pad(
        np.array(image, "f4"),
        [(0, -image.height % 8), (0, -image.width % 8), (0, 0)],
        constant_values=-1,
    )
    pixels = torch.from_numpy((pixels / 255 - _NORMAL["image_mean"]) / _NORMAL["image_std"]).float()
    squares = pixels.view(len(pixels) // 8, 8, -1, 8, 3).transpose(1, 2)
    return {"pixel_values": squares.flatten(0, 1), "image_grid_thw": torch.tensor([[1, *squares.shape[:2]]])}


def _inputs(name, image, form=None):
    if name == "inkling2":
        return _padded_squares(image)
    inputs = dict(processor_of(name, form)(images=[image], return_tensors="pt"))
    return {key: value for key, value in inputs.items() if key.startswith(("pixel", "image", "spatial"))}


@torch.no_grad()
def their_embeddings(name, model, image, form=None):
    """[tokens, width], as llama.cpp gives them: with deepstack's features, and Pixtral's breaks."""
    found = model.model.get_image_features(**_inputs(name, image, form), return_dict=True)
    rows = torch.cat([x.reshape(-1, 256) for x in found.pooler_output])
    if name == "muse-glimmer":  # without the norm, which llama.cpp leaves to the text model
        rows = model.model.vision_projection(model.model.vision_adapter(found.last_hidden_state))
    branches = getattr(found, "deepstack_features", None) or []
    if name == "pixtral":
        grid = rows.view(image.height // 8, -1, 256)
        ending = model.config.image_token_id + 1
        breaks = model.get_input_embeddings().weight[ending].expand(len(grid), 1, -1)
        rows = torch.cat([grid, breaks], 1).flatten(0, 1)[:-1]
    return torch.cat([rows, *(torch.cat([*x]).view(len(rows), -1) for x in branches)], 1).numpy()


@torch.no_grad()
def their_logits_with(name, model, ids, image):
    """transformers' logits for our ids, among which the image's are negative."""
    tokens = torch.tensor([ids])
    inputs = _inputs(name, image)
    image_token = model.config.image_token_id
    positions = (tokens < 0).nonzero()[:, 1]
    tokens[0, positions] = image_token
    if name == "pixtral":
        tokens[0, positions[image.width // 8 :: image.width // 8 + 1]] = image_token + 1
    if "gemma" in name or "qwen" in name:
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (tokens == image_token).long()
    return model(input_ids=tokens, use_cache=False, **inputs).logits[0]
