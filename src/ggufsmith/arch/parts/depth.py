"""Attention over depth, and loops. Kimi Team, "Attention Residuals".

Layers come in blocks, and the stream holds several states side by side: the sum of the current block so far,
then each earlier block's sum, and in a loop's later iterations the sums of the iteration before.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith.arch.config import MOST_LAYERS, Config, Keys
from ggufsmith.arch.parts.base import Footprint, Part, Slot, norm_slot
from ggufsmith.arch.parts.window import PATTERN
from ggufsmith.arch.parts.wiring import LAST_LAYER, Either, Rewrite, Sum, Test, Wiring
from ggufsmith.arch.settings import Settings, invalid
from ggufsmith.formats.roles import Role

MESSAGES = "q", "k", "v", "ffn"  # the inputs that hear from the iteration before
_BLOCK = "attn_res.block_size"
_LOOP = {
    "start": "layer_index_start",
    "end": "layer_index_end",
    "count": "num_passes",
    "gate_rank": "gate_rank",
}


def control(message: str, name: str) -> Role:
    return Role(f"loop_{message}_ctrl_{name}")


@dataclass(frozen=True)
class Loop(Part):
    """A loop, in which the layers from `start` to `end` run `count` times, each time from the same input."""

    start: int = 0
    end: int = 0
    count: int = 0
    rank: int = 0

    def keys(self, config: Config) -> Keys:
        keys = {f"loop.{key}": config.count(f"loop_{name}") for key, name in _LOOP.items()}
        start, end, count, _ = keys.values()
        if not start < end <= config.layers:
            raise config.unsupported("loop_layer_index_end", "llama.cpp needs a loop of some of the layers.")
        if not 0 < (count - 1) * (end - start) <= 2 * config.layers:
            raise config.unsupported(
                "loop_num_passes", "llama.cpp needs 2 or more, and at most thrice the depth."
            )
        return keys

    def sized(self, s: Settings) -> Self:
        start, end, count, rank = (s.count(f"loop.{key}") for key in _LOOP)
        s.refuse("loop.varying", unless=False)
        fits = start < end <= s.layers == s.blocks and 1 < count <= MOST_LAYERS // (end - start)
        if not fits or start % s.count(_BLOCK) or end % s.count(_BLOCK):
            raise invalid(f"its layers {start} to {end} cannot loop {count} times")
        return replace(self, start=start, end=end, count=count, rank=rank)

    def order(self, s: Settings) -> list[Settings]:
        """The settings of each layer, in the order in which the layers run."""
        iterations = (
            s.at(layer, iteration) for iteration in range(self.count) for layer in range(self.start, self.end)
        )
        return [*map(s.at, range(self.start)), *iterations, *map(s.at, range(self.end, s.layers))]


@dataclass(frozen=True)
class NextIteration(Part):
    """The return to a loop's input, which follows the first `kept` of the `blocks` so far."""

    kept: int = 0
    blocks: int = 0

    def sized(self, s: Settings) -> Self | None:
        if not s.iteration or (loop := Loop().sized(s)).start != s.layer:
            return None
        return replace(self, kept=loop.start // s.count(_BLOCK), blocks=loop.end // s.count(_BLOCK))


@dataclass(frozen=True)
class OverDepth(Sum):
    """Parts that read a mixture of the current sum and the earlier `blocks`, and add to the current sum.

    There is a mixture for each of the `norms`, side by side. If it `opens` a block, the current sum is set
    aside first. Without parts, it ends the stream and returns the mixture.
    """

    query: Role | None = Role.OUTPUT_DEPTH_QUERY
    norms: tuple[Role, ...] = ()

    blocks: int = 0
    opens: bool = False
    messages: tuple[str, ...] = ()

    def keys(self, config: Config) -> Keys:
        return {**super().keys(config), _BLOCK: config.count("n_layers_per_attn_res_block")}

    def sized(self, s: Settings) -> Self:
        part = super().sized(s)
        whole, rest = divmod(s.layer, s.count(_BLOCK))
        if self.query != Role.ATTN_DEPTH_QUERY:
            return replace(
                part, blocks=whole + 1, messages=MESSAGES[3:] if s.iteration and self.parts else ()
            )
        apart = Role.ATTN_Q_INP_NORM, Role.ATTN_K_INP_NORM, Role.ATTN_V_INP_NORM
        return replace(
            part,
            query=self.query if s.layer else None,
            norms=self.norms if s.count(PATTERN, least=0) else apart,
            blocks=whole + bool(rest),
            opens=not rest,
            messages=MESSAGES[:3] if s.iteration else (),
        )

    def slots(self, s: Settings) -> Iterator[Slot]:
        if self.query:
            yield Slot(
                self.query, (len(self.norms), s.hidden) if self.norms[1:] else (s.hidden,), holds="floats"
            )
        yield from (norm_slot(s, role) for role in self.norms)
        for message in self.messages:
            rank = Loop().sized(s).rank
            yield Slot(Role.LOOP_QUERY, (len(MESSAGES), s.hidden), holds="floats")
            yield Slot(control(message, "down"), (rank, 2 * s.hidden))
            yield from (Slot(control(message, name), (s.hidden, rank)) for name in ("gain", "forget"))
        yield from super().slots(s)

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(working=2 * self.blocks * s.hidden)


def over_depth(loop: Loop | None = None) -> Wiring:
    def ends(s: Settings) -> bool:
        return LAST_LAYER.holds(s) and s.iteration == (loop.sized(s).order(s)[-1].iteration if loop else 0)

    return lambda mixer, ffn: (
        Rewrite((NextIteration(),)),
        Rewrite((OverDepth((mixer,), Role.ATTN_DEPTH_QUERY, (Role.ATTN_NORM,)),)),
        Rewrite((OverDepth((ffn,), Role.FFN_DEPTH_QUERY, (Role.FFN_NORM,)),)),
        Rewrite((Either(Test(ends), OverDepth(())),)),
    )
