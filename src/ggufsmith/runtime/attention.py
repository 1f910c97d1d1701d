"""The mixers that attend to earlier tokens."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.arch.parts import attention as parts
from ggufsmith.arch.parts import latent
from ggufsmith.arch.parts.base import Cells
from ggufsmith.formats.picture_ids import view_of
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.ops import Activation, Route, Scoring, attend_in_turn
from ggufsmith.runtime.basics import ForwardContext, Linear, Loader, Norm, optional_norm, plain_norm
from ggufsmith.runtime.batch import Cursor, Positions
from ggufsmith.runtime.positions import Rotation, alibi_slopes


class _Attending:
    """Stores the keys and values of a batch, and attends to them and to those before."""

    def __init__(
        self, load: Loader, cells: Cells, scoring: Scoring, whole_pictures: bool = False, chunk: int = 0
    ) -> None:
        self.load, self.ops, self.cells, self.scoring = load, load.ops, cells, scoring
        self.whole_pictures, self.chunk = whole_pictures, chunk

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, context: ForwardContext) -> Tensor:
        cursors, kept = context.batch.cursors, context.cache and context.cache.keys_and_values
        keys, values = kept or self.load.keys_and_values(self.cells, *q.shape[:2])
        looks_ahead = self.whole_pictures and context.batch.has_pictures
        by_cells = not self.scoring.window or all(cursor.earlier is None for cursor in cursors)
        in_one_chunk = not self.chunk or max(context.batch.starts) + q.shape[1] <= self.chunk
        if not looks_ahead and by_cells and in_one_chunk:
            places = [(cursor.slot, cursor.cell) for cursor in cursors]
            return self.ops.attend(q, k, v, keys, values, places, self.scoring)
        results = []
        for i, cursor in enumerate(cursors):
            new, ids = (q[i, None], k[i, None], v[i, None]), context.batch.tokens[i].numpy()
            scoring = self._in_pictures(cursor, ids) if looks_ahead else self._windowed(cursor, len(ids))
            results.append(
                attend_in_turn(self.ops, *new, keys, values, [(cursor.slot, cursor.cell)], scoring)
            )
        return torch.cat(results)

    def _in_pictures(self, cursor: Cursor, ids: Positions) -> Scoring:
        """A token also sees the later ones of its own view."""
        views = view_of(ids)
        runs = np.cumsum((np.diff(views, prepend=-1) != 0) | (views < 0))
        hidden = self._too_far(cursor, len(ids))
        hidden[:, cursor.cell :] |= runs[:, None] < runs
        return replace(self._masked(hidden), causal=False)

    def _too_far(self, cursor: Cursor, count: int) -> NDArray[np.bool_]:
        """Windows and chunks are of positions, which cells do not always count."""
        new = cursor.position + np.arange(count)
        earlier = np.arange(-cursor.cell, 0) + cursor.position if cursor.earlier is None else cursor.earlier
        reach = new[:, None] % self.chunk + 1 if self.chunk else self.scoring.window or math.inf
        return np.asarray(new[:, None] - np.concatenate([earlier, new]) >= reach)

    def _masked(self, hidden: NDArray[np.bool_]) -> Scoring:
        mask = torch.from_numpy(np.where(hidden, np.float32(-np.inf), np.float32(0)))
        return replace(self.scoring, window=0, mask=self.ops.place(mask[None]))

    def _windowed(self, cursor: Cursor, count: int) -> Scoring:
        by_cells = cursor.earlier is None and not self.chunk
        return self.scoring if by_cells else self._masked(self._too_far(cursor, count))


class Attention:
    def __init__(self, part: parts.Attention, load: Loader) -> None:
        self.part, self.ops = part, load.ops
        own = 1 if part.takes is not None else 2 if part.keys_as_values else 3
        roles = (Role.ATTN_QKV,) if part.fused else (Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V)[:own]
        self.inputs, self.output = [Linear(load, role) for role in roles], Linear(load, Role.ATTN_OUTPUT)
        self.q_norm = optional_norm(load, Role.ATTN_Q_NORM if part.qk_norm else None)
        self.k_norm = optional_norm(load, Role.ATTN_K_NORM if part.qk_norm and own > 1 else None)
        if part.plain_qk_norm:
            self.q_norm = self.k_norm = plain_norm(load, part.head_dim)
        self.v_norm = plain_norm(load, part.head_dim) if part.value_norm else lambda x: x
        self.gate = Linear(load, Role.ATTN_GATE) if part.output_gate else None
        self.rotate = Rotation(load, part.rope) if part.rope else lambda x, batch: x
        slopes = load.ops.place(alibi_slopes(part.heads, part.alibi)) if part.alibi else None
        sinks = load.floats(Role.ATTN_SINKS) if part.sinks else None
        scoring = Scoring(part.scale, part.causal, part.reach, part.softcap or 0, slopes, sinks)
        self.attend, self.observer = (
            _Attending(load, part.cells, scoring, part.whole_pictures, part.chunk),
            load.score_observer,
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, batch = self.part, context.batch
        projected = [linear(x) for linear in self.inputs]
        projected = [y.clamp(-part.clamp, part.clamp) for y in projected] if part.clamp else projected
        q, *rest = projected[0].split_with_sizes(part.widths, 1) if part.fused else projected
        q = batch.split(q, part.heads, -1)
        q, gates = self.rotate(self.q_norm(q[..., : part.head_dim]), batch), q[..., part.head_dim :]
        gates = self.gate(x) if self.gate else gates
        if part.temperature:
            span, sooner = part.temperature_steps
            passed = ((batch.positions + sooner) // span).tolist()
            factors = torch.tensor([[1 + part.temperature * math.log1p(n) for n in row] for row in passed])
            q = q * self.ops.place(factors)[..., None, None]
        k, v = self._keys_and_values(rest, context)
        if self.observer:
            self.observer(self, q, k, batch)
        mixed = self.attend(q, k, v, context).reshape(len(x), -1)
        if part.gated or part.output_gate:
            activation = Activation[part.output_gate.activation.upper() if part.output_gate else "SIGMOID"]
            gates = self.ops.activate(activation, gates.reshape(len(x), -1)).view(len(x), part.heads, -1)
            mixed = (mixed.view(len(x), part.heads, -1) * gates).view(len(x), -1)
        return self.output(mixed)

    def _keys_and_values(self, projected: list[Tensor], context: ForwardContext) -> tuple[Tensor, Tensor]:
        part, heads = self.part, (self.part.kv_heads, self.part.head_dim)
        if part.takes is not None:
            k, v = context.carried[:, part.takes :][:, : 2 * part.widths[1]].chunk(2, 1)
            return context.batch.split(k, *heads), context.batch.split(v, *heads)
        k = self.rotate(context.batch.split(self.k_norm(projected[0]), *heads), context.batch)
        v = self.v_norm(projected[-1])
        if part.gives:
            context.carried = torch.cat(
                [context.carried, *(y.reshape(len(context.carried), -1) for y in (k, v))], 1
            )
        return k, context.batch.split(v, *heads)


class LatentAttention:
    def __init__(self, part: latent.LatentAttention, load: Loader) -> None:
        self.part, self.ops = part, load.ops
        self.queries: list[Linear | Norm] = (
            [
                Linear(load, Role.LATENT_Q_DOWN),
                Norm(load, Role.LATENT_Q_NORM, part.epsilon),
                Linear(load, Role.LATENT_Q_UP),
            ]
            if part.query_rank
            else [Linear(load, Role.ATTN_Q)]
        )
        roles = Role.LATENT_DOWN, Role.LATENT_K, Role.LATENT_V, Role.ATTN_OUTPUT
        self.down, self.inward, self.outward, self.output = (Linear(load, role) for role in roles)
        self.norm, self.rotate = Norm(load, Role.LATENT_NORM, part.epsilon), Rotation(load, part.rope)
        self.attend = _Attending(load, part.cells, Scoring(part.scale, part.causal))

    def _by_head(self, linear: Linear, x: Tensor) -> Tensor:
        """Each head of x [sequences, tokens, heads, size] meets its own matrix, as if that were an expert."""
        tokens, heads = x.shape[0] * x.shape[1], x.shape[2]
        offsets, owners = torch.arange(heads + 1) * tokens, torch.arange(tokens).repeat(heads)
        route = Route(self.ops.place(offsets), owners=self.ops.place(owners))
        y = linear(x.permute(2, 0, 1, 3).reshape(heads * tokens, -1), route)
        return y.view(heads, *x.shape[:2], -1).permute(1, 2, 0, 3)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, batch = self.part, context.batch
        latent, q = batch.split(self.down(x), 1, -1), x
        for step in self.queries:
            q = step(q)
        q, values = batch.split(q, part.heads, -1), self.norm(latent[..., : part.rank])
        keys = torch.cat([values, self.rotate(latent[..., part.rank :], batch)], 3)
        inside = self._by_head(self.inward, q[..., : part.plain_size])
        q = torch.cat([inside, self.rotate(q[..., part.plain_size :], batch)], 3)
        return self.output(
            self._by_head(self.outward, self.attend(q, keys, values, context)).reshape(len(x), -1)
        )
