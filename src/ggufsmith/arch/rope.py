"""Rotary position settings, in the spellings of transformers 4 and 5."""

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.config import Config
from ggufsmith.base.inputs import Floats


def frequencies(base: float, size: int) -> NDArray[np.float64]:
    """Radians per position, for each pair of a head."""
    return base ** (-np.arange(0, size, 2, dtype=np.float64) / size)


def _parameters(config: Config) -> Config:
    given = config.section("rope_scaling") or config.section("rope_parameters")
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return Config(config.label, {**outer, "rope_type": given.get("type"), **given})


def rope_keys(config: Config) -> dict[str, float | str]:
    rope = _parameters(config)
    rope.one_of("partial_rotary_factor", 1)
    keys: dict[str, float | str] = {"rope.freq_base": rope.real("rope_theta", 10000.0)}
    if rope.one_of("rope_type", "default", "linear", "llama3") == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.real("factor")}
    return keys


def rope_divisors(config: Config, base: float, size: int) -> Floats | None:
    """Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between."""
    rope = _parameters(config)
    if rope.values["rope_type"] != "llama3":
        return None
    context = rope.count("original_max_position_embeddings", config.count("max_position_embeddings"))
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    turns = context * frequencies(base, size) / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return np.asarray(1 / (kept + (1 - kept) / rope.real("factor")), np.float32)
