"""The `cache` command."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ggufsmith.base.digests import forget_missing
from ggufsmith.base.errors import OptionError
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.options import choose
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.sizes import format_size, parse_size
from ggufsmith.base.tables import Table, printable
from ggufsmith.cache import store
from ggufsmith.cache.scratch import remove_abandoned_copies
from ggufsmith.cache.store import CacheEntry

ACTIONS = "list", "prune", "clear"


@dataclass(frozen=True, repr=False)
class CacheContents(Result):
    """The cache's entries, the least recently used first. Sizes are in bytes."""

    folder: Path
    size: int
    limit: int
    entries: tuple[CacheEntry, ...]
    removed: tuple[CacheEntry, ...]

    _main_fields = ("folder", "size", "entries")

    def _sections(self) -> Sections:
        rows = [
            (
                entry.kind,
                format_size(entry.size),
                f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}",
                entry.model,
            )
            for entry in self.entries
        ]
        if rows:
            yield Table(rows, ("kind", "size", "last used", "model"))
        if self.removed:
            yield f"removed {format_size(sum(entry.size for entry in self.removed))}"
        yield printable(f"{self.folder} holds {format_size(self.size)} of at most {format_size(self.limit)}")


def manage_cache(action: str = "list", *, max_size: int | str | None = None) -> CacheContents:
    """Lists the cache. "prune" first removes the least recently used entries until it has at most `max_size`,
    by default its limit, and "clear" removes all. Entries that a run is using stay."""
    action = choose("action", action, *ACTIONS)
    limit = store.size_limit()
    removed = []
    if max_size is not None and action != "prune":
        raise OptionError("--max-size is how much `cache prune` keeps", "Use that, or drop it.")
    if action != "list":
        kept = limit if max_size is None else parse_size(max_size)
        removed = store.prune(0 if action == "clear" else kept)
        forget_missing()
        remove_abandoned_copies()
    entries = store.entries()
    size = sum(entry.size for entry in entries)
    return CacheContents(cache_folder(""), size, limit, tuple(entries), tuple(removed))
