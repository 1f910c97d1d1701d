"""The embeddings of the images that a run meets."""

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
    """The views of a run's images, by number. A view is an image or a tile of it, as the tower takes it."""

    @property
    def projector(self) -> WeightSource: ...

    def pixels(self, view: int) -> Floats: ...

    def columns(self, view: int) -> int:
        """The width of the view's grid of tokens."""


class ImageEmbeddingCache:
    """Runs each view through the vision tower once, and keeps its embeddings on disk."""

    def __init__(self, views: Views, ops: Ops) -> None:
        self._views = views
        self._ops = ops
        self._scratch = Scratch()
        self._embedded: dict[int, Spilled] = {}

    def prepare(self, tokens: Tensor) -> None:
        """Embeds the views among these tokens that are new."""
        views = np.unique(view_of(tokens.numpy())).tolist()
        new = [view for view in views if view >= 0 and view not in self._embedded]
        if not new:
            return
        tower = VisionTower(self._views.projector, self._ops)
        with progress("Embedding the images", len(new)) as advance:
            for view in new:
                self._embedded[view] = self._scratch.spill(tower(self._views.pixels(view)))
                advance(1)

    def rows(self, tokens: Tensor, width: int, branch: int = 0) -> Tensor:
        """The embeddings [tokens, width], with zeros for text tokens. Deepstack branches count from 1."""
        self.prepare(tokens)
        ids = tokens.flatten().numpy()
        views = view_of(ids)
        rows = np.zeros((len(ids), width), np.float32)
        for view in np.unique(views[views >= 0]).tolist():
            in_view = views == view
            row, column = position_of(ids[in_view])
            indices = row * self._views.columns(view) + column
            embeddings = self._embedded[view].read().numpy()
            rows[in_view] = embeddings[indices, branch * width : (branch + 1) * width]
        return self._ops.to_device(torch.from_numpy(rows))
