"""Which texts a run calibrates and validates on, and how much of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggufsmith.base.digests import file_digest
from ggufsmith.data.files import text_files
from ggufsmith.pipeline.options import CALIBRATION_CHUNKS, CONTEXT, VALIDATION_CHUNKS, Count, chunk_count

_BYTES_IN_A_TOKEN = 4


@dataclass(frozen=True)
class Texts:
    """A purpose is "calibration" or "validation". Without paths for it, the model writes its own text."""

    calibration: Sequence[Path] = ()
    validation: Sequence[Path] = ()
    calibration_chunks: Count = None
    validation_chunks: Count = None
    context: int = CONTEXT
    seed: int = 0
    parse_special: bool | None = None

    def paths(self, purpose: str) -> Sequence[Path]:
        return self.calibration if purpose == "calibration" else self.validation

    def count(self, purpose: str) -> int | None:
        """None is all of a given text."""
        given = self.calibration_chunks if purpose == "calibration" else self.validation_chunks
        if given is not None and ((count := chunk_count(given)) or self.paths(purpose)):
            return count
        return CALIBRATION_CHUNKS if purpose == "calibration" else VALIDATION_CHUNKS

    def _files(self, purpose: str) -> list[Path]:
        return [file for path in self.paths(purpose) for file in text_files(path) if file.is_file()]

    def tokens(self, purpose: str) -> int:
        """For estimates."""
        if count := self.count(purpose):
            return count * self.context
        return sum(file.stat().st_size for file in self._files(purpose)) // _BYTES_IN_A_TOKEN

    @cached_property
    def overlap(self) -> bool:
        """Whether one file, under any name, serves both purposes."""
        sides = self._files("calibration"), self._files("validation")
        sizes = set.intersection(*({file.stat().st_size for file in files} for files in sides)) - {0}
        one, other = (
            {file_digest(file) for file in files if file.stat().st_size in sizes} for files in sides
        )
        return bool(one & other)
