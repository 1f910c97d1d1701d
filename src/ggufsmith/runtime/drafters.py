"""Runs a drafter beside its target, at all positions of a text at once.

An anchor is the last token that the target has chosen. A drafter gets the anchor and the target's states
before it, and proposes the next token. Anchors are given as a mask [sequences, tokens].
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.arch.drafting import attention_at, blueprint_of
from ggufsmith.arch.parts.drafting import DFlashStream
from ggufsmith.arch.parts.wiring import Normed
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.progress import progress
from ggufsmith.formats.mtp import ASSISTANT, DFLASH
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.operands import AttentionParams, Cache
from ggufsmith.runtime.batch import Positions, TokenBatch
from ggufsmith.runtime.layers.functional import additive_mask, scaled
from ggufsmith.runtime.layers.layer import Layer
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import NO_HOOKS, Hooks, Loader
from ggufsmith.runtime.layers.norm import load_norm, optional_norm
from ggufsmith.runtime.layers.rope import RotaryEmbedding
from ggufsmith.runtime.model import Head, Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import Sweep

# One batch's streams [tokens, width] in the target, by the depth that they enter. The head's is the last.
Taps = Mapping[int, Tensor]
_BLOCK_TOKENS = 512  # of DFlash's blocks, that are run at once


def select_rows(x: Tensor, mask: Tensor, model: Model) -> Tensor:
    """The rows of x [tokens, width] where a mask [sequences, tokens] on the host is set."""
    return x[model.ops.to_device(mask.flatten().nonzero()[:, 0])]


class Drafter(ABC):
    """A drafter on its target's backend. `depths` are those of the taps that it reads.

    `head` is the role of the matrix that gives its logits, and `head_load` loads that matrix. Calibration
    takes every `stride`-th token as an anchor.
    """

    depths: Sequence[int]
    head: Role
    head_load: Loader
    stride = 1

    def __init__(self, source: WeightSource, target: Model, hooks: Hooks) -> None:
        self.target = target
        self.ops = target.ops
        self.blueprint = blueprint_of(source)
        self.load = Loader(
            source=source,
            settings=self.blueprint.settings,
            stream=self.blueprint.stream,
            ops=target.ops,
            cache_type=target.cache_type,
            hooks=hooks,
            page=target.memory.expert_page,
            rotations={name: target.transform(each) for name, each in self.blueprint.rotations.items()},
        )
        self.target_load = replace(
            self.load,
            source=target.source,
            settings=target.settings,
            stream=target.stream,
            hooks=NO_HOOKS,
            rotations={name: target.transform(each) for name, each in target.blueprint.rotations.items()},
        )

    def load_at(self, depth: int) -> Loader:
        return replace(self.load, settings=self.blueprint.order[depth])

    @abstractmethod
    def __call__(self, batch: TokenBatch, taps: Taps, anchors: Tensor) -> Tensor:
        """The head's input [anchors, hidden] for the token after each anchor. No anchor is a first token."""

    def head_tiles(self, rows: int) -> Iterator[tuple[int, Head]]:
        """The head in tiles of so many rows, each with its first token id."""
        vocabulary = self.blueprint.settings.vocabulary
        for start in range(0, vocabulary, rows):
            yield start, Linear(self.head_load, self.head, (start, min(start + rows, vocabulary)))


def _first_present(load: Loader, *roles: Role) -> Role:
    return next(role for role in roles if load.has(role))


class MtpDrafter(Drafter):
    """The first MTP layer. DeepSeek-AI, arXiv 2412.19437."""

    def __init__(self, source: WeightSource, target: Model, hooks: Hooks) -> None:
        norm = Role.OUTPUT_NORM.tensor()  # the target applies its own, before it hands its states over
        of_target = {norm: target.source.tensors[norm]} if norm in target.source.tensors else {}
        super().__init__(replace(source, tensors={**source.tensors, **of_target}), target, hooks)
        if not self.blueprint.mtp_depths:
            raise UnsupportedError(f"ggufsmith cannot run the MTP layers of {source.label}")
        self.depths = [target.depth]
        self.head_load = self.load_at(self.blueprint.depth)
        self.head = _first_present(self.head_load, Role.MTP_HEAD, Role.OUTPUT, Role.EMBEDDING)
        self.layer = Layer(self.blueprint.blocks[self.blueprint.depth], self.head_load)

    def __call__(self, batch: TokenBatch, taps: Taps, anchors: Tensor) -> Tensor:
        x = self.layer(taps[self.target.depth], batch)  # row t has met token t + 1
        return select_rows(x[:, : self.target.settings.hidden], anchors.roll(-1, 1), self.target)


