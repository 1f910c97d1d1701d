"""A quantized checkpoint's tensors, while a method takes its packed ones out and puts weights in."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import InputError
from ggufsmith.convert.stored import Array, CheckpointTensor, Codes, computed
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import LazyTensor

DAMAGED = "The checkpoint is damaged, or its quantization_config is of another. Start from 16-bit weights."


@dataclass
class Weights:
    """Decoded weights have the given `type`. `bits` are the sizes of the codes that they came from."""

    label: str
    tensors: dict[str, CheckpointTensor]
    type: BlockType
    bits: set[int] = field(default_factory=set)

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.tensors if name.endswith(suffix)]

    def take(self, name: str, *dtypes: str, shape: tuple[int | None, ...] | None = None) -> CheckpointTensor:
        """Takes a stored tensor, after checking its dtype and shape. None in a shape stands for any size."""
        tensor = self.tensors.pop(name, None)
        if tensor is None:
            raise self.lack(name)
        fits = shape is None or (
            len(shape) == len(tensor.shape)
            and all(size in (None, found) for size, found in zip(shape, tensor.shape, strict=True))
        )
        if tensor.dtype not in dtypes or not fits or 0 in tensor.shape:
            raise self.misfit(name, tensor)
        return tensor

    def lack(self, name: str) -> InputError:
        return InputError(f"{self.label} lacks the tensor {name}, which its packing calls for", DAMAGED)

    def misfit(self, name: str, tensor: CheckpointTensor) -> InputError:
        found = f"{tensor.dtype} {list(tensor.shape)}"
        return InputError(f"{name} in {self.label} is {found}, which does not fit its packing", DAMAGED)

    def put(
        self, name: str, shape: tuple[int, ...], bits: int, values: Callable[[int, int, int], Array]
    ) -> None:
        self.tensors[name] = computed(name, shape, self.type, values)
        self.bits.add(bits)

    def keep_codes(
        self, name: str, type: BlockType, read: Callable[[int, int], Bytes], scales: Callable[[], Array]
    ) -> None:
        """Records the published codes of a weight that has been `put`."""
        decoded = self.tensors[name]

        def checked(start: int, stop: int) -> Bytes:
            decoded.raw().read(start, stop)  # which refuses codes that are no numbers
            return read(start, stop)

        if decoded.shape[-1] % type.size == 0:
            self.tensors[name] = replace(
                decoded, codes=Codes(LazyTensor(decoded.shape, type, checked), scales)
            )

    def groups(self, name: str, index: Array, count: int) -> Array:
        """Each column's group, checked."""
        if index.min() < 0 or index.max() >= count:
            raise InputError(f"{name} in {self.label} names groups that have no scale", DAMAGED)
        return index


def fields(words: Array, bits: int) -> Array:
    """The unsigned numbers in each row of words, lowest bits first. One may straddle two words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:
        stream = np.unpackbits(data, axis=1, bitorder="little").reshape(len(words), -1, bits)
        return np.packbits(stream, axis=2, bitorder="little")[..., 0]
    parts = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(len(words), -1)
