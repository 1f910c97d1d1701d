"""Prints text while it is being written."""

from collections import defaultdict

import click

from ggufsmith.cli.printing import printable


class TextPrinter:
    """The sequences in their order: each waits until those before it have ended."""

    def __init__(self, headed: bool) -> None:
        self._headed, self._current, self._begun = headed, 0, False
        self._waiting: dict[int, list[str | None]] = defaultdict(list)

    def __call__(self, index: int, text: str | None) -> None:
        self._waiting[index].append(text)
        while pieces := self._waiting.pop(self._current, None):
            heading = f"[{self._current + 1}]\n" if self._headed and not self._begun else ""
            self._begun = pieces[-1] is not None
            shown = "".join(c if c in "\n\t" else printable(c) for c in "".join(filter(None, pieces)))
            click.echo(heading + shown, nl=not self._begun)
            self._current += not self._begun
