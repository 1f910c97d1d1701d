"""The CPU's backward pass, at sizes that it divides among threads, against torch's in float64."""

import numpy as np
import pytest
import torch

from ggufsmith.formats.blocks import F32, Q5_K
from ggufsmith.formats.source import Layout
from ggufsmith.kernels import cpu_autograd
from ggufsmith.kernels.autograd import backpropagate
from ggufsmith.kernels.codec import transcode
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.operands import AttentionParams, Route
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.backend import torch_threads

SEQUENCES = 4
TOKENS = 96
HEADS = 8
WIDTH = 512


def input_gradient(ops, dtype):
    random = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=random)

    rows, _ = transcode((normal(3 * WIDTH, WIDTH) / WIDTH**0.5).numpy().view(np.uint8), F32, Q5_K)
    experts = ops.load(Layout((3, WIDTH, WIDTH), Q5_K), rows)
    route = Route(torch.tensor([0, 100, 100, SEQUENCES * TOKENS]))
    x = normal(SEQUENCES * TOKENS, WIDTH).to(dtype).requires_grad_()

    normed = ops.rms_norm(x, normal(WIDTH).to(dtype), 1e-5)
    v = ops.matmul(experts, normed, route).view(SEQUENCES, TOKENS, HEADS, -1)
    q = ops.rope(v, normal(TOKENS, v.shape[3] // 2, 2).to(dtype))
    keys, values = (ops.new_cache(F32, SEQUENCES, HEADS, TOKENS, v.shape[3]) for _ in range(2))
    starts = [(slot, 0) for slot in range(SEQUENCES)]
    attended = ops.attend(q, q, v, keys, values, starts, AttentionParams(0.02)).reshape(x.shape)
    backpropagate(ops.swiglu(attended, normed), normal(*x.shape).to(dtype))
    return x.grad


@pytest.mark.parametrize(("in_bf16", "allowed"), [(False, 1e-5), (True, 5e-3)])
def test_gradients_match_torchs_with_the_same_bits_on_any_threads(monkeypatch, in_bf16, allowed):
    monkeypatch.setattr(cpu_autograd, "_multiplies_in_bf16", lambda: in_bf16)
    with torch_threads(1), torch.inference_mode(False):
        expected = input_gradient(Ops().for_autograd(), torch.float64)
        one, three = (input_gradient(CpuOps(count, False).for_autograd(), torch.float32) for count in (1, 3))
    assert (one - expected).norm() < allowed * expected.norm()
    assert torch.equal(one, three)
