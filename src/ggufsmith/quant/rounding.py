"""Rounds a model's tensors to their planned types, a tile at a time."""

import math
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from ggufsmith.base.progress import log
from ggufsmith.formats.blocks import BF16, F32, MXFP4
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource, for_each_tile, not_finite
from ggufsmith.kernels.codec import Encoder
from ggufsmith.quant.importance import Importance

_LARGEST_HALF = 65504


def round_tensors(
    source: WeightSource, plan: Plan, importance: Importance, encoder: Encoder, write: WriteRows
) -> None:
    """Each thread reads, rounds and writes its own tiles, so memory does not grow with the model."""
    peaks: dict[str, float] = {}

    def round_tile(name: str, start: int, stop: int) -> None:
        tensor, type = source.tensors[name], plan.tensors[name].type
        rows = tensor.read(start, stop)
        columns = importance[name][start * tensor.matrices // tensor.rows] if name in importance else None
        copied = type == tensor.type
        rounded, peak = encoder.transcode(rows, tensor.type, F32 if copied else type, columns)
        if not math.isfinite(peak):
            raise not_finite(source, name)
        if not copied:
            peaks[name] = max(peak, peaks.get(name, 0))
        write(name, start, rows if copied else rounded)

    pool = ThreadPoolExecutor(encoder.threads)
    pending: deque[Future[None]] = deque()

    def submit(name: str, start: int, stop: int) -> None:
        pending.append(pool.submit(round_tile, name, start, stop))
        if len(pending) > 8 * encoder.threads:
            pending.popleft().result()

    try:
        for_each_tile(source, "Writing", submit, encoder.tile)
        for future in pending:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    warn_of_clipping(plan, peaks)


def warn_of_clipping(plan: Plan, peaks: Mapping[str, float]) -> None:
    for name, peak in peaks.items():
        if peak > _LARGEST_HALF and (type := plan.tensors[name].type) not in (F32, BF16, MXFP4):
            log.warning(f"{name} has values up to {peak:.3g}, which {type} may clip; BF16 holds them")
