import numpy as np
import pytest

from ggufsmith import InputError
from ggufsmith.formats.imatrix import Entry, Imatrix, merge, read_imatrix, write_imatrix


def imatrix(sums=((512, 1024), (0, 0), (30, 60)), counts=(512, 0, 10)):
    entry = Entry(np.array(sums, np.float32), np.array(counts, np.float32))
    return Imatrix("test", {"blk.0.ffn_up_exps.weight": entry}, ("a.txt",), 1, 512)


def means(found):
    return found.entries["blk.0.ffn_up_exps.weight"].means().ravel().tolist()


@pytest.mark.parametrize("name", ["m.gguf", "m.dat"])
def test_both_forms_keep_the_means_and_give_an_idle_expert_ones(tmp_path, name):
    write_imatrix(imatrix(), tmp_path / name)
    found = read_imatrix(tmp_path / name)
    assert means(found) == [1, 2, 1, 1, 3, 6]
    assert (found.datasets, found.chunks) == (("a.txt",), 1)


def test_merging_adds_sums_and_counts():
    merged = merge([imatrix(), imatrix(((1536, 0), (4, 8), (0, 0)), (512, 2, 0))])
    assert means(merged) == [2, 1, 2, 4, 3, 6]
    assert (merged.chunks, merged.coverage()) == (2, (3, 3))


def test_the_two_forms_merge(tmp_path):
    write_imatrix(imatrix(), tmp_path / "m.dat")
    assert means(merge([read_imatrix(tmp_path / "m.dat"), imatrix()])) == [1, 2, 1, 1, 3, 6]


def test_another_models_entries_do_not_merge():
    with pytest.raises(InputError, match=r"3 values for blk\.0\.ffn_up_exps"):
        merge([imatrix(), imatrix(((1, 2, 3),), (1,))])


@pytest.mark.parametrize("name", ["m.gguf", "m.dat"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_impossible_sums_are_refused(tmp_path, name, value):
    write_imatrix(imatrix(((1, value),), (1,)), tmp_path / name)
    with pytest.raises(InputError, match=r"non-finite values for blk\.0\.ffn_up_exps"):
        read_imatrix(tmp_path / name)


@pytest.mark.parametrize("name", ["m.gguf", "m.dat"])
def test_a_cut_file_is_refused(tmp_path, name):
    path = tmp_path / name
    write_imatrix(imatrix(), path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="cut short"):
        read_imatrix(path)
