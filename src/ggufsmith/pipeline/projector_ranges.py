"""Which of a projector's matrices need BF16, since half precision cannot hold their weights or inputs."""

import hashlib
import math
from dataclasses import replace

import numpy as np

from ggufsmith.arch.projectors.registry import kinds_of, multiplied_slots
from ggufsmith.base.records import key_of, read_record, write_record
from ggufsmith.cache.store import cache_entry, if_cacheable
from ggufsmith.formats.blocks import BF16, F16
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource, not_finite
from ggufsmith.kernels.codec import decode
from ggufsmith.quant.input_range import LARGEST_HALF, overflows


def _survey_weights(source: WeightSource) -> tuple[dict[str, float], str]:
    """Each tensor's largest magnitude, and a key of the projector's content. Hashing the checkpoint's files
    would read the text model too."""
    amax = dict.fromkeys(source.tensors, 0.0)
    digest = hashlib.sha256()
    for name, tensor in source.tensors.items():
        for tile in tensor.tiles():
            rows = tensor.read(*tile)
            digest.update(rows.tobytes())
            largest = float(np.abs(decode(rows, tensor.type)).max())
            if not math.isfinite(largest):
                raise not_finite(source, name)
            amax[name] = max(amax[name], largest)
    settings = {key: value.data for key, value in source.metadata.items() if key.startswith("clip.")}
    return amax, key_of("projector", digest.hexdigest(), settings, source.exact)


def _vision_inputs(source: WeightSource, key: str, threads: int) -> dict[str, float]:
    """The largest input of each matrix of the vision tower, which is run unless the cache has the result."""
    with cache_entry("costs", key, source.label) as folder:
        amax: dict[str, float] | None = read_record(folder / "costs.json").get("amax")
        if amax is None:
            from ggufsmith.evaluate.projector import input_ranges

            amax = input_ranges(source, threads)
            with if_cacheable():
                write_record(folder / "costs.json", amax=amax)
    return amax


def _audio_inputs(source: WeightSource, weights: dict[str, float]) -> dict[str, float]:
    """A bound on the inputs of each matrix of the audio tower, which our runtime cannot run. In its layers,
    only a matrix's own clamp gives one. The other matrices take sinusoids or a norm's result."""
    return {
        slot.weight: max(weights.get(f"{slot.name}.input_{end}", math.inf) for end in ("min", "max"))
        for slot in multiplied_slots(source)
        if slot.name.startswith("a.") and slot.clamped
    }


def within_range(source: WeightSource, plan: Plan, threads: int) -> Plan:
    """The plan, with BF16 for each matrix that its type would clip, or whose inputs would overflow in
    llama.cpp. Weights that are not finite are refused."""
    weights, key = _survey_weights(source)
    if not any(choice.type.clips for choice in plan.tensors.values()):
        return plan
    inputs = _audio_inputs(source, weights)
    if "vision" in kinds_of(source.metadata):
        inputs |= _vision_inputs(source, key, threads)
    choices = dict(plan.tensors)
    for name, choice in plan.tensors.items():
        is_clipped = choice.type.clips and weights[name] > LARGEST_HALF
        if is_clipped or overflows(choice.type, inputs.get(name, 0)):
            choices[name] = replace(choice, type=BF16, reason=f"past the range of {F16}")
    return replace(plan, tensors=choices)
