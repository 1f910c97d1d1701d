"""Feedback among a head's rows: its Hessian against transformers' gradients, and its gain."""

import pytest
import torch
from support.checkpoints import edit_weights, load
from support.hessians import hessian_of

from ggufsmith.calibrate.capture import Capture
from ggufsmith.formats import blocks as t
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.suite.weights import oracle_decode
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.methods.gptq import BlockGeometry, factorize, gptq
from ggufsmith.quant.methods.two_sided import HeadFactor, two_sided
from ggufsmith.runtime.model import Model

HEADS, SIZE, COLUMNS = 3, 60, 256


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps(1, True)


def errors(ops, weights, hessian, scores, type=t.Q4_K, correction=None):
    """Without the Hessians of scores, those of plain GPTQ."""
    factor = factorize(hessian, BlockGeometry.of(type), ops.algebra)
    if scores is None:
        rounded = gptq(weights[None], factor, type, ops.algebra, correction)
    else:
        rounded = two_sided(weights[None], factor, HeadFactor(ops.algebra, scores), type, ops, correction)
    return torch.tensor(oracle_decode(rounded.rows[0].numpy(), type)) - weights


def partners():
    return torch.randn(HEADS, 900, 2) @ torch.randn(HEADS, 2, SIZE) + 0.3 * torch.randn(HEADS, 900, SIZE)


def test_scores_are_much_closer_and_by_about_the_share_that_costs_expect(ops):
    weights, x, keys = torch.randn(HEADS * SIZE, COLUMNS), torch.randn(1, 4000, COLUMNS), partners()
    ours, plain = (
        (keys @ errors(ops, weights, hessian_of(x), scores).view(HEADS, SIZE, -1)).square().sum()
        for scores in (keys.mT @ keys, None)
    )
    assert ours < 0.25 * plain
    assert ours / plain < HeadFactor(ops.algebra, keys.mT @ keys).fraction_left.mean() < 0.4


@pytest.mark.parametrize("fill", [0, torch.inf, torch.nan])
def test_heads_without_a_usable_hessian_get_plain_gptq(ops, fill):
    weights, hessian = torch.randn(HEADS * SIZE, COLUMNS), hessian_of(torch.randn(1, 500, COLUMNS))
    scores = torch.full((HEADS, SIZE, SIZE), float(fill))
    assert torch.equal(errors(ops, weights, hessian, scores), errors(ops, weights, hessian, None))


def test_a_correction_moves_the_target_as_it_does_for_gptq(ops):
    weights, hessian = torch.randn(HEADS * SIZE, COLUMNS), hessian_of(torch.randn(1, 500, COLUMNS))
    correction, keys = 1000 * torch.randn(1, COLUMNS, len(weights)), partners()
    ours, plain = (errors(ops, weights, hessian, x, t.Q8_0, correction) for x in (keys.mT @ keys, None))
    assert (ours - plain).norm() < 0.03 * plain.norm()


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "phi3"])
def test_the_hessian_of_scores_lies_along_that_of_transformers_gradients(ops, editable, name):
    def give_heads_a_few_directions(tensors):
        for key, x in tensors.items():
            if key.endswith(("q_proj.weight", "k_proj.weight", "qkv_proj.weight")):
                x.copy_((torch.randn(len(x), 2) @ x[:2].float() + 0.2 * x) / 2)
            elif key.endswith(("q_norm.weight", "k_norm.weight")):
                x.copy_(torch.randn_like(x))

    edit_weights(folder := editable(name), give_heads_a_few_directions)
    tokens, theirs, outputs = torch.randint(50, 250, (16, 64)), load(folder), {}
    capture = Capture(Model(open_model(folder), ops), tokens.tolist())
    scores = next(capture.sublayers(range(1))).inputs[0].score_hessians
    assert len(scores) == (1 if name == "phi3" else 2)
    for key in scores:
        module = getattr(theirs.model.layers[0].self_attn, key.split(".")[2].removeprefix("attn_") + "_proj")
        module.register_forward_hook(lambda _, x, y, key=key: outputs.update({key: y}))
    logits = theirs(tokens).logits
    gradients = torch.autograd.grad(logits, [*outputs.values()], torch.randn_like(logits))
    for blocks, gradient in zip(scores.values(), gradients, strict=True):
        g = gradient.reshape(-1, *blocks.shape[:2]).transpose(0, 1)
        used = blocks.flatten(1).any(1)
        assert used.sum() == len(blocks) - (name == "phi3") * theirs.config.num_key_value_heads
        ours, expected = (x[used] - x[used].diagonal(0, 1, 2).diag_embed() for x in (blocks, g.mT @ g))
        assert torch.cosine_similarity(ours.flatten(1), expected.flatten(1)).mean() > 0.7
