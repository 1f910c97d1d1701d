import pytest
import torch

from ggufsmith.formats.blocks import Q4_0
from ggufsmith.kernels.algebra import CpuAlgebra
from ggufsmith.kernels.codec import instruction_sets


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
        CpuAlgebra(threads).add_products(whole[1:-1, 1:-1], a, b, -1)
        CpuAlgebra(threads).add_products(upper[1:-1, 1:-1], a, b, -1, upper=True)
        assert torch.equal(whole.triu(), upper.triu())
        results.append(whole)
    assert (results[0] - expected).norm() < 2e-6 * expected.norm()
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_block_is_factored_from_its_upper_triangle_or_refused():
    x = torch.randn(200, 77, generator=torch.Generator().manual_seed(0))
    h = x.T @ x
    r, lower = CpuAlgebra(1).factor_block(h.triu())
    torch.testing.assert_close(r, torch.linalg.cholesky(h, upper=True))
    torch.testing.assert_close(lower @ r.T, torch.eye(77))
    assert CpuAlgebra(1).factor_block(h - 500 * torch.eye(77)) is None
    assert CpuAlgebra(1).factor_block(h * torch.nan) is None


@pytest.mark.parametrize("column", [torch.arange(64), torch.zeros(64), -torch.arange(64)])
def test_an_order_that_does_not_fit_the_type_is_refused(column):
    with pytest.raises(ValueError, match="does not fit"):
        CpuAlgebra(1).round_span(Q4_0, torch.zeros(64, 2), column.int(), torch.ones(64), torch.zeros(64, 64))
