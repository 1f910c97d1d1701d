"""What a job has made, and where it is.

A file is written in the model's work folder, and a receipt says from what. Only when it has been judged is it
renamed into the folder to publish, or into the one for rejected files. So a run can be killed at any moment,
and the next finds each file in one of the three.
"""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ggufsmith.base.digests import file_digest, move
from ggufsmith.base.errors import OutputError
from ggufsmith.base.outputs import writing
from ggufsmith.base.store import key_of, read_record, write_record

WORK = ".work"


@dataclass(frozen=True)
class Product:
    """Files that are made together. `owner` is the path of their records within the model's work folder."""

    folder: Path
    owner: str

    @property
    def work(self) -> Path:
        return self.folder.parent / WORK / self.folder.name / self.owner

    @property
    def rejected(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.rejected")

    def receipt(self) -> dict[str, Any]:
        """`key` names its inputs, `files` has their digests by name, and `facts` is for the report."""
        return read_record(self.work / "made.json")

    def find(self, key: str) -> list[Path]:
        """Its current files, if they were made under that key."""
        return self.current() if self.receipt().get("key") == key else []

    def current(self) -> list[Path]:
        """The files in its receipt, if all are there and unchanged."""
        receipt, found = self.receipt(), []
        for name, digest in receipt.get("files", {}).items():
            places = (folder / name for folder in (self.work / receipt["key"], self.folder, self.rejected))
            found += next(([path] for path in places if path.is_file() and file_digest(path) == digest), [])
        return found if len(found) == len(receipt.get("files", ())) else []

    def begin(self, key: str) -> Path:
        """The folder to write in. What a run with other inputs left is removed."""
        with writing(self.work):
            (self.work / key).mkdir(parents=True, exist_ok=True)
            for other in self.work.iterdir():
                if other.is_dir() and other.name != key:
                    shutil.rmtree(other)
            for partial in self.work.rglob("*.partial"):
                partial.unlink()
        return self.work / key

    def finish(self, key: str, files: Iterable[Path], facts: Mapping[str, Any]) -> None:
        digests = {path.name: file_digest(path) for path in files}
        write_record(self.work / "made.json", key=key, files=digests, facts=facts)

    def verdict(self, key: str) -> dict[str, Any]:
        """The figures of the files in its receipt, if they were judged under that key."""
        record = read_record(self.work / "judged.json")
        return record["figures"] if record.get("key") == key_of(key, self.receipt().get("files")) else {}

    def judge(self, key: str, figures: Mapping[str, Any]) -> None:
        write_record(self.work / "judged.json", key=key_of(key, self.receipt()["files"]), figures=figures)

    def placed(self) -> list[str]:
        """The names that are its own, in both folders."""
        names: list[str] = read_record(self.work / "placed.json").get("names", [])
        return names

    def refuse_foreign(self, names: Iterable[str]) -> None:
        own = self.placed()
        for path in (folder / name for name in names for folder in (self.folder, self.rejected)):
            if path.name not in own and path.exists():
                raise OutputError(
                    f"{path} already exists, and no job made it", "Move it, or pass --force to replace it."
                )

    def place(self, files: list[Path], folder: Path) -> list[Path]:
        """Moves its files there, in place of any that it had before."""
        before, names = self.placed(), [path.name for path in files]
        if not set(names) <= set(before):
            write_record(self.work / "placed.json", names=before + [n for n in names if n not in before])
        with writing(folder):
            folder.mkdir(exist_ok=True)
            for path in reversed(files):  # the first shard last
                if path.parent != folder:
                    move(path, folder / path.name)
            for place, name in product((self.folder, self.rejected), {*before, *names}):
                if place != folder or name not in names:
                    (place / name).unlink(missing_ok=True)
        if self.placed() != names:
            write_record(self.work / "placed.json", names=names)
        return [folder / name for name in names]
