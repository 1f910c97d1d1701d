"""The `inspect` command. It is apart from the others so that it can start without them."""

from typing import Any

from ggufsmith.base.sizes import format_size
from ggufsmith.cli.options import command, model, revision, show
from ggufsmith.cli.printing import Rows, table, tensor_cells, type_counts
from ggufsmith.pipeline.inspect import ImatrixSummary, Inspection, inspect_model

# A key that starts with a dot follows the architecture's name.
_HEADLINES = {
    "layers": ".block_count",
    "width": ".embedding_length",
    "context": ".context_length",
    "experts": ".expert_count",
    "licence": "general.license",
    "base model": "general.base_model.0.name",
    "calibration": "quantize.imatrix.dataset",
    "rotation block": "prism.hadamard.block_size",
    "shards": "split.count",
}


def _brief(value: Any) -> str:
    text = f"[{value['items']:,} items]" if isinstance(value, dict) else str(value)
    return text if len(text) <= 70 else f"{text[:67]}..."


def _summary(found: Inspection) -> Rows:
    metadata = found.metadata
    if "general.name" in metadata:
        yield "name", _brief(metadata["general.name"])
    yield "architecture", found.architecture or "none"
    yield "preset", f"{found.preset or 'none'} ({type_counts(found.tensors)})"
    yield "parameters", f"{found.parameters:,}"
    yield "tensor data", f"{format_size(found.size)} at {found.bpw:.2f} bits per weight"
    for title, key in _HEADLINES.items():
        if value := metadata.get(f"{found.architecture}{key}" if key[0] == "." else key):
            yield title, _brief(value)
    tokens = metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, dict | list):
        count = tokens["items"] if isinstance(tokens, dict) else len(tokens)
        yield "vocabulary", f"{count:,} tokens"
        yield "chat template", "yes" if metadata.get("tokenizer.chat_template") else "no"


def _imatrix_text(imatrix: ImatrixSummary) -> str:
    datasets = ", ".join(imatrix.datasets) or "an unnamed text"
    summary = [
        ("imatrix", f"{len(imatrix.entries)} entries"),
        ("text", f"{imatrix.chunks} chunks of {imatrix.chunk_size} tokens from {datasets}"),
    ]
    if experts := sum(entry.matrices for entry in imatrix.entries if entry.matrices > 1):
        idle = sum(entry.idle_matrices for entry in imatrix.entries if entry.matrices > 1)
        summary.append(("expert coverage", f"{experts - idle} of {experts} matrices saw tokens"))
    heading = "tensor", "shape", "tokens", "mean", "largest", "top 1%", "idle columns", "idle experts"
    rows = [
        (
            entry.name,
            f"{entry.matrices} x {entry.columns}",
            f"{entry.tokens:,}",
            *(f"{value:.3g}" for value in (entry.mean, entry.largest)),
            f"{entry.top_share:6.1%}",
            *map(str, (entry.idle_columns, entry.idle_matrices)),
        )
        for entry in imatrix.entries
    ]
    return f"{table(summary)}\n\n{table([heading, *rows])}"


def _inspection_text(found: Inspection) -> str:
    if found.imatrix:
        return _imatrix_text(found.imatrix)
    roles = [("role", f"{'parameters':>15}", f"{'size':>9}", " share", "  bpw", "types")] + [
        (
            role.role,
            f"{role.parameters:>15,}",
            f"{format_size(role.bytes):>9}",
            f"{role.bytes / found.size:6.1%}",
            f"{role.bpw:5.2f}",
            ", ".join(f"{count} {type}" for type, count in role.types.items()),
        )
        for role in found.roles
    ]
    metadata = [(key, _brief(value)) for key, value in found.metadata.items()]
    parts = _summary(found), roles if found.roles else [], metadata, map(tensor_cells, found.tensors)
    return "\n\n".join(filter(None, map(table, parts)))


@command(inspect_model)
@model
@revision
def inspect(as_json: bool, **options: Any) -> None:
    """Describe a model or an imatrix."""
    show(inspect_model(**options), as_json, _inspection_text)
