import logging

import pytest
from support.jobs import write_job
from support.texts import PROSE

from ggufsmith.base.errors import explain
from ggufsmith.batch.actions import perform
from ggufsmith.batch.local import Local
from ggufsmith.batch.steps import Failure


@pytest.fixture
def in_process(monkeypatch, caplog):
    """Performs steps here, which spares each run the import of torch and lets a test watch them."""

    def perform_here(self, step):
        try:
            perform(step)
        except Exception as error:
            return Failure(*explain(error))

    monkeypatch.setattr(Local, "run", perform_here)
    caplog.set_level(logging.INFO)


@pytest.fixture
def job(tmp_path, gguf_of):
    """Writes the job, with those changes to its model."""
    for name, part in (("calibration.txt", PROSE[:9000]), ("held-out.txt", PROSE[9000:18_000])):
        (tmp_path / name).write_text(part, encoding="utf-8")

    def write(**settings):
        model = {"source": gguf_of("llama"), "presets": ["Q8_0", "Q4_K_M"], "effort": "fast"} | settings
        return write_job(tmp_path, model, calibration="calibration.txt", text="held-out.txt", chunks=1)

    return write


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "quants/llama"
