"""Rough figures of what work on a model takes, from its shapes alone. They import no torch."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ggufsmith.arch.registry import family_of_gguf, is_encoder
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.machine import TORCH_BYTES
from ggufsmith.base.memory import MemoryBudget
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.roles import Role, is_quantizable, layer_of
from ggufsmith.formats.source import Layout, WeightSource


class Rates(NamedTuple):
    """Products a second, of each kind. `encoding` is in times one core's speed, and `layer` is the seconds
    that a pass spends on each layer besides."""

    floats: float
    int8: float
    coarse: float  # with rounding the weights first
    algebra: float
    moments: float
    encoding: float
    layer: float = 0


_CORE = Rates(3.5e10, 8e10, 6e10, 3.5e10, 8e10, 1)  # with AVX2 or AVX-512
# From the data sheet of a 24 GB consumer card, at about a third of its peak. None has been timed.
_GPU = Rates(3e13, 3e13, 3e13, 1.3e13, 1.3e13, 30, 0.3)
_READ_BYTES = 1e9  # a second, by all cores together

_TIMES = (86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds")
_DRIVER_BYTES = 1_500_000_000  # on the host, and again on the card
_WRITING_BYTES = 100_000_000


@dataclass(frozen=True)
class Needs:
    """The bytes of disk, of memory and of a GPU's memory that some work takes, and its seconds.

    `disk` is for outputs, which stay. `scratch` is for tensors that wait on disk, and `resume` for the snapshots
    from which a stopped run goes on. In a sum, the parts run one after another.
    """

    disk: int = 0
    memory: int = 0
    seconds: float = 0
    gpu_memory: int = 0
    scratch: int = 0
    resume: int = 0

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(
            disk=self.disk + other.disk,
            memory=max(self.memory, other.memory),
            seconds=self.seconds + other.seconds,
            gpu_memory=max(self.gpu_memory, other.gpu_memory),
            scratch=max(self.scratch, other.scratch),
            resume=max(self.resume, other.resume),
        )

    @property
    def peak_disk(self) -> int:
        return self.disk + self.scratch + self.resume

    def __str__(self) -> str:
        length, unit = next(pair for pair in _TIMES if self.seconds >= 2 * pair[0] or pair[0] == 1)
        place = f"a GPU with {format_size(self.gpu_memory)} or more" if self.gpu_memory else "this CPU"
        return (
            f"about {format_size(self.peak_disk)} of disk and {format_size(self.memory)} of memory, "
            f"and roughly {max(2, float(f'{self.seconds / length:.2g}')):.0f} {unit} on {place}"
        )


@dataclass(frozen=True)
class Estimator:
    source: WeightSource
    threads: int
    memory: MemoryBudget
    on_gpu: bool = False

    @cached_property
    def _rates(self) -> Rates:
        return _GPU if self.on_gpu else Rates(*(self.threads * rate for rate in _CORE))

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
    def _layers(self) -> list[int]:
        """The bytes that each takes once it is loaded."""
        layers: dict[int | None, int] = {}
        for name, x in self.source.tensors.items():
            size = min(x.bytes, self.memory.expert_page) if x.matrices > 1 else x.bytes
            layers[layer_of(name)] = layers.get(layer_of(name), 0) + size
        return [size for layer, size in layers.items() if layer is not None] or [0]

    @cached_property
    def _widest(self) -> int:
        return max((x.columns for x in self.matrices.values()), default=0)

    def _work(self, seconds: float, working: int = 0, kept: int = 0) -> Needs:
        """Beside a layer and a batch, it needs some `working` memory where it runs, and states are `kept` on
        the host."""
        layer = max(self._layers)
        working += layer + (1 << 15) * self._widest
        host = TORCH_BYTES + min(2 * layer, self.memory.read_ahead) + kept
        if self.on_gpu:
            return Needs(0, host + _DRIVER_BYTES, seconds, working + _DRIVER_BYTES)
        return Needs(0, host + working, seconds)

    @cached_property
    def _paged_bytes(self) -> int:
        """The most bytes of one layer's experts that wait on disk."""
        layers = Counter[int | None]()
        for name, x in self.source.tensors.items():
            if x.matrices > 1 and x.bytes > self.memory.expert_page:
                layers[layer_of(name)] += x.bytes
        return max(layers.values(), default=0)

    def _state_bytes(self, tokens: int) -> int:
        """The bytes of the hidden states of that many tokens, between two layers."""
        embedding = self.source.tensors.get(Role.EMBEDDING.tensor())
        return 4 * tokens * (embedding.columns if embedding else self._widest)

    def _pass(self, tokens: int, rate: float, working: int = 0, states: int = 0, sets: int = 0) -> Needs:
        """A pass over a text, a layer at a time. It keeps that many bytes of `states` besides the hidden
        ones, in that many `sets` of captured inputs. What does not fit their memory waits on disk."""
        seconds = 2 + self._bytes / _READ_BYTES + self._rates.layer * len(self._layers)
        seconds += tokens * sum(self.active.values()) / rate
        states += self._state_bytes(tokens)
        kept = min(states, sets * self.memory.captured_inputs or self.memory.hidden_states)
        return self._work(seconds, working, kept) + Needs(scratch=states - kept + self._paged_bytes)

    def reference(self, tokens: int) -> Needs:
        return self._pass(tokens, self._rates.floats)

    def in_eight_bits(self, tokens: int) -> Needs:
        """For an imatrix, or to score a file."""
        return self._pass(tokens, self._rates.int8)

    def hessians(self, tokens: int) -> Needs:
        """The head's needs only its inputs."""
        products = sum(x.matrices * self._share(x) * x.columns**2 for x in self.inputs)
        head = sum(size for name, size in self.active.items() if layer_of(name) is None)
        summing = Needs(seconds=tokens * (products / 2 / self._rates.moments - head / self._rates.coarse))
        return (
            self._pass(tokens, self._rates.coarse, 8 * self._widest**2, 6 * tokens * self._widest, 4)
            + summing
        )

    def costs(self, tokens: int) -> Needs:
        """Up to 2,048 tokens go forward twice, and back once."""
        traced = min(tokens // 2, 2048)
        traces = 4 * traced * self._widest * len(self._layers)
        forward = self._pass(2 * traced, self._rates.coarse)
        return forward + self._pass(traced, self._rates.algebra, (1 << 16) * self._widest, traces, 2)

    def snapshots(self, tokens: int) -> Needs:
        """For resuming, the cache keeps the hidden states of up to two models, and for a moment their last ones."""
        return Needs(resume=4 * self._state_bytes(tokens))

    def encoding(self, plan: Plan) -> Needs:
        seconds = sum(x.weights / x.type.encoded_per_second for x in plan.tensors.values())
        return Needs(0, _WRITING_BYTES, self._bytes / _READ_BYTES + seconds / self._rates.encoding)

    def algebra(self, products: float) -> Needs:
        """That many products of floats, beside a Hessian and its factor."""
        return self._work(
            products / self._rates.algebra + self._rates.layer * len(self._layers), 8 * self._widest**2
        )
