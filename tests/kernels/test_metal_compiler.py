"""Apple's compiler takes every Metal variant. That needs Xcode, and no GPU."""

import os
import subprocess
import sys

import pytest
from support.gpu_programs import every_program, label

from ggufsmith.kernels.gpu.metal import limits_of


@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS with Xcode")
def test_xcrun_compiles_every_variant(tmp_path):
    if subprocess.run(["xcrun", "metal", "--version"], capture_output=True, check=False).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Xcode's Metal toolchain")
    source, faults = tmp_path / "kernel.metal", {}
    for program in every_program(limits_of(8), encoders=False):
        source.write_text(program.source("metal"), encoding="utf-8")
        command = ["xcrun", "metal", "-c", source, "-o", tmp_path / "kernel.air"]
        if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            faults[label(program)] = done.stderr[:2000]
    assert faults == {}
