"""Lets the API's functions take objects where their commands take paths: models, data and results.

What handles an object is imported only when one is given, since that would slow `inspect`.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, TypeVar

from ggufsmith.base.errors import GgufsmithError, OptionError, nearest

Returned = TypeVar("Returned")

_MODELS = "model", "reference", "base", "drafter", "drafts_for", "mtp_from"
_LISTS_OF_MODELS = "models", "inputs"


class _Copies(ExitStack):
    """The files that stand for one call's objects, until the call ends."""

    def __init__(self, tokenizer: object) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._models: dict[int, Path] = {}

    @cached_property
    def _folder(self) -> Path:
        from ggufsmith.cache.scratch import scratch_folder

        return self.enter_context(scratch_folder())

    def model(self, name: str, value: Any) -> str | Path:
        if isinstance(value, str | Path):
            return value
        if isinstance(value, os.PathLike):  # as a result is
            return Path(value)
        if not hasattr(value, "save_pretrained"):
            raise OptionError(
                f"`{name}` cannot be a {type(value).__name__}",
                "Give a Hub id, a path, a file that ggufsmith returned, or a transformers or PEFT model.",
            )
        from ggufsmith.convert.in_memory import save_model

        if id(value) not in self._models:
            # A checkpoint-N is named after its parent folder, unless that has a generic name such as this.
            parent = self._folder / str(len(self._models)) / "model"
            self._models[id(value)] = save_model(value, self._tokenizer, parent)
        return self._models[id(value)]

    def models(self, name: str, value: Any) -> list[str | Path]:
        is_one = (
            isinstance(value, str) or hasattr(value, "save_pretrained") or not isinstance(value, Iterable)
        )
        return [self.model(name, each) for each in ([value] if is_one else value)]

    def data(self, name: str, value: Any, *, takes_paths: bool) -> Any:
        if isinstance(value, str | os.PathLike):
            return value
        from ggufsmith.data.in_memory import is_list_of_paths, write_records

        if takes_paths and is_list_of_paths(value):
            return value
        return write_records(value, self._folder / name)

    def refuse_unused_tokenizer(self) -> None:
        if self._tokenizer is not None and not self._models:
            raise OptionError(
                "`tokenizer` would have no effect, since no model is in memory",
                "A file or a folder has its own tokenizer. Drop `tokenizer`.",
            )

    def without_folder(self, text: str) -> str:
        """A message or a place, without the name of a folder that is about to be removed."""
        return text.replace(f"{self._folder}{os.sep}", "") if "_folder" in vars(self) else text

    def tidied(self, result: Any) -> Any:
        """A result whose changed replies, if it has any, name their chats without the folder."""
        if not getattr(result, "changed", None):
            return result
        changed = (replace(reply, place=self.without_folder(reply.place)) for reply in result.changed)
        return replace(result, changed=tuple(changed))


def _move_records(arguments: dict[str, Any], strings: str, file: str) -> None:
    """Chats or a Dataset among the `strings` are read as that `file` would be."""
    value = arguments.get(strings, "")
    is_dataset = hasattr(value, "to_parquet")
    if not is_dataset and isinstance(value, Collection) and all(isinstance(item, str) for item in value):
        return
    if arguments.get(file) is not None:
        raise OptionError(f"`{strings}` holds records, and `{file}` is given too", "Give one of them.")
    arguments[file] = arguments.pop(strings)


def _refuse_unknown(function: Callable[..., object], known: Collection[str], given: Iterable[str]) -> None:
    """Python's own error would not suggest a keyword, such as `preset` for the flag --type."""
    options = getattr(function, "options", {}).values()
    by_flag = {flag.lstrip("-").replace("-", "_"): each.name for each in options for flag in each.flags}
    for name in given:
        if name not in known:
            hint = f"That option's keyword is {by_flag[name]}." if name in by_flag else nearest(name, known)
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}. {hint}")


def taking_objects(
    *, data: Collection[str] = (), lists: Collection[str] = (), strings: Mapping[str, str] | None = None
) -> Callable[[Callable[..., Returned]], Callable[..., Returned]]:
    """A decorator for a function of the API, which gains the keyword `tokenizer` for models in memory.

    The parameters for models are known by their names. Those in `data` take one text's path, and those in
    `lists` several. Each key of `strings` takes a list of strings, and its value is the parameter that
    takes a file in their place.
    """

    def decorate(function: Callable[..., Returned]) -> Callable[..., Returned]:
        declared = signature(function)

        def convert(copies: _Copies, name: str, value: Any) -> Any:
            if value is None:
                return None
            if name in _MODELS:
                return copies.model(name, value)
            if name in _LISTS_OF_MODELS:
                return copies.models(name, value)
            if name in data or name in lists:
                return copies.data(name, value, takes_paths=name in lists)
            return Path(value) if isinstance(value, os.PathLike) else value

        @wraps(function)
        def with_objects(*args: Any, tokenizer: object = None, **keywords: Any) -> Any:
            _refuse_unknown(function, declared.parameters, keywords)
            arguments = declared.bind(*args, **keywords).arguments
            for name, file in (strings or {}).items():
                _move_records(arguments, name, file)
            with _Copies(tokenizer) as copies:
                paths = {name: convert(copies, name, value) for name, value in arguments.items()}
                copies.refuse_unused_tokenizer()
                try:
                    return copies.tidied(function(**paths))
                except GgufsmithError as error:
                    error.message = copies.without_folder(error.message)
                    raise

        tokenizer = Parameter("tokenizer", Parameter.KEYWORD_ONLY, default=None)
        vars(with_objects)["__signature__"] = declared.replace(
            parameters=[*declared.parameters.values(), tokenizer]
        )
        return with_objects

    return decorate
