"""Benchmarks of choosing, in llama-perplexity's three formats, and the tokens that it scores in each."""

import csv
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import reading, refuse_stand_in
from ggufsmith.data.files import read_pieces
from ggufsmith.data.passages import Passage
from ggufsmith.data.replies import shared_start
from ggufsmith.tokenizer.encoder import Tokenizer

_MOST_ANSWERS = 100
_SHORT_END = 3  # tokens, from the blank on

# The mean log-probability of what these score is the answer's.
Answer = list[Passage]


@dataclass(frozen=True)
class Task:
    """A multiple-choice question.

    Each of the `answers` stands between the text `before` and any `after`. `right` has their indices.
    """

    place: str
    before: str
    answers: Sequence[str]
    right: Sequence[int]
    after: str | None = None


def _lines(path: Path) -> list[str]:
    """Spaces in a line count, as they do for llama-perplexity."""
    lines = "".join(read_pieces(path)).split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def _hellaswag(path: Path) -> Iterator[Task]:
    hint = (
        "Each task has six lines: its context, the right ending's number from 0 to 3, and the four endings."
    )
    lines = _lines(path)
    for at in range(0, len(lines), 6):
        context, *rest = lines[at : at + 6]
        if len(rest) < 5 or rest[0].strip() not in ("0", "1", "2", "3"):
            raise InputError(f"{path} has no HellaSwag task at line {at + 1}", hint)
        yield Task(f"{path}, line {at + 1}", f"{context} ", rest[1:], [int(rest[0])])


def _winogrande(path: Path) -> Iterator[Task]:
    hint = "Each line has an index, a sentence with a _, two choices, and 1 or 2, with commas between."
    lines = _lines(path)
    delimiter = max(",;\t", key=lambda mark: sum(line.count(mark) >= 4 for line in lines))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    is_first = True
    try:
        for cells in filter(any, ([cell.strip() for cell in row] for row in rows)):
            match cells:
                case [_, sentence, one, other, "1" | "2" as right, *_] if "_" in sentence:
                    before, _, after = sentence.partition("_")
                    yield Task(f"{path}, line {rows.line_num}", before, [one, other], [int(right) - 1], after)
                case [_, _, _, _, heading, *_] if is_first and heading.isidentifier():
                    pass
                case _:
                    raise csv.Error
            is_first = False
    except csv.Error as error:
        raise InputError(f"{path} has no Winogrande task at line {rows.line_num}", hint) from error


class _Packed:
    """Counts are of 32 bits, and a text follows its length."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def _take(self, format: str) -> tuple[int, ...]:
        found = struct.unpack_from(format, self._data, self._at)
        self._at += struct.calcsize(format)
        return found

    def numbers(self, count: int = 1) -> tuple[int, ...]:
        return self._take(f"<{count}I")

    def text(self) -> str:
        size = self.numbers()[0]
        self._take(f"{size}x")
        return self._data[self._at - size : self._at].decode()

    def answers(self) -> tuple[list[str], list[int]]:
        count = self.numbers()[0]
        if count > _MOST_ANSWERS:
            raise ValueError
        return [self.text() for _ in range(count)], [
            i for i, label in enumerate(self.numbers(count)) if label == 1
        ]


def _multiple_choice(path: Path) -> Iterator[Task]:
    """A count, each task's offset, and the tasks. Each has a question and two lists of answers, of which the
    first counts."""
    with reading(path):
        packed = _Packed(path.read_bytes())
    try:
        for number, _ in enumerate(packed.numbers(*packed.numbers()), 1):
            yield Task(f"{path}, task {number}", f"{packed.text()} ", *packed.answers())
            packed.answers()
    except (struct.error, ValueError) as error:
        raise InputError(
            f"{path} is not a whole file of multiple-choice tasks",
            "Give the binary file that llama-perplexity takes with -bf.",
        ) from error


@dataclass(frozen=True)
class Format:
    """A file format of tasks.

    Without a count, `usual` tasks are taken, or all. A sample is drawn as llama-perplexity draws it: the
    tasks that are left either `keep_order`, or the last takes the place of each that is drawn.
    """

    read: Callable[[Path], Iterable[Task]]
    usual: int | None = None
    keep_order: bool = False


FORMATS = {
    "hellaswag": Format(_hellaswag, 400, keep_order=True),
    "winogrande": Format(lambda path: [*_winogrande(path)][:-1]),  # llama-perplexity leaves the last out
    "multiple-choice": Format(_multiple_choice),
}


def read_tasks(path: Path, format: Format, count: int | None) -> list[Task]:
    refuse_stand_in(path)
    tasks = [*format.read(path)]
    if not tasks:
        raise InputError(f"{path} has no tasks", "Give another file.")
    count = count or format.usual or len(tasks)
    if count >= len(tasks):
        return tasks
    drawn = []
    for bits in np.random.RandomState(1).randint(1 << 32, size=count, dtype=np.uint32).tolist():
        at = bits * len(tasks) >> 32
        if not format.keep_order:
            tasks[at], tasks[-1] = tasks[-1], tasks[at]
        drawn.append(tasks.pop(at if format.keep_order else -1))
    return drawn


def _scoring(ids: list[int], start: int, stop: int | None = None) -> Passage:
    return Passage(np.array(ids[:stop]), [slice(start, None)])


def encode_task(tokenizer: Tokenizer, task: Task) -> list[Answer]:
    """Endings are scored from where they differ. Of a sentence with a blank, the rest after the blank is
    scored, or with it if that is short, and never the full stop."""

    def encode(text: str) -> list[int]:
        return tokenizer.with_prefix(tokenizer.encode(text))

    wholes = [encode(task.before + answer + (task.after or "")) for answer in task.answers]
    shared = shared_start(wholes)
    if not wholes or min(map(len, wholes)) < 2:
        raise InputError(f"{task.place}, has no question or no answers", "Correct it, or leave it out.")
    starts = [min(max(1, shared), min(map(len, wholes)) - 1)] * len(wholes)
    if task.after is None:
        return [[_scoring(ids, start)] for ids, start in zip(wholes, starts, strict=True)]
    if is_long := all(len(ids) - shared > _SHORT_END for ids in wholes):
        starts = [
            min(len(encode(task.before + x)), len(ids) - 1)
            for x, ids in zip(task.answers, wholes, strict=True)
        ]
    stops = [len(ids) - (len(ids) - start > 1) for ids, start in zip(wholes, starts, strict=True)]
    first, second = map(_scoring, wholes, starts, stops)
    if is_long:
        return [[first], [second]]
    # llama-perplexity then predicts the second choice's first token from the end of the first sentence.
    misplaced = _scoring([*wholes[0], wholes[1][starts[1]]], len(wholes[0]))
    rest = [_scoring(wholes[1], starts[1] + 1, stops[1])] if starts[1] + 1 < stops[1] else []
    return [[first], [misplaced, *rest]]
