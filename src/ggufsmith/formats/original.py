"""What a checkpoint computes and its GGUF does not. docs/reference/models.md has the rules of conversion."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.formats.metadata import Kind, Metadata, Value

_KEY = "ggufsmith.differences"


@dataclass(frozen=True)
class Difference:
    """A way in which a GGUF computes something else than its checkpoint.

    `name` is the setting that causes the difference. Unless the difference is `tolerated`, a file is written
    only if the user accepts it by that name. With `settings`, our runtime computes what the checkpoint does,
    if the checkpoint can be `followed` at all.
    """

    name: str
    text: str
    tolerated: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    followed: bool = True


@dataclass(frozen=True)
class Original:
    """What a checkpoint has that its GGUF lacks.

    `encode` is its own tokenizer, which parses control tokens and adds none.
    """

    differences: Sequence[Difference]
    encode: Callable[[str], list[int]]

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for each in self.differences for key, value in each.settings.items()}

    def to_metadata(self) -> Metadata:
        """A file lists its differences, so that they reach whatever is made from it."""
        texts = [*dict.fromkeys(each.text for each in self.differences)]
        return Metadata({_KEY: Value(Kind.STRING, texts)} if texts else {})


def require_accepted(label: str, differences: Iterable[Difference], accepted: Container[str]) -> None:
    for each in differences:
        if not (each.tolerated or each.name in accepted):
            raise UnsupportedError(
                f"a GGUF would not compute what {label} does, because of its {each.name}: {each.text}",
                f"To write it all the same, pass --accept-difference {each.name}.",
            )


def stated_differences(metadata: Metadata) -> tuple[str, ...]:
    return tuple(map(str, metadata.read(_KEY, list, [])))
