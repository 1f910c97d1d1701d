"""The embeddings of the images that a run meets. Each view goes through the tower once, and waits on
disk."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import progress
from ggufsmith.formats.image_ids import position_of, view_of
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.vision import VisionTower
from ggufsmith.runtime.scratch import Scratch, Spilled


class Views(Protocol):
    @property
    def projector(self) -> WeightSource: ...

    def pixels(self, view: int) -> Floats: ...

    def columns(self, view: int) -> int:
        """Of its grid of tokens."""


class ImageEmbeddingCache:
    def __init__(self, views: Views, ops: Ops) -> None:
        self._views, self._ops, self._scratch = views, ops, Scratch()
        self._embedded: dict[int, Spilled] = {}

    def prepare(self, tokens: Tensor) -> None:
        """Embeds those of their views that are new."""
        views = np.unique(view_of(tokens.numpy())).tolist()
        if new := [view for view in views if view >= 0 and view not in self._embedded]:
            tower = VisionTower(self._views.projector, self._ops)
            with progress("Embedding images", len(new)) as advance:
                for view in new:
                    self._embedded[view] = self._scratch.spill(tower(self._views.pixels(view)))
                    advance(1)

    def rows(self, tokens: Tensor, width: int, branch: int = 0) -> Tensor:
        """[tokens, width], with zeros for those of text. Branches count from 1."""
        self.prepare(tokens)
        ids = tokens.flatten().numpy()
        views, rows = view_of(ids), np.zeros((len(ids), width), np.float32)
        for view in np.unique(views[views >= 0]).tolist():
            row, column = position_of(ids[views == view])
            embedded = self._embedded[view].read().numpy()[row * self._views.columns(view) + column]
            rows[views == view] = embedded[:, branch * width :][:, :width]
        return self._ops.to_device(torch.from_numpy(rows))
