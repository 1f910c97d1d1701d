"""The fields of a GGUF file's header, read within limits that docs/reference/limits.md states."""

import struct

import numpy as np

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, InputFile
from ggufsmith.formats.blocks import TYPES_BY_ID
from ggufsmith.formats.metadata import DTYPES, Kind, Value
from ggufsmith.formats.source import Layout

MOST_HEADER_BYTES = 1 << 27
MOST_ITEMS = 1 << 22  # in all arrays together
MOST_STRING_BYTES = 1 << 26
MOST_NAME_BYTES = (1 << 16) - 1

_WINDOW = 1 << 16  # bytes


def _plain_strings(window: bytes, most: int) -> tuple[list[str], int]:
    """The whole strings that a window starts with, and the bytes that they take, with no loop in Python.

    A string of 1 to 255 bytes, none of them zero, starts where a zero follows another byte. If the window
    holds any other kind, the result is empty.
    """
    data = np.frombuffer(window, np.uint8)
    starts = np.flatnonzero((data[:-8] != 0) & (data[1:-7] == 0))[:most]
    ends = starts + 8 + data[starts]
    count = int(np.argmin(np.append(ends <= len(data), False)))
    if not count:
        return [], 0
    starts, ends, end = starts[:count], ends[:count], int(ends[count - 1])
    lengths = np.ndarray(len(data) - 7, "<u8", window, strides=(1,))[starts]
    is_chain = starts[0] == 0 and np.array_equal(starts[1:], ends[:-1]) and lengths.max() < 256
    if not is_chain or np.count_nonzero(data[:end]) != end - 7 * count:
        return [], 0
    text = data[:end].copy()
    text[starts] = 0
    return str(text.data, "utf-8", "surrogateescape").split("\0" * 8)[1:], end


class Header:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        self.position = 0
        self._window = b""
        self._window_start = 0
        self._items = 0

    def damaged(self, what: str) -> InputError:
        return InputError(f"{self._file.path} is damaged: {what}", DOWNLOAD_AGAIN)

    def limit(self, count: int, what: str, most: int) -> int:
        if count > most:
            raise self.damaged(f"it declares {count:,} {what}, and the limit is {most:,}")
        return count

    def _require(self, size: int) -> None:
        if self.position + size > self._file.size:
            raise InputError(f"{self._file.path} is cut short: it ends inside its header", DOWNLOAD_AGAIN)
        self.limit(self.position + size, "bytes of header", MOST_HEADER_BYTES)

    def _peek(self, size: int) -> bytes:
        """Fewer bytes at the end of the file."""
        at = self.position - self._window_start
        if at + size > len(self._window):
            wanted = min(max(size, _WINDOW), self._file.size - self.position)
            self._window = self._file.read(self.position, wanted).tobytes()
            self._window_start = self.position
            at = 0
        return self._window[at : at + size]

    def take(self, size: int) -> bytes:
        self._require(size)
        data = self._peek(size)
        self.position += size
        return data

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def name(self) -> str:
        return self._string("bytes in a name", MOST_NAME_BYTES)

    def _string(self, what: str = "bytes in a string", most: int = MOST_STRING_BYTES) -> str:
        return self.take(self.limit(self.number(8), what, most)).decode("utf-8", "surrogateescape")

    def _strings(self, count: int) -> list[str]:
        self._require(8 * count)
        found: list[str] = []
        while len(found) < count:
            left = count - len(found)
            plain, size = _plain_strings(self._peek(min(_WINDOW, 264 * left)), left)
            self._require(size)
            self.position += size
            found += plain or [self._string() for _ in range(min(left, 1024))]
        return found

    def value(self, key: str) -> Value:
        kind = self.number(4)
        count = 1
        if is_array := kind == Kind.ARRAY:
            kind = self.number(4)
            count = self.number(8)
            self._items = self.limit(self._items + count, f"items in arrays up to {key}", MOST_ITEMS)
        if kind == Kind.STRING:
            items = self._strings(count) if is_array else [self._string()]
        elif kind in DTYPES:
            dtype = DTYPES[Kind(kind)]
            items = np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        elif kind == Kind.ARRAY:
            raise self.damaged(f"the key {key} nests arrays, which llama.cpp does not read")
        else:
            raise self.damaged(f"the key {key} has the unknown value type {kind}")
        return Value(Kind(kind), items if is_array else items[0])

    def layout(self, name: str) -> Layout:
        dimensions = self.number(4)
        if not 1 <= dimensions <= 4:
            raise self.damaged(f"{name} has {dimensions} dimensions")
        shape = struct.unpack(f"<{dimensions}Q", self.take(8 * dimensions))[::-1]
        type_id = self.number(4)
        if type_id not in TYPES_BY_ID:
            raise UnsupportedError(
                f"{name} in {self._file.path} has the unknown type {type_id}, "
                "perhaps from a fork of llama.cpp",
                "Start from the original model.",
            )
        layout = Layout(shape, TYPES_BY_ID[type_id])
        if not layout.weights or layout.columns % layout.type.size:
            raise self.damaged(f"{name} has the shape {list(shape)}, which {layout.type} cannot hold")
        return layout
