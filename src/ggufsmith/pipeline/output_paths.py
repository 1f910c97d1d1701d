"""What the option -o names: a file, or a folder in which the file takes its usual name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ggufsmith.base.errors import writing
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.system import host


def _names_folder(output: StrPath) -> bool:
    """A new name is a file's if it has an extension. In `Qwen2.5-quants`, the dot begins no extension."""
    path = as_path(output)
    if os.fspath(output).endswith((os.sep, "/")):
        return True
    with writing(path):
        if path.exists():
            return path.is_dir()
    return not path.suffix.removeprefix(".").isalpha()


def output_path(output: StrPath | None, usual_name: str) -> Path:
    """The file that `output` names, or `usual_name` in the folder that it names or in the current one."""
    if output is None:
        return host.reachable(Path(usual_name))
    return host.reachable(as_path(output) / usual_name) if _names_folder(output) else as_path(output)


@contextmanager
def output_folder(output: StrPath | None) -> Iterator[None]:
    """Creates the folder that `output` names, if that is new, and removes it again if it stays empty."""
    if output is None or not _names_folder(output) or as_path(output).exists():
        yield
        return
    folder = as_path(output)
    with writing(folder):
        folder.mkdir(exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):  # it holds the output
            folder.rmdir()
