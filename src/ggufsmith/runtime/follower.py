"""A sweep that goes along with another pass, so that each layer is read once for both."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from ggufsmith.cache.arrays import Array
from ggufsmith.cache.snapshot import Resumable
from ggufsmith.runtime.layers.loader import NO_HOOKS, Hooks
from ggufsmith.runtime.sweep import Sweep


class Follower:
    """Moves a `sweep` through the layers that another pass has in memory, and calls `finish` at the head.

    `key` tells its text from any other's, in the snapshots of that pass. `sums` are what its `hooks` add to.
    """

    def __init__(
        self,
        key: str,
        sweep: Sweep,
        finish: Callable[[], object],
        hooks: Hooks = NO_HOOKS,
        sums: Mapping[str, Resumable] | None = None,
    ) -> None:
        self._sweep = sweep
        self._finish = finish
        self._hooks = hooks
        self.parts: dict[str, Resumable] = {f"{key}-{name}": part for name, part in (sums or {}).items()}
        self.parts[key] = self

    def advance(self, depths: range) -> None:
        """Runs those layers, if they are the next ones. A sweep that has missed some is left to run alone."""
        if self._sweep.layers_done != depths.start:
            return
        for depth in depths:
            if depth < self._sweep.model.depth:
                self._sweep.step(self._hooks)
            else:
                self._finish()

    def save(self) -> Iterator[Array]:
        yield np.array(self._sweep.layers_done)
        if self._sweep.layers_done:
            yield from self._sweep.save()

    def restore(self, batches: Iterable[Array]) -> None:
        saved = iter(batches)
        self._sweep.layers_done = int(next(saved))
        if self._sweep.layers_done:
            self._sweep.restore(saved)
