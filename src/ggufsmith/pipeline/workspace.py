"""A model, and the backend that runs it."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from ggufsmith.arch.registry import is_encoder
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.machine import Resources
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.data.datasets import Datasets, load_datasets
from ggufsmith.data.pictures import Pictures
from ggufsmith.data.sentences import stated_pooling
from ggufsmith.data.texts import Texts
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.codec import Encoder
from ggufsmith.runtime.needs import Estimator

if TYPE_CHECKING:
    from ggufsmith.evaluate.validation import Reference
    from ggufsmith.runtime.backend import Backend
    from ggufsmith.runtime.model import Model


class Workspace(ExitStack):
    """The backend opens at its first use: torch takes seconds to import, and not every run needs it."""

    def __init__(self, source: WeightSource, resources: Resources) -> None:
        super().__init__()
        self.source, self._resources = source, resources
        self.threads, self._pictures = resources.thread_count, Pictures(source)

    @cached_property
    def backend(self) -> "Backend":
        from ggufsmith.runtime.backend import open_backend

        return self.enter_context(open_backend(self._resources, self._pictures))

    @cached_property
    def model(self) -> "Model":
        return self.backend.model(self.source)

    @property
    def encoder(self) -> Encoder:
        """A GPU's, if the model has run on one or one was named."""
        if "backend" in vars(self) or self._resources.device not in ("auto", "cpu"):
            return self.backend.encoder
        return Encoder(self.threads)

    def estimator(self, *, opened: bool) -> Estimator:
        """Until the backend is `opened`, only a GPU that was named counts."""
        resources = self._resources
        device = self.backend.ops.name if opened else resources.device
        return Estimator(
            self.source, resources.thread_count, resources.working_memory, device in ("cuda", "mps")
        )

    def reference(self, datasets: Datasets, *, thorough: bool = False) -> "Reference":
        from ggufsmith.evaluate.validation import Reference

        return Reference(self.backend, self.model.source, datasets, thorough=thorough)

    def load(self, texts: Texts, purposes: Collection[str], plan: Plan | None = None) -> Datasets:
        """Before any long work, it refuses a model that cannot be run, or whose weights do not fit a
        `plan`."""
        _ = self.backend  # a device that is missing has a hint of its own
        try:
            model, encoder = self.model, TextEncoder.of(self.source, texts.parse_special)
            if "validation" in purposes and is_encoder(self.source) and not model.stream.ranker:
                stated_pooling(self.source.metadata, encoder=True)
        except UnsupportedError as error:
            hint = "To quantize it anyway, give --imatrix or `--calibration none`, and --no-validate."
            raise UnsupportedError(str(error), hint) from error
        model.planned = plan.tensors if plan else {}
        return load_datasets(model, replace(encoder, pictures=self._pictures), texts, purposes)
