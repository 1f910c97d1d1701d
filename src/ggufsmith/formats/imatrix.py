"""An importance matrix: for each weight matrix, the summed squares of each of its input columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError

# The label of an imatrix that came from no file.
COMPUTED = "computed imatrix"


@dataclass(frozen=True)
class Entry:
    """`sums` is [matrices, columns], over `counts` [matrices] tokens. A .dat file does not say where
    one expert ends, so its entries are one long row."""

    sums: Floats
    counts: Floats

    def means(self) -> Floats:
        """Each column's importance. An expert that saw no token gets a neutral one."""
        counts = self.counts[:, None]
        return np.where(counts > 0, self.sums / np.where(counts > 0, counts, 1), np.float32(1))

    def as_rows(self, rows: int) -> "Entry":
        return Entry(self.sums.reshape(rows, -1), np.repeat(self.counts, rows // len(self.counts)))


@dataclass(frozen=True)
class Imatrix:
    label: str
    entries: Mapping[str, Entry]
    datasets: tuple[str, ...]
    chunks: int
    chunk_size: int

    def coverage(self) -> tuple[int, int]:
        """How many expert matrices saw a token, and how many there are."""
        counts = [entry.counts for entry in self.entries.values() if len(entry.counts) > 1]
        return sum(int((row > 0).sum()) for row in counts), sum(map(len, counts))


def merge(parts: Sequence[Imatrix]) -> Imatrix:
    """As if their texts had been one."""
    entries: dict[str, Entry] = {}
    for part in parts:
        for name, entry in part.entries.items():
            if (known := entries.get(name)) is not None:
                fewer, rows = sorted((len(known.counts), len(entry.counts)))
                if known.sums.size != entry.sums.size or fewer not in (1, rows):
                    raise InputError(
                        f"{part.label} has {entry.sums.size} values for {name}, "
                        f"but an earlier input has {known.sums.size}",
                        "Merge only imatrix files of one model.",
                    )
                known, entry = known.as_rows(rows), entry.as_rows(rows)
                entry = Entry(known.sums + entry.sums, known.counts + entry.counts)
            entries[name] = entry
    datasets = tuple(name for part in parts for name in part.datasets)
    size = parts[0].chunk_size
    chunks = round(sum(part.chunks * part.chunk_size for part in parts) / size)
    return Imatrix(parts[0].label, entries, datasets, chunks, size)
