"""A checkpoint's NVFP4 or FP8 matrices with their own codes, where llama.cpp takes a scale beside them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ggufsmith.arch import transforms as t
from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.arch.transforms import Request, Rule
from ggufsmith.base.arrays import Bytes
from ggufsmith.convert.mapping import Mapper
from ggufsmith.convert.stored import Codes, held
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor, constant_tensor

_SCALED = {
    *(Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V, Role.ATTN_QKV, Role.ATTN_GATE, Role.ATTN_OUTPUT),
    *(Role.FFN_GATE, Role.FFN_UP, Role.FFN_DOWN, Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN),
    *(Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN, Role.SSM_IN, Role.SSM_OUT),
}
# In any other architecture, some build that loads the file ignores a scale without a word.
ARCHITECTURES = (
    *("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp", "gemma4"),
    *("nemotron_h", "nemotron_h_moe", "lfm3", "deepseek4", "inkling2", "inkling2_loop"),
)


class _Decoded(Exception):
    """Raised for a matrix that has no published codes of the wanted type."""


def _moves_only_rows(rule: Rule, request: Request) -> bool:
    match rule:
        case t.FirstOf():
            return _moves_only_rows(rule.present(request), request)
        case t.SelectRows():
            return _moves_only_rows(rule.rule, request)
    return isinstance(rule, t.Source)


def _scales_by_row(codes: Codes) -> LazyTensor:
    def read(start: int, stop: int) -> Bytes:
        scales = np.asarray(held(codes.scales), np.float32)
        return scales[np.arange(start, stop) * len(scales) // codes.tensor.rows, None].view(np.uint8)

    return replace(codes.tensor, read=read)


def repacked(mapper: Mapper, blueprint: Blueprint, type: BlockType) -> dict[str, LazyTensor]:
    """The matrices that keep their published codes, and their scales."""

    def built(rule: Rule, request: Request, part: Callable[[Codes], LazyTensor]) -> LazyTensor:
        def take(name: str, shape: t.Shape) -> LazyTensor:
            codes = mapper.codes(name)
            if not codes or codes.tensor.type != type:
                raise _Decoded
            return part(codes)

        return rule.build(replace(request, take=take))

    tensors = {}
    s = blueprint.settings
    for name, rule, request in mapper.requests(blueprint) if s.metadata.architecture in ARCHITECTURES else ():
        slot, layer = blueprint.slots[name]
        scale = slot.role.tensor(layer, "scale")  # which Gemma 4 has for its experts' learned scales
        takes_one = slot.role in _SCALED and slot.need == "always" and scale not in blueprint.slots
        is_biased = slot.bias is True or (
            slot.bias and request.config.flag(slot.bias)
        )  # 9222 would scale that
        if is_biased or not (takes_one and layer < s.layers and _moves_only_rows(rule, request)):
            continue
        with suppress(_Decoded):
            tensors[name] = built(rule, request, lambda x: x.tensor)
            rows = built(rule, request, _scales_by_row)
            firsts = range(0, rows.rows, rows.rows // rows.matrices)
            scales = np.concatenate([rows.read(first, first + 1).view(np.float32)[0] for first in firsts])
            tensors[scale] = constant_tensor(scales)
    return tensors
