"""Gains against transformers' gradients, and costs against what a type really loses."""

import pytest
import torch
from support.checkpoints import load

import ggufsmith
from ggufsmith.data.calibration import read_calibration
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.formats import blocks as t
from ggufsmith.kernels.algebra import CpuAlgebra
from ggufsmith.kernels.native import CpuOps
from ggufsmith.measure.costs import cached_costs
from ggufsmith.measure.gradients import measure_gains
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.model import Model


def prepared(path, text, context, count):
    source = open_model(path)
    return (
        Model(source, CpuOps(2, True)),
        CpuAlgebra(2),
        read_calibration(TextEncoder.of(source), [text], context, count, 0).chunks,
    )


@pytest.mark.parametrize("name", ["granite", "granitemoe"])
def test_gains_match_the_fisher_information_that_transformers_samples(checkpoint, text, name):
    model, algebra, chunks = prepared(checkpoint(name), text, 128, 8)
    tokens, theirs, seen = torch.tensor(chunks), load(checkpoint(name)), {}
    gains = measure_gains(model, algebra, tokens, 1 << 30)
    attention = theirs.model.layers[0].self_attn
    modules = {"blk.0.attn_v.weight": attention.v_proj, "blk.0.attn_output.weight": attention.o_proj}
    for key, module in modules.items():
        module.register_forward_hook(lambda _, x, y, key=key: seen.update({key: (x[0], y)}))
    torch.manual_seed(0)
    predicted = torch.distributions.Categorical(logits=theirs(tokens).logits)
    gradients = torch.autograd.grad(
        predicted.log_prob(predicted.sample()).sum(), [y for _, y in seen.values()]
    )
    for (key, (x, _)), gradient in zip(seen.items(), gradients, strict=True):
        expected = (gradient.square().sum(-1) * x.detach().square().sum(-1))[:, 1:].sum()
        assert float(gains[key].sum()) == pytest.approx(float(expected), rel=0.1)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("llama", "blk.1.ffn_down.weight"), ("llama", "output.weight"), ("granite", "token_embd.weight")],
)
def test_a_cost_predicts_the_kl_divergence_of_rounding_that_tensor_alone(gguf_of, text, out, name, tensor):
    costs = cached_costs(*prepared(gguf_of(name), text, 512, 2), 1 << 30, False)
    options = {"calibration": text, "text": text, "chunks": 2, "effort": "fast", "activations": "float"}
    report = ggufsmith.quantize_model(
        gguf_of(name), out, preset="F32", tensor_types=[f"^{tensor}=Q3_K"], **options
    )
    assert 0.6 < costs[tensor][t.Q3_K] / report.validation.kld < 1.6
    assert costs[tensor][t.IQ2_S] > costs[tensor][t.Q3_K] > costs[tensor][t.Q4_K] > costs[tensor][t.Q8_0]
