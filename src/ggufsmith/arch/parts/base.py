"""The interface of a model's parts, and the records in which they describe themselves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.settings import Settings, Wanted
from ggufsmith.base.errors import OptionError
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.joined import JOINED
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role


@dataclass(frozen=True)
class Slot:
    """A tensor that a part needs, with its GGUF shape.

    A "leftover" tensor may be in the file, and is never read. The output of a `remembered` matrix goes into
    the KV cache. `same_input_as` names a matrix that is applied to the same input, before this one. A
    `padded` table may have more rows. llama.cpp needs a tensor that `holds` "floats" in 32 bits.
    """

    role: Role
    shape: tuple[int, ...]
    bias: Wanted = False
    need: Literal["always", "optional", "leftover"] = "always"
    remembered: bool = False
    same_input_as: Role | None = None
    padded: bool = False
    holds: Literal["weights", "floats", "integers"] = "weights"

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return self.shape[:-1] or self.shape


def norm_slot(s: Settings, role: Role, size: int | None = None) -> Slot:
    return Slot(role, (size or s.hidden,), s.norm_bias)


def joinable_slots(
    s: Settings, joined: Role, heights: Sequence[int], columns: int, same_input_as: Role | None = None
) -> list[Slot]:
    """The slots of matrices with one input: the `joined` tensor if a GGUF has it, and else its parts."""
    if s.has(joined):
        return [Slot(joined, (sum(heights), columns), same_input_as=same_input_as)]
    first = JOINED[joined][0]
    return [
        Slot(
            role, (height, columns), same_input_as=same_input_as if role == first else same_input_as or first
        )
        for role, height in zip(JOINED[joined], heights, strict=True)
    ]


@dataclass(frozen=True)
class Footprint:
    """The memory that a part needs, in counts of values.

    `cached` is for each token that is kept, `state` for each sequence, and `working` for each token of a
    batch. llama.cpp keeps only the last `window` tokens, no `repeated` values, and `indexed` values in place
    of a part's `extra_cached`.
    """

    cached: int = 0
    repeated: int = 0
    window: int = 0
    indexed: int = 0
    state: int = 0
    working: int = 0


@dataclass(frozen=True)
class Cells:
    """The shape of one token's entry in the KV cache. RoPE applies to a key from `rope_offset` on."""

    heads: int
    key_size: int
    value_size: int
    rope: Rope | None
    rope_offset: int = 0

    def require_fit(self, type: BlockType, model: str) -> None:
        """Refuses a type of cache whose blocks do not divide the heads."""
        if unfit := [size for size in (self.key_size, self.value_size) if size % type.size]:
            raise OptionError(
                f"a {type} cache needs heads whose size is a multiple of {type.size}, "
                f"and those of {model} have {unfit[0]}",
                "Use --cache-type f16.",
            )


@dataclass(frozen=True)
class Part:
    """A piece of a model, such as attention or a feed-forward block.

    A family states a part's options. `sized` gives a copy for one layer of one model, with the sizes filled
    in, and the runtime is built from that copy.
    """

    def keys(self, config: Config) -> Keys:
        """The GGUF metadata that this part takes from a config."""
        return {}

    def differences(self, config: Config) -> Iterator[Difference]:
        """The settings of a config that the metadata cannot state."""
        return iter(())

    def sized(self, s: Settings) -> "Part | None":
        """This part with the sizes of one layer, or None if that layer lacks the part."""
        return self

    def slots(self, s: Settings) -> Iterator[Slot]:
        return iter(())

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        return iter(())

    @property
    def cells(self) -> Cells | None:
        return None

    @property
    def extra_cached(self) -> int:
        """The floats cached for each token besides `cells`: an indexer cache, or compressed KV.

        RoPE is not applied to these floats when a token's position shifts.
        """
        return 0

    @property
    def direct(self) -> bool:
        """Whether an error in the output of the part's last matmul reaches the part's output unchanged."""
        return True