class _DraftLayer:
    """A drafter's layer, whose caller provides the keys and values that its queries attend to."""

    def __init__(self, drafter: Drafter, depth: int) -> None:
        load = drafter.load_at(depth)
        first, *rest = drafter.blueprint.blocks[depth]
        [normed] = first.parts
        assert isinstance(normed, Normed)
        self.ops = load.ops
        self.part = attention_at(drafter.blueprint, depth)
        assert self.part.rope
        self.rope = RotaryEmbedding(load, self.part.rope)
        self.pre_norm = optional_norm(load, normed.before)
        self.post_norm = optional_norm(load, normed.after)
        self.q_proj = Linear(load, Role.ATTN_Q)
        self.q_norm = load_norm(load, Role.ATTN_Q_NORM)
        self.o_proj = Linear(load, Role.ATTN_OUTPUT)
        self.rest = Layer(rest, load)

    def out_of_reach(self, queries: Positions, keys: Positions) -> NDArray[np.bool_]:
        """The keys [queries, keys] that lie before each query's window."""
        return np.asarray(queries[:, None] - keys >= (self.part.reach or np.inf))

    def __call__(
        self,
        x: Tensor,
        batch: TokenBatch,
        positions: Positions,
        cache: tuple[Cache, Cache],
        hidden: NDArray[np.bool_],
    ) -> Tensor:
        """x: [sequences * positions, hidden]. `hidden` masks the cache's cells: [positions, cells]."""
        part = self.part
        q = self.q_norm(self.q_proj(self.pre_norm(x))).view(-1, len(positions), part.heads, part.head_dim)
        q = self.rope.at(q, positions, batch.context)
        params = AttentionParams(part.scale, causal=False, mask=additive_mask(self.ops, hidden)[None])
        output = self.ops.attention(q, *cache, hidden.shape[1] - len(positions), params)
        x = x + self.post_norm(self.o_proj(output.reshape(len(x), -1)))
        return self.rest(x, batch)


class Assistant(Drafter):
    """Gemma 4's assistant, which attends to the KV cache of the target's last two layers."""

    def __init__(self, source: WeightSource, target: Model, hooks: Hooks) -> None:
        super().__init__(source, target, hooks)
        self.depths = range(target.depth - 2, target.depth + 1)
        self.head_load = self.load
        self.head = Role.EMBEDDING
        self.target_attention = {depth: target.layer(depth).sublayers[0] for depth in self.depths[:2]}
        self.pre_projection = Linear(self.load, Role.DRAFT_INPUT)
        self.layers = [_DraftLayer(self, depth) for depth in range(self.blueprint.depth)]
        self.norm = load_norm(self.load, Role.OUTPUT_NORM)

    def _target_cache(self, depth: int, batch: TokenBatch, taps: Taps) -> tuple[Cache, Cache]:
        cache = self.target.layer_cache(depth, *batch.shape)
        self.target_attention[depth](taps[depth], batch, cache)
        assert cache.keys_and_values
        return cache.keys_and_values

    def __call__(self, batch: TokenBatch, taps: Taps, anchors: Tensor) -> Tensor:
        target = self.target
        sliding, full = (self._target_cache(depth, batch, taps) for depth in self.depths[:2])
        previous = target.final_norm(taps[target.depth]).roll(1, 0)
        x = self.pre_projection(torch.cat([target.embed(batch), previous], 1))
        positions = np.arange(batch.shape[1])
        unseen = positions >= positions[:, None]  # the target has not read the anchor yet
        for layer in self.layers:
            hidden = unseen | layer.out_of_reach(positions, positions)
            x = layer(x, batch, positions, sliding if layer.part.reach else full, hidden)
        x = select_rows(self.norm(x), anchors, target)
        if self.load.hooks.matmul:  # only a second draft needs this product
            self.load.hooks.matmul(Role.DRAFT_OUTPUT.tensor(), x, None, None)
        return x


class _BlockLayer(_DraftLayer):
    """A DFlash layer, which makes keys and values from the target's features and from the blocks."""

    def __init__(self, drafter: Drafter, depth: int) -> None:
        super().__init__(drafter, depth)
        self.load = drafter.load_at(depth)
        self.k_proj = Linear(self.load, Role.ATTN_K)
        self.k_norm = load_norm(self.load, Role.ATTN_K_NORM)
        self.v_proj = Linear(self.load, Role.ATTN_V)

    def cache(self, features: Tensor, x: Tensor, positions: Positions, context: int) -> tuple[Cache, Cache]:
        """A cache with the features' cells and then the blocks', which have those `positions` together."""
        inputs = torch.cat([features, self.pre_norm(x)])
        shape = 1, len(inputs), self.part.kv_heads, self.part.head_dim
        keys, values = self.load.keys_and_values(self.part.cells, 1, len(inputs))
        k = self.k_norm(self.k_proj(inputs)).view(shape)
        self.ops.store(keys, self.rope.at(k, positions, context), 0)
        self.ops.store(values, self.v_proj(inputs).view(shape), 0)
        return keys, values


