"""Tiny drafters and MTP layers. Each config is a published one, with the sizes of its tiny target."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_weights, load, random_model
from support.tokenizers import VOCABULARY, save_tokenizer

# google/gemma-4-E2B-it-assistant
ASSISTANT = {
    "backbone_hidden_size": 256,
    "centroid_intermediate_top_k": 16,
    "num_centroids": 16,
    "tie_word_embeddings": True,
    "use_ordered_embeddings": True,
    "text_config": {
        "attention_bias": False,
        "attention_k_eq_v": False,
        "enable_moe_block": False,
        "final_logit_softcapping": None,
        "global_head_dim": 64,
        "head_dim": 32,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": 128,
        "hidden_size_per_layer_input": 0,
        "initializer_range": 0.06,
        "intermediate_size": 256,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "max_position_embeddings": 1024,
        "model_type": "gemma4_text",
        "num_attention_heads": 4,
        "num_hidden_layers": 4,
        "num_key_value_heads": 2,
        "num_kv_shared_layers": 4,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
            "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
        },
        "sliding_window": 32,
        "tie_word_embeddings": True,
        "use_double_wide_mlp": False,
        "vocab_size": VOCABULARY,
        "vocab_size_per_layer_input": 0,
    },
}
_SIZES = {
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 512,
    "max_position_embeddings": 1024,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
}
BLOCK = {"block_size": 4, "mask_token_id": 700}
# meta-models/Muse-Glimmer-30B-assistant, whose settings are transformers' defaults
GLIMMER = _SIZES | BLOCK | {"sliding_window": 32, "target_layer_ids": [0], "initializer_range": 0.06}
GLIMMER |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
# z-lab/Qwen3.5-4B-DFlash
DFLASH = _SIZES | {
    "architectures": ["DFlashDraftModel"],
    "attention_bias": False,
    "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
    "dflash_config": BLOCK | {"target_layer_ids": [0]},
    "hidden_act": "silu",
    "layer_types": ["sliding_attention", "full_attention"],
    "max_window_layers": 2,
    "model_type": "qwen3",
    "num_target_layers": 2,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 10000000, "rope_type": "default"},
    "sliding_window": 32,
    "tie_word_embeddings": True,
    "use_sliding_window": True,
    "vocab_size": VOCABULARY,
}
_Z_LAB_NAMES = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}


def with_mtp(folder, name):
    """Copies of the last layers, and the tensors that join them to the model."""
    copied = {".layers.1.": "model.layers.2."}
    outer = "model.layers.2."
    matrices = {"eh_proj": (256, 512)}
    norms = {"enorm": 256, "hnorm": 256}
    if "qwen" in name:
        copied = {".layers.1.": "mtp.layers.0."}
        outer = "mtp."
        matrices = {"fc": (256, 512)}
        norms = {"pre_fc_norm_embedding": 256, "pre_fc_norm_hidden": 256, "norm": 256}
    if name == "qwen4exp":
        copied |= {".hyper_connection_mixer.": "mtp.hyper_connection_mixer."}
        matrices = dict.fromkeys(("fc_embedding", "fc_hidden"), (256, 256))
        norms = {"pre_fc_norm_embedding": 256, "pre_fc_norm_hidden": 1024}
    elif name == "nemotron_h_moe":
        copied = {".layers.2.": "mtp.layers.0.", ".layers.3.": "mtp.layers.1."}
        outer = "mtp.layers."
        matrices = {"0.eh_proj": (256, 512)}
        norms = dict.fromkeys(("0.enorm", "0.hnorm", "1.final_layernorm"), 256)
    elif "qwen" not in name:
        norms |= {"final_layernorm" if name == "hy_v3" else "shared_head.norm": 256}
        matrices |= (
            dict.fromkeys(("embed_tokens", "shared_head.head"), (1024, 256)) if name == "deepseek3" else {}
        )
        copied |= {".layers.0.self_attn.indexer.": "model.layers.2.self_attn.indexer."}

    def change(tensors):
        torch.manual_seed(0)
        for old, new in copied.items():
            tensors |= {
                new + key.partition(old)[2]: x.clone()
                for key, x in tensors.items()
                if old in key and "mtp" not in key
            }
        tensors |= {f"{outer}{key}.weight": 0.06 * torch.randn(shape) for key, shape in matrices.items()}
        tensors |= {f"{outer}{key}.weight": 1 + 0.2 * torch.randn(size) for key, size in norms.items()}

    edit_weights(folder, change)
    return folder


def echoing(folder):
    """Makes Qwen's MTP layer read mostly the later token, as the model does, so that the two often agree."""

    def change(tensors):
        for name in tensors:
            if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
                tensors[name] *= 0.01
        tensors["mtp.fc.weight"] = torch.eye(256, 512) + 0.1 * tensors["mtp.fc.weight"]
        tensors["mtp.pre_fc_norm_embedding.weight"] *= 0

    edit_weights(with_mtp(folder, "qwen35moe"), change)
    return folder


