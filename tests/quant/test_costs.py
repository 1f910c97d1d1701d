"""Sensitivity against transformers' gradients, and costs against what a type really loses."""

import pytest
import torch
from support.checkpoints import load

import ggufsmith
from ggufsmith.cache.snapshot import Snapshot
from ggufsmith.calibrate.sensitivity import Trace, clipping_factors
from ggufsmith.data.calibration import read_calibration
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.formats import blocks as t
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.costs import cached_costs
from ggufsmith.runtime.model import Model


def prepared(path, text, context, count):
    source = open_model(path)
    return Model(source, CpuOps(2, True)), read_calibration(
        TextEncoder.of(source), [text], context, count, 0
    ).chunks


@pytest.mark.parametrize("name", ["granite", "granitemoe"])
def test_sensitivity_matches_the_fisher_information_that_transformers_samples(
    checkpoint, text, name, tmp_path
):
    model, chunks = prepared(checkpoint(name), text, 128, 8)
    tokens, theirs, seen = torch.tensor(chunks), load(checkpoint(name)), {}
    trace = Trace(model, chunks)
    sensitivity = {
        name: trace.sensitivity[name]
        for layer in trace.run(Snapshot(tmp_path, {}, model.batch_tokens))
        for inputs in layer
        for name in inputs.names[-1:]
        if name != "token_embd.weight"
    }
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
        assert float(sensitivity[key].sum()) == pytest.approx(float(expected), rel=0.1)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("llama", "blk.1.ffn_down.weight"), ("llama", "output.weight"), ("granite", "token_embd.weight")],
)
@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.full
def test_a_cost_predicts_the_kl_divergence_of_rounding_that_tensor_alone(
    gguf_of, text, held_out, out, name, tensor, effort
):
    model, chunks = prepared(gguf_of(name), text, 512, 2)
    costs = cached_costs(model, chunks, gptq=effort != "fast").plain
    options = {"calibration": text, "text": held_out, "chunks": 2, "effort": effort, "activations": "float"}
    report = ggufsmith.quantize_model(
        gguf_of(name), out, preset="F32", tensor_types=[f"^{tensor}=Q3_K"], **options
    )
    assert 0.6 < costs[tensor][t.Q3_K] / report.validation.kld < 1.6
    assert costs[tensor][t.IQ2_S] > costs[tensor][t.Q3_K] > costs[tensor][t.Q4_K] > costs[tensor][t.Q8_0]


def test_one_wild_token_does_not_decide_a_sensitivity():
    tokens = torch.randn(1024, generator=torch.Generator().manual_seed(0)).square()
    assert (clipping_factors(tokens) == 1).all()
    usual, tokens[5] = tokens.sum(), 1e6
    assert usual < (tokens * clipping_factors(tokens)).sum() < 1.2 * usual
    assert (clipping_factors(torch.eye(1024)[0]) == 1).all()
