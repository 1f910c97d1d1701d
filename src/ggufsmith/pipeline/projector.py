"""The projector's file, which is written beside a multimodal model's and serves all of its quants."""

from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ggufsmith.arch.projectors.registry import TOWERS, kinds_of
from ggufsmith.base.errors import InputError, OptionError, UnsupportedError
from ggufsmith.export.writer import Destination, file_layout
from ggufsmith.formats.blocks import F16, F32
from ggufsmith.formats.gguf_reader import read_gguf, read_gguf_file
from ggufsmith.formats.gguf_writer import GgufLayout, TensorRows
from ggufsmith.formats.original import stated_differences
from ggufsmith.formats.plan import Choice, Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.codec import Encoder
from ggufsmith.pipeline.model_file import ModelFile, ProjectorFile
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.presets import find_preset
from ggufsmith.quant.rounding import round_tensors


def _plan(source: WeightSource, type: str) -> Plan:
    preset, kinds = find_preset(type), kinds_of(source.metadata).values()
    choices = {name: Choice(tensor.shape, F32, "never quantized") for name, tensor in source.tensors.items()}
    for tower in (tower for tower in TOWERS if tower.kind in kinds):
        for slot in (slot for slot in tower.slots(tower.check(source)) if slot.multiplied):
            unfit = slot.shape[-1] % preset.base.size or (slot.turned and preset.base != F32)
            choices[slot.weight] = Choice(slot.shape, F16 if unfit else preset.base, "--mmproj-type")
    return Plan(preset.name, preset.file_type, choices)


@dataclass(frozen=True)
class Projector:
    source: WeightSource
    plan: Plan
    name: str  # of its file

    @classmethod
    def of(cls, model: WeightSource, type: str, model_name: str) -> "Projector | None":
        """Only a checkpoint has one to write."""
        if not (model.original and model.projector):
            return None
        plan = _plan(source := model.projector(), type)
        return cls(source, plan, f"mmproj-{model_name}-{plan.preset}.gguf")

    @cached_property
    def layout(self) -> GgufLayout:
        return file_layout(self.source, self.plan)

    def _rows(self, threads: int) -> Generator[TensorRows, None, None]:
        return round_tensors(self.source, self.plan, {}, Encoder(threads), title="Projector")

    def _is_at(self, path: Path, threads: int) -> bool:
        with suppress(InputError, UnsupportedError):
            there = read_gguf_file(path)
            if GgufLayout(there.metadata, there.tensors).header == self.layout.header:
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
        if not self._is_at((destination := self._destination(beside)).path, threads):
            destination.check(self.layout)
            for _ in self._rows(threads):
                pass

    def write(self, beside: Destination, threads: int) -> None:
        if not self._is_at((destination := self._destination(beside)).path, threads):
            with closing(self._rows(threads)) as rows:
                destination.write(self.layout, rows)

    def error(self, space: Workspace, path: Path) -> float | None:
        from ggufsmith.evaluate.projector import projector_error

        sees = "vision" in kinds_of(self.source.metadata)
        return projector_error(read_gguf(path), self.source, space.backend.ops) if sees else None

    def describe(self, path: Path, error: float | None = None) -> ProjectorFile:
        kinds, differences = (
            tuple(kinds_of(self.source.metadata).values()),
            stated_differences(self.source.metadata),
        )
        return ProjectorFile(path, kinds, self.plan.preset, self.layout.size, differences, error)

    def added_to(self, file: ModelFile, validating: Workspace | None = None) -> ModelFile:
        path = file.path.with_name(self.name)
        described = self.describe(path, self.error(validating, path) if validating else None)
        return replace(file, files=(*file.files, path), projector=described)
