"""The rows of Parquet and Arrow files, as the values that JSON would hold."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, check_nesting, parse_json

_BATCH = 64  # rows
_ARROW_FILE = b"ARROW1"  # the start of the format with a footer; `datasets` writes the one without


def _as_json(value: Any, kind: pyarrow.DataType, label: str) -> Any:
    """A value of that Arrow type. A struct loses its nulls, since it has every field that any row has."""
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return parse_json(value, label, "Correct it.")
    if pyarrow.types.is_struct(kind):
        fields = (field for field in kind if value[field.name] is not None)
        return {field.name: _as_json(value[field.name], field.type, label) for field in fields}
    if pyarrow.types.is_map(kind):
        return {str(key): _as_json(item, kind.item_type, label) for key, item in value}
    if isinstance(value, list) and pyarrow.types.is_nested(kind):
        return [_as_json(item, kind.value_type, label) for item in value]
    if isinstance(value, str | bytes | int | float | list):
        return value
    return str(value)  # a date or a decimal, as a CSV has it


def _rows(
    batches: Iterable[pyarrow.RecordBatch], path: Path, columns: Container[str]
) -> Iterator[tuple[str, object]]:
    """Each row with its place. A nested column that is not among `columns` only says True where it is filled,
    since embeddings and token ids take long to convert."""
    number = 0
    for batch in batches:
        cells = {}
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if field.name.strip().lower() in columns or not pyarrow.types.is_nested(field.type):
                cells[field.name] = column.to_pylist(), field.type
            else:
                filled = [is_valid or None for is_valid in column.is_valid().to_pylist()]
                cells[field.name] = filled, pyarrow.bool_()
        for index in range(batch.num_rows):
            number += 1
            label = f"{path}, row {number},"
            row = {name: _as_json(values[index], kind, label) for name, (values, kind) in cells.items()}
            check_nesting(row, label, "Correct it.")
            yield f"row {number}", row


def parquet_rows(stream: Any, path: Path, columns: Container[str]) -> Iterator[tuple[str, object]]:
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        yield from _rows(file.iter_batches(_BATCH, use_threads=False), path, columns)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a valid Parquet file: {error}", DOWNLOAD_AGAIN) from error


def arrow_rows(stream: Any, path: Path, columns: Container[str]) -> Iterator[tuple[str, object]]:
    has_footer = stream.read(len(_ARROW_FILE)) == _ARROW_FILE
    stream.seek(0)
    try:
        if has_footer:
            file = pyarrow.ipc.open_file(stream)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        slices = (batch.slice(start, _BATCH) for batch in batches for start in range(0, len(batch), _BATCH))
        yield from _rows(slices, path, columns)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a valid Arrow file: {error}", DOWNLOAD_AGAIN) from error
