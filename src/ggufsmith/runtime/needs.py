"""Rough figures of what work on a model takes, from its shapes alone. This module imports no torch."""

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
from ggufsmith.runtime.hessian_blocks import hessian_blocks


class Rates(NamedTuple):
    """A device's speed, in products a second for each kind of work.

    `encoding` is a multiple of one core's speed. `layer` is a pass's overhead, in seconds for each layer.
    """

    floats: float
    int8: float
    coarse: float  # with rounding the weights first
    algebra: float
    moments: float
    encoding: float
    layer: float = 0


_CORE = Rates(3.5e10, 8e10, 6e10, 3.5e10, 8e10, 1)  # with AVX2 or AVX-512
# From the data sheet of a 24 GB consumer GPU, at about a third of its top speed. An H100 takes a quarter of
# the time that these rates give.
_GPU = Rates(3e13, 3e13, 3e13, 1.3e13, 1.3e13, 30, 0.3)
# The same for a mid-range Apple GPU, of about 6 TFLOPS. It has no tensor cores.
_APPLE_GPU = Rates(1e12, 1e12, 1e12, 1e12, 1e12, 1, 0.5)
_READ_BYTES = 1e9  # a second, by all cores together

_TIMES = (86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds")
_DRIVER_BYTES = 1_500_000_000  # on the host, and again on the GPU
_WRITING_BYTES = 100_000_000


@dataclass(frozen=True)
class Needs:
    """The bytes of disk, of memory and of a GPU's memory that some work takes, and its seconds.

    `disk` is for outputs, which stay. `scratch` is for tensors that wait on disk, and `resume` for the
    snapshots from which a stopped run goes on. In a sum, the parts run one after another.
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
        unit_seconds, unit = next((pair for pair in _TIMES if self.seconds >= 2 * pair[0]), _TIMES[-1])
        two_digits = float(f"{self.seconds / unit_seconds:.2g}")
        device = f"a GPU with {format_size(self.gpu_memory)} or more" if self.gpu_memory else "this CPU"
        return (
            f"about {format_size(self.peak_disk)} of disk and {format_size(self.memory)} of memory, "
            f"and roughly {max(2, two_digits):.0f} {unit} on {device}"
        )


@dataclass(frozen=True)
class Estimator:
    """Estimates the needs of each kind of work on one model."""

    source: WeightSource
    threads: int
    memory: MemoryBudget
    device: str = "cpu"  # its kind, as in --device

    @cached_property
    def _rates(self) -> Rates:
        if self.device == "cpu":
            return Rates(*(self.threads * rate for rate in _CORE))
        if self.device == "cuda":
            return _GPU
        rates = _APPLE_GPU if self.device == "mps" else _GPU
        return rates._replace(encoding=self.threads)  # only our CUDA kernels encode

    @cached_property
    def matrices(self) -> dict[str, Layout]:
        """The matrices that tokens are multiplied by, without the tables that are only looked up."""
        tables = {Role.LAYER_EMBEDDING.tensor()}
        if Role.OUTPUT.tensor() in self.source.tensors or is_encoder(self.source):
            tables.add(Role.EMBEDDING.tensor())
        tensors = self.source.tensors.items()
        return {name: x for name, x in tensors if is_quantizable(name, x.shape) and name not in tables}

    @cached_property
    def inputs(self) -> list[Layout]:
        """One matrix for each distinct input, and so for each Hessian."""
        with suppress(UnsupportedError):  # running the model will raise this error again
            blueprint = family_of_gguf(self.source.metadata).check(self.source)
            by_input = {blueprint.input_of(name): x for name, x in self.matrices.items()}
            return [*by_input.values()]
        return [*self.matrices.values()]

    def hessian_width(self, tensor: Layout) -> int:
        """The width of the widest block of a matrix's Hessian."""
        blocks = hessian_blocks(tensor.columns, self._hidden)
        return max(int(block.stop - block.start) for block in blocks)

    @property
    def hessian_bytes(self) -> int:
        return sum(2 * x.matrices * x.columns * (self.hessian_width(x) + 256) for x in self.inputs)

    @property
    def imatrix_bytes(self) -> int:
        return sum(4 * x.matrices * (x.columns + 1) for x in self.matrices.values())

    def _active_fraction(self, tensor: Layout) -> float:
        """The fraction of a stack's matrices that one token meets."""
        metadata = self.source.metadata
        used = metadata.find(f"{metadata.architecture}.expert_used_count", int) or tensor.matrices
        return min(1, used / tensor.matrices)

    @cached_property
    def active(self) -> dict[str, float]:
        """How many of each matrix's weights one token is multiplied by."""
        return {name: x.weights * self._active_fraction(x) for name, x in self.matrices.items()}

    @cached_property
    def _bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.source.tensors.values())

    @cached_property
    def _layers(self) -> list[int]:
        """The bytes that each layer takes once it is loaded."""
        layers = Counter[int | None]()
        for name, x in self.source.tensors.items():
            size = min(x.bytes, self.memory.expert_page) if x.matrices > 1 else x.bytes
            layers[layer_of(name)] += size
        return [size for layer, size in layers.items() if layer is not None] or [0]

    @cached_property
    def _widest(self) -> int:
        return max((x.columns for x in self.matrices.values()), default=0)

    @cached_property
    def _values_for_a_token(self) -> int:
        """The most values that one token has in the inputs or the outputs of a layer's matrix."""
        in_layers = (x for name, x in self.matrices.items() if layer_of(name) is not None)
        widths = (x.matrices * self._active_fraction(x) * max(x.shape[-2:]) for x in in_layers)
        return int(max(widths, default=1))

    @property
    def batch_tokens(self) -> int:
        return self.memory.batch_tokens(self._values_for_a_token)

    def _work(self, seconds: float, working: int = 0, kept: int = 0) -> Needs:
        """The needs of work on one layer and one batch at a time.

        It takes `working` more bytes on the device where it runs, and `kept` bytes of states on the host.
        """
        layer = max(self._layers)
        working += layer + (1 << 15) * self._widest
        host = TORCH_BYTES + min(2 * layer, self.memory.read_ahead) + kept
        if self.device != "cpu":  # a GPU that has more uses more, for larger batches and the next layer
            return Needs(memory=host + _DRIVER_BYTES, seconds=seconds, gpu_memory=working + _DRIVER_BYTES)
        return Needs(memory=host + working, seconds=seconds)

    @cached_property
    def _paged_bytes(self) -> int:
        """The most bytes of one layer's experts that wait on disk."""
        layers = Counter[int | None]()
        for name, x in self.source.tensors.items():
            if x.matrices > 1 and x.bytes > self.memory.expert_page:
                layers[layer_of(name)] += x.bytes
        return max(layers.values(), default=0)

    @cached_property
    def _hidden(self) -> int:
        embedding = self.source.tensors.get(Role.EMBEDDING.tensor())
        return embedding.columns if embedding else self._widest

    def _state_bytes(self, tokens: int) -> int:
        """The bytes of the hidden states of that many tokens, between two layers."""
        return 4 * tokens * self._hidden

    def _pass(self, tokens: int, rate: float, working: int = 0, states: int = 0, sets: int = 0) -> Needs:
        """The needs of a pass over a text, a layer at a time.

        Besides the hidden states, it keeps `states` bytes in that many `sets` of captured inputs. What does
        not fit their memory waits on disk.
        """
        seconds = 2 + self._bytes / _READ_BYTES + self._rates.layer * len(self._layers)
        seconds += tokens * sum(self.active.values()) / rate
        states += self._state_bytes(tokens)
        kept = min(states, sets * self.memory.captured_inputs or self.memory.hidden_states)
        return self._work(seconds, working, kept) + Needs(scratch=states - kept + self._paged_bytes)

    def reference(self, tokens: int) -> Needs:
        """The needs of running the original model in floats."""
        return self._pass(tokens, self._rates.floats)

    def in_eight_bits(self, tokens: int) -> Needs:
        """The needs of a pass in 8 bits, for an imatrix or to evaluate a file."""
        return self._pass(tokens, self._rates.int8)

    def hessians(self, tokens: int) -> Needs:
        """The needs of measuring all Hessians. The head is not multiplied, since only its inputs count."""
        products = sum(
            x.matrices * self._active_fraction(x) * x.columns * self.hessian_width(x) for x in self.inputs
        )
        largest = max((x.columns * self.hessian_width(x) for x in self.inputs), default=0)
        head = sum(size for name, size in self.active.items() if layer_of(name) is None)
        summing = Needs(seconds=tokens * (products / 2 / self._rates.moments - head / self._rates.coarse))
        forward = self._pass(
            tokens, self._rates.coarse, working=8 * largest, states=6 * tokens * self._widest, sets=4
        )
        return forward + summing

    def costs(self, tokens: int) -> Needs:
        """The needs of measuring sensitivities: up to 2,048 tokens go forward twice, and backward once."""
        traced = min(tokens // 2, 2048)
        traces = 4 * traced * self._widest * len(self._layers)
        forward = self._pass(2 * traced, self._rates.coarse)
        backward = self._pass(
            traced, self._rates.algebra, working=(1 << 16) * self._widest, states=traces, sets=2
        )
        return forward + backward

    def snapshots(self, tokens: int) -> Needs:
        """The disk for resuming: up to two models' hidden states and, for a moment, their last snapshots."""
        return Needs(resume=4 * self._state_bytes(tokens))

    @staticmethod
    def copying(size: int) -> Needs:
        return Needs(disk=size, memory=_WRITING_BYTES, seconds=2 * size / _READ_BYTES)

    def encoding(self, plan: Plan) -> Needs:
        seconds = sum(x.weights / x.type.encoded_per_second for x in plan.tensors.values())
        reading = self._bytes / _READ_BYTES
        return Needs(memory=_WRITING_BYTES, seconds=reading + seconds / self._rates.encoding)

    def gptq(self, *, whole_hessians: bool) -> Needs:
        """The needs of factoring the Hessians and of feeding errors back, beside a Hessian and its factor."""

        def width(tensor: Layout) -> int:
            return tensor.columns if whole_hessians else self.hessian_width(tensor)

        feedback = sum(x.weights * width(x) / 2 for x in self.matrices.values())
        factoring = sum(x.matrices * x.columns * width(x) ** 2 / 3 for x in self.inputs)
        seconds = 2 * (feedback + factoring) / self._rates.algebra + self._rates.layer * len(self._layers)
        return self._work(seconds, working=8 * max((x.columns * width(x) for x in self.inputs), default=0))
