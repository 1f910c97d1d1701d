"""Where a pass stands, for one whose results come only at its end."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np

from ggufsmith.base.progress import log
from ggufsmith.cache.arrays import AddArray, Array, array_writer, is_whole

_SECONDS_APART = 30
_TIMES_ITS_COST = 20  # so that saving takes at most a twentieth of the time


class Resumable(Protocol):
    """Such as hidden states, batch by batch."""

    def save(self) -> Iterable[Array]: ...

    def restore(self, batches: Iterable[Array]) -> None: ...


class Table(dict[str, Array]):
    def save(self) -> Iterator[Array]:
        yield np.array(json.dumps([*self]))
        yield from self.values()

    def restore(self, batches: Iterable[Array]) -> None:
        names, *arrays = batches
        self.update(zip(json.loads(str(names)), arrays, strict=True))


def save_parts(add: AddArray, parts: Mapping[str, Resumable]) -> None:
    for name, part in parts.items():
        for index, x in enumerate(part.save()):
            add(f"{name} {index}", x)


def restore_parts(path: Path, parts: Mapping[str, Resumable]) -> None:
    with np.load(path) as saved:
        for name, part in parts.items():
            part.restore(saved[key] for key in saved if key.startswith(f"{name} "))


class Pace:
    """Says when it is worth saving states again."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _SECONDS_APART

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def saving(self, path: Path) -> Iterator[AddArray]:
        start = time.monotonic()
        with array_writer(path) as add:
            yield add
        self._due = (now := time.monotonic()) + max(_SECONDS_APART, _TIMES_ITS_COST * (now - start))


class Snapshot:
    """Of the `parts`, in a cache entry. An earlier run's was taken after `done` steps."""

    def __init__(self, folder: Path, parts: Mapping[str, Resumable]) -> None:
        self._path, self._parts, self.done = folder / "snapshot.npz", parts, 0
        self._pace = Pace()
        if is_whole(self._path):
            with np.load(self._path) as saved:
                self.done = int(saved["done"])

    def resume(self, steps: int) -> int:
        """Puts the parts back as they were, and gives the steps that are done."""
        if self.done:
            log.info(f"resuming after step {self.done} of {steps}")
            restore_parts(self._path, self._parts)
        return self.done

    def offer(self, done: int) -> None:
        """Takes a new one, if the last is old enough."""
        if self._pace.is_due:
            with self._pace.saving(self._path) as add:
                add("done", np.array(done))
                save_parts(add, self._parts)

    def discard(self) -> None:
        if self._path.exists():
            self._path.unlink()
