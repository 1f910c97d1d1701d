"""What results, files and cards call the texts that they were made with."""

from collections.abc import Sequence
from pathlib import Path

BUILT_IN = "model-written text"  # as GGUF and imatrix files, reports and the fields of results store it
_BUILT_IN_FOR_READERS = "built-in text (model-written)"
_GIVEN_TEXT = "user-supplied text"


def dataset_names(paths: Sequence[Path]) -> tuple[str, ...]:
    """What a result calls its texts."""
    return tuple("folder of texts" if path.is_dir() else path.name for path in paths) or (BUILT_IN,)


def public_name(names: Sequence[str]) -> str:
    """What a file or a card calls them. Those get published, and a text's name may be private."""
    return BUILT_IN if set(names) == {BUILT_IN} else _GIVEN_TEXT


def display_name(name: str) -> str:
    """A text's name for a reader, who could take "model-written" to mean their own model."""
    return name.replace(BUILT_IN, _BUILT_IN_FOR_READERS)
