"""GPTQ on one matrix. The gguf package decodes the results."""

import numpy as np
import pytest
import torch
from support.codec import encode
from support.hessians import hessian_of

from ggufsmith.calibrate.hessian import Hessian, HessianDiagonal
from ggufsmith.formats import blocks as t
from ggufsmith.kernels.cpu_algebra import CpuAlgebra
from ggufsmith.kernels.suite.weights import oracle_decode
from ggufsmith.quant.methods.gptq import BlockGeometry, factorize, gptq

COLUMNS = 768
every_type = pytest.mark.parametrize("type", [type for type in t.TYPES.values() if type.quantized], ids=str)


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return torch.randn(37, COLUMNS)


def dequantized(weights, hessian, type, correction=None):
    algebra = CpuAlgebra(2)
    factor = factorize(hessian, BlockGeometry.of(type), algebra)
    [blocks] = gptq(weights[None], factor, type, algebra, correction).rows
    return torch.tensor(oracle_decode(blocks.numpy(), type))


def errors(weights, x, type, correction=None):
    return dequantized(weights, hessian_of(x[None]), type, correction) - weights


def plain_errors(weights, x, type):
    importance = x.square().sum(0).numpy() if len(x) else None
    return torch.tensor(oracle_decode(encode(weights, type, importance), type)) - weights


def correlated(tokens, mixing):
    return (torch.randn(tokens, len(mixing)) @ mixing + torch.randn(tokens, COLUMNS)) * torch.linspace(
        1, 3, COLUMNS
    )


@every_type
def test_outputs_on_other_tokens_are_much_closer_than_with_an_imatrix(weights, type):
    mixing = torch.randn(40, COLUMNS)
    x, unseen = correlated(4000, mixing), correlated(500, mixing)
    ours, plain = ((unseen @ e(weights, x, type).T).square().sum() for e in (errors, plain_errors))
    assert ours < 0.5 * plain


def test_errors_are_passed_on_inside_a_block(weights):
    x = correlated(4000, torch.randn(3, COLUMNS))[:, :32]
    ours, plain = ((x @ e(weights[:, :32], x, t.Q4_0).T).square().sum() for e in (errors, plain_errors))
    assert ours < 0.7 * plain


@pytest.mark.parametrize("type", [t.Q4_0, t.Q3_K, t.IQ2_S], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 4, 30, 200])
def test_a_starved_hessian_falls_back_toward_the_imatrix(weights, type, tokens):
    x = torch.randn(tokens, COLUMNS)  # any correlation that these show is false
    ours = errors(weights, x, type).square().sum()
    assert ours < 1.02 * plain_errors(weights, x, type).square().sum()


@every_type
def test_degenerate_weights_and_statistics_stay_finite_and_close(weights, type):
    weights[0], weights[1], weights[2] = 0, 1e-30, weights[2] * 1e30
    one = torch.randn(5000, 1).expand(-1, COLUMNS)
    lopsided = torch.randn(900, COLUMNS) * torch.logspace(-15, 15, COLUMNS)
    limit = 1.5 * plain_errors(weights[3:], one[:0], type).norm()
    for x in (torch.zeros(9, COLUMNS), one, one * 1e-22, lopsided):
        missed = errors(weights, x, type)
        assert missed.isfinite().all()
        assert missed[:2].abs().max() < 1e-6
        assert missed[3:].norm() < (4 if x is lopsided else 1) * limit


def test_a_matrix_that_is_not_positive_is_damped_until_it_is(weights):
    ones = torch.ones(1, COLUMNS)
    diagonal = HessianDiagonal(CpuAlgebra(1), ones, ones, tokens=torch.tensor([1e9]))
    hessian = Hessian(2 * torch.eye(COLUMNS)[None] - 1, diagonal)
    assert (dequantized(weights, hessian, t.Q8_0) - weights).norm() < 0.01 * weights.norm()


def test_a_correction_moves_the_target_by_the_regularized_solution(weights):
    x = correlated(4000, torch.randn(40, COLUMNS))
    hessian, shift = hessian_of(x[None]), torch.randn_like(weights)
    believed = hessian.products.double() + (hessian.diagonal.damping * hessian.diagonal.unit).diag_embed()
    moved = errors(weights, x, t.Q8_0, (believed @ shift.double().T).float())
    assert (moved - shift).norm() < 0.02 * shift.norm()


@pytest.mark.parametrize("type", [t.IQ2_XS, t.IQ2_S, t.IQ3_XXS], ids=str)
def test_a_grid_shrinks_weights_less_than_it_does_without_feedback(weights, type):
    ours, plain = (
        (e(weights, torch.zeros(0, COLUMNS), type) * weights).sum() for e in (errors, plain_errors)
    )
    assert 0.3 < ours / plain < 0.7


def test_a_stack_is_rounded_as_each_of_its_matrices_is():
    torch.manual_seed(0)
    algebra = CpuAlgebra(1)
    weights = torch.randn(2, 5, 256)
    inputs = torch.randn(2, 900, 20) @ torch.randn(2, 20, 256)

    def rounded(matrices):
        factor = factorize(hessian_of(inputs[matrices]), BlockGeometry.of(t.Q4_K), algebra)
        return gptq(weights[matrices], factor, t.Q4_K, algebra).rows

    np.testing.assert_array_equal(
        rounded(slice(2)), np.concatenate([rounded(slice(1)), rounded(slice(1, 2))])
    )
