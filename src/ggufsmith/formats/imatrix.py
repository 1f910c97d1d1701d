"""An importance matrix: for each weight matrix, the summed squares of each of its input columns.

llama.cpp has two files for it: GGUF, and the older .dat.
"""

import io
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError, listing
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, reading, refuse_stand_in
from ggufsmith.base.outputs import write_atomically
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.gguf_reader import MOST_ENTRIES, is_gguf, read_gguf_file
from ggufsmith.formats.gguf_writer import GgufLayout, gguf_writer
from ggufsmith.formats.metadata import Kind, Metadata, Value
from ggufsmith.formats.source import WeightSource, constant_tensor

# The label of an imatrix that came from no file.
COMPUTED = "computed imatrix"


@dataclass(frozen=True)
class Entry:
    """One tensor's sums of squared inputs.

    `sums` is [matrices, columns], over `counts` [matrices] tokens. A .dat file does not say where one expert
    ends, so its entries are one long row.
    """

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
    """One imatrix from several, as if their texts had been one."""
    entries: dict[str, Entry] = {}
    for part in parts:
        for name, entry in part.entries.items():
            known = entries.get(name)
            if known is not None:
                fewer, rows = sorted((len(known.counts), len(entry.counts)))
                if known.sums.size != entry.sums.size or fewer not in (1, rows):
                    raise InputError(
                        f"{part.label} has {entry.sums.size} values for {name}, "
                        f"but an earlier input has {known.sums.size}",
                        "Merge only imatrix files of one model.",
                    )
                known = known.as_rows(rows)
                entry = entry.as_rows(rows)
                entry = Entry(known.sums + entry.sums, known.counts + entry.counts)
            entries[name] = entry
    datasets = tuple(name for part in parts for name in part.datasets)
    size = parts[0].chunk_size
    chunks = round(sum(part.chunks * part.chunk_size for part in parts) / size)
    return Imatrix(parts[0].label, entries, datasets, chunks, size)


# A .dat file counts calls, not tokens, and does not record how long one was.
_DAT_CHUNK_SIZE = 512

MOST_VALUES = 1 << 28  # in all entries together
MOST_DAT_NAME_BYTES = 1 << 16

_MAKE_ONE = "Make one with the `imatrix` command."


def holds_imatrix(source: WeightSource) -> bool:
    return source.metadata.find("general.type", str) == "imatrix"


def is_imatrix(path: Path) -> bool:
    """Whether this is meant as an imatrix rather than a model. A .dat file has no signature."""
    if not path.is_file():
        return False
    return holds_imatrix(read_gguf_file(path)) if is_gguf(path) else path.suffix.lower() != ".gguf"


def read_imatrix(path: Path) -> Imatrix:
    refuse_stand_in(path)
    imatrix = _read_gguf(path) if is_gguf(path) else _read_dat(path)
    bad = [name for name, entry in imatrix.entries.items() if not _is_sound(entry)]
    if bad:
        raise InputError(f"{path} has negative or non-finite values for {listing(bad)}", _MAKE_ONE)
    if bad := [name for name, entry in imatrix.entries.items() if entry.sums[entry.counts == 0].any()]:
        raise InputError(
            f"{path} has sums over no tokens for {listing(bad)}", f"{DOWNLOAD_AGAIN} {_MAKE_ONE}"
        )
    return imatrix


def _is_sound(entry: Entry) -> bool:
    with np.errstate(all="ignore"):
        return all(
            np.all(np.isfinite(part) & (part >= 0)) for part in (entry.sums, entry.counts, entry.means())
        )


def _require_few(path: Path, count: int, what: str, most: int) -> int:
    if count > most:
        raise InputError(
            f"{path} is damaged, or is not an imatrix: "
            f"it declares {count:,} {what}, and the limit is {most:,}",
            _MAKE_ONE,
        )
    return count


def write_imatrix(imatrix: Imatrix, path: Path, *, force: bool = True) -> None:
    """Writes an imatrix as a GGUF, or in the older format if the name ends in .dat."""
    (_write_dat if path.suffix.lower() == ".dat" else _write_gguf)(imatrix, path, force)


