"""Rounds a model's tensors to their planned types, a tile at a time."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from ggufsmith.formats.blocks import F32, OPAQUE, refuse_clipping
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource, for_each_tile, not_finite
from ggufsmith.kernels.codec import Encoder
from ggufsmith.quant.importance import Importance


def round_tensors(
    source: WeightSource, plan: Plan, importance: Importance, encoder: Encoder, write: WriteRows
) -> None:
    """Each thread reads, rounds and writes its own tiles, so memory does not grow with the model."""

    def round_tile(name: str, start: int, stop: int) -> None:
        tensor, type = source.tensors[name], plan.tensors[name].type
        rows = tensor.read(start, stop)
        if type in OPAQUE:
            write(name, start, rows)
            return
        columns = importance[name][start * tensor.matrices // tensor.rows] if name in importance else None
        copied = type == tensor.type
        rounded, peak = encoder.transcode(rows, tensor.type, F32 if copied else type, columns)
        if not math.isfinite(peak):
            raise not_finite(source, name)
        if not copied:
            refuse_clipping(name, type, peak)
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
