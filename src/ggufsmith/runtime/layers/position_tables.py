"""Values that depend only on a token's position, such as RoPE's. All layers share one upload."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.kernels.devices import Device
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.device_batch import DeviceBatch

Table = Callable[..., Floats]  # from positions [tokens] and any settings, to values [tokens, ...]


def _upload(
    device: Device, table: Table, settings: tuple[Hashable, ...], starts: tuple[int, ...], count: int
) -> Tensor:
    """The table for `count` consecutive positions from each start."""
    positions = np.add.outer(starts, np.arange(count)).ravel()
    return device.to_device(torch.from_numpy(table(positions, *settings)))


@lru_cache(maxsize=8)  # every layer asks for the same few tables
def _uploaded(in_inference_mode: bool, *arguments: Any) -> Tensor:
    """`_upload`, remembered. autograd cannot use a tensor that was made in inference mode."""
    return _upload(*arguments)


def at_positions(device: Device, batch: TokenBatch, table: Table, *settings: Hashable) -> Tensor:
    """A table's values for a batch: [sequences * count, ...], or [count, ...] if all start at one position.

    The result is shared, and must not be changed.
    """
    if isinstance(batch, DeviceBatch):
        load = partial(_upload, device, table, settings, (0,), batch.end)
        return batch.rows((table, settings), load, batch.device_positions)
    return _uploaded(torch.is_inference_mode_enabled(), device, table, settings, batch.starts, batch.shape[1])
