"""What --fit leaves for a file, and the llama.cpp command for which that holds."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from ggufsmith.arch.blueprint import BATCH, Blueprint
from ggufsmith.arch.registry import family_of_gguf, is_encoder, is_reranker
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.base.system.shells import command_line
from ggufsmith.formats.blocks import F16, BlockType
from ggufsmith.formats.gguf_writer import aligned
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import WeightSource
from ggufsmith.quant.budget import Budget
from ggufsmith.quant.placement import HOST, MOST_BITS_ON_HOST, Placement, Placer, is_expert
from ggufsmith.quant.projector_buffer import ProjectorBuffer

USUAL_CONTEXT = 4096
_CONTEXT_STEP = 256  # tokens, to which llama.cpp rounds a context up
_SPARE_FRACTION = 0.05
_BATCHES_UNDER_WAY = 4  # in llama.cpp's pipeline over several GPUs
_MASK_BYTES = 6  # for each pair of a token in the batch and one in the cache, in F32 and again in F16


def least_memory(size: int, overhead: int) -> float:
    """The least memory in which a file of that size fits."""
    return (size + overhead) / (1 - _SPARE_FRACTION)


@dataclass(frozen=True)
class Fit:
    """A model that llama.cpp must run within some memory, at some context."""

    source: WeightSource
    blueprint: Blueprint
    memories: tuple[int, ...]  # each GPU's or, without one, the host's
    context: int
    cache_type: BlockType = F16
    ram: int | None = None  # the host's besides, for the experts or else for whole layers
    projector: int = 0  # the size of the projector's file, if the model has one
    projector_buffer: ProjectorBuffer = field(default_factory=ProjectorBuffer)
    in_bus_order: bool = False  # whether the GPUs are in nvidia-smi's order, which by default is not CUDA's

    @classmethod
    def of(cls, source: WeightSource, memories: Sequence[int], context: int | None = None) -> "Fit":
        blueprint = family_of_gguf(source.metadata).check(source)
        fit = cls(
            source, blueprint, tuple(memories), context or min(USUAL_CONTEXT, blueprint.settings.context)
        )
        if source.original and source.projector:
            fit = replace(fit, projector_buffer=ProjectorBuffer.of(source.projector()))
        return fit

    @property
    def batch_size(self) -> int:
        """The tokens of llama.cpp's physical batch. Tokens that all attend to each other must share one:
        those of an embedder's or a reranker's text, and those of an image in Gemma."""
        if is_encoder(self.source):
            return self.context
        if self.source.metadata.architecture.startswith("gemma"):
            return max(BATCH, self.projector_buffer.image_tokens)
        return BATCH

    @property
    def batch_flags(self) -> list[str]:
        """The flags that set `batch_size`, where llama.cpp's default is too small."""
        return ["-b", str(self.batch_size), "-ub", str(self.batch_size)] if self.batch_size > BATCH else []

    @property
    def purpose_flags(self) -> list[str]:
        """The flags that make llama-server rank or embed. It refuses to embed without a kind of pooling."""
        if is_reranker(self.source):
            return ["--rerank"]
        if not is_encoder(self.source):
            return []
        metadata = self.source.metadata
        is_pooled = metadata.find(f"{metadata.architecture}.pooling_type", int)
        return ["--embeddings"] if is_pooled else ["--embeddings", "--pooling", "mean"]

    @property
    def _has_experts(self) -> bool:
        return any(map(is_expert, self.source.tensors))

    @property
    def _projector(self) -> int:
        return self.projector + self.projector_buffer.bytes

    @cached_property
    def _caches(self) -> list[int]:
        """The bytes of each layer's KV cache."""
        blueprint = self.blueprint
        cells = aligned(self.context, _CONTEXT_STEP)
        by_depth = blueprint.cache_bytes_by_depth(self.cache_type, cells, lean=True, batch=self.batch_size)
        caches = [0] * blueprint.settings.blocks
        for settings, size in zip(blueprint.order, by_depth, strict=False):
            caches[settings.layer] += size
        return caches

    @property
    def _batch(self) -> int:
        """The bytes of one batch's logits, activations and mask.

        A GPU also dequantizes one layer's quantized cache to F16. Several GPUs each have batches under way.
        """
        blueprint = self.blueprint
        cells = aligned(self.context, _CONTEXT_STEP)
        values = blueprint.settings.vocabulary + blueprint.working_values
        dequantized = max((x.heads * (x.key_size + x.value_size) for x in blueprint.cells), default=0)
        dequantized *= 2 * cells if self.cache_type.quantized else 0
        mask = _MASK_BYTES * cells
        if self.memories[1:]:
            mask *= _BATCHES_UNDER_WAY
            values += _BATCHES_UNDER_WAY * blueprint.settings.hidden
        return min(self.batch_size, self.context) * (4 * values + mask) + dequantized

    @property
    def _copied(self) -> int:
        """The bytes that a prompt copies from the host to the first GPU: a layer, or its experts."""
        if not self.ram:
            return 0
        layer_bytes = Counter[int | None]()
        for name, tensor in self.source.tensors.items():
            if is_expert(name) or not (self._has_experts or layer_of(name) is None):
                layer_bytes[layer_of(name)] += tensor.bytes
        return min(max(layer_bytes.values(), default=0), self.ram // max(1, len(layer_bytes)))

    def _headroom(self, device: int) -> int:
        """The bytes that a device keeps free: a batch and a spare fraction.

        The first GPU also takes the weights that a prompt copies over. The host has a tied embedding again.
        """
        if device != HOST:
            copied = self._copied if device == 0 else 0
            return self._batch + copied + round(_SPARE_FRACTION * self.memories[device])
        is_tied = Role.OUTPUT.tensor() not in self.source.tensors
        embedding = self.source.tensors[Role.EMBEDDING.tensor()].bytes if is_tied else 0
        return self._batch + embedding + round(_SPARE_FRACTION * (self.ram or 0))

    def _memory(self, device: int) -> int:
        return (self.ram or 0) if device == HOST else self.memories[device]

    def _for_layers(self, device: int) -> int:
        """The bytes that a device has for weights and KV cache."""
        return self._memory(device) - self._headroom(device) - (self._projector if device == 0 else 0)

    @cached_property
    def placement(self) -> Placement:
        gpus = [self._for_layers(gpu) for gpu in range(len(self.memories))]
        host = None if self.ram is None else max(0, self._for_layers(HOST))
        return Placer(self.source, self._caches, gpus, host).best()

    def _cache_on(self, device: int, placement: Placement) -> int:
        return sum(size for size, its in zip(self._caches, placement.devices, strict=False) if its == device)

    def _room(self, device: int, placement: Placement) -> int:
        """The bytes that are left for a device's weights."""
        return max(0, self._for_layers(device) - self._cache_on(device, placement))

    @property
    def overhead(self) -> int:
        """The memory that llama.cpp takes on one device besides the weights, without the spare fraction."""
        return self._projector + sum(self._caches) + self._batch

    def _advice(self, device: int, needed: int) -> str:
        def is_too_long(tokens: int) -> bool:
            return replace(self, context=tokens)._room(device, self.placement) < needed

        contexts = range(_CONTEXT_STEP, self.context, _CONTEXT_STEP)
        fitting = bisect_left(contexts, True, key=is_too_long)
        if fitting:
            smaller = "" if self.cache_type.quantized else ", and more with --cache-type q8_0"
            return f"The smallest file fits with --context {contexts[fitting - 1]}{smaller}."
        if self.ram is None:
            part = "the experts" if self._has_experts else "some layers"
            return f"No context is short enough. Allow more memory, or keep {part} on the host, with --ram."
        return "No context is short enough. Allow more memory, or take a smaller model."

    def _check(self) -> None:
        for cells in self.blueprint.cells:
            cells.require_fit(self.cache_type, self.source.label)
        trained = self.blueprint.settings.context
        if self.context > trained:
            log.warning(f"the model was trained on at most {trained} tokens of context, not {self.context}")

    def _budget(self, device: int) -> Budget:
        placement = self.placement
        flag = "--ram" if device == HOST else "--fit"
        which = f" on GPU {device}" if self.memories[1:] and device != HOST else ""
        parts = f"{format_size(self._projector)} of projector, " if self.projector and device == 0 else ""
        cache = self._cache_on(device, placement)
        parts += f"{format_size(cache)} of KV cache for {self.context} tokens and " if cache else ""
        parts += f"{format_size(self._headroom(device))} of headroom"
        is_alone = self.ram is None and not self.memories[1:]
        return Budget(
            f"{flag} {format_size(self._memory(device))}{which}, less {parts},",
            self._room(device, placement),
            tensors=None if is_alone else placement.tensors_on(device),
            advice=partial(self._advice, device),
            most_bits=MOST_BITS_ON_HOST if device == HOST else math.inf,
        )

    def budgets(self) -> list[Budget]:
        """A budget for each device that holds any of the model."""
        self._check()
        devices = [*range(len(self.memories)), HOST]
        return [self._budget(device) for device in devices if self.placement.tensors_on(device)]

    @property
    def server_options(self) -> list[str]:
        """The options of llama-server for this fit.

        They turn off what would take more memory: repacking, further sequences, the store of prompts, and the
        context checkpoints of sliding and recurrent layers.
        """
        words = [*self.purpose_flags, "-c", str(self.context), *self.batch_flags]
        words += [*self.placement.flags(len(self.memories)), "-fa", "on"]
        if self.cache_type != F16:
            words += ["-ctk", self.cache_type.name.lower(), "-ctv", self.cache_type.name.lower()]
        return [*words, "-np", "1", "--cache-ram", "0", "--ctx-checkpoints", "0", "--no-repack"]

    def command(self, model: Path, projector: Path | None = None) -> str:
        """The llama-server command for this fit, for the user's shell."""
        files = ["-m", str(model), *(["--mmproj", str(projector)] if projector else [])]
        variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if self.in_bus_order and self.memories[1:] else {}
        return command_line(["llama-server", *files, *self.server_options], variables)
