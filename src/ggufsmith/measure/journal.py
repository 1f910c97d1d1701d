"""What a walk through a model has made so far, kept so that another run can go on from its last layer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from ggufsmith.base.progress import log
from ggufsmith.base.store import own_files
from ggufsmith.formats.array_file import AddArray, array_writer, is_whole
from ggufsmith.measure.recording import Walk
from ggufsmith.runtime.states import States


class Streaming(Protocol):
    stream: States


class Journal:
    """Each of the `layers` has a file of results, and the head counts as one more. `done` of them are
    finished. The states of whatever is `streaming` are kept beside the last, under those names."""

    def __init__(self, folder: Path, layers: int, streaming: Mapping[str, Streaming]) -> None:
        self._folder, self._layers, self._streaming = folder, layers, streaming
        self.broken = False
        self.done = len([*takewhile(is_whole, map(self.results, count()))])
        while streaming and 0 < self.done <= layers and not is_whole(self._streams(self.done)):
            self.done -= 1

    @property
    def complete(self) -> bool:
        return self.done > self._layers

    def results(self, depth: int) -> Path:
        return self._folder / f"{depth}.npz"

    def _streams(self, depth: int) -> Path:
        return self._folder / f"before-{depth}.npz"

    def resume(self, walk: Walk | None) -> None:
        """Puts the streams back as they were."""
        if self.done:
            log.info(f"resuming after layer {min(self.done, self._layers)} of {self._layers}")
        if walk and self.done and not self.complete:
            with np.load(self._streams(self.done)) as saved:
                for name, owner in self._streaming.items():
                    batches = (torch.from_numpy(saved[f"{name} {i}"]) for i in range(len(walk.spans)))
                    owner.stream = walk.keep(map(walk.model.ops.place, batches))

    @contextmanager
    def layer(self) -> Iterator[AddArray]:
        """Takes the next layer's results. From the first that the cache cannot hold, none is kept."""
        if self.broken:
            yield lambda name, array: None
            return
        with array_writer(self.results(self.done)) as add:
            yield add
        self.broken = not self.results(self.done).exists()
        self.done += not self.broken
        if self._streaming and not (self.complete or self.broken):
            with array_writer(self._streams(self.done)) as add:
                for name, owner in self._streaming.items():
                    for index, x in enumerate(owner.stream):
                        add(f"{name} {index}", x.cpu().numpy())
            self.broken = not self._streams(self.done).exists()
        if not self.broken:
            self._streams(self.done - 1).unlink(missing_ok=True)

    def discard(self) -> None:
        for path in own_files(self._folder):
            path.unlink()
