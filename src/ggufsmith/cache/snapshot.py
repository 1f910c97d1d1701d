"""Saves where a pass through a model stands, so that a stopped run can go on from there."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from ggufsmith.base.disks import free_bytes
from ggufsmith.base.progress import log
from ggufsmith.cache.arrays import AddArray, Array, array_writer, is_whole

_SECONDS_APART = 30
_TIMES_ITS_COST = 50  # so that saving, which one thread does alone, takes at most 2% of the time


class Resumable(Protocol):
    """A part of a snapshot, such as the hidden states of each batch."""

    def save(self) -> Iterable[Array]: ...

    def restore(self, batches: Iterable[Array]) -> None: ...


class Growing(Protocol):
    """A part to which batches are only added, and which `restore` adds to as well."""

    def __len__(self) -> int: ...

    def save(self, first: int = 0) -> Iterable[Array]: ...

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
    """Restores those of the parts that the file holds."""
    with np.load(path) as saved:
        for name, part in parts.items():
            if keys := [key for key in saved if key.startswith(f"{name} ")]:
                part.restore(saved[key] for key in keys)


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

    Hidden states are saved batch by batch, so a run with other `batch_tokens` starts anew. Each batch of the
    `growing` part is written only once. With `every_step`, saving does not wait until it is worth its time.
    """

    def __init__(
        self,
        folder: Path,
        parts: Mapping[str, Resumable],
        batch_tokens: int,
        *,
        growing: Growing | None = None,
        every_step: bool = False,
    ) -> None:
        self._path = folder / "snapshot.npz"
        self._parts = parts
        self._batch_tokens = batch_tokens
        self._growing = growing
        self._every_step = every_step
        self._pace = Pace()
        self._bounds = [0]  # of the growing part's batches that each of its files holds
        self.steps_done = 0
        if not self._open():
            self.discard()

    def _growing_path(self, first: int) -> Path:
        return self._path.with_name(f"growing-{first}.npz")

    def _open(self) -> bool:
        """Whether an earlier run has left a snapshot that this one can use."""
        if not is_whole(self._path):
            return False
        with np.load(self._path) as saved:
            if saved.get("batch tokens") != self._batch_tokens or "bounds" not in saved:
                return False
            bounds = saved["bounds"].tolist()
            if not all(is_whole(self._growing_path(first)) for first in bounds[:-1]):
                return False
            self._bounds = bounds
            self.steps_done = int(saved["done"])
        return True

    def resume(self, steps: int) -> int:
        """Puts the parts back as they were, and gives how many of the pass's `steps` are done."""
        if self.steps_done:
            log.info(f"resuming after step {self.steps_done} of {steps}")
            restore_parts(self._path, self._parts)
        if self._growing is not None:
            for first in self._bounds[:-1]:
                restore_parts(self._growing_path(first), {"batch": self._growing})
        return self.steps_done

    @property
    def is_due(self) -> bool:
        """Whether `offer` would take a new snapshot. The disk needs room for that beside the last one."""
        if not (self._every_step or self._pace.is_due):
            return False
        return not self._path.exists() or self._path.stat().st_size < free_bytes(self._path.parent)

    def _save_growing(self) -> bool:
        """Saves the growing part's new batches, and says whether all of its batches are on disk."""
        first = self._bounds[-1]
        if self._growing is None or len(self._growing) == first:
            return True
        path = self._growing_path(first)
        with suppress(OSError):  # a killed run may have left one with other batches
            path.unlink()
        with array_writer(path) as add:
            for index, x in enumerate(self._growing.save(first)):
                add(f"batch {index}", x)
        if path.exists():
            self._bounds.append(len(self._growing))
        return path.exists()

    def offer(self, steps_done: int) -> None:
        """Takes a new snapshot, if one is due."""
        if not self.is_due:
            return
        with self._pace.saving():
            if not self._save_growing():
                return
            with array_writer(self._path) as add:
                add("done", np.array(steps_done))
                add("batch tokens", np.array(self._batch_tokens))
                add("bounds", np.array(self._bounds))
                save_parts(add, self._parts)

    def discard(self) -> None:
        for path in (self._path, *self._path.parent.glob("growing-*.npz")):
            if path.exists():
                path.unlink()
