"""The projector's file, which is written beside a multimodal model's and serves all of its quants."""

from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ggufsmith.arch.projectors.registry import kinds_of, multiplied_slots
from ggufsmith.base.errors import InputError, OptionError, UnsupportedError, listing
from ggufsmith.base.progress import log
from ggufsmith.export.writer import Destination, file_layout
from ggufsmith.formats.blocks import BF16, F16, F32
from ggufsmith.formats.gguf_reader import read_gguf, read_gguf_file
from ggufsmith.formats.gguf_writer import GgufLayout, TensorRows
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import stated_differences
from ggufsmith.formats.plan import Choice, Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.codec import Encoder
from ggufsmith.pipeline.model_file import ModelFile, ProjectorFile
from ggufsmith.pipeline.projector_ranges import within_range
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.presets import find_preset
from ggufsmith.quant.rounding import round_tensors

_DEFAULT_TYPE = "f16"
_DESCRIBING = "general.name", "general.license", "general.base_model"


def _plan(source: WeightSource, type: str) -> Plan:
    preset = find_preset(type)
    choices = {name: Choice(tensor.shape, F32, "never quantized") for name, tensor in source.tensors.items()}
    for slot in multiplied_slots(source):
        unfit = slot.shape[-1] % preset.base.size or (slot.transposed and preset.base != F32)
        choices[slot.weight] = Choice(slot.shape, F16 if unfit else preset.base, "--mmproj-type")
    return Plan(preset.name, preset.file_type, choices)


def _description(metadata: Metadata) -> Metadata:
    return Metadata({key: value for key, value in metadata.items() if key.startswith(_DESCRIBING)})


def _described_as(projector: WeightSource, model: WeightSource) -> WeightSource:
    """The projector with its model's name, licence and base models, as the user may have edited them."""
    general = {key: value for key, value in projector.metadata.items() if key.startswith("general.")}
    return replace(projector, metadata=Metadata(general | _description(model.metadata) | projector.metadata))


def _without_description(metadata: Metadata) -> Metadata:
    return Metadata({key: value for key, value in metadata.items() if not key.startswith(_DESCRIBING)})


@dataclass
class Projector:
    """A projector that is to be written, in a file called `name`.

    Its `plan` and `layout` need no weights at first. `check` and `write` then measure its ranges, which may
    give some matrices BF16. That changes the size only of a Q8_0 file.
    """

    source: WeightSource
    plan: Plan
    name: str
    _is_measured: bool = False

    @classmethod
    def of(cls, model: WeightSource, type: str | None, model_name: str) -> "Projector | None":
        """The projector to write beside a model. Only a checkpoint has one."""
        if not (model.original and model.projector):
            return None
        source = _described_as(model.projector(), model)
        plan = _plan(source, type or _DEFAULT_TYPE)
        return cls(source, plan, f"mmproj-{model_name}-{plan.preset}.gguf")

    @property
    def layout(self) -> GgufLayout:
        return file_layout(self.source, self.plan)

    def _measure(self, threads: int) -> None:
        if self._is_measured:
            return
        try:
            plan = within_range(self.source, self.plan, threads)
        except InputError as error:
            hint = f"{error.hint} Or leave the projector out, with --no-mmproj."
            raise InputError(error.message, hint) from error
        if widened := [name for name, choice in plan.tensors.items() if choice != self.plan.tensors[name]]:
            log.info(f"the projector keeps {listing(widened)} in {BF16}, for values past the range of {F16}")
        self.plan = plan
        self._is_measured = True

    def _rows(self, threads: int) -> Generator[TensorRows, None, None]:
        return round_tensors(self.source, self.plan, {}, Encoder(threads), title="Projector")

    def _is_at(self, destination: Destination, threads: int) -> bool:
        """Whether this projector is there already. Another quant of the model may have described it
        differently, and only --force changes that."""
        with suppress(InputError, UnsupportedError):
            there = read_gguf_file(destination.path)
            compared = Metadata if destination.force else _without_description
            theirs = GgufLayout(compared(there.metadata), there.tensors)
            ours = GgufLayout(compared(self.layout.metadata), self.plan.tensors)
            if theirs.header == ours.header:
                with closing(self._rows(threads)) as rows:
                    return all(np.array_equal(there.tensors[n].read(at, at + len(x)), x) for n, at, x in rows)
        return False

    def _destination(self, beside: Destination) -> Destination:
        if beside.path.name.casefold() == self.name.casefold():
            raise OptionError(f"{beside.path} is the name of the projector's file", "Give the model another.")
        return Destination(beside.path.with_name(self.name), beside.inputs, beside.force)

    def check(self, beside: Destination, threads: int) -> None:
        """Refuses, before any long work, weights that cannot be written and a place that is taken. An earlier
        run's file is in the way only if it differs."""
        destination = self._destination(beside)
        self._measure(threads)
        if not self._is_at(destination, threads):
            destination.check(self.layout)
        elif _description(read_gguf_file(destination.path).metadata) != _description(self.source.metadata):
            log.warning(f"{destination.path} is kept, with the name that it has; --force writes it again")

    def write(self, beside: Destination, threads: int) -> None:
        destination = self._destination(beside)
        self._measure(threads)
        if not self._is_at(destination, threads):
            with closing(self._rows(threads)) as rows:
                destination.write(self.layout, rows)

    def error(self, space: Workspace, path: Path) -> float | None:
        from ggufsmith.evaluate.projector import projector_error

        sees = "vision" in kinds_of(self.source.metadata)
        return projector_error(read_gguf(path), self.source, space.backend.ops) if sees else None

    def describe(self, path: Path, error: float | None = None) -> ProjectorFile:
        kinds = tuple(kinds_of(self.source.metadata).values())
        differences = stated_differences(self.source.metadata)
        return ProjectorFile(path, kinds, self.plan.preset, self.layout.size, differences, error)

    def added_to(self, file: ModelFile, validating: Workspace | None = None) -> ModelFile:
        path = file.path.with_name(self.name)
        described = self.describe(path, self.error(validating, path) if validating else None)
        return replace(file, files=(*file.files, path), projector=described)
