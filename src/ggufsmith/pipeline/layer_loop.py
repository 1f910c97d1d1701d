"""The loop of `balanced` and `best`: each layer is calibrated, rounded and committed before the next."""

from contextlib import ExitStack

import numpy as np

from ggufsmith.base.progress import progress
from ggufsmith.cache.snapshot import Snapshot
from ggufsmith.calibrate.calibration import Calibration, OriginalCalibration
from ggufsmith.calibrate.capture import Capture, layer_groups
from ggufsmith.calibrate.stored_hessians import StoredCalibration, are_stored, hessians_entry
from ggufsmith.calibrate.upstream_error import RoundedCalibration
from ggufsmith.data.chunks import Chunks
from ggufsmith.evaluate.validation import Reference
from ggufsmith.formats.plan import Plan
from ggufsmith.quant.efforts import Effort, Reads
from ggufsmith.quant.importance import note_coverage
from ggufsmith.quant.layerwise import GroupQuantizer
from ggufsmith.quant.model import QuantizedModel
from ggufsmith.runtime.model import Model


def _open_calibration(
    stack: ExitStack, model: Model, chunks: Chunks, plan: Plan, effort: Effort, quantized: QuantizedModel
) -> Calibration:
    """Hessians come from the cache, if a job has left them there.

    Those of a rounded model are never stored.
    """
    if effort.reads == Reads.UPSTREAM_ERROR:
        return RoundedCalibration(Capture(model, chunks, plan.tensors, exact=True), quantized)
    with ExitStack() as entry:
        folder = entry.enter_context(hessians_entry(model, chunks, shared=True))
        if are_stored(model, folder):
            stack.push(entry.pop_all())
            return StoredCalibration(folder, model.ops.algebra)
    return OriginalCalibration(Capture(model, chunks, plan.tensors))


def quantize_layers(
    model: Model,
    chunks: Chunks,
    plan: Plan,
    effort: Effort,
    quantized: QuantizedModel,
    reference: Reference | None,
) -> None:
    """Rounds every matrix that the calibration text reaches into `quantized`.

    The original's pass for validation goes along, so that each layer is read once for both.

    A stopped run goes on from the hidden states of its last snapshot. The layers between that and its last
    commit are run again, but are not rounded again.
    """
    groups = layer_groups(model)
    with ExitStack() as stack:
        calibration = _open_calibration(stack, model, chunks, plan, effort, quantized)
        quantizer = GroupQuantizer(model, plan, quantized, tokens=len(chunks) * len(chunks[0]))

        types = {name: choice.type.name for name, choice in plan.tensors.items()}
        settings = chunks, types, effort.name, model.ops.round_activations, [*calibration.parts]
        folder = stack.enter_context(model.cache_entry("resume", *settings))
        parts = {**calibration.parts, "experts": quantizer.experts_seen}
        snapshot = Snapshot(folder, parts, model.batch_tokens)
        if quantized.groups_done == len(groups):
            snapshot.discard()
            return
        first = snapshot.resume(len(groups)) if snapshot.steps_done <= quantized.groups_done else 0

        with progress("Rounding", sum(map(len, groups[first:]))) as advance:
            for index, depths in enumerate(groups[first:], first):
                model.read_ahead(depths.start, depths.start + 1)
                for group in calibration.advance(depths, advance):
                    quantizer.quantize(group)
                if reference:
                    reference.advance(depths)
                quantized.commit(groups_done=index + 1)
                snapshot.offer(index + 1)
        model.read_ahead()
        snapshot.discard()

    seen = np.concatenate([np.empty(0, bool), *quantizer.experts_seen.values()])
    note_coverage(int(seen.sum()), len(seen))
