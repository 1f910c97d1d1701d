"""What --fit leaves for a file, and the llama.cpp command for which that holds."""

import shlex
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from ggufsmith.arch.blueprint import BATCH, Blueprint
from ggufsmith.arch.registry import family_of_gguf, is_encoder, is_reranker
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.blocks import F16, BlockType
from ggufsmith.formats.gguf_writer import aligned
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import WeightSource
from ggufsmith.quant.budget import Budget
from ggufsmith.quant.projector_buffer import ProjectorBuffer

USUAL_CONTEXT = 4096
_CONTEXT_STEP = 256  # tokens, to which llama.cpp rounds a context up
_SPARE_FRACTION = 0.05
_MASK_BYTES = 6  # for each pair of a token in the batch and one in the cache, in F32 and again in F16


def _is_expert(name: str) -> bool:
    """Whether llama.cpp's --cpu-moe keeps this tensor on the host."""
    return ".ffn_" in name and "_exps." in name


def least_memory(size: int, overhead: int) -> float:
    """The least memory in which a file of that size fits."""
    return (size + overhead) / (1 - _SPARE_FRACTION)


@dataclass(frozen=True)
class Fit:
    """A model that llama.cpp must run within some memory, at some context."""

    source: WeightSource
    blueprint: Blueprint
    memory: int  # the GPU's or, without one, the host's
    context: int
    cache_type: BlockType = F16
    ram: int | None = None  # the host's besides, where the experts then are
    projector: int = 0  # the size of the projector's file, if the model has one
    projector_buffer: ProjectorBuffer = field(default_factory=ProjectorBuffer)

    @classmethod
    def of(cls, source: WeightSource, memory: int, context: int | None = None) -> "Fit":
        blueprint = family_of_gguf(source.metadata).check(source)
        fit = cls(source, blueprint, memory, context or min(USUAL_CONTEXT, blueprint.settings.context))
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
        return any(map(_is_expert, self.source.tensors))

    @property
    def _projector(self) -> int:
        return self.projector + self.projector_buffer.bytes

    @property
    def _on_host(self) -> set[str]:
        """The tensors that stay on the host: experts and embeddings. A tied embedding is on the GPU too."""
        tables = {Role.LAYER_EMBEDDING.tensor()}
        if Role.OUTPUT.tensor() in self.source.tensors:
            tables.add(Role.EMBEDDING.tensor())
        return {name for name in self.source.tensors if _is_expert(name) or name in tables}

    @property
    def _cache(self) -> int:
        cells = aligned(self.context, _CONTEXT_STEP)
        return self.blueprint.cache_bytes(self.cache_type, cells, lean=True, batch=self.batch_size)

    @property
    def _batch(self) -> int:
        """The bytes of one batch's logits, activations and mask.

        A GPU also dequantizes one layer's quantized cache to F16.
        """
        blueprint = self.blueprint
        cells = aligned(self.context, _CONTEXT_STEP)
        values = blueprint.settings.vocabulary + blueprint.working_values
        dequantized = max((x.heads * (x.key_size + x.value_size) for x in blueprint.cells), default=0)
        dequantized *= 2 * cells if self.cache_type.quantized else 0
        return min(self.batch_size, self.context) * (4 * values + _MASK_BYTES * cells) + dequantized

    @property
    def _headroom(self) -> int:
        """The bytes kept free: a batch, a spare fraction, and the experts that a prompt copies over."""
        copied = 0
        if self.ram and self._has_experts:
            layer_bytes = Counter[int | None]()
            for name in filter(_is_expert, self.source.tensors):
                layer_bytes[layer_of(name)] += self.source.tensors[name].bytes
            copied = min(max(layer_bytes.values()), self.ram // len(layer_bytes))
        return self._batch + copied + round(_SPARE_FRACTION * self.memory)

    @property
    def room(self) -> int:
        """The bytes that are left for the weights."""
        return max(0, self.memory - self._projector - self._cache - self._headroom)

    @property
    def overhead(self) -> int:
        """The memory that llama.cpp takes besides the weights, without the spare fraction."""
        return self._projector + self._cache + self._batch

    def _advice(self, needed: int) -> str:
        contexts = range(_CONTEXT_STEP, self.context, _CONTEXT_STEP)
        fitting = bisect_left(contexts, True, key=lambda tokens: replace(self, context=tokens).room < needed)
        if fitting:
            smaller = "" if self.cache_type.quantized else ", and more with --cache-type q8_0"
            return f"The smallest file fits with --context {contexts[fitting - 1]}{smaller}."
        if self.ram is None and self._has_experts:
            return "No context is short enough. Keep the experts on the host, with --ram."
        return "No context is short enough. Allow more memory, or take a smaller model."

    def _check(self) -> None:
        for cells in self.blueprint.cells:
            cells.require_fit(self.cache_type, self.source.label)
        trained = self.blueprint.settings.context
        if self.context > trained:
            log.warning(f"the model was trained on at most {trained} tokens of context, not {self.context}")

    def budgets(self) -> list[Budget]:
        self._check()
        parts = f"{format_size(self._projector)} of projector, " if self.projector else ""
        parts += f"{format_size(self._cache)} of KV cache for {self.context} tokens"
        text = (
            f"--fit {format_size(self.memory)}, less {parts} and {format_size(self._headroom)} of headroom,"
        )
        gpu = Budget(text, self.room, advice=self._advice)
        if self.ram is None:
            return [gpu]
        if not self._has_experts:
            log.info("the model has no experts, so the host gets only its embeddings")
        host = self._on_host
        tied = Role.OUTPUT.tensor() not in self.source.tensors
        spare = self._batch + round(_SPARE_FRACTION * self.ram)
        spare += self.source.tensors[Role.EMBEDDING.tensor()].bytes if tied else 0
        text = f"--ram {format_size(self.ram)}, less {format_size(spare)} of headroom,"
        return [
            replace(gpu, tensors=self.source.tensors.keys() - host),
            Budget(text, max(0, self.ram - spare), tensors=host),
        ]

    def command(self, model: Path, projector: Path | None = None) -> str:
        """The llama-server command for this fit.

        The command turns off what would take more memory: repacking, further sequences, the store of prompts,
        and the context checkpoints of sliding and recurrent layers.
        """
        words = ["llama-server", "-m", str(model), *(["--mmproj", str(projector)] if projector else [])]
        words += self.purpose_flags
        words += ["-c", str(self.context), *self.batch_flags, "-ngl", "999", "-fa", "on"]
        if self.cache_type != F16:
            words += ["-ctk", self.cache_type.name.lower(), "-ctv", self.cache_type.name.lower()]
        if self.ram and self._has_experts:
            words.append("--cpu-moe")
        return shlex.join([*words, "-np", "1", "--cache-ram", "0", "--ctx-checkpoints", "0", "--no-repack"])
