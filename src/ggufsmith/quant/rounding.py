"""Rounds tensors without running the model: in any order, a tile on each thread."""

import math
from collections import deque
from collections.abc import Container, Generator
from concurrent.futures import Future, ThreadPoolExecutor

from ggufsmith.base.progress import progress
from ggufsmith.formats.blocks import F32, MINIFLOATS, OPAQUE
from ggufsmith.formats.gguf_writer import TensorRows
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource, not_finite
from ggufsmith.kernels.codec import Encoder
from ggufsmith.quant.efforts import FAST, Effort
from ggufsmith.quant.importance import Importance
from ggufsmith.quant.method import Tile


def round_tensors(
    source: WeightSource,
    plan: Plan,
    importance: Importance,
    encoder: Encoder,
    done: Container[str] = (),
    effort: Effort = FAST,
    title: str = "Writing",
) -> Generator[TensorRows, None, None]:
    """All that are not `done`. Only a few tiles are in memory at a time."""

    def round_tile(name: str, start: int, stop: int) -> TensorRows:
        tensor, type = source.tensors[name], plan.tensors[name].type
        rows, (matrix, first) = tensor.read(start, stop), divmod(start, tensor.rows // tensor.matrices)
        if type == tensor.type:
            peak = 0 if type in (*OPAQUE, *MINIFLOATS) else encoder.transcode(rows, type, F32, None)[1]
        else:
            columns = importance[name][matrix : matrix + 1] if name in importance else None
            tile = Tile(
                name, type, slice(first, first + len(rows)), rows[None], tensor.type, encoder, columns
            )
            rounded = effort.round(tile)
            rows, peak = rounded.rows, rounded.peak
        if not math.isfinite(peak):
            raise not_finite(source, name)
        return TensorRows(name, start, rows)

    source.download()  # here, and not in a worker
    tensors = {name: tensor for name, tensor in source.tensors.items() if name not in done}
    pool, pending = ThreadPoolExecutor(encoder.threads), deque[Future[TensorRows]]()
    try:
        with progress(title, sum(tensor.weights for tensor in tensors.values())) as advance:
            for name, tensor in tensors.items():
                for start, stop in tensor.tiles(encoder.tile):
                    pending.append(pool.submit(round_tile, name, start, stop))
                    if len(pending) > 4 * encoder.threads:
                        yield pending.popleft().result()
                    advance((stop - start) * tensor.columns)
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
