"""Tables of results, as text for a terminal and as HTML for a notebook."""

import html
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

Rows = Iterator[tuple[str, str]]  # a label and its value

_MOST_HTML_ROWS = 60
_MOST_WRAPPED_LINES = 16
_CELL_STYLE = "text-align: left; vertical-align: top; white-space: pre-wrap"
# Jupyter typesets what stands between dollar signs as a formula, except inside these classes.
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"


def printable(line: str) -> str:
    """Text from a file must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def html_paragraph(text: str) -> str:
    return f'<p class="{_NO_FORMULAS}" style="white-space: pre-wrap">{html.escape(text)}</p>'


def _html_row(cells: Iterable[str], tag: str) -> str:
    elements = (f'<{tag} style="{_CELL_STYLE}">{html.escape(cell.strip())}</{tag}>' for cell in cells)
    return f"<tr>{''.join(elements)}</tr>"


def _aligned(rows: Iterable[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class Table:
    """Rows of cells, with or without a row of headings."""

    def __init__(self, rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> None:
        self.rows = list(rows)
        self.headings = headings

    @classmethod
    def of_records(cls, records: Sequence[Mapping[str, str]]) -> "Table":
        """A table whose headings are the records' keys. A record may lack some of them."""
        fullest_first = sorted(records, key=len, reverse=True)
        headings = [*dict.fromkeys(heading for record in fullest_first for heading in record)]
        return cls(([record.get(heading, "") for heading in headings] for record in records), headings)

    def __str__(self) -> str:
        return _aligned([self.headings, *self.rows] if self.headings else self.rows)

    def html(self) -> str:
        head = _html_row(self.headings, "th") if self.headings else ""
        body = "".join(_html_row(row, "td") for row in self.rows[:_MOST_HTML_ROWS])
        table = f'<table class="{_NO_FORMULAS}">{head}{body}</table>'
        if rest := self.rows[_MOST_HTML_ROWS:]:
            return table + html_paragraph(f"And {len(rest):,} more rows, which print() shows.")
        return table


def _wrapped_column(heading: str, text: str, width: int) -> list[str]:
    lines = [part for line in text.split("\n") for part in textwrap.wrap(printable(line), width) or [""]]
    ellipsis = ["…"] if lines[_MOST_WRAPPED_LINES:] else []
    return [heading, "-" * width, *lines[:_MOST_WRAPPED_LINES], *ellipsis]


class SideBySide(Table):
    """Long texts in columns, under some lines of `caption`. `texts` has each text by its heading."""

    def __init__(self, caption: Sequence[str], texts: Mapping[str, str]) -> None:
        super().__init__([[*texts.values()]], [*texts])
        self.caption = caption

    def __str__(self) -> str:
        width = max(20, shutil.get_terminal_size((120, 0)).columns // len(self.headings) - 2)
        texts = zip(self.headings, self.rows[0], strict=True)
        columns = [_wrapped_column(heading, text, width) for heading, text in texts]
        return "\n".join([*map(printable, self.caption), _aligned(zip_longest(*columns, fillvalue=""))])

    def html(self) -> str:
        return html_paragraph("\n".join(self.caption)) + super().html()
