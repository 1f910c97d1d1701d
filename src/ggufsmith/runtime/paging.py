"""Stacks of experts that are too large for the device, and that pass through it in pages."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ggufsmith.formats.source import Layout, LazyTensor
from ggufsmith.kernels.operands import PagedWeight, Weight
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.reader import pinned_tiles, uploads
from ggufsmith.runtime.scratch import Scratch, Spilled


def paged_weight(tensor: LazyTensor, page_bytes: int, ops: Ops) -> PagedWeight:
    """Copies a stack in pages, since the source may have to decode or merge what it reads.

    A GPU's pages wait in the host's pinned memory, as far as there is room. All others wait on disk.
    """
    height = tensor.rows // tensor.matrices
    experts_per_page = max(1, page_bytes * tensor.matrices // tensor.bytes)
    ranges = list(pairwise([*range(0, tensor.rows, experts_per_page * height), tensor.rows]))
    room_on_host = ops.memory.paged_on_host if uploads(tensor, ops) else 0
    scratch = Scratch()

    def put_aside(start: int, stop: int) -> list[Tensor] | Spilled:
        if stop * tensor.row_bytes <= room_on_host:
            return list(pinned_tiles(tensor, start, stop, ops))
        return scratch.spill(torch.from_numpy(tensor.read(start, stop)))

    pages = [put_aside(start, stop) for start, stop in ranges]

    def load() -> Iterator[Weight]:
        for (start, stop), page in zip(ranges, pages, strict=True):
            layout = Layout(((stop - start) // height, height, tensor.columns), tensor.type)
            if isinstance(page, Spilled):
                yield ops.load(layout, page.read())
            else:
                yield ops.load(layout, ops.device.upload_rows((stop - start, tensor.row_bytes), page))

    return PagedWeight(tensor.shape, tensor.type, torch.empty(0), load)
