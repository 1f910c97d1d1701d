"""Measures a drafter's imatrix, on the states that its target gives it."""

import torch

from ggufsmith.calibrate.imatrix import Squares
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.imatrix import COMPUTED, Imatrix
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import WeightSource
from ggufsmith.runtime.drafters import draft_states, load_drafter, run_target
from ggufsmith.runtime.layers.loader import Hooks
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import even_batches


def drafter_imatrix(source: WeightSource, target: Model, chunks: Chunks, dataset: str) -> Imatrix:
    """The imatrix of a drafter's first draft, with its head if the drafter's file holds that."""
    squares = Squares(target.ops)
    drafter = load_drafter(source, target, Hooks(matmul=squares.add))
    batches = even_batches(torch.tensor(chunks), target.batch_tokens)
    streams = run_target(target, batches, drafter.depths, "Computing the imatrix")
    anchors = [torch.zeros(batch.shape, dtype=torch.bool) for batch in batches]
    for mask in anchors:
        mask[:, 1 :: drafter.stride] = True
    for x in draft_states(drafter, batches, streams, anchors):
        if Role.EMBEDDING.tensor() in source.tensors:
            squares.add(Role.OUTPUT.tensor(), x, None)
    return Imatrix(COMPUTED, dict(squares.entries()), (dataset,), len(chunks), len(chunks[0]))
