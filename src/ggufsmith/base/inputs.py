"""Reading input files."""

import codecs
import io
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import webencodings

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import InputError
from ggufsmith.base.system import host

T = TypeVar("T")
StrPath = str | os.PathLike[str]

DOWNLOAD_AGAIN = "If a download was interrupted, fetch the file again."

MOST_JSON_BYTES = 1 << 27
MOST_TOML_BYTES = 1 << 20
MOST_NESTING = 32

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONG_NUMBER = re.compile(r"\b0[xob]\w{3000}")  # Python limits only decimal ones
# Found before parsing, since tomllib's time and memory grow with the square of a key's parts.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MOST_NESTING}}}"""
)


def as_path(path: StrPath, start: Path = Path()) -> Path:
    """A path as a user gives it. A relative one begins at `start`."""
    expanded = os.path.expanduser(path)  # noqa: PTH111 (Path's own raises for an unknown user)
    return host.reachable(start / expanded)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the system's and the decoder's complaints about a file into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not {error.encoding.upper()} text: bad byte at offset {error.start}",
            "If it is text in another encoding, save it as UTF-8.",
        ) from error


class InputFile:
    """A large file, read by range from any thread.

    It is not mapped: mapped pages count as memory in use, and crash the process if the file shrinks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()
        with self._descriptor() as descriptor:
            self._opened = os.fstat(descriptor)
        self.size = self._opened.st_size

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        with reading(self.path), host.input_descriptor(self, self._absolute) as descriptor:
            yield descriptor

    def _require_unchanged(self, descriptor: int, *, is_cut_short: bool = False) -> None:
        now = os.fstat(descriptor)
        is_unchanged = (now.st_size, now.st_mtime_ns) == (self.size, self._opened.st_mtime_ns)
        if is_cut_short or not is_unchanged or not os.path.samestat(now, self._opened):
            raise InputError(
                f"{self.path} changed while it was being read", "Run again when nothing is writing to it."
            )

    def stamp(self) -> list[int]:
        """Numbers that change whenever the file's content does."""
        with self._descriptor() as descriptor:
            changed = host.change_time(descriptor)
            self._require_unchanged(descriptor)
        return [self.size, self._opened.st_mtime_ns, changed, self._opened.st_ino]

    def read(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        done = 0
        count = 1
        with self._descriptor() as descriptor:
            while done < size and count:
                count = host.read_at(descriptor, data[done : done + (1 << 30)].data, offset + done)
                done += count
            self._require_unchanged(descriptor, is_cut_short=done < size)
        return data


def refuse_stand_in(path: Path) -> None:
    """Refuses the files that a failed download leaves in place of the real one."""
    with reading(path), path.open("rb") as file:
        start = file.read(64).removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself", "Run `git lfs pull` there.")
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is an HTML page", "Download the file itself, not the page about it.")


def decoded(pieces: Iterable[bytes], path: Path) -> Iterator[str]:
    """A text file's content, with plain line ends. A byte-order mark selects the encoding, else it is
    UTF-8."""
    decoder = webencodings.IncrementalDecoder("utf-8", "strict")
    line_ends = io.IncrementalNewlineDecoder(None, True)
    end = 0
    for data in chain(filter(None, pieces), [b""]):
        end += len(data)
        with reading(path):
            try:
                text = line_ends.decode(decoder.decode(data, not data), not data)
            except UnicodeDecodeError as error:
                error.start += end - len(error.object)
                raise
        if "\0" in text:
            raise InputError(
                f"{path} is not text: zero byte at offset {end - len(data) + data.find(0)}",
                "If it is UTF-16 without a byte-order mark, save it as UTF-8.",
            )
        yield text


def read_text(path: Path) -> str:
    with reading(path):
        return "".join(decoded([path.read_bytes()], path))


def plain_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    hint = f"Correct it. {DOWNLOAD_AGAIN}"
    document = parse_json(_read_document(path, MOST_JSON_BYTES, hint), str(path), hint)
    if not isinstance(document, dict):
        raise InputError(f"{path} does not hold a JSON object", hint)
    return document


def parse_json(text: str, label: str, hint: str) -> object:
    document: object = _parse(json.loads, "JSON", text, label, hint)
    check_surrogates(document, text, label, hint)
    return document


def check_surrogates(document: object, source: str, label: str, hint: str) -> None:
    """Refuses a document whose `source` has escapes that spell no character."""
    if not _SURROGATE_ESCAPE.search(source):
        return
    if _SURROGATE.search(json.dumps(document, ensure_ascii=False, default=str, skipkeys=True)):
        raise InputError(f"{label} is not valid JSON text: it has half of a surrogate pair", hint)


def read_toml(path: Path, hint: str) -> dict[str, Any]:
    """The content of a TOML file. `hint` says what the file should hold."""
    text = _read_document(path, MOST_TOML_BYTES, hint)
    if _DEEP_KEY.search(text):
        raise _too_deep(str(path), hint)
    if _LONG_NUMBER.search(text):
        raise _too_long(str(path), hint)
    return _parse(tomllib.loads, "TOML", text, str(path), hint)


def _read_document(path: Path, most: int, hint: str) -> str:
    refuse_stand_in(path)
    with reading(path):
        size = path.stat().st_size
    if size > most:
        raise InputError(f"{path} has {size:,} bytes, and the limit is {most:,}", hint)
    return read_text(path)


def _too_deep(label: str, hint: str) -> InputError:
    return InputError(f"{label} is nested too deeply: the limit is {MOST_NESTING} levels", hint)


def _too_long(label: str, hint: str) -> InputError:
    return InputError(f"{label} holds a number with thousands of digits", hint)


def _parse(loads: Callable[[str], T], language: str, text: str, label: str, hint: str) -> T:
    try:
        document = loads(text)
    except RecursionError:
        raise _too_deep(label, hint) from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{label} is not valid {language}: {error}", hint) from error
    except ValueError as error:  # Python's own limit on the digits of an integer
        raise _too_long(label, hint) from error
    check_nesting(document, label, hint)
    return document


def check_nesting(document: object, label: str, hint: str) -> None:
    """Refuses a document with more than `MOST_NESTING` levels of lists and objects."""
    level: list[Any] = [[document]]
    for _ in range(MOST_NESTING + 1):
        members = (member for item in level for member in (item.values() if type(item) is dict else item))
        level = [member for member in members if type(member) in (dict, list)]
        if not level:
            return
    raise _too_deep(label, hint)
