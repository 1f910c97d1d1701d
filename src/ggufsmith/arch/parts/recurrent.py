"""Mixers that keep a state of fixed size, and no keys."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Footprint, Part, Slot, joinable_slots
from ggufsmith.arch.settings import Settings, Wanted, invalid
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.roles import Role

_LOWER_BOUND = "kda.gate_lower_bound"


@dataclass(frozen=True)
class ShortConvolution(Part):
    """A short causal convolution, with a gate before it and a gate after it."""

    taps: int = 0

    def keys(self, config: Config) -> Keys:
        config.one_of("conv_bias", False)
        config.one_of("is_causal", True)  # llama.cpp would then centre the convolution too
        return {"shortconv.l_cache": config.count("conv_L_cache")}

    def sized(self, s: Settings) -> Self:
        s.refuse("attention.causal", unless=True)
        return replace(self, taps=s.count("shortconv.l_cache", least=2))

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.CONV_IN, (3 * s.hidden, s.hidden))
        yield Slot(Role.CONV, (s.hidden, self.taps))
        yield Slot(Role.CONV_OUT, (s.hidden, s.hidden))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(state=(self.taps - 1) * s.hidden)


def _scan_keys(taps: int, inner: int, state: int, rank: int) -> dict[str, int]:
    return {
        "ssm.conv_kernel": taps,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": rank,
    }


@dataclass(frozen=True)
class Scanning(Part):
    """A convolution, then a recurrence over `inner` channels.

    `rank` is the number of heads or, in Mamba 1, `dt_rank`.
    """

    taps: int = 0
    inner: int = 0
    state: int = 0
    rank: int = 0
    groups: int = 0

    def sized(self, s: Settings) -> Self:
        taps, inner, state, rank = map(s.count, _scan_keys(0, 0, 0, 0))
        groups = s.count_or_zero("ssm.group_count")
        if groups and (inner % rank or rank % groups):
            raise invalid(f"{inner} channels cannot be {rank} heads in {groups} groups")
        return replace(self, taps=taps, inner=inner, state=state, rank=rank, groups=groups)

    @property
    def convolved(self) -> int:
        """The number of channels that are convolved: the values, and each group's query and key."""
        return self.inner + 2 * self.groups * self.state

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(
            state=(self.taps - 1) * self.convolved + self.inner * self.state, working=3 * self.inner
        )


@dataclass(frozen=True)
class Mamba(Scanning):
    def keys(self, config: Config) -> Keys:
        hidden = config.count("hidden_size")
        automatic = config.values.get("time_step_rank", "auto") == "auto"
        rank = cdiv(hidden, 16) if automatic else config.count("time_step_rank")
        inner = int(config.one_of("intermediate_size", hidden * config.one_of("expand", 2)))
        return {
            "feed_forward_length": 0,
            "attention.head_count": 0,
            **_scan_keys(config.count("conv_kernel"), inner, config.count("state_size"), rank),
        }

    def sized(self, s: Settings) -> Self:
        if s.flag("ssm.dt_b_c_rms", False):
            raise s.unsupported("ssm.dt_b_c_rms")
        return super().sized(s)

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.SSM_IN, (2 * self.inner, s.hidden))
        yield Slot(Role.SSM_CONV, (self.inner, self.taps), True)
        yield Slot(Role.SSM_X, (self.rank + 2 * self.state, self.inner))
        yield Slot(Role.SSM_DT, (self.inner, self.rank), True)
        yield Slot(Role.SSM_A, (self.inner, self.state))
        yield Slot(Role.SSM_SKIP, (self.inner,))
        yield Slot(Role.SSM_OUT, (s.hidden, self.inner))


