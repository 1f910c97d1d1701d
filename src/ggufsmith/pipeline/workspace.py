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
from ggufsmith.data.images import Images
from ggufsmith.data.sentences import stated_pooling
from ggufsmith.data.texts import Texts
from ggufsmith.evaluate.scorers import Scorer
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.codec import Encoder
from ggufsmith.runtime.needs import Estimator

if TYPE_CHECKING:
    from ggufsmith.evaluate.validation import Reference
    from ggufsmith.runtime.backend import ComputeBackend
    from ggufsmith.runtime.model import Model


class Workspace(ExitStack):
    """A model's source, and the backend that runs it.

    The backend opens at its first use: torch takes seconds to import, and not every run needs it.
    """

    def __init__(self, source: WeightSource, resources: Resources) -> None:
        super().__init__()
        self.source = source
        self.threads = resources.thread_count
        self._resources = resources
        self._images = Images(source)
        self.callback(source.close)

    @cached_property
    def backend(self) -> "ComputeBackend":
        from ggufsmith.runtime.backend import open_backend

        return self.enter_context(open_backend(self._resources, self._images))

    @cached_property
    def model(self) -> "Model":
        return self.backend.model(self.source)

    @cached_property
    def models(self) -> list["Model"]:
        """The model on each device that was listed, with `model` first."""
        return [self.model, *(self.model.on(ops) for ops in self.backend.other_gpus)]

    def _uses_backend(self, runs_model: bool) -> bool:
        """Whether to open the backend. A run that runs no model needs it only for a GPU that was named."""
        return runs_model or self._resources.names_gpu

    def encoder(self, *, runs_model: bool) -> Encoder:
        return self.backend.ops.encoder if self._uses_backend(runs_model) else Encoder(self.threads)

    def estimator(self, *, opened: bool) -> Estimator:
        """The estimator of needs. Unless the backend may be `opened`, only a GPU that was named counts."""
        device = self.backend.ops.name if opened else self._resources.named_kind
        return Estimator(self.source, self.threads, self._resources.working_memory, device)

    def reference(
        self, datasets: Datasets, *, thorough: bool = False, scorer: Scorer | None = None
    ) -> "Reference":
        from ggufsmith.evaluate.validation import Reference

        return Reference(self.backend, self.model.source, datasets, thorough=thorough, scorer=scorer)

    def load(self, texts: Texts, purposes: Collection[str]) -> Datasets:
        """Loads the texts for those purposes. Before any long work, it refuses a model that cannot be run."""
        _ = self.backend  # a device that is missing has a hint of its own
        try:
            model = self.model
            encoder = TextEncoder.of(self.source, texts.parse_special)
            if "validation" in purposes and is_encoder(self.source) and not model.stream.ranker:
                stated_pooling(self.source.metadata, encoder=True)
        except UnsupportedError as error:
            hint = "To quantize it anyway, give --imatrix or `--calibration none`, and --no-validate."
            raise UnsupportedError(error.message, hint) from error
        return load_datasets(model, replace(encoder, images=self._images), texts, purposes)
