"""The loop of `balanced`, `best` and streaming: each layer is calibrated, rounded and committed in turn."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing

import numpy as np

from ggufsmith.base.progress import progress
from ggufsmith.cache.snapshot import Resumable, Snapshot
from ggufsmith.calibrate.calibration import Calibration, NoCalibration, OriginalCalibration
from ggufsmith.calibrate.capture import Capture, layer_groups
from ggufsmith.calibrate.stored_hessians import StoredCalibration, are_stored, hessians_entry
from ggufsmith.calibrate.upstream_error import RoundedCalibration
from ggufsmith.data.chunks import Chunks
from ggufsmith.pipeline.layer_workers import LayerWorkers
from ggufsmith.pipeline.partial_file import PartialFile
from ggufsmith.quant.efforts import Reads
from ggufsmith.quant.importance import note_coverage
from ggufsmith.quant.rotation import rotations_of
from ggufsmith.runtime.follower import Follower
from ggufsmith.runtime.model import Model


def _open_calibration(stack: ExitStack, model: Model, chunks: Chunks, file: PartialFile) -> Calibration:
    """The calibration that a file's effort needs. Hessians come from the cache, if a job has left them there.

    Those of a rounded model are never stored.
    """
    if not file.takes_hessians:
        return NoCalibration()
    plan = file.plan
    if file.effort.reads == Reads.UPSTREAM_ERROR:
        original = Capture(model, chunks, plan.tensors, beside_rounded=True)
        return RoundedCalibration(original, file.quantized, rotations_of(plan))
    with ExitStack() as entry:
        folder = entry.enter_context(hessians_entry(model, chunks, shared=True))
        if are_stored(model, folder):
            stack.push(entry.pop_all())
            return StoredCalibration(folder)
    return OriginalCalibration(Capture(model, chunks, plan.tensors))


def _open_snapshot(
    stack: ExitStack,
    model: Model,
    chunks: Chunks,
    files: Sequence[PartialFile],
    own_parts: Mapping[str, Resumable],
    followers: Sequence[Follower],
) -> Snapshot:
    types = [{name: choice.type.name for name, choice in file.plan.tensors.items()} for file in files]
    efforts = [file.effort.name for file in files]
    settings = chunks, types, efforts, model.ops.round_activations, [*own_parts]
    folder = stack.enter_context(model.cache_entry("resume", *settings))
    parts = dict(own_parts)
    if model.source.stream:  # or a follower can catch up for less than saving it costs
        for follower in followers:
            parts.update(follower.parts)
    return model.snapshot(folder, parts)


def quantize_layers(
    models: Sequence[Model], chunks: Chunks, files: Sequence[PartialFile], followers: Sequence[Follower]
) -> None:
    """Rounds every matrix that the calibration text reaches, into all `files` at once.

    `models` are the same model on each device. The `followers` go along on the first, so that each layer is
    read once for all. From a streamed model, all else in a layer is written on the way too.

    A stopped run goes on from the hidden states of its last snapshot. The layers between that and its last
    commit are run again, but are not rounded again.
    """
    hardest = max(files, key=lambda file: file.effort.reads)
    reads_rounded = hardest.effort.reads == Reads.UPSTREAM_ERROR
    if reads_rounded:  # each layer then needs the one before it
        assert len(files) == 1
        models = models[:1]
    model = models[0]
    is_streamed = model.source.stream is not None
    groups = layer_groups(model)
    with ExitStack() as stack:
        calibration = _open_calibration(stack, model, chunks, hardest)
        workers = LayerWorkers(models, files, sum(map(len, chunks)), reads_rounded=reads_rounded)
        stack.enter_context(closing(workers))

        parts = {**calibration.parts, "experts": workers.experts_seen}
        snapshot = _open_snapshot(stack, model, chunks, files, parts, followers)
        groups_done = min(file.quantized.groups_done for file in files)
        if groups_done == len(groups):
            snapshot.discard()
            return
        first = snapshot.resume(len(groups)) if snapshot.steps_done <= groups_done else 0

        stride = 1 if is_streamed else len(models)  # a stream has one window for all devices
        with progress("Quantizing the layers", sum(map(len, groups[first:]))) as advance:
            for index, depths in enumerate(groups[first:], first):
                on_device = workers.model_for(index)
                its_next = [later.start for later in groups[index + stride :][:1]]
                on_device.read_ahead(depths.start, *its_next)
                if is_streamed:
                    names = on_device.names_at(depths)
                    on_device.check_tensors(names, None)
                    workers.round_to_nearest(on_device, names)
                workers.round(index, calibration.advance(on_device, depths, its_next, advance))
                for follower in followers:
                    follower.advance(depths)
                if snapshot.is_due and index + 1 < len(groups):
                    workers.finish()  # a snapshot that is ahead of the files is of no use
                    snapshot.offer(index + 1)
            workers.finish()
        for each in models:
            each.read_ahead()
        snapshot.discard()

    seen = np.concatenate([np.empty(0, bool), *workers.experts_seen.values()])
    note_coverage(int(seen.sum()), len(seen))
