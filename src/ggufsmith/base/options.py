"""An option is declared once, as a field of its group. The command line and the job file derive from that.

A group is a dataclass. Its `title` heads its options in --help and in the reference.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, overload

from ggufsmith.base.errors import OptionError, nearest
from ggufsmith.base.inputs import StrPath, as_path

Paths = StrPath | Sequence[StrPath]
Count = int | str | None  # of chunks, or "all"
# Where a job gives an option: for a model, for any of its files, as what a file is made to, or not at all.
Scope = Literal["model", "file", "target", "run"]
Group = TypeVar("Group")
Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Option:
    """One option of a group. `annotation` is its field's type."""

    name: str
    annotation: Any
    default: Any
    help: str = ""
    metavar: str | None = None
    flag: str | None = None
    choices: Sequence[str] = ()
    scope: Scope = "model"

    @property
    def flags(self) -> list[str]:
        return (self.flag or f"--{self.name.replace('_', '-')}").split()

    @property
    def changing_flag(self) -> str:
        """The flag that gives it a value other than its default."""
        return f"--no-{self.flags[0][2:]}" if self.default is True else self.flags[0]

    @property
    def _members(self) -> tuple[Any, ...]:
        return (self.annotation,) if get_origin(self.annotation) is Sequence else get_args(self.annotation)

    @property
    def is_list(self) -> bool:
        return any(get_origin(member) is Sequence for member in self._members)

    @property
    def is_path(self) -> bool:
        return os.PathLike[str] in self._members

    @property
    def scalars(self) -> list[type]:
        """The types that one value may have."""
        allowed = self.annotation, *self._members
        return [type for type in (bool, int, float, str) if type in allowed] or [str]


def option(
    default: Any,
    help: str,
    metavar: str | None = None,
    *,
    flag: str | None = None,
    choices: Sequence[str] = (),
    scope: Scope = "model",
) -> Any:
    """A field of a group. `flag` has its spellings, unless its name gives the only one."""
    facts = {"help": help, "metavar": metavar, "flag": flag, "choices": choices, "scope": scope}
    return field(default=default, metadata=facts)


def options_of(*groups: type, only: Sequence[str] = ()) -> dict[str, Option]:
    declared = (each for group in groups for each in fields(group) if each.metadata)
    options = {each.name: Option(each.name, each.type, each.default, **each.metadata) for each in declared}
    return {name: options[name] for name in only or options}


def take(group: type[Group], given: Mapping[str, Any]) -> Group:
    """A group, from those of the given options that are its own."""
    return group(**{name: given[name] for name in options_of(group) if name in given})


def taking(options: Mapping[str, Option]) -> Callable[[Function], Function]:
    """A decorator for a function whose last parameter, `**given`, stands for these options.

    `help` then lists them, and any other name is a TypeError.
    """

    def decorate(function: Function) -> Function:
        declared = signature(function)
        keywords = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=option.default, annotation=option.annotation)
            for name, option in options.items()
            if name not in declared.parameters
        ]
        whole = declared.replace(parameters=[*declared.parameters.values()][:-1] + keywords)

        @wraps(function)
        def checked(*args: Any, **given: Any) -> object:
            return function(**whole.bind(*args, **given).arguments)

        vars(checked)["__signature__"] = whole
        vars(checked)["options"] = options
        return cast(Function, checked)

    return decorate


@overload
def one_or_many(given: Sequence[str]) -> Sequence[str]: ...
@overload
def one_or_many(given: Paths) -> Sequence[StrPath]: ...
def one_or_many(given: Paths) -> Sequence[StrPath]:
    return [given] if isinstance(given, str | os.PathLike) else given


def as_paths(paths: Paths | None) -> list[Path]:
    return [] if paths is None else [as_path(path) for path in one_or_many(paths)]


def choose(option: str, value: str, *choices: str) -> str:
    if value.lower() not in choices:
        raise OptionError(f"{option} cannot be {value!r}", nearest(value, choices))
    return value.lower()


def changed_flags(options: Mapping[str, Option], given: Mapping[str, Any], *names: str) -> list[str]:
    """The flags of the options, or only of those `names`, whose given value is not the default."""
    return [
        options[name].changing_flag
        for name in names or options
        if name in given and given[name] not in (options[name].default, (), [])
    ]


def flags_of(**given: bool) -> list[str]:
    """The flags of those of a function's own parameters that were given."""
    return [f"--{name.replace('_', '-')}" for name in given if given[name]]


def refuse_unused(flags: Sequence[str], cause: str, remedy: str | None = None) -> None:
    """Refuses options that were given, and that would be ignored. `remedy` is what would give them effect."""
    if flags:
        hint = f"{remedy}, or drop {flags[0]}." if remedy else f"Drop {flags[0]}."
        raise OptionError(f"{flags[0]} would have no effect, since {cause}", hint)
