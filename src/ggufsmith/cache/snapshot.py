"""Saves where a pass through a model stands, so that a stopped run can go on from there."""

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
_TIMES_ITS_COST = 50  # so that saving, which one thread does alone, takes at most 2% of the time


class Resumable(Protocol):
    """A part of a snapshot, such as the hidden states of each batch."""

    def save(self) -> Iterable[Array]: ...

    def restore(self, batches: Iterable[Array]) -> None: ...


class Table(dict[str, Array]):
    """Arrays by name, which a snapshot can hold."""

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
    """Says when it is worth saving again."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _SECONDS_APART

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Times one saving, which sets when the next is due."""
        start = time.monotonic()
        yield
        end = time.monotonic()
        self._due = end + max(_SECONDS_APART, _TIMES_ITS_COST * (end - start))


class Snapshot:
    """The `parts` of a pass, in a cache entry. `steps_done` counts the steps that an earlier run saved.

    Hidden states are saved batch by batch, so a run with other `batch_tokens` starts anew.
    """

    def __init__(self, folder: Path, parts: Mapping[str, Resumable], batch_tokens: int) -> None:
        self._path = folder / "snapshot.npz"
        self._parts = parts
        self._batch_tokens = batch_tokens
        self._pace = Pace()
        self.steps_done = 0
        if is_whole(self._path):
            with np.load(self._path) as saved:
                if saved.get("batch tokens") == batch_tokens:
                    self.steps_done = int(saved["done"])

    def resume(self, steps: int) -> int:
        """Puts the parts back as they were, and gives how many of the pass's `steps` are done."""
        if self.steps_done:
            log.info(f"resuming after step {self.steps_done} of {steps}")
            restore_parts(self._path, self._parts)
        return self.steps_done

    @property
    def is_due(self) -> bool:
        """Whether the last snapshot is old enough for `offer` to take a new one."""
        return self._pace.is_due

    def offer(self, steps_done: int) -> None:
        """Takes a new snapshot, if the last one is old enough."""
        if self.is_due:
            with self._pace.saving(), array_writer(self._path) as add:
                add("done", np.array(steps_done))
                add("batch tokens", np.array(self._batch_tokens))
                save_parts(add, self._parts)

    def discard(self) -> None:
        if self._path.exists():
            self._path.unlink()
