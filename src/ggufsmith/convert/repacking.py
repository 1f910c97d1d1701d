"""A checkpoint's NVFP4 or FP8 matrices with their own codes, where llama.cpp takes a scale beside them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ggufsmith.arch import transforms as t
from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.arch.parts.pooling import FoldedRanker
from ggufsmith.arch.tensor_scales import takes_scale
from ggufsmith.arch.transforms import Request, Rule
from ggufsmith.base.arrays import Bytes
from ggufsmith.convert.mapping import Mapper
from ggufsmith.convert.stored import Codes, held
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import LazyTensor, constant_tensor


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

    if isinstance(blueprint.stream.ranker, FoldedRanker):  # whose matrices are no longer the published ones
        return {}
    tensors = {}
    for name, rule, request in mapper.requests(blueprint):
        if not takes_scale(blueprint, name):
            continue
        slot, layer = blueprint.slots[name]
        is_biased = slot.bias is True or (slot.bias and request.config.flag(slot.bias))
        if is_biased or not _moves_only_rows(rule, request):
            continue
        with suppress(_Decoded):
            tensors[name] = built(rule, request, lambda x: x.tensor)
            rows = built(rule, request, _scales_by_row)
            firsts = range(0, rows.rows, rows.rows // rows.matrices)
            scales = np.concatenate([rows.read(first, first + 1).view(np.float32)[0] for first in firsts])
            tensors[slot.role.tensor(layer, "scale")] = constant_tensor(scales)
    return tensors
