"""Any error, as one line and a hint."""

from ggufsmith.base.errors import GgufsmithError


def explain(error: Exception) -> tuple[str, str]:
    if isinstance(error, GgufsmithError):
        return str(error), error.hint
    if isinstance(error, MemoryError):
        return "out of memory", "Lower --memory, --context or --threads."
    if isinstance(error, OSError):
        return str(error), "Check that path and its disk."
    return repr(error), "This is a fault in ggufsmith. Run the file's `quantize` command to see where."
