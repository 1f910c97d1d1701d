"""The loop of `balanced` and `best`: each layer is calibrated, rounded and committed in turn."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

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
from ggufsmith.pipeline.layer_workers import LayerWorkers
from ggufsmith.quant.efforts import Effort, Reads
from ggufsmith.quant.importance import note_coverage
from ggufsmith.quant.model import QuantizedModel
from ggufsmith.quant.rotation import rotations_of
from ggufsmith.runtime.model import Model


def _open_calibration(
    stack: ExitStack, model: Model, chunks: Chunks, plan: Plan, effort: Effort, quantized: QuantizedModel
) -> Calibration:
    """Hessians come from the cache, if a job has left them there.

    Those of a rounded model are never stored.
    """
    if effort.reads == Reads.UPSTREAM_ERROR:
        original = Capture(model, chunks, plan.tensors, beside_rounded=True)
        return RoundedCalibration(original, quantized, rotations_of(plan))
    with ExitStack() as entry:
        folder = entry.enter_context(hessians_entry(model, chunks, shared=True))
        if are_stored(model, folder):
            stack.push(entry.pop_all())
            return StoredCalibration(folder)
    return OriginalCalibration(Capture(model, chunks, plan.tensors))


def quantize_layers(
    models: Sequence[Model],
    chunks: Chunks,
    plan: Plan,
    effort: Effort,
    quantized: QuantizedModel,
    reference: Reference | None,
) -> None:
    """Rounds every matrix that the calibration text reaches into `quantized`.

    `models` are the same model on each device. The original's pass for validation goes along on the first, so
    that each layer is read once for both.

    A stopped run goes on from the hidden states of its last snapshot. The layers between that and its last
    commit are run again, but are not rounded again.
    """
    reads_rounded = effort.reads == Reads.UPSTREAM_ERROR
    if reads_rounded:  # each layer then needs the one before it
        models = models[:1]
    model = models[0]
    groups = layer_groups(model)
    with ExitStack() as stack:
        calibration = _open_calibration(stack, model, chunks, plan, effort, quantized)
        tokens = len(chunks) * len(chunks[0])
        workers = LayerWorkers(models, plan, quantized, tokens, reads_rounded=reads_rounded)
        stack.enter_context(closing(workers))

        types = {name: choice.type.name for name, choice in plan.tensors.items()}
        settings = chunks, types, effort.name, model.ops.round_activations, [*calibration.parts]
        folder = stack.enter_context(model.cache_entry("resume", *settings))
        parts = {**calibration.parts, "experts": workers.experts_seen}
        snapshot = Snapshot(folder, parts, model.batch_tokens)
        if quantized.groups_done == len(groups):
            snapshot.discard()
            return
        first = snapshot.resume(len(groups)) if snapshot.steps_done <= quantized.groups_done else 0

        with progress("Rounding", sum(map(len, groups[first:]))) as advance:
            for index, depths in enumerate(groups[first:], first):
                on_device = workers.model_for(index)
                its_next = [later.start for later in groups[index + len(models) :][:1]]
                on_device.read_ahead(depths.start, *its_next)
                workers.round(index, calibration.advance(on_device, depths, its_next, advance))
                if reference:
                    reference.advance(depths)
                if snapshot.is_due:
                    workers.finish()  # a snapshot that is ahead of the file is of no use
                    snapshot.offer(index + 1)
            workers.finish()
        for each in models:
            each.read_ahead()
        snapshot.discard()

    seen = np.concatenate([np.empty(0, bool), *workers.experts_seen.values()])
    note_coverage(int(seen.sum()), len(seen))
