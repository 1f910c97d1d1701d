"""With given types, a file has the same bytes on every CPU, and in each commit of one cache version."""

import json

import pytest
from support import golden

from ggufsmith.base import records

RECORDED = json.loads(golden.DIGESTS.read_text())
AGAIN = "If that is meant, raise _METHOD in base/records.py, and run `python -m support.golden` in tests/."


def test_the_digests_are_those_of_this_cache_version():
    assert RECORDED["cache version"] == records._METHOD, AGAIN


@pytest.mark.parametrize("effort", golden.EFFORTS)
@pytest.mark.parametrize("name", golden.MODELS)
def test_a_file_has_its_golden_bytes(name, effort, tmp_path):
    found = golden.outcome(name, effort, tmp_path)
    expected = RECORDED["files"][f"{name} {effort}"]
    assert found["sha256"] == expected["sha256"], f"A computation has changed. {AGAIN}"
    # The last bits of a score come from torch's exponential, which differs between processors.
    assert found["kld"] == pytest.approx(expected["kld"], rel=1e-3), f"Validation has changed. {AGAIN}"
