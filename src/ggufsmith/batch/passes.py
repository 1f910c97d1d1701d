"""Which of a model's files are made together: as many as the disk has room for at once."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ggufsmith.base.system import host
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.lineage import Lineage


def _size_of(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _keeps_its_shards(item: Item) -> bool:
    """Whether only a first shard without tensors is written."""
    old = Lineage.of(item.product) if item.donor == item.product else None
    is_cut_alike = old and item.lineage and old.splitting == item.lineage.splitting
    return bool(is_cut_alike and item.arguments.get("metadata_shard"))


def unwritten_bytes(item: Item) -> int:
    """The room that a file takes while it is made.

    What a stopped run left of it is kept or removed, so that room is not needed twice. A donor that is only
    on the Hub is downloaded.
    """
    if item.lineage and _keeps_its_shards(item):
        return item.lineage.header
    taken = sum(map(host.bytes_on_disk, item.product.work.glob("*/*")))
    is_downloaded = item.donor and not all(path.exists() for path in item.donor.shards())
    return max(0, item.size - taken) + (item.size if is_downloaded else 0)


def lasting_bytes(item: Item, *, deletes_uploaded: bool) -> int:
    """By how much the disk's use has grown once a file is in its place, and its predecessor is gone."""
    if _keeps_its_shards(item):
        return 0
    kept = 0 if deletes_uploaded else min(item.size, unwritten_bytes(item))
    return kept - _size_of(item.product.own(item.product.folder))


def in_passes(
    items: Sequence[Item], room: int, kind: Callable[[Item], object], *, deletes_uploaded: bool
) -> list[list[Item]]:
    """The items in groups of one `kind` that each fit the `room`. An item of the kind None is alone."""
    groups: list[list[Item]] = []
    waiting = list(items)
    while waiting:
        group = [waiting.pop(0)]
        needed = unwritten_bytes(group[0])
        for item in [item for item in waiting if kind(group[0]) is not None and kind(item) == kind(group[0])]:
            if needed + unwritten_bytes(item) <= room:
                needed += unwritten_bytes(item)
                group.append(item)
                waiting.remove(item)
        room -= sum(lasting_bytes(item, deletes_uploaded=deletes_uploaded) for item in group)
        groups.append(group)
    return groups


def peak_growth(groups: Sequence[Sequence[Item]], *, deletes_uploaded: bool) -> int:
    """The most that the output grows by, if each group is in its place before the next is begun."""
    growth = 0
    peak = 0
    for group in groups:
        peak = max(peak, growth + sum(map(unwritten_bytes, group)))
        growth += sum(lasting_bytes(item, deletes_uploaded=deletes_uploaded) for item in group)
    return peak
