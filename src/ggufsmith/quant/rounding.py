"""Rounds tensors to nearest without running the model, a tile on each thread."""

import math
from collections import deque
from collections.abc import Container, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import no_progress, progress
from ggufsmith.formats.blocks import F32, MINIFLOATS, OPAQUE, refuse_clipping
from ggufsmith.formats.gguf_writer import TensorRows
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.roles import layer_of
from ggufsmith.formats.source import WeightSource, not_finite
from ggufsmith.kernels.codec import Encoder, decode
from ggufsmith.quant.importance import Importance
from ggufsmith.quant.methods.rtn import round_to_nearest
from ggufsmith.quant.tensor import QuantizedTensor
from ggufsmith.quant.tensor_scales import is_scaled, measure_scales, scale_name, scale_rows

_TILES_FOR_A_THREAD = 4  # that may wait in memory


def round_tensors(
    source: WeightSource,
    plan: Plan,
    importance: Importance,
    encoder: Encoder,
    done: Container[str] = (),
    title: str | None = "Writing the tensors",
) -> Generator[TensorRows, None, None]:
    """The rows of all tensors that are not `done`, in the plan's types. Each weight is checked on the way.

    Without a `title`, no progress is shown.
    """

    def round_tile(name: str, start: int, stop: int, scales: Floats | None) -> TensorRows:
        assert not plan.rotates(name), f"{name} is to be rotated, which takes error feedback"
        tensor = source.tensors[name]
        type = plan.tensors[name].type
        rows = tensor.read(start, stop)
        if type != tensor.type:
            matrix = start // (tensor.rows // tensor.matrices)
            columns = importance[name][matrix] if name in importance else None
            stored = QuantizedTensor(tensor.type, rows[None])
            if scales is not None:
                scaled = decode(rows, tensor.type) / scales[matrix]
                stored = QuantizedTensor(F32, scaled.view(np.uint8)[None])
            rounded, amax = round_to_nearest(stored, type, columns, encoder)
            [rows] = rounded.rows
            refuse_clipping(name, type, amax)
        elif type in (*OPAQUE, *MINIFLOATS):
            amax = 0
        else:
            _, amax = encoder.transcode(rows, type, F32, None)
        if not math.isfinite(amax):
            raise not_finite(source, name)
        return TensorRows(name, start, rows)

    source.download()  # here, and not in a worker
    tensors = {name: tensor for name, tensor in source.tensors.items() if name not in done}
    pool = ThreadPoolExecutor(encoder.threads)
    pending = deque[Future[TensorRows]]()
    try:
        weights = sum(tensor.weights for tensor in tensors.values())
        with progress(title, weights) if title else nullcontext(no_progress) as advance:
            layer = None
            for name, tensor in tensors.items():
                # A stream drops a layer when the next is read, so no slow thread may still need it then.
                while source.stream and pending and layer_of(name) != layer:
                    yield pending.popleft().result()
                layer = layer_of(name)
                scales = measure_scales(tensor, pool.map) if is_scaled(source, plan, name) else None
                if scales is not None and scale_name(name) not in done:
                    yield scale_rows(name, scales)
                for start, stop in tensor.tiles(encoder.tile):
                    pending.append(pool.submit(round_tile, name, start, stop, scales))
                    if len(pending) > _TILES_FOR_A_THREAD * encoder.threads:
                        yield pending.popleft().result()
                    advance((stop - start) * tensor.columns)
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
