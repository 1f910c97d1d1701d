"""Progress of long work. The library is silent unless `show_progress` is in force; its notes go to
the `ggufsmith` logger."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta

Advance = Callable[[float], None]

log = logging.getLogger("ggufsmith")

_shown = ContextVar("progress is shown", default=False)
_SECONDS_BETWEEN_LINES = 10
_TITLE_WIDTH = 31


@contextmanager
def show_progress() -> Iterator[None]:
    """Within this block, long work shows its progress and the time left on standard error."""
    token = _shown.set(True)
    try:
        yield
    finally:
        _shown.reset(token)


@contextmanager
def _logging_only(is_kept: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    log.addFilter(is_kept)
    try:
        yield
    finally:
        log.removeFilter(is_kept)


def without_notes() -> AbstractContextManager[None]:
    """A block in which only warnings are logged."""
    return _logging_only(lambda record: record.levelno >= logging.WARNING)


def without_repeats() -> AbstractContextManager[None]:
    """A block in which each message is logged only once."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    return _logging_only(is_new)


def progress_is_shown() -> bool:
    return _shown.get()


def no_progress(amount: float) -> None:
    """Stands for the progress of work that shows none."""


def progress(title: str, total: float) -> AbstractContextManager[Advance]:
    """One stage of work. Call what it yields with each amount done."""
    if not (total and progress_is_shown()):
        return nullcontext(no_progress)
    return _bar(title, total) if sys.stderr.isatty() else _lines(title, total)


@contextmanager
def _bar(title: str, total: float) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = (
        f"{title:<{_TITLE_WIDTH}}",
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)
        bar.update(task, completed=total)  # a total may be an upper bound, or a sum of floats


@contextmanager
def _lines(title: str, total: float) -> Iterator[Advance]:
    """Progress for a log file: a line now and then."""
    start = time.monotonic()
    due = start + 1
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal due, done
        done += amount
        now = time.monotonic()
        can_estimate = done >= total / 100 or now >= start + _SECONDS_BETWEEN_LINES
        if now >= due and 0 < done < total and can_estimate:
            left = timedelta(seconds=round((now - start) * (total - done) / done))
            print(f"{title}: {done / total:.0%}, {left} left", file=sys.stderr)
            due = now + _SECONDS_BETWEEN_LINES

    yield advance
    print(f"{title}: 100%, done in {time.monotonic() - start:.1f} s", file=sys.stderr)
