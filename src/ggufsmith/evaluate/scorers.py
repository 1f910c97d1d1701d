"""Scorers, which decide whether a reply is the expected one, and whether two replies are the same."""

import re
import runpy
import sys
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from inspect import signature
from pathlib import Path
from typing import Any

import regex

from ggufsmith.base.errors import InputError, OptionError, nearest
from ggufsmith.base.inputs import as_path, reading
from ggufsmith.evaluate.meaning import meaning, without_reasoning
from ggufsmith.tokenizer.chat import Chat

ScorerSpec = str | Callable[..., object]

_REGEX_PREFIX = "regex:"
_FUNCTION_IN_A_FILE = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)", re.IGNORECASE)
# A minus after a word or a digit is a hyphen, as in "10-12". A comma must precede three digits.
_NUMBER = re.compile(
    r"(?:(?<!\w)[-−]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)
# Scripts without case, such as Chinese, put no spaces between words.
_PART_OF_A_WORD = r"[\p{Lu}\p{Ll}\d]"
_SIGNATURE = "Write it as `def is_right(reply, expected)`, and return True or False."


class Scorer:
    """The default scorer. It compares tool calls and JSON by value, and any other reply as text."""

    def extract(self, reply: str) -> object:
        """The part of a reply that counts. Two replies are the same if these are equal."""
        return meaning(reply)

    def is_right(self, reply: str, expected: str, chat: Chat) -> bool:
        return self.extract(reply) == self.extract(expected)

    def check_expected(self, expected: str, place: str) -> None:
        """Refuses an expected reply that this scorer cannot judge by."""


class _Exact(Scorer):
    def extract(self, reply: str) -> object:
        return without_reasoning(reply)


class _Number(Scorer):
    """Compares the last number of each reply, as GSM8K is scored."""

    def extract(self, reply: str) -> object:
        answer = without_reasoning(reply)
        numbers = _NUMBER.findall(answer)
        if not numbers:
            return answer
        return Decimal(re.sub("[,$]", "", numbers[-1]).replace("−", "-"))

    def check_expected(self, expected: str, place: str) -> None:
        if not isinstance(self.extract(expected), Decimal):
            raise InputError(
                f"{place}, expects {expected[:40]!r}, which has no number for `--scorer number` to compare",
                "Write the number in digits, or choose another scorer.",
            )


class _Contains(Scorer):
    """Looks for the expected text as whole words, so that "no" is not found in "know"."""

    def is_right(self, reply: str, expected: str, chat: Chat) -> bool:
        wanted = without_reasoning(expected)
        before = f"(?<!{_PART_OF_A_WORD})" if regex.match(_PART_OF_A_WORD, wanted[:1]) else ""
        after = f"(?!{_PART_OF_A_WORD})" if regex.match(_PART_OF_A_WORD, wanted[-1:]) else ""
        pattern = before + r"\s+".join(map(regex.escape, wanted.split())) + after
        return bool(regex.search(pattern, without_reasoning(reply), regex.IGNORECASE))

    def check_expected(self, expected: str, place: str) -> None:
        if not without_reasoning(expected):
            raise InputError(
                f"{place}, expects an empty reply, which every reply contains", "Leave that chat out."
            )


class _Matches(Scorer):
    """A pattern without a group, which a right reply contains."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern

    def is_right(self, reply: str, expected: str, chat: Chat) -> bool:
        return bool(self._pattern.search(without_reasoning(reply)))


class _Captures(Scorer):
    """A pattern whose groups capture the answer. An expected reply that it does not match is the answer."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern

    def _captured(self, reply: str) -> tuple[str, ...] | None:
        matches = [*self._pattern.finditer(without_reasoning(reply))]
        if not matches:
            return None
        return tuple(group.strip() for group in matches[-1].groups() if group is not None)

    def extract(self, reply: str) -> object:
        return self._captured(reply) or without_reasoning(reply)

    def is_right(self, reply: str, expected: str, chat: Chat) -> bool:
        return self._captured(reply) == (self._captured(expected) or (without_reasoning(expected),))


class _Function(Scorer):
    """The user's function of a reply and the expected one. It gets the prompt too, if it takes `messages`."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", repr(function))
        declared = signature(function)
        self._takes_messages = "messages" in declared.parameters
        try:
            declared.bind("reply", "expected", **self._keywords(Chat([])))
        except TypeError as error:
            raise OptionError(f"the scorer {self._name} cannot be called: {error}", _SIGNATURE) from None

    def _keywords(self, chat: Chat) -> dict[str, Any]:
        return {"messages": [*chat.prompt.messages]} if self._takes_messages else {}

    def is_right(self, reply: str, expected: str, chat: Chat) -> bool:
        answer = without_reasoning(reply)
        try:
            verdict = self._function(answer, without_reasoning(expected), **self._keywords(chat))
        except Exception as error:
            raise OptionError(
                f"the scorer {self._name} raised {error!r} for {chat.place}, on the reply {answer[:80]!r}",
                "Catch that in the function, and return False for such a reply.",
            ) from error
        if verdict not in (True, False):
            raise OptionError(
                f"the scorer {self._name} returned {verdict!r:.60} for {chat.place}", _SIGNATURE
            )
        return bool(verdict)


_NAMED = {"json": Scorer, "exact": _Exact, "number": _Number, "contains": _Contains}


def function_in_a_file(spec: ScorerSpec | None) -> tuple[str, str] | None:
    """The file and the function's name, for a scorer that is given as FILE.py:FUNCTION."""
    if not isinstance(spec, str) or spec.lower().startswith(_REGEX_PREFIX):
        return None
    found = _FUNCTION_IN_A_FILE.fullmatch(spec)
    return (found["file"], found["name"]) if found else None


@lru_cache(maxsize=1)
def _run_file(path: Path, content: bytes) -> dict[str, Any]:
    """The names that a file defines. The file is run again only when its `content` has changed."""
    sys.path.insert(0, str(path.parent))  # so that it can import the modules beside it, as a script can
    try:
        return runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} cannot be run: {error!r}", "Correct the scorer's file.") from error
    finally:
        sys.path.remove(str(path.parent))


