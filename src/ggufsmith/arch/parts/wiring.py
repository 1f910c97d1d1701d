"""Parts that join other parts, and the usual ways to make a layer of a mixer and a feed-forward block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Part, Slot, norm_slot
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role


@dataclass(frozen=True)
class Sum(Part):
    """The sum of several parts' results for one input."""

    parts: tuple[Part, ...]

    def keys(self, config: Config) -> Keys:
        return {key: value for part in self.parts for key, value in part.keys(config).items()}

    def differences(self, config: Config) -> Iterator[Difference]:
        return (difference for part in self.parts for difference in part.differences(config))

    def sized(self, s: Settings) -> Self:
        return replace(self, parts=tuple(filter(None, (part.sized(s) for part in self.parts))))

    def slots(self, s: Settings) -> Iterator[Slot]:
        return (slot for part in self.parts for slot in part.slots(s))

    @property
    def direct(self) -> bool:
        return all(part.direct for part in self.parts[-1:])


@dataclass(frozen=True)
class Normed(Sum):
    """A sum with a norm of its input, of its result, or of both."""

    before: Role | None = None
    after: Role | None = None
    after_epsilon: float | None = None  # if not the stream's

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from (norm_slot(s, role) for role in (self.before, self.after) if role)
        yield from super().slots(s)

    @property
    def direct(self) -> bool:
        return not self.after and super().direct


@dataclass(frozen=True)
class Sublayer(Sum):
    """A residual connection, which adds its parts' results to the stream.

    The stream may then be normed, or multiplied by a learned `scale` or by a constant `factor`.
    """

    norm: Role | None = None
    scale: Role | None = None
    factor: float = 1

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from super().slots(s)
        if self.norm:
            yield norm_slot(s, self.norm)
        if self.scale:
            yield Slot(self.scale, (1,))

    @property
    def direct(self) -> bool:
        return not (self.norm or self.scale) and self.factor == 1 and super().direct


@dataclass(frozen=True)
class Rewrite(Sublayer):
    """A sublayer whose one part reads the whole stream, however wide, and returns the next stream."""

    @property
    def direct(self) -> bool:
        return False


@dataclass(frozen=True)
class Test:
    """A question about a layer, and the keys that answer it. The answer is no where a config lacks `flag`."""

    holds: Callable[[Settings], bool]
    keys: Callable[[Config], Keys] = lambda config: {}
    flag: str = ""


FIRST_LAYER = Test(lambda s: s.layer == 0)
LAST_LAYER = Test(lambda s: s.layer == s.layers - 1)


def having(role: Role, flag: str) -> Test:
    return Test(lambda s: s.has(role, flag), flag=flag)


@dataclass(frozen=True)
class Either(Part):
    """One part in the layers where the test holds, and another, or none, in the rest."""

    test: Test
    then: Part | None
    otherwise: Part | None = None

    def _possible(self, config: Config) -> Sum:
        possible = not self.test.flag or config.flag(self.test.flag)
        return Sum(tuple(filter(None, (self.otherwise, self.then if possible else None))))

    def keys(self, config: Config) -> Keys:
        return {**self._possible(config).keys(config), **self.test.keys(config)}

    def differences(self, config: Config) -> Iterator[Difference]:
        return self._possible(config).differences(config)

    def sized(self, s: Settings) -> Part | None:
        part = self.then if self.test.holds(s) else self.otherwise
        return part.sized(s) if part else None


# From a family's mixer and feed-forward block to the sublayers of a layer.
Wiring = Callable[[Part, Part], tuple[Sublayer, ...]]


def sequential(
    mixer_norms: tuple[Role | None, Role | None] = (Role.ATTN_NORM, None),
    ffn_norms: tuple[Role | None, Role | None] = (Role.FFN_NORM, None),
    after_epsilon: float | None = None,
) -> Wiring:
    """The usual wiring: the mixer adds to the stream, and then the feed-forward block does.

    Each pair of roles is the norm before that block and the norm after it.
    """
    return lambda mixer, ffn: (
        Sublayer((Normed((mixer,), *mixer_norms, after_epsilon),)),
        Sublayer((Normed((ffn,), *ffn_norms, after_epsilon),)),
    )


SANDWICH = (Role.ATTN_NORM, Role.ATTN_POST_NORM), (Role.FFN_NORM, Role.FFN_POST_NORM)


def side_by_side(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    """The parallel wiring, in which the mixer and the feed-forward block read one norm of the stream.

    Either block may be absent from a layer.
    """
    return (Sublayer((Normed((mixer, ffn), Role.ATTN_NORM),)),)


def normed_apart(mixer_norm: Role, ffn_norm: Role) -> Wiring:
    """The parallel wiring, with a separate norm for each block."""
    return lambda mixer, ffn: (Sublayer((Normed((mixer,), mixer_norm), Normed((ffn,), ffn_norm))),)


def norming_the_stream(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    """The post-norm wiring, which norms the stream after each block has added to it."""
    return Sublayer((mixer,), Role.ATTN_OUTPUT_NORM), Sublayer((ffn,), Role.LAYER_NORM)


def depending(test: Test, then: Wiring, otherwise: Wiring) -> Wiring:
    """A wiring for a family that comes wired in two ways, between which `test` chooses."""

    def wire(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
        first = (Either(test, Sum(sublayer.parts)) for sublayer in then(mixer, ffn))
        second = (Either(test, None, Sum(sublayer.parts)) for sublayer in otherwise(mixer, ffn))
        return tuple(Sublayer((part,)) for part in (*first, *second))

    return wire


@dataclass(frozen=True)
class Deepstack(Part):
    """Features from a branch of the vision tower, which the first layers add to image tokens."""

    def keys(self, config: Config) -> Keys:
        return {"n_deepstack_layers": config.count_or_zero("deepstack_layers")}

    def sized(self, s: Settings) -> Self | None:
        return self if s.layer < s.count_or_zero("n_deepstack_layers") else None


def with_deepstack(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    return *sequential()(mixer, ffn), Sublayer((Deepstack(),))
