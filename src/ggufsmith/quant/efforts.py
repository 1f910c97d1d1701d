"""The three efforts: which statistics each rounds by, and what it needs. A dry run asks without torch."""

from dataclasses import dataclass
from enum import IntEnum

from ggufsmith.formats.plan import Plan
from ggufsmith.runtime.needs import Estimator, Needs


class Reads(IntEnum):
    """The statistics that an effort needs. Each includes those before it."""

    IMATRIX = 1
    HESSIANS = 2
    UPSTREAM_ERROR = 3


@dataclass(frozen=True)
class Effort:
    name: str
    reads: Reads

    def needs(self, estimator: Estimator, plan: Plan, tokens: int) -> Needs:
        """What rounding a plan needs, with that many tokens of calibration, apart from measuring the
        original.
        """
        needs = estimator.encoding(plan)
        if self.reads >= Reads.HESSIANS:
            whole_hessians = self.reads >= Reads.UPSTREAM_ERROR
            needs += estimator.gptq(whole_hessians=whole_hessians) + estimator.snapshots(tokens)
        elif plan.rotation:
            needs += estimator.gptq(whole_hessians=False)
        if self.reads >= Reads.UPSTREAM_ERROR:
            # The text passes through the original in floats, and through the rounded model about three times.
            seconds = 3 * estimator.reference(tokens).seconds
            memory = estimator.hessians(tokens).memory + needs.memory
            needs += Needs(memory=memory, seconds=seconds)
        return needs


FAST = Effort("fast", Reads.IMATRIX)
BALANCED = Effort("balanced", Reads.HESSIANS)
BEST = Effort("best", Reads.UPSTREAM_ERROR)

EFFORTS = {effort.name: effort for effort in (FAST, BALANCED, BEST)}
