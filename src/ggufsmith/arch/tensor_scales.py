"""The matrices whose products llama.cpp multiplies by a `.scale` tensor, with one value for each expert."""

from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.formats.roles import Role

# In any other architecture, some build that loads the file ignores a scale without a word.
ARCHITECTURES = (
    *("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp", "gemma4"),
    *("nemotron_h", "nemotron_h_moe", "lfm3", "deepseek4", "inkling2", "inkling2_loop"),
)
_ROLES = {
    *(Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V, Role.ATTN_QKV, Role.ATTN_GATE, Role.ATTN_OUTPUT),
    *(Role.FFN_GATE, Role.FFN_UP, Role.FFN_DOWN, Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN),
    *(Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN, Role.SSM_IN, Role.SSM_OUT),
}


def takes_scale(blueprint: Blueprint, name: str) -> bool:
    """Whether a matrix may have a scale, unless it has a bias. Build 9222 would scale the bias too."""
    settings = blueprint.settings
    slot, layer = blueprint.slots[name]
    return (
        settings.metadata.architecture in ARCHITECTURES
        and slot.role in _ROLES
        and slot.need == "always"
        and layer < settings.layers
        and slot.role.tensor(layer, "scale") not in blueprint.slots  # Gemma 4's experts have learned scales
    )
