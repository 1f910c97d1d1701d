"""The containers that people keep data in. Each is read as a stream, by a library."""

import bz2
import csv
import gzip
import lzma
import re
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
from ggufsmith.data.json_stream import json_values

PIECE = 1 << 14  # bytes
_HIDDEN = "desktop.ini", "thumbs.db"  # by Windows, which does not mark them with a dot
_IMAGES = ".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"
_BOOKKEEPING = "dataset_info.json", "dataset_infos.json", "dataset_dict.json"
_DOCUMENT = re.compile(r"\.|(licen[cs]e|readme|requirements|state)\.", re.IGNORECASE)
_EXCEL_SEPARATOR = re.compile(r"sep=.\n")  # a line that some programs put first, for Excel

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


def is_bookkeeping_name(name: str) -> bool:
    """Whether a file of that name in a dataset's repository describes the data, and holds none."""
    return name in _BOOKKEEPING or bool(_DOCUMENT.match(name))


def _is_bookkeeping(file: Path) -> bool:
    """Whether a file is one that the `datasets` library keeps beside the data."""
    if file.name in _BOOKKEEPING:
        return True
    is_state_or_cache = file.name == "state.json" or file.match("cache-*.arrow")
    return is_state_or_cache and file.with_name("dataset_info.json").exists()


def text_files(path: Path) -> list[Path]:
    """A file, or the visible files under a folder, but for images and the bookkeeping of `datasets`."""
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.is_file() and file.name.lower() not in _HIDDEN)
    found = (file for file in found if file.suffix.lower() not in _IMAGES and not _is_bookkeeping(file))
    found = (file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))
    return sorted(found, key=lambda file: file.parts)  # Windows would sort paths without regard to case


def _suffixes(path: Path) -> tuple[str, str]:
    """The suffixes of a file's container and of its compression. Whatever is no other container is text."""
    compression = path.suffix.lower() if path.suffix.lower() in _COMPRESSIONS else ""
    container = (path.with_suffix("") if compression else path).suffix.lower()
    return container if container in _TABLES else ".txt", compression


def container_suffix(path: Path) -> str:
    """The end of a file's name that says how the file is read."""
    return "" if path.is_dir() else "".join(_suffixes(path))


def is_data_name(name: str) -> bool:
    """Whether a name ends as that of a text or a table does, compressed or not."""
    return name.lower().endswith("".join(_suffixes(Path(name))))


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


def _drained(pieces: list[str]) -> str:
    """Joins pieces and lets go of them, so that a long line is not held twice."""
    text = "".join(pieces)
    pieces.clear()
    return text


def _lines(path: Path) -> Iterator[str]:
    """A file's lines, with their line ends."""
    begun: list[str] = []
    for piece in read_pieces(path):
        *whole, rest = piece.split("\n")
        for line in whole:
            begun += [line, "\n"]
            yield _drained(begun)
        begun.append(rest)
        if len(begun) * PIECE > MOST_JSON_BYTES:
            raise InputError(
                f"{path} has a line of over {MOST_JSON_BYTES:,} bytes", "Put a record on each line."
            )
    yield _drained(begun)


def _json_lines(path: Path, columns: Container[str]) -> Rows:
    hint = "Each line must hold one whole record. A file in another layout needs a name in .json."
    for number, line in enumerate(_lines(path), 1):
        if line and not line.isspace():
            yield f"line {number}", parse_json(line, f"{path}, line {number},", hint)


def _json(path: Path, columns: Container[str]) -> Rows:
    for number, value in enumerate(json_values(read_pieces(path), path), 1):
        yield f"record {number}", value


def _csv(path: Path, columns: Container[str], one_column_delimiter: str = "\0") -> Rows:
    """The rows under a header, which names the columns and shows what separates them.

    A CSV with one column has no separator, so its cells may hold commas without quotes, as a spreadsheet that
    separates with semicolons writes them.
    """
    lines = _lines(path)
    skipped = 0
    for header in lines:
        if header.strip() and not _EXCEL_SEPARATOR.fullmatch(header):
            break
        skipped += 1
    csv.field_size_limit(MOST_JSON_BYTES)
    delimiter = max(one_column_delimiter + ",;\t", key=header.count)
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


def _parquet(path: Path, columns: Container[str]) -> Rows:
    from ggufsmith.data.arrow_rows import parquet_rows

    with _opened(path) as stream:
        yield from parquet_rows(stream, path, columns)


def _arrow(path: Path, columns: Container[str]) -> Rows:
    from ggufsmith.data.arrow_rows import arrow_rows

    with _opened(path) as stream:
        yield from arrow_rows(stream, path, columns)


_TABLES: dict[str, Callable[[Path, Container[str]], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": partial(_csv, one_column_delimiter="\t"),
    ".parquet": _parquet,
    ".arrow": _arrow,
    ".feather": _arrow,
}


def read_rows(path: Path, columns: Container[str]) -> Rows:
    """A table's values, with every field that they have. Only `columns`, in lower case, must keep theirs."""
    return _TABLES[_suffixes(path)[0]](path, columns)
