"""Matrices that meet the same input, and that a converter may store as one tensor."""

from collections.abc import Collection

from ggufsmith.formats.roles import Role, layer_of

# Each joined tensor, and the matrices whose rows it holds, in order. Experts are joined one by one.
JOINED: dict[Role, tuple[Role, ...]] = {
    Role.ATTN_QKV: (Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V),
    Role.ATTN_QKV_GATE: (Role.ATTN_QKV, Role.ATTN_GATE),
    Role.SSM_BETA_THEN_ALPHA: (Role.SSM_BETA, Role.SSM_ALPHA),
    Role.HC_ATTN_DOWN_INJECT: (Role.HC_ATTN_DOWN, Role.HC_ATTN_INJECT),
    Role.HC_FFN_DOWN_INJECT: (Role.HC_FFN_DOWN, Role.HC_FFN_INJECT),
    Role.EXPERT_GATE_UP: (Role.EXPERT_GATE, Role.EXPERT_UP),
}


# The architectures whose experts build 9222 takes joined or apart.
_EITHER_EXPERTS = "deepseek2", "deepseek2-ocr", "mistral4", "gemma4", "qwen35moe", "qwen3next"
# What only newer builds take joined or apart.
_DELTA_NET = Role.ATTN_QKV_GATE, Role.SSM_BETA_THEN_ALPHA
RECENT_JOINS: dict[str, tuple[Role, ...]] = {
    "qwen35": _DELTA_NET,
    "qwen4exp": (*_DELTA_NET, Role.HC_ATTN_DOWN_INJECT, Role.HC_FFN_DOWN_INJECT, Role.EXPERT_GATE_UP),
    "hy_v3": (Role.EXPERT_GATE_UP,),
}


# The gate and up matrices that llama.cpp multiplies in one kernel on a GPU, if they have one type.
_FUSED = (
    (Role.FFN_GATE, Role.FFN_UP),
    (Role.EXPERT_GATE, Role.EXPERT_UP),
    (Role.SHARED_GATE, Role.SHARED_UP),
)


def fused_groups(names: Collection[str]) -> list[tuple[str, ...]]:
    """The names, with each gate and up that llama.cpp can fuse in one group, and every other name alone."""
    group_of: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    for layer in set(map(layer_of, names)):
        for roles in _FUSED:
            pair = tuple(role.tensor(layer) for role in roles)
            if all(name in group_of for name in pair):
                group_of.update(dict.fromkeys(pair, pair))
    return [*dict.fromkeys(group_of.values())]


def optional_joins(architecture: str) -> tuple[Role, ...]:
    """The tensors that llama.cpp takes joined or apart, besides attn_qkv, which nearly all may have."""
    return (Role.EXPERT_GATE_UP,) if architecture in _EITHER_EXPERTS else RECENT_JOINS.get(architecture, ())


def parts_of(name: str) -> list[str]:
    """The names of the weights or biases that a joined one holds. Any other tensor has none."""
    layer = layer_of(name)
    suffix = name.rpartition(".")[2]
    for joined, parts in JOINED.items():
        if name == joined.tensor(layer, suffix):
            return [part.tensor(layer, suffix) for part in parts]
    return []


def joined_name(name: str) -> str | None:
    """The name of the joined weight or bias that may hold this one."""
    layer = layer_of(name)
    suffix = name.rpartition(".")[2]
    for joined, parts in JOINED.items():
        if any(name == part.tensor(layer, suffix) for part in parts):
            return joined.tensor(layer, suffix)
    return None


def twins(name: str) -> list[str]:
    """The tensors that take this one's place in a file of the other layout."""
    joined = joined_name(name)
    return [*parts_of(name), joined] if joined else parts_of(name)
