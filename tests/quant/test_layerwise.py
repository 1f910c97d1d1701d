"""Rounding a group of matrices: Hessians in blocks, and a factorization that fails only on the device."""

from itertools import pairwise

import pytest
from support.ggufs import stored

import ggufsmith
from ggufsmith.base.machine import Resources
from ggufsmith.calibrate.calibration import MeasuredGroup
from ggufsmith.pipeline.measurements import HESSIANS
from ggufsmith.pipeline.opening import open_model
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant import layerwise
from ggufsmith.runtime import hessian_blocks as blocks_module
from ggufsmith.runtime.hessian_blocks import hessian_blocks

SHORT = {"preset": "Q4_0", "chunks": 4}


@pytest.mark.parametrize(
    ("columns", "hidden", "count"),
    [
        (4096, 2048, 1),
        (8192, 8192, 1),
        (8192, 2048, 2),
        (11008, 4096, 3),
        (14336, 4096, 4),
        (4864, 896, 2),
        (4128, 896, 2),
    ],
)
def test_blocks_cover_the_columns_and_divide_no_quantized_block(columns, hidden, count):
    blocks = hessian_blocks(columns, hidden)
    assert len(blocks) == count
    assert (blocks[0].start, blocks[-1].stop) == (0, columns)
    assert all(left.stop == right.start and left.stop % 256 == 0 for left, right in pairwise(blocks))
    assert all(block.stop - block.start <= max(4096, hidden) for block in blocks)


def narrow_the_blocks(monkeypatch):
    monkeypatch.setattr(blocks_module, "_WIDEST_BLOCK", 256)
    monkeypatch.setattr(blocks_module, "WIDEST_ROTATION", 256)


def test_blocks_change_only_the_wide_matrices_and_cost_little(gguf_of, tmp_path, monkeypatch):
    whole = ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "whole.gguf", **SHORT)
    narrow_the_blocks(monkeypatch)
    blocked = ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "blocked.gguf", **SHORT)
    expected = stored(whole.path)
    changed = {name for name, tensor in stored(blocked.path).items() if tensor != expected[name]}
    assert changed == {"blk.0.ffn_down.weight", "blk.1.ffn_down.weight"}
    assert blocked.validation.kld == pytest.approx(whole.validation.kld, rel=0.1)


def test_stored_blocks_give_the_same_file(gguf_of, tmp_path, monkeypatch):
    narrow_the_blocks(monkeypatch)
    options = {**SHORT, "validate": False}
    direct = ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "direct.gguf", **options)
    with Workspace(open_model(gguf_of("llama")), Resources()) as space:
        HESSIANS.run(space, QuantizeOptions({"model": gguf_of("llama"), **options}).texts)
    monkeypatch.setattr(MeasuredGroup, "hessian", None)  # so that none can be measured
    from_cache = ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "cached.gguf", **options)
    assert from_cache.path.read_bytes() == direct.path.read_bytes()


def test_a_group_whose_factorization_fails_is_rounded_again_with_more_damping(gguf_of, tmp_path, monkeypatch):
    measured = MeasuredGroup.hessian

    def indefinite(group, matrices, columns):
        hessian = measured(group, matrices, columns)
        if group.names == ["blk.1.ffn_down.weight"]:
            hessian.products[:, 0, 1] = 50 * hessian.products.amax()
            hessian.products[:, 1, 0] = hessian.products[:, 0, 1]
        return hessian

    sound = ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "sound.gguf", **SHORT)
    monkeypatch.setattr(MeasuredGroup, "hessian", indefinite)
    hopeful = ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "hopeful.gguf", **SHORT)
    monkeypatch.setattr(layerwise, "try_factorizing", layerwise.factorize)
    careful = ggufsmith.quantize_model(gguf_of("llama"), tmp_path / "careful.gguf", **SHORT)
    assert hopeful.path.read_bytes() == careful.path.read_bytes() != sound.path.read_bytes()
    assert hopeful.validation.kld < 1.5 * sound.validation.kld
