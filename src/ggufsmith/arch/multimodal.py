"""The text model within a multimodal checkpoint."""

from ggufsmith.arch.config import Config


def text_config(config: Config) -> Config:
    """The config of a multimodal model's text model."""
    text = config.section("text_config")
    if not text:
        return config
    outer = config.values
    branches = config.section("vision_config").get("deepstack_visual_indexes", [8, 16, 24])
    return Config(
        config.label,
        {
            **{key: value for key, value in outer.items() if key.endswith("_token_id")},
            "model_type": {
                "mistral3": "mistral",
                "lfm2_vl": "lfm2",
                "idefics3": "llama",
                "smolvlm": "llama",
            }.get(str(outer.get("model_type")), f"{outer.get('model_type')}_text"),
            **text,
            "deepstack_layers": len(branches) if isinstance(branches, list) else 0,
            "architectures": outer.get("architectures"),
            "tie_word_embeddings": text.get("tie_word_embeddings") or outer.get("tie_word_embeddings", True),
        },
    )
