"""A model over a weight source. Callers load the layers that they need."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.arch.hadamard import Hadamard
from ggufsmith.arch.hadamard_transform import HadamardTransform
from ggufsmith.arch.registry import family_of_gguf, is_encoder
from ggufsmith.base.errors import InputError, OptionError
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of
from ggufsmith.cache.arrays import Array
from ggufsmith.cache.keys import source_key
from ggufsmith.cache.snapshot import Growing, Resumable, Snapshot, Table
from ggufsmith.cache.store import cache_entry
from ggufsmith.formats.blocks import BF16, F16, OPAQUE, BlockType, refuse_clipping
from ggufsmith.formats.mtp import as_drafter, is_drafter
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout, LazyTensor, WeightSource, not_finite
from ggufsmith.kernels.devices import HOST, Download
from ggufsmith.kernels.operands import Weight
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.image_cache import ImageEmbeddingCache
from ggufsmith.runtime.layers.context import LayerCache
from ggufsmith.runtime.layers.functional import scaled, softcap
from ggufsmith.runtime.layers.layer import Layer
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import NO_HOOKS, Hooks, Loader
from ggufsmith.runtime.layers.norm import optional_norm, plain_norm
from ggufsmith.runtime.layers.pooling import after_pooling
from ggufsmith.runtime.layers.rope import RotaryEmbedding
from ggufsmith.runtime.needs import Estimator
from ggufsmith.runtime.reader import LayerReader, held_rows, stored_rows

Head = Callable[[Tensor], Tensor]  # from normed states [tokens, hidden] to logits
_MOST_WEIGHTS_IN_A_RANGE = 1 << 24


class _Magnitudes(dict[str, Download]):
    """The largest magnitude of each tensor that was checked. A snapshot holds them, so none is read again."""

    def save(self) -> Iterator[Array]:
        return Table({name: amax.array() for name, amax in self.copy().items()}).save()

    def restore(self, batches: Iterable[Array]) -> None:
        table = Table()
        table.restore(batches)
        self.update({name: HOST.download(torch.from_numpy(amax)) for name, amax in table.items()})


class Model:
    """A model on a backend. It reads ahead in a pass, and pages experts that do not fit the backend's memory.

    `hooks` are for the tensors outside the layers.
    """

    def __init__(
        self,
        source: WeightSource,
        ops: Ops,
        cache_type: BlockType = F16,
        hooks: Hooks = NO_HOOKS,
        image_cache: ImageEmbeddingCache | None = None,
    ) -> None:
        if is_drafter(source):
            raise OptionError(
                f"{as_drafter(source)}, and does not run without its model",
                "Give the model itself. To calibrate a drafter, name that model with --drafts-for.",
            )
        self.ops = ops
        self.memory = ops.memory
        self.cache_type = cache_type
        self.hooks = hooks
        self.image_cache = image_cache
        self.blueprint = family_of_gguf(source.metadata).check(source)
        self.settings = self.blueprint.settings
        self.stream = self.blueprint.stream
        candidates = Role.OUTPUT.tensor(), Role.EMBEDDING.tensor()
        head = next((name for name in candidates if name in source.tensors), None)
        self.head_name = None if self.stream.head == "none" else head  # an encoder has none
        # A decoder that pools uses its tied embedding only to look tokens up.
        is_idle = head == Role.EMBEDDING.tensor() and is_encoder(source)
        self.used_head = None if is_idle else self.head_name
        self.depth = self.blueprint.depth
        self._stored = source
        self.reader = LayerReader(source, self.settings.layers, self.used_head, ops)
        self.source = self.reader.source
        self._transforms: dict[Hadamard, HadamardTransform[Tensor]] = {}
        self._load = Loader(
            source=self.source,
            settings=self.settings,
            stream=self.stream,
            ops=ops,
            cache_type=cache_type,
            hooks=hooks,
            image_cache=image_cache,
            rotations={name: self.transform(each) for name, each in self.blueprint.rotations.items()},
        )
        self._amax = _Magnitudes()
        self._loaded = WeakValueDictionary[str, Weight]()
        self._embedding_norm = optional_norm(self._load, self.stream.embedding_norm)
        if self.stream.plain_embedding_norm:
            self._embedding_norm = plain_norm(self._load, self.settings.hidden)
        self._final_norm = optional_norm(self._load, self.stream.final_norm)

    def on(self, ops: Ops) -> "Model":
        """The same model on another GPU. A weight that either has checked is not read for that again."""
        twin = Model(self._stored, ops, self.cache_type, image_cache=self.image_cache)
        twin._amax = self._amax
        return twin

    def transform(self, rotation: Hadamard) -> HadamardTransform[Tensor]:
        """A rotation on this model's device. Equal rotations share their signs there."""
        if rotation not in self._transforms:
            ops = self.ops
            self._transforms[rotation] = HadamardTransform(rotation, ops.algebra.from_numpy, ops.hadamard)
        return self._transforms[rotation]

    @cached_property
    def key(self) -> str:
        """A digest of all that the model's results depend on. A GPU's results differ from the CPU's."""
        rounds = any(tensor.type.quantized or tensor.type == BF16 for tensor in self.source.tensors.values())
        return key_of(source_key(self.source), self.ops.identity, rounds and self.ops.round_activations)

    def cache_entry(self, kind: str, *settings: object, shared: bool = False) -> AbstractContextManager[Path]:
        return cache_entry(kind, key_of(self.key, *settings), self.source.label, shared=shared)

    def snapshot(
        self, folder: Path, parts: Mapping[str, Resumable], growing: Growing | None = None
    ) -> Snapshot:
        """The snapshot of a pass. A streamed layer is dear to read again, so then it follows every layer."""
        all_parts = {**parts, "magnitudes": self._amax}
        every_step = self.source.stream is not None
        return Snapshot(folder, all_parts, self.batch_tokens, growing=growing, every_step=every_step)

    @cached_property
    def batch_tokens(self) -> int:
        """How many tokens of a text pass through a layer at once."""
        return Estimator(self.source, 1, self.memory).batch_tokens

    @property
    def longest(self) -> float:
        """The most tokens that the model can take. Only learned positions set a limit."""
        return self.settings.context if self.stream.positions else math.inf

    def require_length(self, tokens: int) -> None:
        if tokens > self.longest:
            raise OptionError(
                f"{self.source.label} has learned {self.longest} positions, and not {tokens}",
                "Lower --context.",
            )

    def warn_of_length(self, tokens: int) -> None:
        if tokens > self.settings.context:
            log.warning(
                f"the model was trained on at most {self.settings.context} tokens of context, not {tokens}"
            )

    def embed(self, batch: TokenBatch) -> Tensor:
        """The first layer's input: [tokens, hidden]."""
        self.require_length(batch.end)
        x = scaled(self._load.embeddings(batch), self.stream.embedding_scale)
        if self.stream.token_types:
            x = x + self._load.look_up(Role.TOKEN_TYPES, self._token_types(batch.tokens))
        if self.stream.positions:
            x = x + self._load.look_up_positions(batch)
        normed = self._embedding_norm(x)
        if self.stream.normed_images or not batch.has_images:
            return normed
        is_text = self.ops.to_device(batch.tokens.view(-1, 1) >= 0)
        return torch.where(is_text, normed, x)

    def _token_types(self, tokens: Tensor) -> Tensor:
        """Each token's type. llama.cpp has only type 0, but an original reranker gives the passage type 1."""
        ends: Tensor = tokens == self.settings.exact.get("query_end", -1)
        return (ends.cumsum(1) > ends).long()

    def after_pooling(self, x: Tensor) -> Tensor:
        """The embeddings or scores for pooled states [texts, hidden]."""
        for step in after_pooling(self._load):
            x = step(x)
        return self.require_finite(x)

    def weights(self, name: str, start: int, stop: int) -> Tensor:
        """A range of a tensor's rows, as floats on the device."""
        tensor = self.source.tensors[name]
        return self.ops.dequantize(stored_rows(tensor, start, stop, self.ops), tensor.type)

    def stack_weights(self, name: str, matrices: slice, rows: slice) -> Tensor:
        """The same rows of some matrices of a stack, as floats [matrices, rows, columns] on the device."""
        tensor = self.source.tensors[name]
        height = tensor.rows // tensor.matrices
        if matrices.stop - matrices.start == 1:
            top = matrices.start * height
            return self.weights(name, top + rows.start, top + rows.stop)[None]
        stored = stored_rows(tensor, matrices.start * height, matrices.stop * height, self.ops)
        return self.ops.dequantize(stored.view(-1, height, tensor.row_bytes)[:, rows], tensor.type)

    def sampled_weights(self, name: str, rows: NDArray[np.int64]) -> Tensor:
        """A few of a tensor's rows, as floats on the device."""
        tensor = self.source.tensors[name]
        held = held_rows(tensor)
        if isinstance(held, Tensor):
            stored = held.index_select(0, self.ops.to_device(torch.from_numpy(rows)))
        else:
            stored = torch.from_numpy(np.concatenate([tensor.read(row, row + 1) for row in rows.tolist()]))
        return self.ops.dequantize(stored, tensor.type)

    def layer(
        self,
        depth: int,
        hooks: Hooks = NO_HOOKS,
        substitutes: Mapping[str, LazyTensor] | None = None,
        *,
        rotations: Mapping[str, Hadamard] | None = None,
        resident: bool = False,
        whole: bool = False,
    ) -> Layer:
        """Loads a layer, with `substitutes` for the source's tensors, of which some may have `rotations`.

        If `whole`, no expert is paged.
        """
        transforms = {name: self.transform(rotation) for name, rotation in (rotations or {}).items()}
        source = self.source
        if substitutes:
            source = replace(source, tensors={**source.tensors, **substitutes})
        load = replace(
            self._load,
            source=source,
            settings=self.blueprint.order[depth],
            hooks=hooks,
            rotations={**self._load.rotations, **transforms},
            resident=resident,
            page=None if whole else self.memory.expert_page,
            loaded=self._loaded if whole else None,
        )
        return Layer(self.blueprint.blocks[depth], load)

    def read_ahead(self, *depths: int) -> None:
        """Holds the weights at those depths in memory, and no others. The head is the one after the last."""
        self.reader.hold(*dict.fromkeys(map(self._layer_at, depths)))

    def names_at(self, depths: range) -> list[str]:
        """The tensors that a pass reads at those depths. The first depth has an embedding that is no head."""
        layers = dict.fromkeys(self._layer_at(depth) for depth in depths)
        names = [name for layer in layers for name in self.reader.names[layer]]
        embedding = Role.EMBEDDING.tensor()
        return [embedding, *names] if 0 in depths and embedding in self.reader.names[None] else names

    def _layer_at(self, depth: int) -> int:
        return self.blueprint.order[depth].layer if depth < self.depth else self.settings.layers

    def layer_cache(self, depth: int, slots: int, capacity: int) -> LayerCache:
        """An empty cache for the layer at that depth."""
        cache = LayerCache()
        for part in self.blueprint.parts[depth]:
            cells = part.cells
            if cells:
                cache.keys_and_values = self._load.keys_and_values(cells, slots, capacity)
            if cells and cells.rope:
                cache.shift_keys = RotaryEmbedding(self._load, cells.rope, cells.rope_offset).shift
            if part.extra_cached:
                shape = slots, 1, capacity, part.extra_cached
                cache.indexer_cache = self._load.constant(1).new_zeros(shape)
        return cache

    def final_norm(self, stream: Tensor) -> Tensor:
        """The normed hidden states [tokens, hidden], without any carried columns."""
        return self._final_norm(stream[:, : self.settings.hidden])

    def head_input(self, normed: Tensor) -> Tensor:
        """What the head's matrix is multiplied by, for normed states. `head` takes the states themselves."""
        rotation = self._load.rotations.get(self.require_head())
        return rotation(normed) if rotation else normed

    def require_head(self) -> str:
        if self.head_name is None:
            raise OptionError(
                f"{self.source.label} is an encoder, and predicts no tokens", "Give a model that writes text."
            )
        return self.head_name

    def require_predictions(self) -> None:
        self.require_head()
        if not self.settings.flag("attention.causal", True):
            raise OptionError(
                f"each token of {self.source.label} sees those after it, so it predicts none",
                "Use `embed`, or give a model that writes text.",
            )

    def head(self, start: int = 0, stop: int | None = None, *, resident: bool = False) -> Head:
        """The output head, for the logits of the token ids from start to stop."""
        role = Role(self.require_head().removesuffix(".weight"))
        rows = start, stop or self.settings.vocabulary
        linear = Linear(replace(self._load, resident=resident), role, rows)
        divisor = self.stream.logit_divisor
        cap = self.stream.softcap

        def logits(x: Tensor) -> Tensor:
            y = linear(x)
            if divisor != 1:
                y = y / divisor
            return softcap(self.ops, y, cap) if cap else y

        return logits

    def head_tiles(self, rows: int) -> Iterator[tuple[int, Head]]:
        """The head in tiles of so many rows, each with its first token id."""
        for start in range(0, self.settings.vocabulary, rows):
            yield start, self.head(start, min(start + rows, self.settings.vocabulary))

    def row_ranges(self, name: str) -> Iterator[tuple[int, int]]:
        """A tensor's rows, in ranges that are quick to read and that the device has room to dequantize."""
        tensor = self.source.tensors[name]
        weights = min(_MOST_WEIGHTS_IN_A_RANGE, self.memory.dequantized_weights)
        return Layout((tensor.rows, tensor.columns), tensor.type).tiles(weights)

    def _measure_amax(self, name: str) -> Download:
        """A tensor's largest magnitude, which is found on the device."""
        tensor = self.source.tensors[name]
        stored = (stored_rows(tensor, start, stop, self.ops) for start, stop in self.row_ranges(name))
        largest = [self.ops.amax(rows, tensor.type) for rows in stored]
        return self.ops.download(torch.stack(largest).amax())

    def check_weights(self, depth: int | None = None, planned: Mapping[str, Layout] | None = None) -> None:
        """Refuses a weight that is not finite, or that its `planned` type would clip.

        It checks the layer at that depth or, at the head's depth or without one, all tensors. A weight counts
        even if no token would reach it.
        """
        names = list(self.source.tensors)
        if depth is not None and depth < self.depth:
            names = self.reader.names[self._layer_at(depth)]
            if self.source.stream:  # whose embedding is at hand only at the start
                names = self.names_at(range(depth, depth + 1))
        self.check_tensors(names, planned)

    def check_tensors(self, names: list[str], planned: Mapping[str, Layout] | None) -> None:
        """`check_weights` for the tensors of those names, with one wait for the device."""
        names = [name for name in names if self.source.tensors[name].type not in OPAQUE]
        for name in names:
            if name not in self._amax:
                self._amax[name] = self._measure_amax(name)
        for name in names:
            amax = float(self._amax[name].result())
            if not math.isfinite(amax):
                raise not_finite(self.source, name)
            if planned and name in planned and planned[name].type != self.source.tensors[name].type:
                refuse_clipping(name, planned[name].type, amax)

    def require_finite(self, x: Tensor, layer: int | None = None) -> Tensor:
        """Returns x if it is finite, and otherwise raises an error that names the cause."""
        if not x.sum().isfinite():
            self.refuse_overflow(layer)
        return x

    def refuse_overflow(self, layer: int | None = None) -> NoReturn:
        """Raises the error for activations that are not finite, which names a weight if that is the cause."""
        self.check_weights()
        where = "" if layer is None else f" in layer {layer}"
        raise InputError(
            f"the activations of {self.source.label} overflow{where}",
            "Its weights are extreme. To quantize it anyway, pass --calibration none --no-validate.",
        )
