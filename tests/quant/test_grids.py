"""Weights that already lie on a type's grid, and which types measuring may choose."""

import functools

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, GGUFReader
from safetensors.torch import load_file, save_file
from support.checkpoints import make_matter

import ggufsmith
from ggufsmith.formats import blocks as t
from ggufsmith.formats.source import Layout, constant_tensor
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.budget import candidates
from ggufsmith.quant.grids import find_grids


def snapped_by_gguf(type, weights):
    return gguf.dequantize(gguf.quantize(weights, type), type)


def symmetric(top, weights):
    """As quantization-aware training has it, with the largest of each 32 weights at ±top."""
    runs = weights.reshape(-1, 32)
    scales = abs(runs).max(1, keepdims=True) / top
    return ((runs / scales).round() * scales).reshape(weights.shape)


def ternary(weights):
    scale = abs(weights).mean()
    return (weights / scale).round().clip(-1, 1) * scale


GRIDS = {
    "Q4_0": functools.partial(snapped_by_gguf, GGMLQuantizationType.Q4_0),
    "Q4_1": functools.partial(snapped_by_gguf, GGMLQuantizationType.Q4_1),
    "MXFP4": functools.partial(snapped_by_gguf, GGMLQuantizationType.MXFP4),
    "symmetric": functools.partial(symmetric, 7),
    "ternary": ternary,
}


def snap(folder, grid):
    """Puts the layers' matrices on a grid, and saves the model as BF16."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if "_proj" in name and tensor.ndim == 2:
            tensors[name] = torch.from_numpy(GRIDS[grid](tensor.float().numpy()))
    save_file({name: x.bfloat16() for name, x in tensors.items()}, path, metadata={"format": "pt"})
    return folder


def values(path):
    return {x.name: gguf.dequantize(x.data, x.tensor_type) for x in GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ("Q4_0", {}),
        ("symmetric", {"rotate": True}),
        pytest.param("MXFP4", {}, marks=pytest.mark.full),
        pytest.param("ternary", {}, marks=pytest.mark.full),
        pytest.param("ternary", {"bpw": 2.6}, marks=pytest.mark.full),
        pytest.param("Q4_1", {"bpw": 5.5}, marks=pytest.mark.full),
        pytest.param("Q4_0", {"preset": "Q4_0", "effort": "fast", "rotate": True}, marks=pytest.mark.full),
    ],
)
def test_weights_on_a_grid_come_back(editable, tmp_path, grid, options):
    folder = snap(editable(), grid)
    original = values(ggufsmith.convert_model(folder, tmp_path / "original.gguf", type="f32").path)
    file = ggufsmith.quantize_model(folder, tmp_path / "file.gguf", chunks=2, validate=False, **options)
    found = values(file.path)
    errors = {
        name: np.linalg.norm(found[name] - weights) / np.linalg.norm(weights)
        for name, weights in original.items()
        if name.startswith("blk.") and weights.ndim == 2
    }
    assert len(errors) == 14
    assert max(errors.values()) < 0.005, errors


def test_ordinary_weights_are_on_no_grid_even_with_huge_columns(checkpoint):
    source = open_model(checkpoint("llama"))
    weights = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    weights[:, [3, 100]] *= 1e4
    source.tensors.update(huge=constant_tensor(weights), empty=constant_tensor(0 * weights))
    assert find_grids(source, [name for name, x in source.tensors.items() if x.rows > 1]) == {}


def test_gate_and_up_get_one_type_even_if_one_matters_more(editable, text):
    folder = editable()
    make_matter(folder, "model.layers.0.mlp.up_proj.weight")
    for bpw in (3, 4.5, 6):
        file = ggufsmith.quantize_model(folder, bpw=bpw, calibration=text, chunks=1, dry_run=True)
        types = {tensor.name: tensor.type for tensor in file.tensors}
        for layer in range(2):
            assert types[f"blk.{layer}.ffn_gate.weight"] == types[f"blk.{layer}.ffn_up.weight"]


def test_experts_cannot_get_iq1_m():
    assert t.IQ1_M in candidates(Layout((64, 256), t.BF16))
    assert t.IQ1_M not in candidates(Layout((4, 64, 256), t.BF16))
