"""The record of a run that has written its model, and that has more to do, such as validation."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggufsmith.base.records import key_of, read_record, write_record


def _stamp(path: Path) -> list[int] | None:
    """What identifies a file and its content. Renaming the file does not change it."""
    with suppress(OSError):
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Fingerprint:
    """What a later run must share with a stopped one to resume it: its `settings`, and unchanged `inputs`."""

    def __init__(self, settings: str, inputs: Sequence[Path] = ()) -> None:
        self._settings = key_of(settings)
        self._inputs = {key_of(str(path), _stamp(path)) for path in inputs}

    @property
    def fields(self) -> dict[str, object]:
        """What a record keeps of it."""
        return {"settings": self._settings, "inputs": sorted(self._inputs)}

    def matches(self, record: Mapping[str, Any]) -> bool:
        """There may be more inputs by now, since a Hub model's weights are downloaded after the start."""
        return record.get("settings") == self._settings and self._inputs >= set(record["inputs"])


class UnfinishedRun:
    """A hidden file beside the `output`, from just before the model takes its name until the run ends.

    It tells the same command, by its `fingerprint`, that the files are its own. `stopped_files` are the files
    that such a run left, and that are unchanged.
    """

    def __init__(self, output: Path, fingerprint: Fingerprint) -> None:
        self._path = output.with_name(f".{_digest(os.fsencode(output.name))[:16]}.unfinished")
        self._fingerprint = fingerprint
        self._stopped = read_record(self._path)
        self.stopped_files: set[Path] = set()
        if fingerprint.matches(self._stopped):
            for name, stamp in self._stopped["files"].items():
                if _stamp(output.with_name(name)) == stamp:
                    self.stopped_files.add(output.with_name(name))

    def has_written(self, files: Sequence[Path], header: bytes) -> bool:
        """Whether the stopped run wrote all of those files, for a model with that header."""
        return self.stopped_files >= set(files) and self._stopped["header"] == _digest(header)

    def record(self, temporaries: Mapping[Path, Path], header: bytes) -> None:
        """Notes the complete files, each by the name that it is about to take."""
        write_record(
            self._path,
            **self._fingerprint.fields,
            header=_digest(header),
            files={path.name: _stamp(temporary) for path, temporary in temporaries.items()},
        )

    def finish(self) -> None:
        self._path.unlink(missing_ok=True)
