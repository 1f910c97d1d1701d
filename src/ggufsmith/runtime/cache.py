"""The keys and values of earlier tokens."""

from ggufsmith.arch.settings import Settings
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.ops import Ops


class LayerCache:
    """One layer's cache, for sequences that advance together."""

    def __init__(self, ops: Ops, settings: Settings, type: BlockType, sequences: int, capacity: int) -> None:
        shape = sequences, settings.kv_heads, capacity, settings.head_size
        self.keys, self.values = ops.new_cache(type, *shape), ops.new_cache(type, *shape)
