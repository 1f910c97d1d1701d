import logging

import pytest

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
