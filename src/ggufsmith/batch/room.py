"""The room that a job needs on the machine's disks."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ggufsmith.base.disks import Claim, require_room
from ggufsmith.base.errors import OutputError
from ggufsmith.base.machine import cache_root
from ggufsmith.base.progress import log
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.cache.store import size_limit
from ggufsmith.pipeline.room import download_claims, scratch_claim


def _size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _unwritten_bytes(item: Item) -> int:
    """What a stopped run left of a file is kept or removed, so that room is not needed twice."""
    left = item.product.work.glob("*/*")
    taken = sum(min(path.stat().st_size, 512 * path.stat().st_blocks) for path in left)
    return max(0, item.size - taken)


def _peak_growth(plans: Sequence[ModelPlan], steps_at_once: int) -> int:
    """The most that the output grows by. A file's predecessor is removed only once the file is complete.

    With several steps at once, files end in any order, so all predecessors may still be there.
    """
    growth = 0
    peak = 0
    for plan in plans:
        for item in (plan.projector, *plan.items):
            if item is None or item.reused or item.failure:
                continue
            growth += _unwritten_bytes(item)
            peak = max(peak, growth)
            if steps_at_once == 1:
                growth -= _size_of(item.product.own(plan.folder))
    return peak


def check_room(output: Path, plans: Sequence[ModelPlan], *, on_cluster: bool, steps_at_once: int) -> None:
    """Refuses a job whose files do not fit. A cluster's downloads and scratch files are its workers'."""
    growth = _peak_growth(plans, steps_at_once)
    claims = [Claim(output, growth, "the job's files", "put `output` on another disk")]
    working = [plan for plan in plans if plan.steps]
    if working and not on_cluster:
        claims += [claim for plan in working for claim in download_claims(plan.source)]
        claims.append(scratch_claim(steps_at_once * max(plan.needs.scratch for plan in working)))
    require_room(claims)
    cached = min(size_limit(), sum(plan.hessian_bytes for plan in plans))
    try:
        require_room([*claims, Claim(cache_root(), cached, "Hessians, which the job can do without", "")])
    except OutputError as error:
        log.warning(f"{error}. Lower GGUFSMITH_CACHE_LIMIT, so that the cache leaves room for the files.")
