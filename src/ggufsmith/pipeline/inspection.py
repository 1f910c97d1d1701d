"""The result of `inspect`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ggufsmith.base.results import Result, Sections
from ggufsmith.base.sizes import format_size
from ggufsmith.base.tables import Rows, Table
from ggufsmith.data.text_names import display_name
from ggufsmith.formats.tensor_rows import tensor_cells, type_counts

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


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int


@dataclass(frozen=True)
class RoleSummary:
    """The tensors of one name, in all layers. `types` counts them."""

    role: str
    parameters: int
    bytes: int
    bpw: float
    types: Mapping[str, int]

    def cells(self, total_bytes: int) -> tuple[str, ...]:
        return (
            self.role,
            f"{self.parameters:>15,}",
            f"{format_size(self.bytes):>9}",
            f"{self.bytes / total_bytes:6.1%}",
            f"{self.bpw:5.2f}",
            ", ".join(f"{count} {type}" for type, count in self.types.items()),
        )


@dataclass(frozen=True)
class ImatrixEntry:
    """`mean` and `largest` are of the columns' mean squared inputs, and `top_share` is the part of their sum
    in the largest hundredth. `idle_columns` were always zero, and `idle_matrices` saw no token."""

    name: str
    matrices: int
    columns: int
    tokens: int
    mean: float
    largest: float
    top_share: float
    idle_columns: int
    idle_matrices: int

    def cells(self) -> tuple[str, ...]:
        return (
            self.name,
            f"{self.matrices} x {self.columns}",
            f"{self.tokens:,}",
            f"{self.mean:.3g}",
            f"{self.largest:.3g}",
            f"{self.top_share:6.1%}",
            str(self.idle_columns),
            str(self.idle_matrices),
        )


@dataclass(frozen=True)
class ImatrixSummary:
    datasets: tuple[str, ...]
    chunks: int
    chunk_size: int
    entries: tuple[ImatrixEntry, ...]

    def rows(self) -> Rows:
        datasets = ", ".join(self.datasets) or "an unnamed text"
        yield "imatrix", f"{len(self.entries)} entries"
        yield "text", f"{self.chunks} chunks of {self.chunk_size} tokens from {display_name(datasets)}"
        of_experts = [entry for entry in self.entries if entry.matrices > 1]
        if of_experts:
            experts = sum(entry.matrices for entry in of_experts)
            idle = sum(entry.idle_matrices for entry in of_experts)
            yield "expert coverage", f"{experts - idle} of {experts} matrices saw tokens"


@dataclass(frozen=True, repr=False)
class Inspection(Result):
    """`size` counts the tensors' bytes. In `metadata`, a list of over 256 items is {"items": count}.
    `roles` has the largest first. `imatrix` is there if the file is one."""

    architecture: str | None
    preset: str | None
    parameters: int
    size: int
    bpw: float
    metadata: Mapping[str, Any]
    tensors: tuple[StoredTensor, ...]
    roles: tuple[RoleSummary, ...] = ()
    imatrix: ImatrixSummary | None = None

    _main_fields = ("architecture", "preset", "parameters", "size", "bpw")

    def _summary(self) -> Rows:
        metadata = self.metadata
        if "general.name" in metadata:
            yield "name", _brief(metadata["general.name"])
        yield "architecture", self.architecture or "none"
        yield "preset", f"{self.preset or 'none'} ({type_counts(tensor.type for tensor in self.tensors)})"
        yield "parameters", f"{self.parameters:,}"
        yield "tensor data", f"{format_size(self.size)} at {self.bpw:.2f} bits per weight"
        for title, key in _HEADLINES.items():
            if value := metadata.get(f"{self.architecture}{key}" if key[0] == "." else key):
                yield title, display_name(_brief(value))
        tokens = metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, dict | list):
            count = tokens["items"] if isinstance(tokens, dict) else len(tokens)
            yield "vocabulary", f"{count:,} tokens"
            yield "chat template", "yes" if metadata.get("tokenizer.chat_template") else "no"

    def _sections(self) -> Sections:
        if self.imatrix:
            headings = (
                "tensor",
                "shape",
                "tokens",
                "mean",
                "largest",
                "top 1%",
                "idle columns",
                "idle experts",
            )
            yield Table(self.imatrix.rows())
            yield Table((entry.cells() for entry in self.imatrix.entries), headings)
            return
        yield Table(self._summary())
        if self.roles:
            role_headings = "role", f"{'parameters':>15}", f"{'size':>9}", " share", "  bpw", "types"
            yield Table((role.cells(self.size) for role in self.roles), role_headings)
        yield Table((key, _brief(value)) for key, value in self.metadata.items())
        yield Table(tensor_cells(x.name, x.shape, x.type, x.bytes) for x in self.tensors)
