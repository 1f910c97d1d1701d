"""The errors that the library raises. Each says what is wrong, where, and what to do next."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class GgufsmithError(Exception):
    """A refused input or a failure. `message` says what is wrong, and `hint` what to do about it."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nHint: {self.hint}" if self.hint else self.message


class InputError(GgufsmithError):
    """A model, imatrix or text is missing, damaged or does not fit the others."""


class DownloadError(InputError):
    """The Hub did not give a part of an input. That is no fault of the input, so a run can be resumed."""


class UnsupportedError(GgufsmithError):
    """An input is valid, but uses something that ggufsmith does not implement."""


class OptionError(GgufsmithError):
    """An argument is invalid, or contradicts another."""


class OutputError(GgufsmithError):
    """An output cannot be written."""


def explain(error: Exception) -> tuple[str, str]:
    """Any error, as one line and a hint."""
    if isinstance(error, GgufsmithError):
        return error.message, error.hint
    if isinstance(error, MemoryError):
        return "out of memory", "Lower --memory, --context or --threads."
    if isinstance(error, OSError):
        return str(error), "Check that path and its disk."
    return repr(error), "This is a fault in ggufsmith. Run the file's `quantize` command to see where."


def nearest(word: str, choices: Iterable[str]) -> str:
    """A hint that names the choices closest to a mistyped word, or else all of them."""
    known = {choice.lower(): choice for choice in choices}
    close = [known[match] for match in difflib.get_close_matches(word.lower(), known)]
    return f"Did you mean {' or '.join(close)}?" if close else f"Choose from {', '.join(known.values())}."


def listing(names: Sequence[str], most: int = 4) -> str:
    """The first few of many names, for a one-line message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def require_at_least(least: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value < least:
            raise OptionError(f"{name} is {value}, but must be at least {least}", f"Raise --{name}.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's complaints about a file into an OutputError."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {error.strerror}", "Fix that, or choose another place."
        ) from error
