"""The files that sentence-transformers saves beside a model."""

import json

PAIR_TEMPLATE = (
    "{% for role in ['system', 'query', 'document'] %}{% for m in messages if m.role == role %}"
    "{{ role }}: {{ m.content }}\n{% endfor %}{% endfor %}{% if add_generation_prompt %}Relevant?{% endif %}"
)


def as_cross_encoder(folder, true_id, false_id):
    modules = [
        {"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"},
        {
            "path": "1_LogitScore",
            "type": "sentence_transformers.cross_encoder.modules.logit_score.LogitScore",
        },
    ]
    (folder / "1_LogitScore").mkdir()
    files = {
        "modules.json": modules,
        "1_LogitScore/config.json": {"true_token_id": true_id, "false_token_id": false_id},
        "config_sentence_transformers.json": {
            "model_type": "CrossEncoder",
            "prompts": {"query": "Find the definition"},
            "default_prompt_name": "query",
        },
        "sentence_bert_config.json": {
            "modality_config": {"text": {}, "message": {"format": "flat"}},
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)


def as_embedder(folder, pooling, modalities=("text",), instruction=None):
    """With "message" among its `modalities`, a text is put through the chat template."""
    (folder / "1_Pooling").mkdir()
    is_multimodal = "image" in modalities
    files = {
        "modules.json": [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}],
        "1_Pooling/config.json": {"pooling_mode": pooling, "include_prompt": True},
        "config_sentence_transformers.json": {
            "model_type": "SentenceTransformer",
            "prompts": {"default": instruction},
            "default_prompt_name": instruction and "default",
        },
        "sentence_bert_config.json": {
            "modality_config": {
                name: {"format": "structured" if is_multimodal else "flat"} if name == "message" else {}
                for name in modalities
            },
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
