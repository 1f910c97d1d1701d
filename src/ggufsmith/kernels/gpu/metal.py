"""An Apple GPU, through torch.mps."""

from typing import Any

import torch
from torch import Tensor

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.kernels.devices import require_index
from ggufsmith.kernels.gpu.device import Argument, Grid, KernelDevice, Limits, Program


def limits_of(processors: int) -> Limits:
    return Limits(32768, processors, 8, 1024)


class MetalDevice(KernelDevice):
    name = "mps"
    unified = True

    def __init__(self, index: int | None = None) -> None:
        super().__init__()
        if not torch.backends.mps.is_available():
            raise UnsupportedError(
                f"torch {torch.__version__} finds no Apple GPU",
                "Use --device cpu. Or, on a Mac with Apple silicon, take an arm64 Python and run: "
                "pip install --force-reinstall torch",
            )
        require_index(self.name, index or 0, 1)
        self.description = f"{torch.backends.mps.get_name()}, torch {torch.__version__}"
        self.limits = limits_of(max(8, torch.backends.mps.get_core_count()))
        self._unread = self.to_device(torch.tensor(0))  # Metal wants every buffer bound
        self._libraries: dict[Program, Any] = {}
        self._kernels: dict[tuple[Program, str], Any] = {}

    def to_device(self, x: Tensor) -> Tensor:
        return x.to("mps")

    def free_memory(self) -> int:
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def launch(self, program: Program, kernel: str, grid: Grid, *arguments: Argument) -> None:
        function = self._kernels.get((program, kernel))
        if function is None:
            if program not in self._libraries:  # a kernel does not keep its library alive
                self._libraries[program] = torch.mps.compile_shader(program.source("metal"))
            function = self._kernels[program, kernel] = getattr(self._libraries[program], kernel)
        function(
            *(self._unread if argument is None else argument for argument in arguments),
            threads=(grid[0] * program.threads, grid[1], grid[2]),
            group_size=(program.threads, 1, 1),
            # Integers go as 64 bits unless cast. One cast for all would take the floats too.
            arg_casts={index: "int32" for index, value in enumerate(arguments) if isinstance(value, int)},
        )
