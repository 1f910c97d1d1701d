"""The quantized model while it is being made: its partial files, which are also the record that a run resumes
from.

The files are hidden beside the output, and take their names when the last tensor is written. A small progress
file lists the finished tensors, each with a checksum, once those are safely on disk.
"""

import glob
import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.outputs import OutputFile, create_output
from ggufsmith.base.progress import log, progress
from ggufsmith.base.records import read_record, write_record
from ggufsmith.base.unfinished_run import Fingerprint
from ggufsmith.convert.widening import widened_tensor
from ggufsmith.formats.blocks import F32, NVFP4
from ggufsmith.formats.gguf_writer import GgufLayout, ShardWriter
from ggufsmith.formats.source import Layout, LazyTensor
from ggufsmith.quant.tensor_scales import scale_name


def _stem(output: Path) -> str:
    """How the names of an output's partial files begin. The digest tells long names apart."""
    return f".{output.name[:48]}.{hashlib.sha256(os.fsencode(output.name)).hexdigest()[:8]}"


def partial_files(output: Path) -> list[Path]:
    """The files that a stopped run has left for this output, with its progress file."""
    return sorted(output.parent.glob(f"{glob.escape(_stem(output))}.*.unfinished"))


@dataclass
class _Checksum:
    """The checksum of a tensor that was written in tiles of up to `tile_rows`, in any order."""

    tile_rows: int = 0
    value: int = 0

    def add(self, start: int, rows: Bytes) -> None:
        self.tile_rows = max(self.tile_rows, len(rows))
        self.value ^= zlib.crc32(rows.reshape(-1).data, start & 0xFFFFFFFF)


class QuantizedModel(Mapping[str, LazyTensor]):
    """The finished tensors of the model that goes to `output`, by name. NVFP4 comes times its scale.

    `sizes` are those of all its files, of which some are the `shards`. It goes on from a stopped run with the
    same `fingerprint` and the same headers, and discards any other. `groups_done` counts the layer groups
    that calibration is done with. The caller holds the output's lock.
    """

    def __init__(
        self,
        output: Path,
        shards: Mapping[Path, GgufLayout],
        sizes: Mapping[Path, int],
        fingerprint: Fingerprint,
    ) -> None:
        self._output = output
        self._fingerprint = fingerprint
        self._headers = hashlib.sha256(b"".join(shard.header for shard in shards.values())).hexdigest()
        self._progress_path = output.with_name(f"{_stem(output)}.progress.unfinished")
        self.temporaries = {
            path: path.with_name(f"{_stem(output)}.{number}.unfinished") for number, path in enumerate(sizes)
        }
        self.files = {path: OutputFile(path, temporary) for path, temporary in self.temporaries.items()}
        self._sizes = sizes
        self._shards = shards
        self._start_empty()

    def _start_empty(self) -> None:
        self.writer = ShardWriter(self._shards, self.files)
        self._checksums: dict[str, _Checksum] = {}
        self._unsynced: set[Path] = set()
        self.groups_done = 0

    def open(self) -> None:
        """Takes over a stopped run's files, or creates new ones."""
        if self._resume():
            log.info(
                f"resuming with the {len(self)} of {len(self.writer.homes)} tensors that a stopped run wrote"
            )
        else:
            self.discard()
            self._start_empty()
            for path, temporary in self.temporaries.items():
                create_output(temporary, path, self._sizes[path]).close()
        self.writer.write_headers()

    def _resume(self) -> bool:
        """Whether the files hold what the progress file says, which is then taken as written."""
        record = read_record(self._progress_path)
        if record.get("headers") != self._headers or not self._fingerprint.matches(record):
            return False
        for path, temporary in self.temporaries.items():
            if not temporary.is_file() or temporary.stat().st_size != self._sizes[path]:
                return False
        with progress("Checking the stopped run's work", len(record["tensors"])) as advance:
            for name, (tile_rows, value) in record["tensors"].items():
                self._checksums[name] = self._checksum_on_disk(name, tile_rows)
                if self._checksums[name].value != value:
                    log.warning(f"{name} in the stopped run's file is damaged, so the file is made again")
                    return False
                self.writer.missing_rows[name] = 0
                advance(1)
        self.groups_done = record["groups"]
        return True

    def _checksum_on_disk(self, name: str, tile_rows: int) -> _Checksum:
        layout = self._layout(name)
        height = layout.rows // layout.matrices
        checksum = _Checksum()
        for top in range(0, layout.rows, height):
            for start in range(top, top + height, tile_rows):
                checksum.add(start, self.writer.read(name, start, min(start + tile_rows, top + height)))
        return checksum

    def _layout(self, name: str) -> Layout:
        return self._shards[self.writer.homes[name]].tensors[name]

    def __getitem__(self, name: str) -> LazyTensor:
        if self.writer.missing_rows[name]:
            raise KeyError(name)
        layout = self._layout(name)
        stored = LazyTensor(layout.shape, layout.type, partial(self.writer.read, name))
        return widened_tensor(stored, self[scale_name(name)], F32) if layout.type == NVFP4 else stored

    def __iter__(self) -> Iterator[str]:
        return (name for name, missing in self.writer.missing_rows.items() if not missing)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def write(self, name: str, start: int, rows: Bytes) -> None:
        """Writes a tile [rows, row_bytes]. A tensor's tiles are equally high, but for each matrix's last."""
        self.writer.write(name, start, rows)
        self._checksums.setdefault(name, _Checksum()).add(start, rows)
        self._unsynced.add(self.writer.homes[name])

    def commit(self, groups_done: int | None = None) -> None:
        """Makes the finished tensors safe, so that a later run does not round them again."""
        if groups_done is not None:
            self.groups_done = max(self.groups_done, groups_done)
        while self._unsynced:
            self.files[self._unsynced.pop()].sync()
        tensors = {name: astuple(self._checksums[name]) for name in self}
        write_record(
            self._progress_path,
            **self._fingerprint.fields,
            headers=self._headers,
            groups=self.groups_done,
            tensors=tensors,
        )

    @property
    def is_resumable(self) -> bool:
        """Whether anything was committed, and the files still have their hidden names."""
        return all(path.exists() for path in (self._progress_path, *self.temporaries.values()))

    def discard(self) -> None:
        """Removes all partial files of this output."""
        for path in partial_files(self._output):
            with suppress(OSError):
                path.unlink()
