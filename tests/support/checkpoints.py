"""Tiny random models, saved by transformers, and ways to damage them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.tokenizers import VOCABULARY, save_tokenizer

BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.06,
    "max_position_embeddings": 1024,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.09,
    "logits_scaling": 1.5,
}

# name: model_type, tokenizer, settings
MODELS = {
    "llama": ("llama", "smollm", {}),
    "llama1": ("llama", "tokenizer.model", {"num_key_value_heads": 4}),
    "llama2-linear": (
        "llama",
        "tokenizer.json",
        {
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 20000.0},
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "llama3": ("llama", "llama-bpe", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", "tekken", {"head_dim": 96, "sliding_window": None}),
    "mixtral": ("mixtral", "tokenizer.json", {"num_local_experts": 8, "intermediate_size": 256}),
    "granite": ("granite", "gpt-2", {**MULTIPLIERS, "attention_bias": True, "tie_word_embeddings": True}),
    "granitemoe": (
        "granitemoe",
        "gpt-2",
        {**MULTIPLIERS, "num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 256},
    ),
    "odd": ("llama", "smollm", {"hidden_size": 96, "intermediate_size": 200, "vocab_size": VOCABULARY + 7}),
}


def build(name, folder):
    model_type, tokenizer, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **BASE | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    save_tokenizer(folder, tokenizer)
    model.save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def their_logits(folder, tokens):
    with torch.no_grad():
        return load(folder)(torch.as_tensor(tokens)).logits


def edit_json(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    content.update(change) if isinstance(change, dict) else change(content)
    path.write_text(json.dumps(content), encoding="utf-8")


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
