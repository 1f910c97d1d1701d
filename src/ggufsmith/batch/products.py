"""What a job has made, and where it is.

A file is written in the model's work folder, and a receipt says from what. Only after its evaluation is it
renamed into the folder to publish, or into the one for rejected files. So a run can be killed at any moment,
and the next finds each file in one of the three. Only what is as the job left it is replaced or removed.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggufsmith.base.digests import file_digest, move
from ggufsmith.base.errors import OutputError, writing
from ggufsmith.base.locks import locked
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of, read_record, write_record

WORK = ".work"
_KEY = "[0-9a-f]" * 32

# Gives the SHA-256 of each large file in a repository, by its name. The job adds the files that it uploads.
Checksums = Callable[[str], dict[str, str]]


def _is_large(path: Path) -> bool:
    return path.suffix in (".gguf", ".dat")


def _put(path: Path, target: Path) -> Path:
    """A small file is copied, so that the job still has it when someone changes the copy."""
    if _is_large(path):
        if path != target and path.exists():
            move(path, target)
    elif not (target.is_file() and file_digest(target) == file_digest(path)):
        write_atomically(target, path.read_bytes())
    return target


@dataclass(frozen=True)
class Product:
    """Files that are made together. `owner` is the path of their records within the model's work folder.

    `on_hub` has the SHA-256 of the large files in the model's repository. A file that is there counts as
    being in the folder, even once it is deleted.
    """

    folder: Path
    owner: str
    on_hub: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def work(self) -> Path:
        return self.folder.parent / WORK / self.folder.name / self.owner

    @property
    def rejected(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.rejected")

    def receipt(self) -> dict[str, Any]:
        """The record of what was last made.

        `key` names its inputs, `files` has their digests by name, and `facts` is for the report. A model
        file's `lineage` is a `Lineage`. If its headers were rewritten, `rounded` has its first digests.
        """
        return read_record(self.work / "made.json")

    def find(self, key: str) -> list[Path]:
        """Its current files, if they were made under that key."""
        return self.current() if self.receipt().get("key") == key else []

    def current(self) -> list[Path]:
        """The files in its receipt, if all are there and unchanged."""
        receipt = self.receipt()
        found = []
        for name, digest in receipt.get("files", {}).items():
            paths = (folder / name for folder in (self.work / receipt["key"], self.folder, self.rejected))
            unchanged = next((path for path in paths if path.is_file() and file_digest(path) == digest), None)
            if unchanged is None and self.on_hub.get(name) == digest and not (self.folder / name).exists():
                unchanged = self.folder / name
            if unchanged is None:
                return []
            found.append(unchanged)
        return found

    def shards(self) -> list[Path]:
        """The GGUF files among its current ones."""
        return [path for path in self.current() if path.suffix == ".gguf"]

    def begin(self, key: str) -> Path:
        """The folder to write in. What a run with other inputs left is removed."""
        with writing(self.work):
            (self.work / key).mkdir(parents=True, exist_ok=True)
            self.note_placed()
            for other in self.work.glob(_KEY):
                if other.name != key:
                    shutil.rmtree(other)
            for partial in self.work.rglob(".*.partial"):
                partial.unlink()
        return self.work / key

    def note_placed(self) -> None:
        """Records what is its own in the folders, while the receipt of those files is there to be read."""
        self._record(*self._placed())

    def abandon(self, key: str) -> None:
        """Removes what was written under that key, unless it has a receipt."""
        if self.receipt().get("key") != key and (self.work / key).is_dir():
            shutil.rmtree(self.work / key)

    def discard_unfinished(self) -> None:
        """Removes what stopped runs kept for resuming. Once the files are in their place, nothing resumes."""
        pattern = f"{_KEY}/.*.unfinished"
        if any(self.work.glob(pattern)):
            with locked(self.work / "lock", self.work), writing(self.work):
                for path in self.work.glob(pattern):
                    path.unlink()

    def finish(self, key: str, files: Iterable[Path], facts: Mapping[str, Any], **more: object) -> None:
        """Writes the receipt. A file that is only on the Hub has the digest that the Hub states."""
        digests = {
            path.name: file_digest(path) if path.exists() else self.on_hub[path.name] for path in files
        }
        write_record(self.work / "made.json", key=key, files=digests, facts=facts, **more)

    def rounded(self) -> object:
        """What tells its tensors from any others, whatever its headers say by now."""
        receipt = self.receipt()
        return receipt.get("rounded", receipt.get("files"))

    def metrics(self, key: str) -> dict[str, Any]:
        """The figures of the tensors in its receipt, if they were evaluated under that key."""
        record = read_record(self.work / "judged.json")
        return record["figures"] if record.get("key") == key_of(key, self.rounded()) else {}

    def save_metrics(self, key: str, figures: Mapping[str, Any]) -> None:
        write_record(self.work / "judged.json", key=key_of(key, self.rounded()), figures=figures)

    def _placed(self) -> tuple[set[str], set[str]]:
        """The names and the digests of what it has put in either folder. A record without digests is of the
        files in the receipt."""
        record = read_record(self.work / "placed.json")
        return {*record.get("names", ())}, {*record.get("sha256", self.receipt().get("files", {}).values())}

    def _record(self, names: set[str], digests: set[str]) -> None:
        fields = {"names": sorted(names), "sha256": sorted(digests)}
        path = self.work / "placed.json"
        if read_record(path) != {"version": 1, **fields}:
            write_record(path, **fields)

    def _claim_of(self, path: Path) -> str | None:
        """Why a file is someone else's, if it is."""
        names, digests = self._placed()
        if not os.path.lexists(path):
            return None
        if path.name not in names or not path.is_file():
            return f"{path} already exists, and no job made it"
        return None if file_digest(path) in digests else f"{path} was changed after the job made it"

    def own(self, folder: Path) -> list[Path]:
        """What it has put there, and nobody has changed."""
        paths = (folder / name for name in sorted(self._placed()[0]))
        return [path for path in paths if path.exists() and not self._claim_of(path)]

    def was_changed(self, path: Path) -> bool:
        return path.is_file() and path.name in self._placed()[0] and bool(self._claim_of(path))

    def refuse_foreign(self, names: Iterable[str]) -> None:
        """Refuses to replace someone else's large file. A job can do without a small one."""
        for path in (folder / name for name in names for folder in (self.folder, self.rejected)):
            if _is_large(path) and (claim := self._claim_of(path)):
                raise OutputError(claim, "Move it, or pass --force to replace it.")

    def place(self, files: list[Path], folder: Path, *, force: bool, quiet: bool = False) -> list[Path]:
        """Puts its files there, in place of those that it had before, and gives those that are there now. A
        rejected file takes no good one's place."""
        if not force:
            self.refuse_foreign(path.name for path in files)
        blocked = {path: self._claim_of(folder / path.name) for path in files if not force}
        made = self.receipt().get("files", {})
        names, digests = self._placed()
        self._record(names | {path.name for path in files}, digests | {made[path.name] for path in files})
        placed: list[Path] = []
        with writing(folder):
            folder.mkdir(exist_ok=True)
            if sum(map(_is_large, files)) > 1 and files[0].parent != folder:
                (folder / files[0].name).unlink(missing_ok=True)  # so that no mixture of shards loads
            for path in reversed(files):  # the first shard last
                claim = blocked.get(path)
                if not claim:
                    placed.insert(0, _put(path, folder / path.name))
                elif not quiet:
                    log.warning(f"{claim}; it is kept, and --force replaces it")
            stays = folder == self.rejected and any(map(_is_large, self.own(self.folder)))
            for path in (*self.own(self.rejected), *(() if stays else self.own(self.folder))):
                if path not in placed:
                    path.unlink()
        there = [*self.own(self.folder), *self.own(self.rejected)]
        names = {n for n in self._placed()[0] if (self.folder / n).exists() or (self.rejected / n).exists()}
        self._record(names, {*map(file_digest, there), *(made[path.name] for path in files)})
        return placed
