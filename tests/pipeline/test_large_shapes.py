"""Models of the sizes that users have, as benchmarks/shapes.py makes them."""

import importlib
import logging
import re
from dataclasses import replace
from pathlib import Path

import pytest
from emulator import drivers

from ggufsmith import quantize_model
from ggufsmith.base.sizes import parse_size


@pytest.fixture
def shapes(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("shapes")


@pytest.mark.emulated
def test_the_30b_shape_fits_a_24_gb_card_on_a_32_gb_host(shapes, tmp_path, out, monkeypatch, caplog):
    monkeypatch.setattr(drivers, "MEMORY", 24 * 10**9)
    drivers.emulate(monkeypatch, "cuda89")
    caplog.set_level(logging.INFO)
    model = shapes.generate(shapes.SHAPES["30B"], tmp_path / "30B.gguf", hollow=True)
    file = quantize_model(
        model, out, dry_run=True, device="cuda", memory="24GB"
    )  # three quarters of the host's
    assert 18e9 < file.size < 19e9
    host, gpu = re.search("and (.+) of memory, .* on a GPU with (.+) or more", caplog.text).groups()
    assert parse_size(host) < 8e9
    assert parse_size(gpu) < 8e9


@pytest.mark.parametrize("name", [pytest.param("8B", marks=pytest.mark.full), "30B"])
def test_the_benchmark_times_each_stage(shapes, name, monkeypatch, capsys):
    small = replace(shapes.SHAPES[name], hidden=256, inner=32, heads=2, kv_heads=1, vocabulary=512)
    monkeypatch.setitem(shapes.SHAPES, name, replace(small, experts=small.experts // 8))
    shapes.main([name, "--layers", "1", "--chunks", "1"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [row[0].strip() for row in rows] == ["types", "rounding", "validation", "all"]
    assert float(rows[-1][4]) > 0
