"""What layers remember of earlier tokens."""

from dataclasses import dataclass

from torch import Tensor

from ggufsmith.kernels.ops import Cache


@dataclass
class LayerCache:
    """One layer's, for sequences that advance together. Its mixer fills in what it needs."""

    keys_and_values: tuple[Cache, Cache] | None = None
    history: Tensor | None = None  # the last inputs of a convolution
    state: Tensor | None = None  # of a recurrence
