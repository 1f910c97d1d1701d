"""Rotary positions: their settings in the spellings of transformers 4 and 5, and their frequencies."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.settings import Settings, invalid
from ggufsmith.base.arrays import Floats
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.metadata import Plain
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role

_ORIGINAL = "original_max_position_embeddings"
# YaRN keeps the waves with more rotations than the first in the original context, and stretches those with
# fewer than the second. The third is whether the ramp between them ends at whole pairs.
Ramp = tuple[float, float, bool]
_USUAL_RAMP: Ramp = 32.0, 1.0, True
_BETAS = "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"
_SECTIONS = "rope.dimension_sections"
_FELT_WAVE = 1e-5  # radians for each position. A slower one hardly rotates across an image.
_TABLES = {
    "llama3": (Role.ROPE_DIVISORS,),
    "proportional": (Role.ROPE_DIVISORS,),
    "longrope": (Role.ROPE_LONG, Role.ROPE_SHORT),
}


def _waves(base: float, size: int) -> NDArray[np.float64]:
    return base ** (-np.arange(0, size, 2, dtype=np.float64) / size)


def _sharpening(factor: float, amount: float) -> float:
    return 1 + 0.1 * amount * math.log(max(factor, 1))


def _ramp(rope: Config) -> Ramp:
    fast, slow = (rope.real_or_zero(key) for key in ("beta_fast", "beta_slow"))
    return fast or _USUAL_RAMP[0], slow or _USUAL_RAMP[1], rope.values.get("truncate") is not False


def rope_parameters(config: Config) -> Config:
    """A config's RoPE parameters. Where they vary by layer, these are the ones for full attention."""
    given = config.section("rope_scaling") or config.section("rope_parameters")
    given = Config(config.label, given).section("full_attention") or given
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    original = config.values.get(_ORIGINAL) or given.get(_ORIGINAL) or config.count("max_position_embeddings")
    return Config(config.label, {**outer, "rope_type": given.get("type"), **given, _ORIGINAL: original})