class DFlash(Drafter):
    """Fills in a block of mask tokens after the anchor, in one pass. Chen et al., arXiv 2602.06036."""

    def __init__(self, source: WeightSource, target: Model, hooks: Hooks) -> None:
        super().__init__(source, target, hooks)
        stream = self.blueprint.stream
        assert isinstance(stream, DFlashStream)
        self.depths = stream.feature_layers
        self.block_size = self.stride = stream.block_size
        self.mask_token = source.metadata.read("tokenizer.ggml.mask_token_id", int)
        self.head_load = self.target_load
        self.head = _first_present(self.head_load, Role.OUTPUT, Role.EMBEDDING)
        self.fc = Linear(self.load, Role.DRAFT_FEATURES)
        self.feature_norm = load_norm(self.load, Role.DRAFT_FEATURE_NORM)
        self.layers = [_BlockLayer(self, depth) for depth in range(self.blueprint.depth)]
        self.norm = load_norm(self.load, Role.OUTPUT_NORM)

    def __call__(self, batch: TokenBatch, taps: Taps, anchors: Tensor) -> Tensor:
        width = self.target.settings.hidden
        joined = torch.cat([taps[depth][:, :width] for depth in self.depths], 1)
        features = batch.split(self.feature_norm(self.fc(joined)), width)
        step = max(1, _BLOCK_TOKENS // self.block_size)
        drafts = []
        for tokens, own_features, mask in zip(batch.tokens, features, anchors, strict=True):
            starts = mask.nonzero()[:, 0].numpy()
            for first in range(0, len(starts), step):
                drafts.append(self._blocks(batch, tokens, own_features, starts[first : first + step])[:, 1])
        return torch.cat(drafts)

    def _blocks(self, batch: TokenBatch, tokens: Tensor, features: Tensor, starts: Positions) -> Tensor:
        """The last states [blocks, block_size, hidden] of one sequence's blocks, which begin at `starts`."""
        ids = torch.full((len(starts), self.block_size), self.mask_token)
        ids[:, 0] = tokens[starts]
        x = scaled(self.target_load.look_up(Role.EMBEDDING, ids), self.blueprint.stream.embedding_scale)

        features = features[: starts[-1]]
        positions = np.add.outer(starts, np.arange(self.block_size)).ravel()
        key_positions = np.concatenate([np.arange(len(features)), positions])
        anchor = starts.repeat(self.block_size)  # of each token's block
        unseen = np.hstack([np.arange(len(features)) >= anchor[:, None], anchor != anchor[:, None]])
        for layer in self.layers:
            hidden = unseen | layer.out_of_reach(positions, key_positions)
            if layer.part.causal:
                hidden |= key_positions > positions[:, None]
            x = layer(x, batch, positions, layer.cache(features, x, key_positions, batch.context), hidden)
        return self.norm(x).view(*ids.shape, -1)


def load_drafter(source: WeightSource, target: Model, hooks: Hooks = NO_HOOKS) -> Drafter:
    """The drafter in a source, which may be a whole model with MTP layers."""
    kinds: dict[str, type[Assistant | DFlash]] = {ASSISTANT: Assistant, DFLASH: DFlash}
    return kinds.get(source.metadata.architecture, MtpDrafter)(source, target, hooks)


def run_target(
    target: Model, batches: list[TokenBatch], depths: Sequence[int], title: str
) -> dict[int, States]:
    """Runs the target, and gives the streams that enter those depths and the head."""
    sweep = Sweep(target, batches)
    kept = {}
    with progress(title, target.depth) as advance:
        for depth in range(target.depth):
            if depth in depths:
                kept[depth] = sweep.keep(sweep.states, sets=len(depths))
            target.read_ahead(*range(depth, target.depth)[:2])
            sweep.step(advance=advance)
    target.read_ahead()
    return kept | {target.depth: sweep.states}


def draft_states(
    drafter: Drafter, batches: list[TokenBatch], streams: Mapping[int, States], anchors: Sequence[Tensor]
) -> Iterator[Tensor]:
    """Each batch's input to the drafter's head: [anchors, hidden]."""
    for index, (batch, mask) in enumerate(zip(batches, anchors, strict=True)):
        yield drafter(batch, {depth: streams[depth][index] for depth in drafter.depths}, mask)
