"""A sample of a dataset on the Hub, as one local file. Little more than the sample is downloaded."""

import io
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any

from ggufsmith.base.errors import InputError, OptionError, writing
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of
from ggufsmith.base.sizes import format_size
from ggufsmith.convert.remote_file import RemoteFile
from ggufsmith.data.files import container_suffix, is_table, read_pieces, read_rows
from ggufsmith.data.hub_datasets import HubDataset
from ggufsmith.data.sampling import spread

_MOST_BYTES = 10**9
_MOST_PLACES = 8  # files or row groups, whose beginnings make the sample
_PARQUET_BUFFER = 1 << 18  # bytes of a column in one request
_PARQUET_BATCH = 32  # rows


class _Seekable(io.RawIOBase):
    """A remote file for a reader that seeks."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, max(0, min(len(buffer), self._file.size - self._position)))
        buffer[: len(data)] = data.data
        self._position += len(data)
        return len(data)


class _EveryColumn:
    def __contains__(self, name: object) -> bool:
        return True


def _evenly(count: int, most: float) -> list[int]:
    """Up to `most` indices below `count`, spread evenly, in order."""
    return sorted(islice(spread(count, 0), int(min(count, most))))


def _parquet_batches(file: RemoteFile, size: float, places: float) -> Iterator[Any]:
    """About `size` bytes of rows, from the beginnings of up to so many row groups."""
    import pyarrow.parquet

    reader = pyarrow.parquet.ParquetFile(_Seekable(file), buffer_size=_PARQUET_BUFFER, pre_buffer=False)
    groups = _evenly(reader.num_row_groups, places)
    for group in groups:
        taken = 0
        for batch in reader.iter_batches(_PARQUET_BATCH, row_groups=[group], use_threads=False):
            yield batch
            taken += batch.nbytes
            if taken >= size / len(groups):
                break


def _write_parquet(files: Sequence[RemoteFile], size: float, out: IO[bytes]) -> None:
    import pyarrow.parquet

    places = max(1, _MOST_PLACES // len(files)) if math.isfinite(size) else math.inf
    writer = None
    for file in files:
        try:
            for batch in _parquet_batches(file, size / len(files), places):
                writer = writer or pyarrow.parquet.ParquetWriter(out, batch.schema)
                writer.write_batch(batch)
        except (pyarrow.ArrowException, ValueError) as error:
            raise InputError(f"cannot read {file.path} as Parquet: {error}", "Name another file.") from error
    if writer is None:
        raise InputError(f"{files[0].path} has no rows", "Name another file.")
    writer.close()


def _lines_of(path: Path) -> Iterator[str]:
    """A table's records as lines of JSON, or a text in pieces."""
    if not is_table(path):
        yield from read_pieces(path)
        return
    for _, row in read_rows(path, _EveryColumn()):
        yield json.dumps(row, ensure_ascii=False, default=str) + "\n"


def _before_the_cut(lines: Iterator[str]) -> Iterator[str]:
    """The lines of a file's beginning, without the last, which may be a part. The cut itself is no error."""
    pairs = pairwise(lines)
    yield from (line for line, _ in islice(pairs, 1))  # an error this early is the file's own
    with suppress(InputError):
        yield from (line for line, _ in pairs)


def _write_beginnings(files: Sequence[RemoteFile], size: float, out: IO[bytes], folder: Path) -> None:
    """Writes the beginning of each file, whatever its container and its compression."""
    for file in files:
        wanted = int(min(file.size, size / len(files)))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path = Path(scratch, Path(file.name).name)
            with path.open("wb") as beginning:
                beginning.writelines(file.pieces(0, wanted))
            lines = _lines_of(path)
            out.writelines(
                line.encode() for line in (lines if wanted == file.size else _before_the_cut(lines))
            )
        out.write(b"\n")


def local_sample(dataset: HubDataset, purpose: str, size: float) -> Path:
    """A file with about `size` bytes of the dataset, or all of it. It stays among the Hub client's assets."""
    from huggingface_hub import cached_assets_path

    files = dataset.files(purpose)
    total = sum(file.size for file in files)
    if min(total, size) > _MOST_BYTES:
        raise OptionError(
            f"this run would take {format_size(int(min(total, size)))} of {dataset.label}, "
            f"and the limit is {format_size(_MOST_BYTES)}",
            "Give a number of chunks, with --chunks or, under a gate, --validation-chunks.",
        )
    if total <= size:
        size = math.inf
    else:
        files = [files[index] for index in _evenly(len(files), _MOST_PLACES)]
    first = Path(files[0].name)
    suffix = container_suffix(first)
    if suffix != ".parquet":
        suffix = ".jsonl" if is_table(first) else ".txt"
    key = key_of([(file.commit, file.name) for file in files], str(size))
    folder = Path(cached_assets_path("ggufsmith", dataset.id, key))
    path = folder / f"{dataset.id.rpartition('/')[2]}{suffix}"
    if path.exists():
        return path

    part = f"a sample of about {format_size(int(size))}" if math.isfinite(size) else "all"
    log.info(f"downloading {part} of the {format_size(total)} in {dataset.label}, from {files[0].name} on")
    with writing(path), tempfile.TemporaryDirectory(dir=folder) as scratch:
        unfinished = Path(scratch, "sample")
        with unfinished.open("wb") as out:
            if suffix == ".parquet":
                _write_parquet(files, size, out)
            else:
                _write_beginnings(files, size, out, Path(scratch))
        unfinished.replace(path)
    return path
