import numpy as np
import pytest

from ggufsmith.formats import blocks as t
from ggufsmith.kernels.codebooks import codebook, search_program


@pytest.mark.parametrize("type", [t.IQ1_S, t.IQ2_XXS, t.IQ2_XS, t.IQ2_S, t.IQ3_XXS, t.IQ3_S], ids=str)
def test_the_search_program_reaches_each_entry_and_no_other(type):
    grid, program = codebook(type), search_program(type).tolist()
    levels = len(np.unique(grid))
    halves = levels ** (grid.shape[1] // 2)
    _, _, roots, entries, steps = np.split(program, np.cumsum([1, levels, halves, halves**2]))
    reached = [{half} for half in range(halves)] + [set()]
    for a, b in steps.reshape(program[0], 2):
        reached.append(reached[a] | reached[b])
    found = [entries[first * halves + second] for first, root in enumerate(roots) for second in reached[root]]
    assert sorted(found) == list(range(len(grid)))
