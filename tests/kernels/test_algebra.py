from itertools import pairwise, starmap

import pytest
import torch
from emulator.drivers import emulate

from ggufsmith.formats.blocks import Q4_0
from ggufsmith.kernels.codec import instruction_sets
from ggufsmith.kernels.cpu_algebra import CpuAlgebra
from ggufsmith.kernels.gpu.ops import GpuOps


@pytest.mark.parametrize(("depth", "rows", "columns"), [(0, 3, 3), (1, 1, 1), (300, 205, 205), (7, 13, 1100)])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_match_float64_with_the_same_bits_everywhere(monkeypatch, depth, rows, columns, transposed):
    torch.manual_seed(0)
    a = torch.randn(rows, depth).T if transposed else torch.randn(depth, rows)
    b, start = torch.randn(depth, columns + 5)[:, 2:-3], torch.randn(rows + 2, columns + 2)
    expected, results = start.double(), []
    expected[1:-1, 1:-1] -= a.double().T @ b.double()
    for threads, isa in enumerate(instruction_sets(), 1):
        monkeypatch.setenv("GGUFSMITH_ISA", isa)
        whole, upper = start.clone(), start.clone()
        CpuAlgebra(threads).add_products(whole[None, 1:-1, 1:-1], a[None], b[None], -1)
        CpuAlgebra(threads).add_products(upper[None, 1:-1, 1:-1], a[None], b[None], -1, upper=True)
        assert torch.equal(whole.triu(), upper.triu())
        results.append(whole)
    assert (results[0] - expected).norm() < 2e-6 * expected.norm()
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(("tokens", "columns"), [(0, 3), (1, 1), (37, 70), (1300, 205)])
def test_moments_are_close_to_float64_with_the_same_bits_everywhere(monkeypatch, tokens, columns):
    torch.manual_seed(0)
    x = (torch.randn(tokens, columns) + torch.randn(tokens, 1)) * torch.logspace(-6, 6, columns)
    expected, results = x.double().T @ x.double(), []
    for threads, isa in enumerate(instruction_sets(), 1):
        monkeypatch.setenv("GGUFSMITH_ISA", isa)
        c = torch.zeros(2, columns, columns)
        CpuAlgebra(threads).add_moments(c, x, [0, 0, tokens])
        results.append(c.triu())
    lengths = expected.diagonal().sqrt()
    assert ((results[0][1] - expected).triu().abs() <= 0.03 * lengths * lengths[:, None]).all()
    assert not results[0][0].any()
    assert all(torch.equal(result, results[0]) for result in results)


def test_moments_of_the_largest_codes_do_not_saturate_and_a_nan_shows():
    x, c = torch.tensor([[1.0, -1.0, 1.0]]).repeat(256, 1), torch.zeros(1, 3, 3)
    x[7, 2] = torch.nan
    CpuAlgebra(1).add_moments(c, x, [0, 256])
    torch.testing.assert_close(c[0, 0, :2], torch.tensor([256.0, -256.0]))
    assert c[0, 2, 2].isnan()


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.emulated) for x in ("cuda", "metal"))])
def algebra(request, monkeypatch):
    if request.param == "cpu":
        return CpuAlgebra(1)
    return GpuOps(emulate(monkeypatch, request.param), True).algebra


def test_blocks_are_factored_from_their_upper_triangles_or_refused(algebra):
    x = torch.randn(200, 77, generator=torch.Generator().manual_seed(0))
    h = x.T @ x
    blocks = torch.stack([h - 500 * torch.eye(77), h.triu(), h * torch.nan])
    r, lower, sound = (each.cpu() for each in algebra.factor_blocks(algebra.from_numpy(blocks.numpy())))
    torch.testing.assert_close(r[1], torch.linalg.cholesky(h, upper=True))
    torch.testing.assert_close(lower[1] @ r[1].T, torch.eye(77))
    assert sound.tolist() == [False, True, False]


@pytest.mark.parametrize("offsets", [[0, 5, 5, 6, 20], [0, 0, 0, 0, 0]])
def test_each_matrix_of_a_stack_meets_its_own_rows(algebra, offsets):
    torch.manual_seed(0)
    a, b, start = torch.randn(offsets[-1], 7), torch.randn(offsets[-1], 9), torch.randn(4, 7, 9)
    placed, spans = (
        [algebra.from_numpy(x.clone().numpy()) for x in (start, a, b)],
        [*starmap(slice, pairwise(offsets))],
    )
    expected = torch.cat([a[span] @ matrix for span, matrix in zip(spans, start, strict=True)])
    products = algebra.zeros(len(a), 9)
    algebra.add_grouped_product(products, placed[1], placed[0], offsets)
    torch.testing.assert_close(products.cpu(), expected)

    sums = algebra.zeros(4, 7)
    algebra.add_weighted_squares(sums, placed[1], placed[2][:, 0], offsets)
    torch.testing.assert_close(sums.cpu(), torch.stack([b[span, 0] @ a[span].square() for span in spans]))

    algebra.add_grouped(*placed, offsets)
    torch.testing.assert_close(placed[0].cpu(), start + torch.stack([a[span].T @ b[span] for span in spans]))


@pytest.mark.parametrize("column", [torch.arange(64), torch.zeros(64), -torch.arange(64)])
def test_an_order_that_does_not_fit_the_type_is_refused(column):
    with pytest.raises(ValueError, match="does not fit"):
        CpuAlgebra(1).round_span(
            Q4_0, torch.zeros(1, 64, 2), column.int()[None], torch.ones(1, 64), torch.zeros(1, 64, 64)
        )