def save_assistant(folder, kind="gemma4_assistant", **text):
    """Saves an assistant, and gives transformers' model. All of its clusters are scored."""
    folder.mkdir()
    save_tokenizer(folder, "gemma4")
    settings = ASSISTANT | {"text_config": ASSISTANT["text_config"] | text}
    model = random_model(transformers.AutoConfig.for_model(kind, **settings))
    model.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    model.save_pretrained(folder)
    return model.eval()


def save_glimmer(folder, **changes):
    config = transformers.AutoConfig.for_model("muse_glimmer_assistant", **(GLIMMER | changes))
    model = random_model(config, transformers.AutoModel)
    model.save_pretrained(folder)
    return model.eval()


def save_dflash(folder, layers=(0,), own=None, **changes):
    """Saves a drafter in z-lab's form, and gives transformers' Muse Glimmer assistant with the same weights.

    That class has the far end in its window, so its window is one less.
    """
    config = DFLASH | changes
    config["dflash_config"] = config["dflash_config"] | {"target_layer_ids": [*layers]} | (own or {})
    same = {key: config[key] for key in ("layer_types", "rms_norm_eps", "rope_parameters")}
    model = save_glimmer(folder, **same, target_layer_ids=[*layers], sliding_window=31)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    renamed = {_Z_LAB_NAMES.get(name, name): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return model


@torch.no_grad()
def their_assistant_logits(assistant, target_folder, tokens):
    """transformers' logits for the token after the last, with the keys that llama.cpp's window has."""
    target = load(target_folder)
    read = target(tokens[:, :-1], use_cache=False, output_hidden_states=True, return_shared_kv_states=True)
    shared = dict(read.shared_kv_states)
    window = assistant.config.text_config.sliding_window
    shared["sliding_attention"] = tuple(x[:, :, 1 - window :] for x in shared["sliding_attention"])
    joined = torch.cat([target.get_input_embeddings()(tokens[:, -1:]), read.hidden_states[-1][:, -1:]], -1)
    position = torch.tensor([[tokens.shape[1] - 1]])
    return (
        assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared).logits[0, 0].numpy()
    )


@torch.no_grad()
def their_block_logits(drafter, target_folder, tokens):
    """The logits for the token after the last, as transformers' own assisted generation drafts it."""
    target = load(target_folder)
    read = target.model(tokens[:, :-1], use_cache=False, output_hidden_states=True)
    generator = transformers.generation.candidate_generator.DFlashTokenCandidateGenerator(
        drafter,
        target.model.get_input_embeddings(),
        target.lm_head,
        transformers.GenerationConfig(max_length=1024),
    )
    given = {"position_ids": torch.arange(tokens.shape[1])[None], "attention_mask": torch.ones_like(tokens)}
    _, logits = generator.get_candidates(tokens, given, read, is_first_iteration=False, n_last_matches=0)
    return logits[0, 0].numpy()
