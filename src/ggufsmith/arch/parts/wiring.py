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
    """The results of its parts on one input, added up."""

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
    """With a norm of the input, of the sum, or of both."""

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
    """Adds its parts' results to the stream, and may then norm the stream or multiply it by a `scale`."""

    norm: Role | None = None
    scale: Role | None = None

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from super().slots(s)
        if self.norm:
            yield norm_slot(s, self.norm)
        if self.scale:
            yield Slot(self.scale, (1,))

    @property
    def direct(self) -> bool:
        return not (self.norm or self.scale) and super().direct


@dataclass(frozen=True)
class Rewrite(Sublayer):
    """Its one part reads the whole stream, however wide that is, and gives the next."""

    @property
    def direct(self) -> bool:
        return False


@dataclass(frozen=True)
class Test:
    """A question about a layer, and the keys that answer it. It never holds where a config lacks `flag`."""

    holds: Callable[[Settings], bool]
    keys: Callable[[Config], Keys] = lambda config: {}
    flag: str = ""


FIRST_LAYER, LAST_LAYER = Test(lambda s: s.layer == 0), Test(lambda s: s.layer == s.layers - 1)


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


# From a family's mixer and feed-forward block to the steps of a layer.
Wiring = Callable[[Part, Part], tuple[Sublayer, ...]]


def sequential(
    mixer_norms: tuple[Role | None, Role | None] = (Role.ATTN_NORM, None),
    ffn_norms: tuple[Role | None, Role | None] = (Role.FFN_NORM, None),
    after_epsilon: float | None = None,
) -> Wiring:
    """Each adds to the stream. The norms are those before and after it."""
    return lambda mixer, ffn: (
        Sublayer((Normed((mixer,), *mixer_norms, after_epsilon),)),
        Sublayer((Normed((ffn,), *ffn_norms, after_epsilon),)),
    )


SANDWICH = (Role.ATTN_NORM, Role.ATTN_POST_NORM), (Role.FFN_NORM, Role.FFN_POST_NORM)


def side_by_side(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    """Both read one norm of the stream. Each may be for other layers."""
    return (Sublayer((Normed((mixer, ffn), Role.ATTN_NORM),)),)


def normed_apart(mixer_norm: Role, ffn_norm: Role) -> Wiring:
    """Side by side, each with a norm of its own."""
    return lambda mixer, ffn: (Sublayer((Normed((mixer,), mixer_norm), Normed((ffn,), ffn_norm))),)


def norming_the_stream(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    return Sublayer((mixer,), Role.ATTN_OUTPUT_NORM), Sublayer((ffn,), Role.LAYER_NORM)


def depending(test: Test, then: Wiring, otherwise: Wiring) -> Wiring:
    """For a family that comes wired in two ways."""

    def wire(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
        first = (Either(test, Sum(step.parts)) for step in then(mixer, ffn))
        second = (Either(test, None, Sum(step.parts)) for step in otherwise(mixer, ffn))
        return tuple(Sublayer((part,)) for part in (*first, *second))

    return wire


@dataclass(frozen=True)
class Deepstack(Part):
    """After each of the first layers, an image's tokens gain what a branch of its tower made."""

    def keys(self, config: Config) -> Keys:
        return {"n_deepstack_layers": config.count_or_zero("deepstack_layers")}

    def sized(self, s: Settings) -> Self | None:
        return self if s.layer < s.count_or_zero("n_deepstack_layers") else None


def with_deepstack(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    return *sequential()(mixer, ffn), Sublayer((Deepstack(),))
