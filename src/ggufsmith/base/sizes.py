"""Sizes: how people write them in bytes, and how many parts of one size hold another."""

import re

from ggufsmith.base.errors import OptionError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """4500M and 4.5GB count in thousands, 4.5GiB in 1024s, and a bare number is bytes."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        cause = ": a comma can mark decimals or thousands" if "," in str(size) else ""
        raise OptionError(f"cannot read the size {size!r}{cause}", "Write it like 4.5GB, 4500MB or 8GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    unit: int = (1024 if binary else 1000) ** power
    return round(float(number) * unit)


def format_size(size: int) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if size >= 1000**power:
            return f"{size / 1000**power:.{2 if power > 2 else 1}f} {unit}"
    return f"{size} B"


def cdiv(total: int, size: int) -> int:
    """How many parts of that size hold the total: the quotient, rounded up."""
    return -(-total // size)
