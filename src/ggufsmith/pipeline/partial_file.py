"""A file while it is being rounded. Several can share one pass through the model."""

from dataclasses import dataclass

from ggufsmith.formats.plan import Plan
from ggufsmith.quant.efforts import Effort, Reads
from ggufsmith.quant.importance import Importance
from ggufsmith.quant.model import QuantizedModel


@dataclass(frozen=True, eq=False)
class PartialFile:
    """`quantized` has its finished tensors. `importance` is for those that are rounded to nearest."""

    plan: Plan
    effort: Effort
    importance: Importance
    quantized: QuantizedModel

    @property
    def takes_hessians(self) -> bool:
        return self.effort.reads > Reads.IMATRIX
