"""The keys and values of earlier tokens."""

import torch
from torch import Tensor

from ggufsmith.arch.settings import Settings


class LayerCache:
    """One layer's cache, for sequences that advance together."""

    def __init__(self, settings: Settings, sequences: int, capacity: int, dtype: torch.dtype) -> None:
        shape = sequences, settings.kv_heads, capacity, settings.head_size
        self.keys, self.values = torch.empty(shape, dtype=dtype), torch.empty(shape, dtype=dtype)

    def store(self, k: Tensor, v: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Takes [sequences, kv_heads, tokens, size] at positions from `start`, and gives the whole cache."""
        self.keys[:, :, start : start + k.shape[2]] = k
        self.values[:, :, start : start + k.shape[2]] = v
        return self.keys, self.values
