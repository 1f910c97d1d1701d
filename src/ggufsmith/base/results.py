"""How a result of the API shows itself: at Python's prompt, in print(), and in a notebook."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from ggufsmith.base.tables import Table, html_paragraph

Section = Table | str  # a string is a paragraph
Sections = Iterator[Section]


def _abbreviated(value: object) -> str:
    match value:
        case float():
            return f"{value:.4g}"
        case Path():
            return repr(str(value))
        case (int(), *_):  # a shape
            return repr(value)
        case tuple():
            return f"<{len(value):,} items>"
    return repr(value)


class Result:
    """The base of each result, which is a dataclass with `repr=False`.

    `str` gives what the command prints, Jupyter shows the same as HTML, and `repr` has only the main fields.
    """

    _main_fields: ClassVar[tuple[str, ...]]

    def _sections(self) -> Sections:
        raise NotImplementedError

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in self._main_fields}
        fields = (f"{name}={_abbreviated(value)}" for name, value in values.items() if value is not None)
        return f"{type(self).__name__}({', '.join(fields)})"

    def __str__(self) -> str:
        return "\n\n".join(filter(None, map(str, self._sections())))

    def _repr_html_(self) -> str:
        sections = self._sections()
        return "".join(each.html() if isinstance(each, Table) else html_paragraph(each) for each in sections)
