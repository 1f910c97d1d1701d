"""The containers that people keep data in. Each is read as a stream, by a library."""

import bz2
import csv
import gzip
import lzma
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import (
    DOWNLOAD_AGAIN,
    MOST_JSON_BYTES,
    decoded,
    parse_json,
    reading,
    refuse_stand_in,
)

PIECE = 1 << 14  # bytes
_HIDDEN = "desktop.ini", "thumbs.db"  # by Windows, which does not mark them with a dot
_PICTURES = ".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"

# Each value of a file, and where it stands, as in "line 3".
Rows = Iterator[tuple[str, object]]


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path.open("rb"), compression="zstd")


_COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def text_files(path: Path) -> list[Path]:
    """A file, or the visible files under a folder, but for pictures."""
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.is_file() and file.name.lower() not in _HIDDEN)
    found = (file for file in found if file.suffix.lower() not in _PICTURES)
    return sorted(
        file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def _suffixes(path: Path) -> tuple[str, str]:
    """Of its container and of its compression. Whatever is no other container is text."""
    compression = path.suffix.lower() if path.suffix.lower() in _COMPRESSIONS else ""
    container = (path.with_suffix("") if compression else path).suffix.lower()
    return container if container in _TABLES else ".txt", compression


def container_suffix(path: Path) -> str:
    """All of its name that says how it is read."""
    return "" if path.is_dir() else "".join(_suffixes(path))


def is_table(path: Path) -> bool:
    """Whether it holds records, and not running text."""
    return _suffixes(path)[0] in _TABLES


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.is_file():  # a pipe can be read only once
        refuse_stand_in(path)
    with reading(path):
        try:
            with _COMPRESSIONS.get(_suffixes(path)[1], partial(Path.open, mode="rb"))(path) as stream:
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(f"{path} is cut short or damaged: {error}", DOWNLOAD_AGAIN) from error


def read_pieces(path: Path) -> Iterator[str]:
    with _opened(path) as stream:
        yield from decoded(iter(partial(stream.read, PIECE), b""), path)


def _lines(path: Path) -> Iterator[str]:
    """With their ends."""
    begun: list[str] = []
    for piece in read_pieces(path):
        *whole, rest = piece.split("\n")
        for line in whole:
            yield "".join([*begun, line, "\n"])
            begun.clear()
        begun.append(rest)
        if len(begun) * PIECE > MOST_JSON_BYTES:
            raise InputError(
                f"{path} has a line of over {MOST_JSON_BYTES:,} bytes", "Put a record on each line."
            )
    yield "".join(begun)


def _json_lines(path: Path, columns: Container[str]) -> Rows:
    hint = "Each line must hold one whole record. A file in another layout needs a name in .json."
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, f"{path}, line {number},", hint)


def _json(path: Path, columns: Container[str]) -> Rows:
    """The items of an array, or objects one after another."""
    import ijson

    pieces = read_pieces(path)
    if not (first := next((piece for piece in pieces if piece.strip()), "")):
        return
    stream = ijson.from_iter(piece.encode() for piece in chain([first], pieces) if piece)
    prefix, number = "item" if first.lstrip()[0] == "[" else "", 0
    try:
        for number, value in enumerate(ijson.items(stream, prefix, multiple_values=True, use_float=True), 1):
            yield f"record {number}", value
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}, record {number + 1}, is not valid JSON: {cause}", "Correct it.") from error


def _csv(path: Path, columns: Container[str]) -> Rows:
    """Its first line names the columns, and shows what separates them."""
    lines, skipped = _lines(path), 0
    for skipped, header in enumerate(lines):  # noqa: B007
        if header.strip():
            break
    csv.field_size_limit(MOST_JSON_BYTES)
    delimiter = max(",;\t", key=header.count)
    reader = csv.reader(
        chain([header], lines), delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True
    )
    try:
        names = next(reader, [])
        for cells in (cells for cells in reader if "".join(cells).strip()):
            place = f"line {skipped + reader.line_num}"
            if any(cells[len(names) :]):
                raise InputError(
                    f"{path}, {place}, has {len(cells)} cells, and the first line names {len(names)}",
                    "The first line must name the columns, and a cell with a separator in it needs quotes.",
                )
            yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        place = f"line {skipped + reader.line_num}"
        raise InputError(f"{path}, {place}, is not valid CSV: {error}", "Check its quotes.") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives every row each field that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _parquet(path: Path, columns: Container[str]) -> Rows:
    import pyarrow.parquet

    with _opened(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            wanted = [name for name in file.schema_arrow.names if name.strip().lower() in columns]
            batches = file.iter_batches(64, columns=wanted or None, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"row {number}", {key: _without_nulls(value) for key, value in row.items()}
        except pyarrow.ArrowException as error:
            raise InputError(f"{path} is not a sound Parquet file: {error}", DOWNLOAD_AGAIN) from error


_TABLES: dict[str, Callable[[Path, Container[str]], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}


def read_rows(path: Path, columns: Container[str]) -> Rows:
    """Other `columns` than these, in lower case, may be left out."""
    return _TABLES[_suffixes(path)[0]](path, columns)
