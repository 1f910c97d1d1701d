"""Rough figures of what work on a model takes, from its shapes alone. They import no torch."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ggufsmith.arch.registry import family_of_gguf, is_encoder
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.roles import Role, is_quantizable, layer_of
from ggufsmith.formats.source import Layout, WeightSource

# What one core with AVX2 or AVX-512 does in a second.
_FLOAT_PRODUCTS = 3.5e10
_INT8_PRODUCTS = 8e10
_COARSE_PRODUCTS = 6e10  # with rounding the weights first
_READ_BYTES = 1e9  # by all cores together

_TIMES = (86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds")
_TORCH_BYTES = 400_000_000
_WRITING_BYTES = 100_000_000


@dataclass(frozen=True)
class Needs:
    """Bytes of disk and of memory, and seconds on a CPU. In a sum, the parts run one after another."""

    disk: int = 0
    memory: int = 0
    seconds: float = 0

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(self.disk + other.disk, max(self.memory, other.memory), self.seconds + other.seconds)

    def __str__(self) -> str:
        length, unit = next(pair for pair in _TIMES if self.seconds >= 2 * pair[0] or pair[0] == 1)
        return (
            f"about {format_size(self.disk)} of disk and {format_size(self.memory)} of memory, "
            f"and roughly {max(2, float(f'{self.seconds / length:.2g}')):.0f} {unit} on this CPU"
        )


@dataclass(frozen=True)
class Estimator:
    source: WeightSource
    threads: int
    memory: int

    @cached_property
    def matrices(self) -> dict[str, Layout]:
        """Those that tokens are multiplied by."""
        tables = {Role.LAYER_EMBEDDING.tensor()}
        if Role.OUTPUT.tensor() in self.source.tensors or is_encoder(self.source):
            tables.add(Role.EMBEDDING.tensor())
        tensors = self.source.tensors.items()
        return {name: x for name, x in tensors if is_quantizable(name, x.shape) and name not in tables}

    @cached_property
    def inputs(self) -> list[Layout]:
        """One matrix for each input."""
        with suppress(UnsupportedError):  # which running the model will say
            blueprint = family_of_gguf(self.source.metadata).check(self.source)
            return [*{blueprint.input_of(name): x for name, x in self.matrices.items()}.values()]
        return [*self.matrices.values()]

    @property
    def hessian_bytes(self) -> int:
        return sum(2 * x.matrices * x.columns * (x.columns + 256) for x in self.inputs)

    def _share(self, tensor: Layout) -> float:
        """Of a stack's matrices, that which one token meets."""
        metadata = self.source.metadata
        used = metadata.find(f"{metadata.architecture}.expert_used_count", int) or tensor.matrices
        return min(1, used / tensor.matrices)

    @cached_property
    def active(self) -> dict[str, float]:
        """How many of each matrix's weights one token is multiplied by."""
        return {name: x.weights * self._share(x) for name, x in self.matrices.items()}

    @cached_property
    def _bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.source.tensors.values())

    @cached_property
    def _layer_bytes(self) -> int:
        layers: dict[int | None, int] = {}
        for name, tensor in self.source.tensors.items():
            layers[layer_of(name)] = layers.get(layer_of(name), 0) + tensor.bytes
        return max((size for layer, size in layers.items() if layer is not None), default=0)

    @cached_property
    def _widest(self) -> int:
        return max((x.columns for x in self.matrices.values()), default=0)

    def _pass(self, tokens: int, rate: float, memory: int = 0) -> Needs:
        """Over a text, a layer at a time."""
        seconds = 2 + self._bytes / _READ_BYTES + tokens * sum(self.active.values()) / rate / self.threads
        return Needs(0, _TORCH_BYTES + 2 * self._layer_bytes + (1 << 15) * self._widest + memory, seconds)

    def reference(self, tokens: int) -> Needs:
        return self._pass(tokens, _FLOAT_PRODUCTS)

    def in_eight_bits(self, tokens: int) -> Needs:
        """For an imatrix, or to score a file."""
        return self._pass(tokens, _INT8_PRODUCTS)

    def hessians(self, tokens: int) -> Needs:
        products = sum(x.matrices * self._share(x) * x.columns**2 for x in self.inputs)
        kept = min(self.memory // 4, 6 * tokens * self._widest) + 8 * self._widest**2
        summing = Needs(seconds=tokens * products / 2 / _INT8_PRODUCTS / self.threads)
        return self._pass(tokens, _COARSE_PRODUCTS, kept) + summing

    def costs(self, tokens: int) -> Needs:
        """Gradients take about three passes in floats over up to 2,048 tokens."""
        return self._pass(3 * min(tokens // 2, 2048), _FLOAT_PRODUCTS, 6 * self._layer_bytes)

    def encoding(self, plan: Plan) -> Needs:
        seconds = sum(x.weights / x.type.encoded_per_second for x in plan.tensors.values())
        return Needs(0, _WRITING_BYTES, self._bytes / _READ_BYTES + seconds / self.threads)

    def algebra(self, products: float) -> Needs:
        """That many products of floats, beside a Hessian and its factor."""
        return self._pass(0, 1, 8 * self._widest**2) + Needs(
            seconds=products / _FLOAT_PRODUCTS / self.threads
        )
