"""Tiny random models, saved by transformers, and ways to damage them."""

import copy
import functools
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import BASE, MODELS, SPARSE
from support.older import OLDER
from support.tokenizers import VOCABULARY, save_tokenizer

ENCODERS = (
    "bert",
    "nomic-bert",
    "roberta",
    "xlm-roberta",
    "modern-bert",
    "gemma-embedding",
    "gemma-embedding2",
)
_HEADLESS = {
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
    "muse_glimmer_text",
    "glm5_next_text",
    "mistral4",
}


@functools.cache
def _with_a_head(text_model):
    """A text model with a head added, since transformers has some only without one."""

    class ForCausalLM(text_model.__base__):
        config_class = text_model.config_class
        _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

        def __init__(self, config):
            super().__init__(config)
            self.model = text_model(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        @classmethod
        def from_config(cls, config):
            return cls(config)

        def forward(self, input_ids, **options):
            logits = self.lm_head(self.model(input_ids, **options)[0])
            if self.config.model_type == "muse_glimmer_text":  # as its multimodal class does
                cap = self.config.final_logit_softcapping
                logits = (logits * self.config.output_multiplier / cap).tanh() * cap
            return (logits,)

    ForCausalLM.__name__ = text_model.__name__.replace("Model", "ForCausalLM").replace("Text", "")
    return ForCausalLM


def _kind(config):
    if config.model_type in _HEADLESS:
        name = type(config).__name__.replace("Config", "Model")
        return _with_a_head(getattr(transformers, name))
    looks_ahead = config.model_type == "gemma3_text" and config.use_bidirectional_attention is True
    embeds = looks_ahead or "bert" in config.model_type or "embedding" in config.model_type
    return transformers.AutoModel if embeds else transformers.AutoModelForCausalLM


def random_model(config, kind=None):
    """Norms, biases and the routers' corrections get noise too, so that a misplaced one shows."""
    torch.manual_seed(0)
    model = (kind or _kind(config)).from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):
                tensor += torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]]
            elif not tensor.is_floating_point():
                continue
            elif tensor.ndim == 1 or name.endswith(("_bias", ".scale", ".query")):
                tensor += 0.2 * torch.randn_like(tensor)
            elif not tensor.any():
                tensor += 0.06 * torch.randn_like(tensor)
            if "embedding_gemma2" in config.model_type and "q_norm" in name:  # as in Gemma 4, below
                tensor /= 8
            if name.endswith("gate_up_proj_bias"):  # gpt-oss clamps at 7
                tensor[:, :4] = torch.tensor([7, 0, 1, -7])
            if (
                config.model_type.startswith(("gemma4", "gemma3n")) and "q_norm" in name
            ):  # its scores are not scaled
                tensor /= 8
    return model


def settings_of(changes):
    """The config settings for some changes. False, for a rank or a window, stands for null."""
    settings = {key: value for key, value in (BASE | changes).items() if value is not None}
    settings |= {key: None for key in ("q_lora_rank", "sliding_window") if settings.get(key) is False}
    return {"pad_token_id": None} | copy.deepcopy(settings)


def save_checkpoint(model_type, tokenizer, changes, folder):
    save_tokenizer(folder, tokenizer)
    random_model(transformers.AutoConfig.for_model(model_type, **settings_of(changes))).save_pretrained(
        folder
    )
    return folder


def make_matter(folder, name):
    """Enlarges one matrix, so that the model depends on it more than a preset expects."""
    edit_weights(folder, lambda tensors: tensors[name].mul_(8))


def accepted_for(name):
    """The differences without which a tiny model is refused."""
    return ["model_type"] if name in ("gptj", "persimmon") else []


def build(name, folder):
    """An older family's donor is kept in a folder of that name."""
    if form := (MODELS | SPARSE).get(name):
        return save_checkpoint(*form, folder)
    (folder / "donor").mkdir()
    donor = save_checkpoint(*OLDER[name].donor, folder / "donor")
    save_tokenizer(folder, OLDER[name].donor[1])
    (folder / "config.json").write_text(json.dumps(OLDER[name].config))
    save_file(OLDER[name].rearranged(load_file(donor / "model.safetensors")), folder / "model.safetensors")
    return folder


def load(folder):
    return _kind(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def their_logits(folder, tokens):
    """transformers' logits or, for an encoder, its last states."""
    with torch.no_grad():
        return load(folder)(torch.as_tensor(tokens), use_cache=False)[0]


def edit_json(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    content.update(change) if isinstance(change, dict) else change(content)
    path.write_text(json.dumps(content), encoding="utf-8")


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_token(folder, content="<new>", id=VOCABULARY, **flags):
    edit_json(
        folder / "tokenizer.json",
        lambda file: file["added_tokens"].append(
            file["added_tokens"][0] | {"id": id, "content": content, "special": False} | flags
        ),
    )
