"""The arrangements that many checkpoints share, as rules."""

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.transforms import FirstOf, Mapped, Reshaped, Rule, Selection, SelectRows, Source, Stack
from ggufsmith.arch.views import Order
from ggufsmith.formats.roles import Role


def sources(prefix: str = "", **modules: str) -> dict[Role, Rule]:
    """Tensors that are taken as they are, by their roles' names."""
    return {Role[role]: Source(prefix + module) for role, module in modules.items()}


def paired(rule: Rule) -> Rule:
    """Queries or keys, reordered from NeoX to interleaved RoPE.

    transformers rotates row j of a head with row j + size / 2. For some families llama.cpp rotates adjacent
    rows.
    """
    return SelectRows(
        rule, lambda c, rows: (rows, np.arange(rows).reshape(-1, 2, c.head_dim // 2).mT.ravel())
    )


def piece(index: int, count: int) -> Selection:
    """One of several equal runs of rows."""
    return lambda config, rows: (count * rows, np.arange(rows) + index * rows)


def by_group(config: Config) -> list[Order]:
    """The rows of queries, keys and values, in a matrix that has each KV head's queries, key and value in
    turn."""
    heads = config.heads // config.kv_heads
    rows = np.arange(config.kv_heads * (heads + 2) * config.head_dim).reshape(config.kv_heads, heads + 2, -1)
    return [part.ravel() for part in np.split(rows, [heads, heads + 1], 1)]


def regrouped(module: str) -> Rule:
    """A matrix in the layout of `by_group`, reordered to all queries, then all keys, then all values."""
    return SelectRows(Source(module), lambda config, rows: (rows, np.concatenate(by_group(config))))


def plus_one(module: str, *, outside: bool = False) -> Rule:
    """A norm whose weight is stored less 1."""
    return Mapped(Source(module, outside=outside), lambda x: x + np.float32(1))


def from_a_log(rule: Rule) -> Rule:
    """A state-space model's A, from the stored log(-A).

    Rounding from float64 gives the same bits on every machine.
    """
    return Mapped(rule, lambda x: -np.exp(x.astype(np.float64)).astype(np.float32))


def convolution(module: str) -> Rule:
    return Reshaped(Source(module), lambda channels, taps: (channels, 1, taps))


def experts(
    module: str, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"), singly: str = ""
) -> dict[Role, Rule]:
    """The rules for a layer's experts.

    A checkpoint has them one by one under `names`, perhaps in the module `singly`, or stacked, with gate and
    up fused.
    """
    gate, up, down = (Stack(f"{singly or module}.{{}}.{name}") for name in names)
    fused = Source(f"{module}.gate_up_proj", bare=True)
    return {
        Role.EXPERT_GATE: FirstOf(gate, SelectRows(fused, piece(0, 2))),
        Role.EXPERT_UP: FirstOf(up, SelectRows(fused, piece(1, 2))),
        Role.EXPERT_DOWN: FirstOf(down, Source(f"{module}.down_proj", bare=True)),
    }


def shared_expert(module: str) -> dict[Role, Rule]:
    return sources(f"{module}.", SHARED_GATE="gate_proj", SHARED_UP="up_proj", SHARED_DOWN="down_proj")
