"""What a method of rounding returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import BlockType

if TYPE_CHECKING:  # rounding to nearest needs no torch
    from torch import Tensor

Rows = TypeVar("Rows", Bytes, "Tensor")


@dataclass(frozen=True)
class QuantizedTensor(Generic[Rows]):
    """The same rows of each matrix in a stack, as a file's bytes: an array, or a tensor on the device.

    rows: [matrices, rows, row_bytes].
    """

    type: BlockType
    rows: Rows
