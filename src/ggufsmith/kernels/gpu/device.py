"""What the launchers need of a GPU, and the source of what they launch."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.codebooks import codebook
from ggufsmith.kernels.devices import Device

FOLDER = Path(__file__).parent

# None stands for a buffer that the kernel will not read.
Argument = Tensor | int | float | None
Grid = tuple[int, int, int]


class NotCapturableError(Exception):
    """Work that needs the host each time, and so cannot be replayed. The message says what the work does."""


@dataclass(frozen=True)
class Limits:
    """`shared` bytes of shared memory for a block, and `processors` that each run blocks. Rows of a
    tile are `padding` halves apart, and a warp needs `scratch` bytes to reach a tile's cells."""

    shared: int
    processors: int
    padding: int
    scratch: int


@dataclass(frozen=True)
class Program:
    """A file of bodies/, compiled with these constants, for blocks of `threads`."""

    body: str
    threads: int
    shared: int
    constants: tuple[tuple[str, int | str], ...]

    def __getitem__(self, name: str) -> int:
        return int(dict(self.constants)[name])

    def source(self, prelude: str) -> str:
        """The constants follow the prelude, out of the way of the system's headers."""
        constants = ("THREADS", self.threads), ("SHARED_BYTES", self.shared), *self.constants
        defines = "".join(f"#define {name} {value}\n" for name, value in constants)
        head = _with_includes(FOLDER / f"preludes/{prelude}.h")
        common = _with_includes(FOLDER / "bodies/common.h")
        return head + defines + common + _with_includes(FOLDER / f"bodies/{self.body}.h")


def _with_includes(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    return re.sub(r'(?m)^#include "(.+)"$', lambda found: _with_includes(path.parent / found[1]), text)


class KernelDevice(Device, ABC):
    """A GPU that can launch our kernels, unless it says why not in `without_kernels`."""

    half = torch.float16
    limits: Limits
    has_graphs = False  # whether `capture` works
    _capturing_thread: int | None = None

    def __init__(self) -> None:
        self._codebooks: dict[BlockType, Tensor] = {}

    def codebook(self, type: BlockType) -> Tensor:
        """A type's codebook on the device.

        A type without one gets a byte, since a kernel needs some buffer.
        """
        if type not in self._codebooks:
            values = (
                torch.from_numpy(codebook(type)) if codebook(type).size else torch.zeros(1, dtype=torch.uint8)
            )
            self._codebooks[type] = self.to_device(values)
        return self._codebooks[type]

    def half_product(self, a: Tensor, b: Tensor) -> Tensor:
        """The float32 product of two FP16 matrices, by the vendor's BLAS."""
        return a.float() @ b.float()

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records the work that `run` queues, without doing it, and returns a function that replays it.

        Each replay fills the same result. The tensors that `run` reads must outlive the function, and `run`
        must have been called before, so that its kernels are compiled.
        """
        raise NotCapturableError("runs on a device without graphs")

    def refuse_in_capture(self, action: str) -> None:
        """Refuses an `action` that would spoil this thread's capture, or be replayed with old values."""
        if self._capturing_thread == threading.get_ident():
            raise NotCapturableError(action)

    @abstractmethod
    def launch(self, program: Program, kernel: str, grid: Grid, *arguments: Argument) -> None:
        """Launches a kernel. Its tensors must be contiguous, and its integers must fit 32 bits."""
