"""The room that a job needs on the machine's disks."""

from collections.abc import Sequence
from pathlib import Path

from ggufsmith.base.disks import Claim, require_room
from ggufsmith.base.errors import OutputError
from ggufsmith.base.machine import cache_root
from ggufsmith.base.progress import log
from ggufsmith.batch.conditions import Conditions
from ggufsmith.batch.passes import peak_growth
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.cache.store import size_limit
from ggufsmith.pipeline.room import scratch_claim


def check_room(output: Path, plans: Sequence[ModelPlan], conditions: Conditions, steps_at_once: int) -> None:
    """Refuses a job whose files do not fit. A cluster's downloads and scratch files are its workers'.

    With several steps at once, files end in any order, so all of them and their predecessors may be there.
    """
    groups = [group for plan in plans for group in plan.groups]
    if steps_at_once > 1:
        groups = [[item for group in groups for item in group]]
    growth = peak_growth(groups, deletes_uploaded=conditions.deletes_uploaded)
    claims = [Claim(output, growth, "the job's files", "put `output` on another disk")]
    working = [plan for plan in plans if plan.steps]
    if working and not conditions.on_cluster:
        claims += [claim for plan in working for claim in plan.download_claims]
        claims.append(scratch_claim(steps_at_once * max(plan.needs.scratch for plan in working)))
    require_room(claims)
    cached = min(size_limit(), sum(plan.hessian_bytes for plan in plans))
    try:
        require_room([*claims, Claim(cache_root(), cached, "Hessians, which the job can do without", "")])
    except OutputError as error:
        log.warning(
            f"{error.message}. Lower GGUFSMITH_CACHE_LIMIT, so that the cache leaves room for the files."
        )
