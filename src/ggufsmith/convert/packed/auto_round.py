"""auto-round's own formats, which are GPTQ's, AWQ's and compressed-tensors' layouts under another config."""

import re

from ggufsmith.arch.config import Config
from ggufsmith.convert.packed.grouped import awq_matrix, gptq_matrix
from ggufsmith.convert.packed.scaled import fp4_matrices, fp8
from ggufsmith.convert.packed.weights import Weights

_LOWERED_ZEROS = "auto_round:auto_gptq", "auto_round:gptq", "auto"
_PLAIN_ZEROS = "auto_round", "auto_round:gptqmodel"
_AWQ = "auto_round:auto_awq", "auto_round:awq"
_MICROSCALED = "auto_round:llm_compressor"
_FP8 = "auto_round:fp8", "auto_round:fp8_static"
_DATA_TYPES = re.compile(r"(opt_)?(rtn_)?(int|fp|mx_fp|nv_fp|block_fp8|float|bf16)")


def _schemes(config: Config) -> list[Config]:
    """The model's settings, and those of each module that has its own."""
    extra = Config(config.label, config.section("extra_config"))
    return [config, *(config.plus(extra.section(module)) for module in extra.values)]


def _packing_format(config: Config) -> str:
    """Early versions name a kernel instead. Only some of those names tell how zero points are stored."""
    if config.has("packing_format"):
        return str(
            config.one_of("packing_format", *_LOWERED_ZEROS, *_PLAIN_ZEROS, *_AWQ, _MICROSCALED, *_FP8)
        )
    if config.has("fmt"):
        return _FP8[0]
    backend = str(config.values.get("backend") or "auto")
    if "awq" in backend:
        return _AWQ[0]
    if backend == "auto" or re.search(r"gptq(?!model)", backend):
        return _LOWERED_ZEROS[0]
    raise config.unsupported("backend", "It does not tell the layout. Save it with a newer auto-round.")


def auto_round(weights: Weights, config: Config) -> None:
    packing = _packing_format(config)
    schemes = _schemes(config)
    for scheme in schemes:
        if not _DATA_TYPES.match(str(scheme.values.get("data_type") or "int")):
            raise scheme.unsupported("data_type", "Integers, FP8, MXFP4, MXFP8 and NVFP4 are read.")
    if packing == _MICROSCALED:
        fp4_matrices(weights)
        fp8(weights, config.plus({"weight_block_size": [1, 32]}))
    elif packing in _FP8:
        block = config.values.get("group_size")
        fp8(weights, config.plus({"weight_block_size": block}) if isinstance(block, list) else config)
    elif packing in _AWQ:
        for module in weights.stems(".qweight"):
            awq_matrix(weights, module)
    else:
        for module in weights.stems(".qweight"):
            gptq_matrix(weights, module, schemes, lowered=packing in _LOWERED_ZEROS)
