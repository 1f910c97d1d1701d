"""The benchmarks that benchmarks/gpu-host runs, and the script's refusals."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark_named(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.parametrize(
    ("part", "figures"),
    [
        pytest.param("quantize", 3, marks=pytest.mark.full),
        pytest.param("perplexity", 2, marks=pytest.mark.full),
        ("generate", 2),
    ],
)
def test_each_part_prints_its_figures(benchmark_named, tmp_path, capsys, part, figures):
    benchmark_named("whole_model").main([part, "--shrunk", "--device", "cpu", "--work", str(tmp_path)])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if f"| {part}" in line]
    assert len(rows) == figures
    assert not any(row[3].strip() for row in rows)


@pytest.mark.parametrize(("at_most", "reached"), [(True, "NO"), (False, "yes")])
def test_a_figure_at_full_size_is_set_against_its_goal(benchmark_named, capsys, at_most, reached):
    benchmark_named("whole_model").report_goal(SimpleNamespace(shrunk=False), "x", 61, 60, at_most=at_most)
    assert capsys.readouterr().out == f"| x | 61.00 | 60 | {reached} |\n"


def test_a_command_meets_gpus_with_no_more_than_the_given_memory_free(benchmark_named, monkeypatch):
    free = {"cuda:0": 80 * 10**9, "cuda:1": 16 * 10**9}

    def allocate(size, dtype, device):
        free[device] -= size * dtype.itemsize

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free[f"cuda:{index}"], 0))
    monkeypatch.setattr(torch, "empty", allocate)
    assert benchmark_named("smaller_gpu").main(["24GB", sys.executable, "-c", "exit(3)"]) == 3
    assert free == {"cuda:0": 24 * 10**9, "cuda:1": 16 * 10**9}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [(["70B"], 2, "usage:"), (["--free"], 2, "usage:"), (["matmul"], 1, "torch finds no CUDA GPU")],
)
def test_the_script_refuses_before_it_installs(tmp_path, arguments, code, message):
    env = os.environ | {"PYTHON": "false", "OUT": str(tmp_path / "figures")}  # a Python that finds no GPU
    done = subprocess.run(
        [BENCHMARKS / "gpu-host", *arguments], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == code
    assert message in done.stderr
    assert not (tmp_path / "figures").exists()
