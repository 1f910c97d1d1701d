"""What the launchers need of a GPU, and the source of what they launch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

FOLDER = Path(__file__).parent

# None stands for a buffer that the kernel will not read.
Argument = Tensor | int | float | None
Grid = tuple[int, int, int]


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
        head, *bodies = f"preludes/{prelude}.h", "bodies/common.h", f"bodies/{self.body}.h"
        defines = [f"#define {name} {value}\n" for name, value in constants]
        return "".join(
            [_with_includes(FOLDER / head), *defines, *(_with_includes(FOLDER / f) for f in bodies)]
        )


def _with_includes(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    return re.sub(r'(?m)^#include "(.+)"$', lambda found: _with_includes(path.parent / found[1]), text)


class Device(Protocol):
    """`name` is the value of --device. `description` tells hardware and software versions apart."""

    name: str
    description: str
    limits: Limits

    def place(self, x: Tensor) -> Tensor: ...

    def free_memory(self) -> int: ...

    def synchronize(self) -> None: ...

    def launch(self, program: Program, kernel: str, grid: Grid, *arguments: Argument) -> None:
        """Tensors are contiguous, and integers fit 32 bits."""
