"""What stages need to know of the original model. Each result is cached, so a job measures it once for all of
its files. Those that run the model import torch when they are called."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ggufsmith.data.datasets import Datasets
from ggufsmith.data.texts import Texts
from ggufsmith.formats.imatrix import Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.budget import CostTables
from ggufsmith.quant.rotation import possible_rotation
from ggufsmith.runtime.needs import Estimator, Needs


@dataclass(frozen=True)
class Measurement:
    """A cached pass over the text of one `purpose`. `estimate` gives its needs for a number of tokens."""

    key: str
    purpose: str
    estimate: Callable[[Estimator, int], Needs]
    measure: Callable[[Workspace, Datasets], object]
    passes: int = 1  # through the model's weights

    def needs(self, estimator: Estimator, texts: Texts) -> Needs:
        return self.estimate(estimator, texts.tokens(self.purpose))

    def run(self, space: Workspace, texts: Texts) -> None:
        self.measure(space, space.load(texts, [self.purpose]))


def imatrix(space: Workspace, datasets: Datasets, plan: Plan | None = None) -> Imatrix:
    from ggufsmith.calibrate.imatrix import cached_imatrix

    return cached_imatrix(space.model, datasets.chunks, datasets.name, plan.tensors if plan else None)


def costs(
    space: Workspace, datasets: Datasets, plan: Plan | None = None, *, gptq: bool, rotates: bool
) -> CostTables:
    from ggufsmith.quant.costs import cached_costs

    planned = plan.tensors if plan else None
    rotation = possible_rotation(space.source) if rotates else None
    return cached_costs(space.model, datasets.chunks, planned, gptq=gptq, rotation=rotation)


def _hessians(space: Workspace, datasets: Datasets) -> None:
    from ggufsmith.calibrate.stored_hessians import store_hessians

    size = Estimator(space.source, 1, space.model.memory).hessian_bytes
    store_hessians(space.model, datasets.chunks, size)


IMATRIX = Measurement("imatrix", "calibration", Estimator.in_eight_bits, imatrix)
HESSIANS = Measurement("hessians", "calibration", Estimator.hessians, _hessians)
COSTS = {
    (gptq, rotates): Measurement(
        f"costs for {effort}{rotation}",
        "calibration",
        Estimator.costs,
        partial(costs, gptq=gptq, rotates=rotates),
        passes=2,
    )
    for gptq, effort in ((False, "fast"), (True, "balanced"))
    for rotates, rotation in ((False, ""), (True, " with rotation"))
}
REFERENCE = Measurement(
    "reference",
    "validation",
    Estimator.reference,
    lambda space, datasets: space.reference(datasets).prepare(),
)

MEASUREMENTS = {each.key: each for each in (IMATRIX, HESSIANS, *COSTS.values(), REFERENCE)}