@dataclass(frozen=True)
class Rope:
    """A family's rotary position embedding.

    `scalings` are the ones that llama.cpp applies for the family. llama.cpp reads YaRN's mscale_all_dim,
    times `damping_unit`, for few families, and the ends of YaRN's ramp only with `stated_ramp`. With
    `sections` (M-RoPE), an image's tokens have three positions. The pairs then alternate among time, row and
    column or, with `contiguous_sections`, go to each in turn. `sections` counts the pairs of each.
    """

    neox: bool = True  # value j of a head is paired with j + size / 2; otherwise pairs are interleaved
    partial: bool = False
    scalings: tuple[str, ...] = ("linear", "yarn")
    damping_unit: float = 0
    sections: tuple[int, ...] = ()
    contiguous_sections: bool = False
    needs_table: bool = False  # llama.cpp wants divisors even where they are all 1

    stated_ramp: bool = False
    size: int = 0
    base: float = 0
    scaling_factor: float = 1
    yarn: bool = False
    ramp: Ramp = _USUAL_RAMP
    original_context: int = 0
    context_unit: int = 256
    magnitude: float = 1
    damping: float = 1
    tables: tuple[Role, ...] = ()

    def __post_init__(self) -> None:
        if self.size and self.base <= (1 if self.yarn else 0):
            raise invalid(f"the base of its rotary frequencies is {self.base}")

    def _scaling(self, rope: Config) -> str:
        if self.scalings == ("longrope",) and rope.values["rope_type"] in ("su", "yarn"):
            return "longrope"  # by Phi-3's older names for it
        if self.scalings and rope.values["rope_type"] == "dynamic":
            return "default"  # which it is, up to the context that the file states
        if self.contiguous_sections and rope.values["rope_type"] == "mrope":
            return "default"
        return str(rope.one_of("rope_type", "default", *self.scalings))

    def differences(self, config: Config) -> Iterator[Difference]:
        rope = rope_parameters(config)
        scaling = self._scaling(rope)
        if self.sections and not self.contiguous_sections:
            yield from self._uneven_sections(config, rope)
        if scaling == "longrope":
            text = (
                "llama.cpp takes LongRoPE's long factors by the context that "
                "is set, and not by a text's length."
            )
            yield Difference("rope_type", text, tolerated=True, settings={"context_unit": 1})
        if scaling == "yarn" and "llama3" not in self.scalings and (ramp := _ramp(rope)) != _USUAL_RAMP:
            for key, value, usual in zip(
                ("beta_fast", "beta_slow", "truncate"), ramp, _USUAL_RAMP, strict=True
            ):
                if value != usual and (key == "truncate" or not self.stated_ramp):
                    text = f"llama.cpp takes YaRN's {key} for {usual} in this family, and not {value}."
                    yield Difference(key, text, tolerated=key == "truncate", settings={"ramp": ramp})

    def _uneven_sections(self, config: Config, rope: Config) -> Iterator[Difference]:
        size = int(config.head_dim * rope.real("partial_rotary_factor", 1.0) + 1e-6)
        sections = (*map(int, rope.numbers("mrope_section", [*self.sections])), 0, 0, 0)[:3]
        moved = replace(self, size=size, base=2, sections=sections).axes() != np.arange(size // 2) % 3
        if (_waves(rope.real("rope_theta", 10000.0), size)[: len(moved)][moved] > _FELT_WAVE).any():
            text = "llama.cpp rotates more of an image's pairs by row and column than the original does."
            yield Difference("mrope_section", text, tolerated=True, settings={"sections": sections})

    def keys(self, config: Config, head_dim: int) -> Keys:
        rope = rope_parameters(config)
        scaling = self._scaling(rope)
        if self.partial:
            head_dim = int(head_dim * rope.real("partial_rotary_factor", 1.0) + 1e-6)
        elif scaling != "proportional":
            rope.one_of("partial_rotary_factor", 1)
        keys: dict[str, Plain] = {
            "rope.dimension_count": head_dim,
            "rope.freq_base": rope.real("rope_theta", 10000.0),
        }
        if self.contiguous_sections:
            keys[_SECTIONS] = [*self._contiguous_sections(rope, head_dim // 2), 0]
        elif self.sections:
            # llama.cpp does not rotate a pair that is in no section, where transformers rotates it by time.
            keys[_SECTIONS] = [*(len(range(axis, head_dim // 2, 3)) for axis in range(3)), 0]
        original = rope.count(_ORIGINAL)
        reach = config.count("max_position_embeddings") / original
        if scaling == "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.real("factor")}
        if scaling in ("yarn", "longrope"):
            keys["rope.scaling.original_context_length"] = original
        if scaling == "yarn":
            keys |= self._yarn_keys(rope, rope.real("factor", reach))
        if scaling == "longrope":
            usual = math.sqrt(1 + math.log(max(rope.real("factor", reach), 1), max(original, 2)))
            keys["rope.scaling.attn_factor"] = rope.real("attention_factor", usual)
        return keys

    def _contiguous_sections(self, rope: Config, pairs: int) -> list[int]:
        sections = [*map(int, rope.numbers("mrope_section", [*self.sections]))]
        if len(sections) != 3 or sum(sections) != pairs:
            raise rope.invalid("mrope_section", f"three numbers that add up to {pairs}")
        return sections

    def _yarn_keys(self, rope: Config, factor: float) -> dict[str, float | str]:
        keys: dict[str, float | str] = {"rope.scaling.type": "yarn", "rope.scaling.factor": factor}
        amount = rope.real_or_zero("mscale")
        damping = rope.real_or_zero("mscale_all_dim")
        usual = _sharpening(factor, amount) / _sharpening(factor, damping) if amount and damping else None
        if self.stated_ramp and (ends := _ramp(rope)[:2]) != _USUAL_RAMP[:2]:
            keys |= zip(_BETAS, ends, strict=True)
        wanted = rope.real("attention_factor", usual or _sharpening(factor, 1))
        if self.damping_unit and damping:
            keys["rope.scaling.yarn_log_multiplier"] = damping * self.damping_unit
        rest = wanted / self._yarn_magnitude(factor, damping)
        if not math.isclose(rest, 1, rel_tol=1e-6):
            keys["rope.scaling.attn_factor"] = rest
        return keys

    def _yarn_magnitude(self, factor: float, damping: float) -> float:
        if not (self.damping_unit and damping):
            return _sharpening(factor, 1)
        # DeepSeek's unit marks the family in which llama.cpp takes mscale to equal mscale_all_dim.
        return _sharpening(factor, 1) / _sharpening(factor, damping) if self.damping_unit == 1 else 1

    def divisors(self, config: Config) -> dict[Role, Floats]:
        """The tensors that divide the frequencies, [size / 2] each, for scalings that llama.cpp has no keys
        for.
        """
        rope = rope_parameters(config)
        scaling = self._scaling(rope)
        if scaling == "llama3":  # slows the long waves by `factor`, keeps the short, and blends those between
            low = rope.real("low_freq_factor")
            high = rope.real("high_freq_factor")
            rotations = rope.count(_ORIGINAL) * _waves(self.base, self.size) / (2 * np.pi)
            kept = np.clip((rotations - low) / (high - low), 0, 1) if high > low else rotations >= low
            tables = [1 / (kept + (1 - kept) / rope.real("factor"))]
        elif scaling == "yarn" and "llama3" in self.scalings and not np.allclose(_ramp(rope), self.ramp):
            ratios = self.frequencies() / replace(self, ramp=_ramp(rope)).frequencies()
            return {Role.ROPE_DIVISORS: ratios.astype(np.float32)}
        elif scaling == "proportional":  # stops all but the first waves
            rotated_pairs = int(rope.real("partial_rotary_factor", 1.0) * self.size // 2)
            tables = [np.where(np.arange(self.size // 2) < rotated_pairs, rope.real("factor", 1.0), 1e30)]
        elif scaling == "longrope":
            tables = [self._factors(rope, key) for key in ("long_factor", "short_factor")]
        else:
            return {Role.ROPE_DIVISORS: np.ones(self.size // 2, np.float32)} if self.needs_table else {}
        return {
            role: np.asarray(table, np.float32)
            for role, table in zip(_TABLES.get(scaling, ()), tables, strict=True)
        }

    def _factors(self, rope: Config, key: str) -> NDArray[np.float64]:
        factors = rope.numbers(key)
        if len(factors) != self.size // 2 or not all(factors):
            raise rope.invalid(key, f"a list of {self.size // 2} positive numbers")
        return np.array(factors, np.float64)

    def sized(self, s: Settings, head_dim: int) -> "Rope":
        size = s.count("rope.dimension_count", head_dim)
        if size % 2:
            raise invalid(f"a head of {size} values cannot be rotated in pairs")
        if size > head_dim or (size < head_dim and not self.partial):
            raise s.unsupported("rope.dimension_count")
        if not (self.sections or self.neox) and any(s.metadata.read(s.name(_SECTIONS), list, [])):
            raise s.unsupported(_SECTIONS)  # with those, llama.cpp pairs GLM-4's values in another way
        scaling = s.metadata.read(s.name("rope.scaling.type"), str, "linear")
        if scaling not in ("none", "linear", "yarn", "longrope"):
            raise s.unsupported("rope.scaling.type")
        factor = s.real("rope.scaling.factor", s.real("rope.scale_linear", 0.0))
        scaling_factor = factor if factor and scaling != "none" else 1.0
        yarn = scaling == "yarn"
        damping = s.real("rope.scaling.yarn_log_multiplier", 0.0) / (self.damping_unit or math.inf)
        tables = {role: None for scaling in self.scalings for role in _TABLES.get(scaling, ())}
        fast, slow = (
            s.real(k, usual) if self.stated_ramp else usual
            for k, usual in zip(_BETAS, _USUAL_RAMP[:2], strict=True)
        )
        if min(fast, slow) <= 0:
            raise invalid(f"YaRN's ramp is from {fast} to {slow} rotations")
        return replace(
            self,
            ramp=s.exact.get("ramp", (fast, slow, True)),
            context_unit=s.exact.get("context_unit", self.context_unit),
            sections=self._stated_sections(s),
            size=size,
            base=s.real("rope.freq_base", 10000.0),
            scaling_factor=scaling_factor,
            yarn=yarn,
            original_context=s.count("rope.scaling.original_context_length", s.context),
            magnitude=s.real("rope.scaling.attn_factor", 1.0)
            * (self._yarn_magnitude(scaling_factor, damping) if yarn else 1),
            damping=_sharpening(scaling_factor, damping),
            tables=tuple(role for role in tables if s.has(role)),
        )

    def _stated_sections(self, s: Settings) -> tuple[int, ...]:
        if not self.sections:
            return ()
        if s.exact.get("sections"):
            return tuple(s.exact["sections"])
        sections = tuple(s.at(axis).count(_SECTIONS, least=0) for axis in range(3))
        if self.contiguous_sections and (not any(sections) or s.at(3).count(_SECTIONS, least=0)):
            raise s.unsupported(_SECTIONS)
        return sections

    def unscaled(self, base: float, size: int) -> "Rope":
        return Rope(self.neox, size=size, base=base)

    def table(self, context: int) -> Role | None:
        """The tensor of divisors that applies at a context size.

        LongRoPE goes by the size of the cache, which llama.cpp rounds up, and not by the tokens in it.
        """
        long = cdiv(context, self.context_unit) * self.context_unit > self.original_context
        roles = Role.ROPE_DIVISORS, Role.ROPE_LONG if long else Role.ROPE_SHORT
        return next((role for role in roles if role in self.tables), None)

    def axes(self) -> NDArray[np.int64]:
        """For each pair, which of a token's three positions rotates it: [size / 2]."""
        pairs = np.arange(self.size // 2)
        if self.contiguous_sections:
            return np.searchsorted(np.cumsum(self.sections), pairs % sum(self.sections), "right")
        return np.where(pairs // 3 < np.array(self.sections)[pairs % 3], pairs % 3, 0)

    def frequencies(self) -> NDArray[np.float64]:
        """Radians per position for each pair, before any table divides them: [size / 2]."""
        waves = _waves(self.base, self.size)
        if not self.yarn:
            return waves / self.scaling_factor

        def pair(rotations: float) -> float:
            return self.size / 2 * math.log(self.original_context / (2 * math.pi * rotations), self.base)

        low = pair(self.ramp[0])
        high = pair(self.ramp[1])
        if self.ramp[2]:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(0, low)
        high = min(self.size - 1, high)
        interpolated = np.clip((np.arange(len(waves)) - low) / max(high - low, 0.001), 0, 1)
        return np.asarray(waves * (1 - interpolated + interpolated / self.scaling_factor))
