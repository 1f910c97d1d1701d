"""The text model within a multimodal checkpoint."""

from ggufsmith.arch.config import Config

# The text model's type where its own section names none. Any other is the whole's, with "_text".
_TEXT_TYPES = {
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "idefics3": "llama",
    "smolvlm": "llama",
    "kimi_k25": "deepseek_v3",
}
# These are published with the text model's keys at the top, and no text_config.
_FLAT_TYPES = "qwen2_vl", "qwen2_5_vl"


def text_config(config: Config) -> Config:
    """The config of a multimodal model's text model."""
    outer = config.values
    model_type = str(outer.get("model_type"))
    text_type = _TEXT_TYPES.get(model_type, f"{model_type}_text")
    text = config.section("text_config")
    may_be_flat = model_type in _FLAT_TYPES
    if may_be_flat:
        text = {**(text or outer), "model_type": text_type}
    if not text:
        return config
    branches = config.section("vision_config").get("deepstack_visual_indexes", [8, 16, 24])
    is_tied = text.get("tie_word_embeddings") or outer.get("tie_word_embeddings", not may_be_flat)
    return Config(
        config.label,
        {
            **{key: value for key, value in outer.items() if key.endswith("_token_id")},
            "model_type": text_type,
            **text,
            "deepstack_layers": len(branches) if isinstance(branches, list) else 0,
            "architectures": outer.get("architectures"),
            "tie_word_embeddings": is_tied,
        },
    )