def _load_function(file: str, name: str) -> Callable[..., object]:
    path = as_path(file).absolute()
    with reading(path):
        content = path.read_bytes()
    functions = {key: value for key, value in _run_file(path, content).items() if callable(value)}
    if name not in functions:
        raise OptionError(
            f"{file} has no function {name}", nearest(name, functions) if functions else _SIGNATURE
        )
    function: Callable[..., object] = functions[name]
    return function


def _regex_scorer(pattern: str) -> Scorer:
    hint = r"Write it as Python's `re` takes it, as in 'regex:Answer: (\w+)'."
    if not pattern:
        raise OptionError("the scorer `regex:` has no pattern", hint)
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise OptionError(f"{pattern!r} is not a regular expression: {error}", hint) from error
    return _Captures(compiled) if compiled.groups else _Matches(compiled)


def find_scorer(spec: ScorerSpec | None) -> Scorer | None:
    """The scorer that `--scorer` names, or None if it is not given."""
    if spec is None:
        return None
    if callable(spec):
        return _Function(spec)
    if spec.lower().startswith(_REGEX_PREFIX):
        return _regex_scorer(spec[len(_REGEX_PREFIX) :])
    if located := function_in_a_file(spec):
        return _Function(_load_function(*located))
    if spec.lower().endswith(".py"):
        raise OptionError(f"--scorer {spec} names no function", f"Add its name, as in {spec}:is_right.")
    if spec.lower() not in _NAMED:
        choices = *_NAMED, "regex:PATTERN", "FILE.py:FUNCTION"
        raise OptionError(f"--scorer cannot be {spec!r}", nearest(spec, choices))
    return _NAMED[spec.lower()]()
