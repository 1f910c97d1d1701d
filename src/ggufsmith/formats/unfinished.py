"""Recognises a model whose download set its size first, and stopped before the end."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN

_PAGE = 4096  # bytes: a shorter run of zeros proves nothing
_CHANCE = 64  # bytes: a sound row may happen to end in fewer zeros
_BY_TOKEN = re.compile(r"emb|head|wte|^output\.")


class _File(Protocol):
    """A file on this machine, or on the Hub."""

    @property
    def path(self) -> object: ...

    def read(self, offset: int, size: int) -> Bytes: ...


class Extent(NamedTuple):
    """Where a tensor lies in its file, in bytes."""

    offset: int
    size: int
    name: str
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


def _zeros_at_end(file: _File, tensor: Extent) -> int:
    """Found by bisection, so that any tensor costs a few pages."""

    def filled(page: int) -> NDArray[np.intp]:
        stop = tensor.size - page * _PAGE
        return np.flatnonzero(file.read(tensor.offset + max(stop - _PAGE, 0), min(stop, _PAGE))[::-1])

    pages = range(math.ceil(tensor.size / _PAGE))
    page = 0 if filled(0).size else bisect_left(pages, True, 1, key=lambda page: bool(filled(page).size))
    return page * _PAGE + int(filled(page)[0]) if page in pages else tensor.size


def _is_padding(tensor: Extent, zeros: int) -> bool:
    """Whether trailing zeros are whole rows, as in spare tokens, unused experts, or a rounded-up width."""
    rows, rest = divmod(zeros, math.ceil(tensor.size / tensor.rows))
    height = tensor.shape[-2]
    return rest < _CHANCE and (rows % height <= height // 16 or bool(_BY_TOKEN.search(tensor.name)))


def refuse_zero_tail(file: _File, tensors: Iterable[Extent]) -> None:
    """Refuses a file that ends in the zeros of an unfinished download.

    Any vector may be zero, and so may one whole matrix, as in a layer that is yet to be trained.
    """
    blank = 0
    for tensor in sorted((tensor for tensor in tensors if tensor.size), reverse=True):
        zeros = _zeros_at_end(file, tensor)
        if zeros < tensor.size:
            break
        blank += tensor.rows > 1
    else:
        return
    is_cut = zeros >= _PAGE and tensor.rows > 1 and not _is_padding(tensor, zeros)
    if is_cut or blank > 1 or (blank and zeros >= _CHANCE):
        raise InputError(
            f"{file.path} looks like an unfinished download: it has only zeros from byte "
            f"{tensor.offset + tensor.size - zeros:,}, in {tensor.name}, to its end",
            DOWNLOAD_AGAIN,
        )
