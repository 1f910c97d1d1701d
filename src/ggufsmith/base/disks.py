"""Checks the room for all of a run's files, of which several may share a disk."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ggufsmith.base.errors import OutputError
from ggufsmith.base.sizes import format_size


class Claim(NamedTuple):
    """A need for so many bytes in a folder, for a `purpose`. `remedy` says how to put them elsewhere."""

    folder: Path
    size: int
    purpose: str
    remedy: str


def _nearest_folder(folder: Path) -> Path:
    """The folder or, if it is yet to be made, the nearest one above it."""
    return next(place for place in (folder, *folder.absolute().parents) if place.is_dir())


def free_bytes(folder: Path) -> int:
    """The free bytes on the disk of a folder, which need not exist yet."""
    return shutil.disk_usage(_nearest_folder(folder)).free


def on_one_disk(folder: Path, other: Path) -> bool:
    return _nearest_folder(folder).stat().st_dev == _nearest_folder(other).stat().st_dev


def require_room(claims: Iterable[Claim]) -> None:
    """Refuses claims that are together more than their disk has free."""
    by_disk: dict[int, list[Claim]] = defaultdict(list)
    for claim in claims:
        if claim.size:
            by_disk[_nearest_folder(claim.folder).stat().st_dev].append(claim)
    for sharing in by_disk.values():
        folder = _nearest_folder(sharing[0].folder)
        free = free_bytes(folder)
        needed = sum(claim.size for claim in sharing)
        if needed > free:
            parts = ", ".join(f"{format_size(claim.size)} for {claim.purpose}" for claim in sharing)
            remedies = dict.fromkeys(claim.remedy for claim in sharing)
            raise OutputError(
                f"the disk of {folder.absolute()} has {format_size(free)} free, "
                f"and this needs {format_size(needed)} there: {parts}",
                f"Free some space, or {', or '.join(remedies)}.",
            )
