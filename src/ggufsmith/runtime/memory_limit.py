"""Refuses work that cannot keep to --memory, or that the machine cannot hold."""

import math
from collections.abc import Callable
from dataclasses import replace

from ggufsmith.base.errors import OptionError
from ggufsmith.base.machine import Resources, usable_memory
from ggufsmith.base.sizes import format_size

_STEP = 100_000_000  # bytes, to which the hint's size is rounded up

# The peak memory of some work, in bytes. It grows with the memory that the work is allowed to use.
Peak = Callable[[Resources], int]


def _least_budget(peak: Peak, resources: Resources) -> int:
    """The smallest --memory that the work keeps to."""
    budget = _STEP
    while (needed := peak(replace(resources, memory=budget))) > budget:
        budget = math.ceil(needed / _STEP) * _STEP
    return budget


def require_memory(peak: Peak, resources: Resources, other_remedy: str = "") -> None:
    """Refuses work whose peak exceeds --memory or, without that option, the machine's usable memory."""
    limit = usable_memory() if resources.memory is None else resources.memory_budget
    if peak(resources) <= limit:
        return
    least = _least_budget(peak, resources)
    if resources.memory is None:
        cause = f"this machine has {format_size(limit)}"
    else:
        cause = f"--memory allows {format_size(limit)}"
    if least <= usable_memory():
        remedy = f"Give --memory {least // 1_000_000}MB."
    else:
        remedy = f"Use a machine with more than this one's {format_size(usable_memory())}."
    raise OptionError(
        f"this needs at least {format_size(least)} of memory, and {cause}", f"{remedy} {other_remedy}".strip()
    )
