"""A model over a weight source. It holds no weights: callers load the layers that they need."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.families import family_of_gguf
from ggufsmith.arch.rope import frequencies
from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.formats.blocks import F16, F32, BlockType
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout, WeightSource, for_each_tile, not_finite
from ggufsmith.kernels.codec import transcode
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers import Layer, Loader, Norm, Observer, Span

Head = Callable[[Tensor], Tensor]


class Model:
    def __init__(self, source: WeightSource, ops: Ops, cache_type: BlockType = F16) -> None:
        self.source, self.ops, self.cache_type = source, ops, cache_type
        self._family = family_of_gguf(source.metadata)
        self.settings = settings = self._family.check(source)
        if settings.head_size % cache_type.size:
            raise OptionError(
                f"a {cache_type} cache needs heads whose size is a multiple of {cache_type.size}, "
                f"and those of {source.label} have {settings.head_size}",
                "Use --cache-type f16.",
            )
        self._load = Loader(source, settings, ops)
        self.final_norm = Norm(self._load, Role.OUTPUT_NORM)
        self._frequencies = frequencies(settings.rope_base, settings.head_size) / settings.rope_stretch
        if self._load.has(Role.ROPE_DIVISORS):
            self._frequencies /= self._load.vector(Role.ROPE_DIVISORS).cpu().numpy()

    def embed(self, tokens: Tensor) -> Tensor:
        """Reads only the rows that it needs."""
        table = self.source.tensors[Role.EMBEDDING.tensor()]
        distinct, index = np.unique(tokens.flatten().numpy(), return_inverse=True)
        rows = np.concatenate([table.read(token, token + 1) for token in distinct.tolist()])
        weight = self.ops.load(Layout((len(rows), table.columns), table.type), rows)
        return (
            self.ops.dequantize(weight, self.ops.place(torch.from_numpy(index)))
            * self.settings.embedding_scale
        )

    def weights(self, name: str, start: int, stop: int) -> Tensor:
        """Those rows of a tensor, as floats on the device."""
        tensor = self.source.tensors[name]
        return self.ops.dequantize(
            self.ops.load(Layout((stop - start, tensor.columns), tensor.type), tensor.read(start, stop))
        )

    def span(self, sequences: int, start: int, tokens: int) -> Span:
        angles = np.arange(start, start + tokens)[:, None] * self._frequencies
        turns = np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)
        return Span(sequences, start, self.ops.place(torch.from_numpy(turns)), self.cache_type)

    def layer(self, index: int, observer: Observer | None = None) -> Layer:
        return Layer(self._family, replace(self._load, layer=index, observer=observer))

    def head(self, start: int = 0, stop: int | None = None) -> Head:
        """From normed states to the logits of the tokens start to stop."""
        table = self.source.tensors[(Role.OUTPUT if self._load.has(Role.OUTPUT) else Role.EMBEDDING).tensor()]
        rows = table.read(start, stop or table.rows)
        weight = self.ops.load(Layout((len(rows), table.columns), table.type), rows)
        divisor = self.settings.logit_divisor
        return lambda x: self.ops.matmul(weight, x) if divisor == 1 else self.ops.matmul(weight, x) / divisor

    def head_tiles(self, rows: int) -> Iterator[tuple[int, Head]]:
        for start in range(0, self.settings.vocabulary, rows):
            yield start, self.head(start, min(start + rows, self.settings.vocabulary))

    def check_weights(self) -> None:
        """Names a tensor with a value that is not finite, even one that no token would reach."""

        def check(name: str, start: int, stop: int) -> None:
            tensor = self.source.tensors[name]
            if not math.isfinite(transcode(tensor.read(start, stop), tensor.type, F32)[1]):
                raise not_finite(self.source, name)

        for_each_tile(self.source, "Checking weights", check)

    def require_finite(self, x: Tensor, layer: int | None = None) -> Tensor:
        """Passes finite values on, and otherwise finds the cause."""
        if x.sum().isfinite():
            return x
        self.check_weights()
        raise InputError(
            f"the activations of {self.source.label} overflow"
            + ("" if layer is None else f" in layer {layer}"),
            "Its weights are extreme. To quantize it anyway, pass --calibration none --no-validate.",
        )