def _read_gguf(path: Path) -> Imatrix:
    source = read_gguf_file(path)
    if not holds_imatrix(source):
        raise InputError(f"{path} is a GGUF file, but not an imatrix", _MAKE_ONE)
    _require_few(path, sum(tensor.weights for tensor in source.tensors.values()), "values", MOST_VALUES)

    def values(name: str) -> Floats:
        if name not in source.tensors or source.tensors[name].type != F32:
            raise InputError(f"{path} lacks the F32 tensor {name}", _MAKE_ONE)
        return source.tensors[name].read_all().view(np.float32).reshape(-1)

    entries = {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in source.tensors):
        sums = values(f"{name}.in_sum2")
        counts = values(f"{name}.counts")
        if len(sums) % len(counts):
            raise InputError(f"{path} has {len(sums)} sums for {len(counts)} counts in {name}", _MAKE_ONE)
        entries[name] = Entry(sums.reshape(len(counts), -1), counts)
    read = source.metadata.read
    datasets = tuple(map(str, read("imatrix.datasets", list, [])))
    chunk_size = read("imatrix.chunk_size", int, 0) or _DAT_CHUNK_SIZE
    chunks = read("imatrix.chunk_count", int, 0)
    if not all(0 <= number < 2**31 for number in (chunks, chunk_size)):
        raise InputError(f"{path} is damaged: it states {chunks} chunks of {chunk_size} tokens", _MAKE_ONE)
    return Imatrix(str(path), entries, datasets, chunks, chunk_size)


def _write_gguf(imatrix: Imatrix, path: Path, force: bool) -> None:
    metadata = Metadata()
    metadata.put("general.type", "imatrix")
    metadata["imatrix.datasets"] = Value(Kind.STRING, list(imatrix.datasets) or ["unknown"])
    metadata.put("imatrix.chunk_count", imatrix.chunks)
    metadata.put("imatrix.chunk_size", imatrix.chunk_size)
    tensors = {}
    for name, entry in sorted(imatrix.entries.items()):
        tensors[f"{name}.in_sum2"] = constant_tensor(entry.sums)
        tensors[f"{name}.counts"] = constant_tensor(entry.counts[:, None])
    with gguf_writer(path, GgufLayout(metadata, tensors), force=force) as write:
        for name, tensor in tensors.items():
            write(name, 0, tensor.read_all())


def _read_dat(path: Path) -> Imatrix:
    with reading(path):
        size = path.stat().st_size
        stream = path.open("rb")

    def take(count: int) -> bytes:
        if count > size - stream.tell():
            raise InputError(f"{path} is cut short, or is not an imatrix", f"{DOWNLOAD_AGAIN} {_MAKE_ONE}")
        return stream.read(count)

    def number(what: str, least: int = 0, most: int = 2**31 - 1) -> int:
        value = int.from_bytes(take(4), "little")
        if value < least:
            raise InputError(
                f"{path} is damaged, or is not an imatrix: it declares no {what}",
                f"{DOWNLOAD_AGAIN} {_MAKE_ONE}",
            )
        return _require_few(path, value, what, most)

    def string(least: int) -> str:
        return take(number("bytes in a name", least, MOST_DAT_NAME_BYTES)).decode(errors="replace")

    entries: dict[str, Entry] = {}
    chunks = 0
    dataset = ""
    total = 0
    with stream:
        for _ in range(number("entries", 1, MOST_ENTRIES)):
            name = string(1)
            if name in entries:
                raise InputError(f"{path} is damaged: the entry {name} occurs twice", _MAKE_ONE)
            calls = number("calls") or 1
            count = number("values", 1)
            total = _require_few(path, total + count, "values", MOST_VALUES)
            with np.errstate(all="ignore"):  # bad values are named by the caller
                sums = np.frombuffer(take(4 * count), np.float32)[None] * np.float32(_DAT_CHUNK_SIZE)
            entries[name] = Entry(sums, np.array([calls * _DAT_CHUNK_SIZE], np.float32))
        if stream.tell() < size:
            chunks = number("chunks")
            dataset = string(0)
        if stream.tell() < size and not (chunks or dataset):
            raise InputError(f"{path} looks like an unfinished download: it ends in zeros", DOWNLOAD_AGAIN)
    return Imatrix(str(path), entries, (dataset,) if dataset else (), chunks, _DAT_CHUNK_SIZE)


def _write_dat(imatrix: Imatrix, path: Path, force: bool) -> None:
    out = io.BytesIO()

    def string(text: str) -> bytes:
        data = text.encode(errors="surrogateescape")
        return struct.pack("<i", len(data)) + data

    out.write(struct.pack("<i", len(imatrix.entries)))
    for name, entry in sorted(imatrix.entries.items()):
        calls = max(1, math.ceil(entry.counts.max() / imatrix.chunk_size))
        out.write(string(name) + struct.pack("<ii", calls, entry.sums.size))
        out.write((entry.means() * np.float32(calls)).tobytes())
    out.write(struct.pack("<i", imatrix.chunks) + string(imatrix.datasets[0] if imatrix.datasets else ""))
    write_atomically(path, out.getvalue(), force=force)
