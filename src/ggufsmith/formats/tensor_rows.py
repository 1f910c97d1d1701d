"""How a list of tensors is shown in a table."""

from collections import Counter
from collections.abc import Iterable


def tensor_cells(name: str, shape: Iterable[int], type: str, size: int) -> list[str]:
    return [name, " x ".join(map(str, shape)), type, f"{size:>13,}"]


def type_counts(types: Iterable[str]) -> str:
    """How many tensors have each type, the commonest first, as in "88 Q4_K, 61 F32"."""
    return ", ".join(f"{count} {type}" for type, count in Counter(types).most_common())
