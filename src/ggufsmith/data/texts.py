"""Which texts a run calibrates and validates on, and how much of each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.options import Count
from ggufsmith.base.progress import without_notes
from ggufsmith.data.files import text_files
from ggufsmith.data.records import read_records, starts_with_chats
from ggufsmith.data.text_names import dataset_names, public_name
from ggufsmith.tokenizer.chat import Chat

CONTEXT = 512
CALIBRATION_CHUNKS = 32
VALIDATION_CHUNKS = 8
_BYTES_IN_A_TOKEN = 4
_FEWEST_CHATS = 5


def chunk_count(chunks: Count) -> int | None:
    """The number of chunks that an option asks for. It is None for "all", and where none is given."""
    if chunks is None or str(chunks).strip().lower() == "all":
        return None
    if not re.fullmatch(r"-?\d{1,18}", str(chunks).strip()):
        raise OptionError(f"chunks cannot be {chunks!r}", "Give a number, or `all`.")
    require_at_least(1, chunks=int(chunks))
    return int(chunks)


def require_text_for_all(chunks: Count, paths: Sequence[Path]) -> None:
    """Refuses `all` chunks of the built-in text."""
    if chunks is not None and chunk_count(chunks) is None and not paths:
        raise OptionError("`all` chunks are those of a text, and none is given", "Give one, or a number.")


def with_chats_to_hold_out(paths: Sequence[Path]) -> list[Path]:
    """Those of the calibration's texts that have enough chats for a fifth to validate on."""
    return [path for path in paths if starts_with_chats(path, _FEWEST_CHATS, answered=True)]


@dataclass(frozen=True)
class Texts:
    """The texts of a run, and how many chunks to take from them.

    A purpose is "calibration" or "validation". Without paths for it, the built-in text serves. Validation
    `is_implied` if its paths were not given, and are those of the calibration's chats.
    """

    calibration: Sequence[Path] = ()
    validation: Sequence[Path] = ()
    calibration_chunks: Count = None
    validation_chunks: Count = None
    context: int = CONTEXT
    seed: int = 0
    parse_special: bool | None = None
    is_implied: bool = False

    def __post_init__(self) -> None:
        require_at_least(0, seed=self.seed)
        chunk_count(self.calibration_chunks)
        chunk_count(self.validation_chunks)

    @property
    def public_name(self) -> str:
        return public_name(dataset_names(self.calibration))

    @cached_property
    def validates_on_prompts(self) -> bool:
        """Whether the validation's chats all end in a prompt, and so have no reply to score."""
        if not any(map(starts_with_chats, self.validation)):
            return False
        records = chain.from_iterable(map(read_records, self.validation))
        with without_notes():  # the reading that follows gives them
            return all(isinstance(record, Chat) and not record.ends_in_a_reply for record in records)

    def paths(self, purpose: str) -> Sequence[Path]:
        return self.calibration if purpose == "calibration" else self.validation

    def count(self, purpose: str) -> int | None:
        """The number of chunks for a purpose, or None for all of a given text."""
        given = self.calibration_chunks if purpose == "calibration" else self.validation_chunks
        if given is not None and ((count := chunk_count(given)) or self.paths(purpose)):
            return count
        return CALIBRATION_CHUNKS if purpose == "calibration" else VALIDATION_CHUNKS

    def _files(self, purpose: str) -> list[Path]:
        return [file for path in self.paths(purpose) for file in text_files(path) if file.is_file()]

    def tokens(self, purpose: str) -> int:
        """The number of tokens for a purpose, for estimates."""
        if count := self.count(purpose):
            return count * self.context
        return sum(file.stat().st_size for file in self._files(purpose)) // _BYTES_IN_A_TOKEN

    @cached_property
    def overlap(self) -> bool:
        """Whether one file, under any name, serves both purposes."""
        if self.is_implied:
            return True
        sides = self._files("calibration"), self._files("validation")
        sizes = set.intersection(*({file.stat().st_size for file in files} for files in sides)) - {0}
        one, other = (
            {file_digest(file) for file in files if file.stat().st_size in sizes} for files in sides
        )
        return bool(one & other)


@dataclass(frozen=True)
class Sample:
    """How much of a text a figure comes from: `used` of the `available` chats, chunks or other `unit`.

    `available` is `estimated` where the text is too large to tokenize.
    """

    used: int
    available: int
    unit: str
    estimated: bool = False

    def __str__(self) -> str:
        return f"{self.used:,} of {'about ' if self.estimated else ''}{self.available:,} {self.unit}"


@dataclass(frozen=True)
class Coverage:
    """How much of a text was used.

    That many `chunks` of those `available`. For a text too large to tokenize, the second is `estimated`.
    """

    chunks: int
    available: int
    estimated: bool = False

    def __str__(self) -> str:
        return str(Sample(self.chunks, self.available, "chunks", self.estimated))
