"""What a new method can rely on."""

import numpy as np
import pytest
import torch
from support.codec import encode
from support.hessians import hessian_of

import ggufsmith
from ggufsmith.base.machine import Resources
from ggufsmith.formats import blocks as t
from ggufsmith.kernels.algebra import CpuAlgebra
from ggufsmith.kernels.codec import Encoder
from ggufsmith.kernels.native import CpuOps
from ggufsmith.kernels.suite.weights import oracle_decode
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.efforts import BALANCED, EFFORTS, FAST, Effort
from ggufsmith.quant.method import Method, Reads, Rounded, Statistics, Tile
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.needs import Needs


def double_scales(rounded):
    for scales in rounded.scales:
        scales *= 2


@pytest.mark.parametrize("type", [type for type in t.TYPES.values() if type.scales], ids=str)
def test_doubling_the_scales_doubles_the_weights(type):
    rows = encode(torch.randn(3, 512), type, np.ones(512, np.float32))
    rounded = Rounded(type, rows.reshape(1, 3, -1, type.bytes).copy(), 0)
    double_scales(rounded)
    np.testing.assert_array_equal(oracle_decode(rounded.rows, type), 2 * oracle_decode(rows, type))


@pytest.mark.parametrize("effort", [FAST, BALANCED], ids=lambda effort: effort.name)
def test_a_stack_is_rounded_as_each_of_its_matrices_is(effort):
    torch.manual_seed(0)
    backend = Backend(CpuOps(1, True), Encoder(1), CpuAlgebra(1), Resources(memory="1.5GB"))
    stored = torch.randn(2, 5, 256).numpy().view(np.uint8)
    inputs = torch.randn(2, 900, 20) @ torch.randn(2, 20, 256)

    def rounded(part):
        statistics = Statistics(backend, hessian_of(inputs[part]))
        importance = np.float32(statistics.hessian.columns.diagonal)
        tile = Tile("w", t.Q4_K, slice(0, 5), stored[part], t.F32, backend.encoder, importance, statistics)
        return effort.round(tile).blocks

    np.testing.assert_array_equal(
        rounded(slice(2)), np.concatenate([rounded(slice(1)), rounded(slice(1, 2))])
    )


@pytest.mark.parametrize("known", [FAST, BALANCED], ids=lambda effort: effort.name)
def test_a_new_method_needs_only_its_place_in_an_effort(gguf_of, text, tmp_path, monkeypatch, caplog, known):
    doubling = Method(
        lambda tile: double_scales(tile.rounded), Reads.IMATRIX, lambda *_: Needs(seconds=3 * 86400)
    )
    monkeypatch.setitem(EFFORTS, "new", Effort("new", (*known.methods, doubling)))
    caplog.set_level("INFO")
    options = {"preset": "Q4_K_S", "calibration": text, "chunks": 1, "validate": False}
    plain, doubled = (
        open_model(
            ggufsmith.quantize_model(gguf_of("mixtral"), tmp_path / name, effort=name, **options).path
        ).tensors
        for name in (known.name, "new")
    )
    for name in ("blk.0.attn_q.weight", "blk.1.ffn_down_exps.weight", "token_embd.weight"):
        before, after = (oracle_decode(x[name].read_all(), x[name].type) for x in (plain, doubled))
        np.testing.assert_allclose(after, 2 * before, rtol=0.02, atol=1e-3 * abs(before).max())
    assert "roughly 3 days" in caplog.text
