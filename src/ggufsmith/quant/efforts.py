"""An effort is a list of methods, which each tile passes through in turn."""

from dataclasses import dataclass

from ggufsmith.formats.blocks import refuse_clipping
from ggufsmith.quant.method import Method, Reads, Rounded, Tile
from ggufsmith.quant.methods.gptq import GPTQ
from ggufsmith.quant.methods.rtn import RTN
from ggufsmith.quant.methods.two_sided import TWO_SIDED
from ggufsmith.quant.methods.upstream import UPSTREAM


@dataclass(frozen=True)
class Effort:
    name: str
    methods: tuple[Method, ...]

    @property
    def reads(self) -> Reads:
        return max(method.reads for method in self.methods)

    def without_hessians(self) -> "Effort":
        """For tensors that no text reaches."""
        methods = (method if method.reads == Reads.IMATRIX else RTN for method in self.methods)
        return Effort(self.name, (*dict.fromkeys(methods),))

    def round(self, tile: Tile) -> Rounded:
        for method in self.methods:
            method.apply(tile)
        assert tile.rounded, "one of the methods must round"
        refuse_clipping(tile.name, tile.type, tile.rounded.peak)
        return tile.rounded


FAST = Effort("fast", (RTN,))
BALANCED = Effort("balanced", (TWO_SIDED, GPTQ))
BEST = Effort("best", (UPSTREAM, TWO_SIDED, GPTQ))

EFFORTS = {effort.name: effort for effort in (FAST, BALANCED, BEST)}
