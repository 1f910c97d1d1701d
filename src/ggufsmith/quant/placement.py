"""Which of llama.cpp's devices holds each layer of a model that is spread over several.

llama.cpp numbers the layers and then the head. The host gets the first of them, and each GPU in turn a run of
the others. The host can also take the experts of the first layers, which leaves the rest of those on a GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ggufsmith.formats.blocks import Q8_0
from ggufsmith.formats.roles import Role, is_quantizable, layer_of
from ggufsmith.formats.source import WeightSource

HOST = -1  # in place of a GPU's number

MOST_BITS_ON_HOST = Q8_0.bits  # more would make generation slower, and hardly any closer
_MOST_BITS = 16
_BISECTIONS = 12


def is_expert(name: str) -> bool:
    """Whether llama.cpp's --cpu-moe keeps this tensor on the host."""
    return ".ffn_" in name and "_exps." in name


@dataclass(frozen=True)
class Placement:
    """The `devices` of each layer and of the head. The first `cpu_moe` layers' experts are on the host.

    The embeddings are on the host too, but count toward the last GPU unless it `has_host_budget`.
    """

    source: WeightSource
    devices: tuple[int, ...]
    cpu_moe: int
    has_host_budget: bool

    def device_of(self, name: str) -> int:
        """The device toward whose budget a tensor counts."""
        layer = layer_of(name)
        if layer is None:
            is_on_host = self.has_host_budget and is_only_looked_up(self.source, name)
            return HOST if is_on_host else self.devices[-1]
        return HOST if is_expert(name) and layer < self.cpu_moe else self.devices[layer]

    def tensors_on(self, device: int) -> set[str]:
        return {name for name in self.source.tensors if self.device_of(name) == device}

    def flags(self, gpus: int) -> list[str]:
        """The flags that make llama.cpp place the layers so."""
        counts = [self.devices.count(gpu) for gpu in range(gpus)]
        words = ["-ngl", str(sum(counts)) if HOST in self.devices else "999"]
        if gpus > 1:
            words += ["-sm", "layer", "-ts", ",".join(map(str, counts))]
        if self.cpu_moe:
            words += (
                ["--cpu-moe"] if self.cpu_moe == len(self.devices) - 1 else ["--n-cpu-moe", str(self.cpu_moe)]
            )
        return words


def is_only_looked_up(source: WeightSource, name: str) -> bool:
    """Whether a tensor is a table that llama.cpp keeps on the host. A tied embedding is on a GPU too."""
    is_untied = name == Role.EMBEDDING.tensor() and Role.OUTPUT.tensor() in source.tensors
    return is_untied or name == Role.LAYER_EMBEDDING.tensor()


class _Loads(NamedTuple):
    """The bytes at some number of bits for a weight. Each list is for the layers, and then the head."""

    dense: list[float]  # with the KV cache
    experts: list[float]
    tables: float  # that the host holds


class Placer:
    """Finds the placement that allows the most bits, if all weights had the same.

    `gpus` and `host` are the bytes for weights and KV cache, and `caches` has each layer's KV cache. Without
    a `host`, all is on the GPUs. Among equal placements, the host gets the least.
    """

    def __init__(
        self, source: WeightSource, caches: Sequence[int], gpus: Sequence[int], host: int | None
    ) -> None:
        self._source = source
        self._caches = caches
        self._gpus = gpus
        self._host = host
        self._has_experts = any(map(is_expert, source.tensors))

    def _loads(self, bits: float) -> _Loads:
        dense: list[float] = [*self._caches, 0]
        experts = [0.0] * len(dense)
        tables = 0.0
        for name, tensor in self._source.tensors.items():
            size = (
                min(tensor.bytes, tensor.weights * bits / 8)
                if is_quantizable(name, tensor.shape)
                else tensor.bytes
            )
            layer = layer_of(name)
            if self._host is not None and is_only_looked_up(self._source, name):
                tables += size
            else:
                (experts if is_expert(name) else dense)[-1 if layer is None else layer] += size
        return _Loads(dense, experts, tables)

    def _fill(self, sizes: Sequence[float]) -> list[int]:
        """Each layer's device. The GPUs are filled from the head back, and the host gets what is left."""
        devices = [HOST] * len(sizes)
        layer = len(sizes) - 1
        for gpu, room in reversed(list(enumerate(self._gpus))):
            free = float(room)
            while layer >= 0 and sizes[layer] <= free:
                free -= sizes[layer]
                devices[layer] = gpu
                layer -= 1
        return devices

    def _at(self, bits: float) -> Placement | None:
        """The placement with the least on the host, if the model fits at that many bits."""
        loads = self._loads(bits)
        layers = len(self._caches)
        moves_experts = self._host is not None and self._has_experts
        moves_layers = self._host is not None and not self._has_experts
        for cpu_moe in range(layers + 1 if moves_experts else 1):
            on_gpu = [0.0] * cpu_moe + loads.experts[cpu_moe:]
            sizes = [dense + experts for dense, experts in zip(loads.dense, on_gpu, strict=True)]
            devices = self._fill(sizes)
            host_layers = devices.count(HOST)
            if devices[-1] == HOST or (host_layers and not moves_layers):
                continue
            on_host = loads.tables + sum(loads.experts[:cpu_moe]) + sum(sizes[:host_layers])
            if on_host > (self._host or 0):
                return None
            return Placement(self._source, tuple(devices), cpu_moe, self._host is not None)
        return None

    def _without_room(self) -> Placement:
        """A placement for a model that fits at no number of bits, so that a budget can say what it lacks."""
        layers = len(self._caches)
        devices = [layer * len(self._gpus) // (layers + 1) for layer in range(layers + 1)]
        cpu_moe = layers if self._host is not None and self._has_experts else 0
        return Placement(self._source, tuple(devices), cpu_moe, self._host is not None)

    def best(self) -> Placement:
        too_many: float = _MOST_BITS if self._host is None else MOST_BITS_ON_HOST
        found = self._at(too_many)
        if found:
            return found
        fitting = 0.0
        for _ in range(_BISECTIONS):
            bits = (fitting + too_many) / 2
            if placement := self._at(bits):
                found = placement
                fitting = bits
            else:
                too_many = bits
        return found or self._without_room()
