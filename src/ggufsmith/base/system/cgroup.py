"""The limits that a container, systemd or Slurm sets on this process, in both versions of Linux's cgroups."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    """The words of a control file. Each version of cgroups lacks the other's files."""
    return path.read_text().split() if path.exists() else []


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of the groups above it, whose limits apply too.

    A container often has its own group at the top of the mount, so some of the folders do not exist.
    """
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2 has one tree for all controllers
            root = _MOUNT
        elif controller in controllers.split(","):
            root = _MOUNT / controller
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            yield root / folder


def _memory_limit_of(group: Path) -> float:
    words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
    return int(words[0]) if words and words[0] != "max" else math.inf


def _memory_in_use(group: Path) -> int:
    """The bytes that the kernel cannot reclaim. Cached files are not among them."""
    words = _words(group / "memory.stat")
    statistics = dict(zip(words[::2], words[1::2], strict=True))
    names = ("anon", "shmem") if "anon" in statistics else ("total_rss", "total_shmem")
    return sum(int(statistics.get(name, 0)) for name in names)


def memory_limit() -> float:
    """The most bytes that this process may have, or infinity."""
    return min(map(_memory_limit_of, _groups("memory")), default=math.inf)


def memory_left() -> float:
    """The bytes that may still be taken under the limit, or infinity."""
    left = (_memory_limit_of(group) - _memory_in_use(group) for group in _groups("memory"))
    return max(0, min(left, default=math.inf))


def _processor_limit_of(group: Path) -> float:
    words = _words(group / "cpu.max")
    if not words:
        words = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
    if not words or words[0] in ("max", "-1"):
        return math.inf
    quota, period = words
    return math.ceil(int(quota) / int(period))


def processor_limit() -> float:
    """The number of processors whose time this process may use, rounded up, or infinity."""
    return min(map(_processor_limit_of, _groups("cpu")), default=math.inf)