@dataclass(frozen=True)
class Mamba2(Scanning):
    normed: Wanted = True  # its gated result

    def keys(self, config: Config) -> Keys:
        heads = config.count("mamba_num_heads")
        inner = heads * config.count("mamba_head_dim")
        return {
            **_scan_keys(config.count("conv_kernel"), inner, config.count("ssm_state_size"), heads),
            "ssm.group_count": config.count("n_groups"),
        }

    def sized(self, s: Settings) -> Self:
        normed = s.has(Role.SSM_NORM, self.normed)
        return replace(super().sized(s), groups=s.count("ssm.group_count"), normed=normed)

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.SSM_IN, (self.inner + self.convolved + self.rank, s.hidden))
        yield Slot(Role.SSM_CONV, (self.convolved, self.taps), "use_conv_bias")
        yield Slot(Role.SSM_DT_BIAS, (self.rank,))
        yield Slot(Role.SSM_A, (self.rank, 1))
        yield Slot(Role.SSM_SKIP, (self.rank, 1))
        if self.normed:
            yield Slot(Role.SSM_NORM, (self.groups, self.inner // self.groups))
        yield Slot(Role.SSM_OUT, (s.hidden, self.inner))


@dataclass(frozen=True)
class DeltaNet(Scanning):
    """A gated delta-net.

    If `tiled`, head h belongs to group h mod groups, and two matrices make `beta` and `dt`. Otherwise a
    group's heads are consecutive, and one matrix makes both, group by group.
    """

    tiled: bool = False
    sigmoid: bool = False  # of the gates, and not SiLU

    def keys(self, config: Config) -> Keys:
        size = config.count("linear_key_head_dim")
        heads = config.count("linear_num_value_heads")
        config.one_of("linear_value_head_dim", size)
        return {
            **_scan_keys(config.count("linear_conv_kernel_dim"), heads * size, size, heads),
            "ssm.group_count": config.count("linear_num_key_heads"),
        }

    def sized(self, s: Settings) -> Self:
        part = replace(super().sized(s), groups=s.count("ssm.group_count"))
        if part.inner != part.rank * part.state:
            raise s.unsupported("ssm.inner_size")
        return part

    def slots(self, s: Settings) -> Iterator[Slot]:
        inputs = joinable_slots(s, Role.ATTN_QKV_GATE, (self.convolved, self.inner), s.hidden)
        yield from inputs
        first = inputs[0].role
        if self.tiled:
            yield from joinable_slots(s, Role.SSM_BETA_THEN_ALPHA, (self.rank, self.rank), s.hidden, first)
        else:
            yield Slot(Role.SSM_BETA_ALPHA, (2 * self.rank, s.hidden), same_input_as=first)
        yield Slot(Role.SSM_CONV, (self.convolved, self.taps))
        yield from (Slot(role, (self.rank,)) for role in (Role.SSM_DT_BIAS, Role.SSM_A))
        yield Slot(Role.SSM_NORM, (self.state,))
        yield Slot(Role.SSM_OUT, (s.hidden, self.inner))


@dataclass(frozen=True)
class KimiDelta(Part):
    """A gated delta-net in which each row of a head's state has its own decay `g`.

    Kimi Team, arXiv 2510.26692. If `bounded`, g is the `lower_bound` times a sigmoid.
    """

    CONTROLS: ClassVar = Role.SSM_BETA, Role.SSM_F_DOWN, Role.SSM_GATE
    CONVOLUTIONS: ClassVar = Role.SSM_Q_CONV, Role.SSM_K_CONV, Role.SSM_V_CONV

    bounded: bool = False

    taps: int = 0
    heads: int = 0
    size: int = 0
    lower_bound: float = 0

    def keys(self, config: Config) -> Keys:
        config.one_of("linear_num_heads", config.heads)
        config.one_of("is_causal", True)
        taps = config.count("linear_conv_kernel_dim")
        size = config.count("linear_head_dim")
        keys = {"ssm.conv_kernel": taps, "kda.head_dim": size}
        if not self.bounded:
            return keys
        bound = config.values.get("linear_lower_bound")
        if not isinstance(bound, int | float) or not -1000 < bound < 0:
            raise config.unsupported("linear_lower_bound", "It must be a negative number.")
        return {**keys, _LOWER_BOUND: float(bound)}

    def sized(self, s: Settings) -> Self:
        taps, heads, size = map(s.count, ("ssm.conv_kernel", "attention.head_count", "kda.head_dim"))
        lower_bound = s.real(_LOWER_BOUND) if self.bounded else 0
        if self.bounded and lower_bound >= 0:
            raise s.unsupported(_LOWER_BOUND)
        return replace(self, taps=taps, heads=heads, size=size, lower_bound=lower_bound)

    def slots(self, s: Settings) -> Iterator[Slot]:
        inner = self.heads * self.size
        qkv = joinable_slots(s, Role.ATTN_QKV, (inner, inner, inner), s.hidden)
        yield from qkv
        for role, rows in zip(self.CONTROLS, (self.heads, self.size, self.size), strict=True):
            yield Slot(role, (rows, s.hidden), same_input_as=qkv[0].role)
        yield from (Slot(role, (inner, 1, self.taps)) for role in self.CONVOLUTIONS)
        yield from (Slot(role, (inner, self.size)) for role in (Role.SSM_F_UP, Role.SSM_GATE_UP))
        yield Slot(Role.SSM_DT_BIAS, (inner,))
        yield Slot(Role.SSM_A, (self.heads,) if self.bounded else (self.heads, 1))
        yield Slot(Role.SSM_NORM, (self.size,))
        yield Slot(Role.ATTN_OUTPUT, (s.hidden, inner))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        inner = self.heads * self.size
        yield Footprint(state=inner * (3 * (self.taps - 1) + self.size), working=5 * inner)
