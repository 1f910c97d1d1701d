"""Finds how a checkpoint was quantized, and gives its weights."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from ggufsmith.arch.config import Config
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.inputs import read_json
from ggufsmith.base.progress import log
from ggufsmith.convert.packed.auto_round import auto_round
from ggufsmith.convert.packed.bitsandbytes import bitsandbytes
from ggufsmith.convert.packed.grouped import awq, gptq
from ggufsmith.convert.packed.mxfp4 import mxfp4
from ggufsmith.convert.packed.scaled import compressed_tensors, fp8, modelopt
from ggufsmith.convert.packed.weights import Weights
from ggufsmith.convert.stored import FLOATS, CheckpointTensor
from ggufsmith.formats.blocks import F32, TYPES

MODELOPT_FILE = "hf_quant_config.json"  # which its older versions write, and nothing in config.json
_METHODS: dict[str, Callable[[Weights, Config], None]] = {
    "mxfp4": mxfp4,
    "fp8": fp8,
    "fbgemm_fp8": fp8,
    "modelopt": modelopt,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "auto-round": auto_round,
    "bitsandbytes": bitsandbytes,
}
_OTHER_NAMES = {"intel/auto-round": "auto-round", "auto_round:fp8": "fp8"}
_ROTATIONS = "transform_config", "rotation_config", "spinquant_config", "hadamard_config"


def packing_of(config: Config, folder: Path) -> Config | None:
    """A config's account of its quantization, if it has one. An unknown method is refused."""
    text = Config(config.label, config.section("text_config"))
    values = config.section("quantization_config") or text.section("quantization_config")
    if not values and (own := folder / MODELOPT_FILE).exists():
        values = {**Config(str(own), read_json(own)).section("quantization"), "quant_method": "modelopt"}
    method = values.get("quant_method") or ("modelopt" if "quant_algo" in values else None)
    if "group_size" in config.section("quantization"):
        method = "MLX"
    elif not values:
        return None
    elif not method and (values.get("load_in_4bit") or values.get("load_in_8bit")):
        method = "bitsandbytes"
    name = _OTHER_NAMES.get(str(method).lower(), str(method).lower())
    if name not in _METHODS:
        label = config.label.removesuffix("/config.json")
        raise UnsupportedError(
            f"{label} is already quantized, by {method or 'an unnamed method'}",
            f"Start from the model's 16-bit weights, or from one of {', '.join(_METHODS)}.",
        )
    packing = Config(config.label, {**values, "quant_method": name})
    for key in _ROTATIONS:
        if packing.values.get(key):
            raise packing.unsupported(key, "Its rotations have no place in a GGUF.")
    return packing


def unpack(
    label: str, stored: Mapping[str, CheckpointTensor], packing: Config | None, *, wide: bool
) -> dict[str, CheckpointTensor]:
    """Decoded weights are in float32 if `wide`, or else in the type of the largest plain one."""
    if packing is None:
        if name := next((name for name in stored if name.endswith((".qweight", ".scales"))), None):
            raise UnsupportedError(
                f"{label} is already quantized ({name}), but its config.json does not say how",
                "Add its quantization_config there, or start from the model's 16-bit weights.",
            )
        return dict(stored)
    plain = (
        x
        for name, x in stored.items()
        if x.dtype in FLOATS and name.endswith("weight") and x.shape[1:] != (1,)
    )
    largest = max(plain, key=lambda tensor: math.prod(tensor.shape), default=None)
    weights = Weights(label, dict(stored), F32 if wide or not largest else TYPES[largest.dtype])
    method = packing.values["quant_method"]
    _METHODS[method](weights, packing)
    bits = min(weights.bits, default=16)
    if bits < 8:
        log.warning(
            f"{label} was quantized to {bits} bits by {method}, and that loss stays in the result; "
            "the model's 16-bit weights give a better file"
        )
    elif weights.bits:
        log.info(f"{label} is decoded from 8 bits ({method})")
    return weights.tensors
