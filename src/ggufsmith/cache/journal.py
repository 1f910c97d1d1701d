"""What a pass through a model has made so far, kept so that another run can go on from its last layer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path

from ggufsmith.base.progress import log
from ggufsmith.cache.arrays import AddArray, array_writer, is_whole
from ggufsmith.cache.snapshot import Pace, Resumable, restore_parts, save_parts
from ggufsmith.cache.store import own_files


class Journal:
    """Each of the `layers` has a file of results, and the head counts as one more. `done` of them are
    finished. The states of the `sweeps` are kept now and then, and a run goes on from the last of those."""

    def __init__(self, folder: Path, layers: int, sweeps: Mapping[str, Resumable]) -> None:
        self._folder, self._layers, self._sweeps = folder, layers, sweeps
        self.broken, self._pace = False, Pace()
        self.done = len([*takewhile(is_whole, map(self.results, count()))])
        while sweeps and 0 < self.done <= layers and not is_whole(self._states(self.done)):
            self.done -= 1
        self._saved = self.done

    @property
    def complete(self) -> bool:
        return self.done > self._layers

    def results(self, depth: int) -> Path:
        return self._folder / f"{depth}.npz"

    def _states(self, depth: int) -> Path:
        return self._folder / f"before-{depth}.npz"

    def resume(self) -> None:
        """Puts the sweeps back where they were."""
        if self.done:
            log.info(f"resuming after layer {min(self.done, self._layers)} of {self._layers}")
        if self._sweeps and self.done and not self.complete:
            restore_parts(self._states(self.done), self._sweeps)

    @contextmanager
    def layer(self) -> Iterator[AddArray]:
        """Takes the next layer's results. From the first that the cache cannot hold, none is kept."""
        if self.broken:
            yield lambda name, array: None
            return
        with array_writer(self.results(self.done)) as add:
            yield add
        self.broken = not self.results(self.done).exists()
        if self.broken:
            return
        self.done += 1
        if self._sweeps and not self.complete:
            if not self._pace.is_due:
                return
            with self._pace.saving(self._states(self.done)) as add:
                save_parts(add, self._sweeps)
            self.broken = not self._states(self.done).exists()
        if not self.broken:
            self._states(self._saved).unlink(missing_ok=True)
            self._saved = self.done

    def discard(self) -> None:
        for path in own_files(self._folder):
            path.unlink()
