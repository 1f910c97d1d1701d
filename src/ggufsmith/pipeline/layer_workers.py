"""Who rounds each layer: one device, or several GPUs in turn. The disk is written behind them."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.write_behind import WriteBehind
from ggufsmith.cache.snapshot import Table
from ggufsmith.calibrate.calibration import InputGroup
from ggufsmith.formats.plan import is_rounded
from ggufsmith.formats.roles import Role
from ggufsmith.pipeline.partial_file import PartialFile
from ggufsmith.quant.layerwise import GroupQuantizer, Recipient
from ggufsmith.quant.rounding import round_tensors
from ggufsmith.runtime.model import Model


class LayerWorkers:
    """Rounds layer groups into the `files`, and commits them in order.

    `models` are the same model on each device, and the groups go round them. Where there are several, each
    has a thread that gives it its work. Calibration has that many `tokens`. If it `reads_rounded` tensors,
    each is on disk before the next input group is asked for.
    """

    def __init__(
        self, models: Sequence[Model], files: Sequence[PartialFile], tokens: int, *, reads_rounded: bool
    ) -> None:
        self.experts_seen = Table()
        self._files = files
        self._reads_rounded = reads_rounded
        self._disk = WriteBehind(models[0].memory.pending_blocks)
        self._written_before = {file: set(file.quantized) for file in files}
        recipients = [
            Recipient(file.plan, partial(self._write, file), set(file.quantized))
            for file in files
            if file.takes_hessians
        ]
        self._quantizers = [GroupQuantizer(model, recipients, tokens, self.experts_seen) for model in models]
        self._threads = ThreadPoolExecutor(len(models))
        self._in_flight = deque[tuple[int, Future[None]]]()  # by each layer group's index

    def _write(self, file: PartialFile, name: str, start: int, rows: Bytes) -> None:
        self._disk.submit(partial(file.quantized.write, name, start, rows), rows.nbytes)

    def _commit(self, index: int) -> None:
        for file in self._files:
            self._disk.submit(partial(file.quantized.commit, groups_done=index + 1))

    def round_to_nearest(self, model: Model, names: Iterable[str]) -> None:
        """Writes those of the tensors that GPTQ does not round, while the model has them at hand."""
        source = model.source
        tensors = {name: source.tensors[name] for name in names}
        only_looked_up = {Role.EMBEDDING.tensor()} - {model.used_head}
        for file in self._files:
            by_gptq = {name for name in tensors if is_rounded(source, file.plan, name)} - only_looked_up
            done = self._written_before[file] | (by_gptq if file.takes_hessians else set())
            own = replace(source, tensors=tensors)
            with closing(
                round_tensors(own, file.plan, file.importance, model.ops.encoder, done, None)
            ) as tiles:
                for tile in tiles:
                    self._write(file, *tile)

    def _quantizer_of(self, index: int) -> GroupQuantizer:
        return self._quantizers[index % len(self._quantizers)]

    def _commit_oldest(self) -> None:
        index, rounding = self._in_flight.popleft()
        rounding.result()
        self._commit(index)

    def model_for(self, index: int) -> Model:
        """The model on the device of the layer group with that index, once that device is free."""
        if len(self._in_flight) == len(self._quantizers):
            self._commit_oldest()
        return self._quantizer_of(index).model

    def _round_all(self, index: int, groups: Iterable[InputGroup]) -> None:
        with torch.inference_mode():
            for group in groups:
                self._quantizer_of(index).quantize(group)
                if self._reads_rounded:
                    self._disk.flush()

    def round(self, index: int, groups: Iterable[InputGroup]) -> None:
        """Rounds a layer group's matrices. With several GPUs, it returns once the text has passed through."""
        if len(self._quantizers) == 1:
            self._round_all(index, groups)
            self._commit(index)
        else:
            self._in_flight.append((index, self._threads.submit(self._round_all, index, [*groups])))

    def finish(self) -> None:
        """Waits until every layer group so far is committed."""
        while self._in_flight:
            self._commit_oldest()
        self._disk.flush()

    def close(self) -> None:
        self._threads.shutdown()
        self._disk.close()
