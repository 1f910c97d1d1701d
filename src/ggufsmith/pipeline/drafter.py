"""Calibration and validation of a drafter. Its target reads the texts, and gives it states."""

from dataclasses import replace

from ggufsmith.data.datasets import Datasets
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.model_file import ModelFile
from ggufsmith.pipeline.stages import Stages, provenance_of
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.importance import match_imatrix


def calibrated_stages(target: Workspace, source: WeightSource, stages: Stages, datasets: Datasets) -> Stages:
    """The stages with the drafter's imatrix, as if that had been given."""
    from ggufsmith.calibrate.drafter import drafter_imatrix

    imatrix = drafter_imatrix(source, target.model, datasets.chunks, datasets.name)
    importance = match_imatrix(stages.make_plan.draft, imatrix)
    return stages._replace(
        round_layers=replace(stages.round_layers, calibrates=False, imatrix=imatrix, importance=importance),
        write_gguf=replace(stages.write_gguf, expected=provenance_of(imatrix, source)),
    )


def with_acceptance(
    target: Workspace, source: WeightSource, stages: Stages, file: ModelFile, datasets: Datasets
) -> ModelFile:
    from ggufsmith.evaluate.acceptance import acceptance

    found = acceptance(target.model, read_gguf(file.path), source, datasets.passages)
    text = ", ".join(datasets.validation_names)
    return replace(file, acceptance=found, validation_text=text, sample=datasets.sample)
