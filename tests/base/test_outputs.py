import pytest

from ggufsmith import OutputError
from ggufsmith.base.outputs import atomic_output, atomic_outputs, check_output


def test_a_failed_write_leaves_the_older_file_and_nothing_else(out):
    out.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_output(out, 10) as file:
        file.write(0, b"new")
        raise KeyboardInterrupt
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == b"old"


def test_two_writers_of_one_name_leave_one_whole_file(out):
    with atomic_output(out, 4) as first, atomic_output(out, 2) as second:
        first.write(0, b"aaaa")
        second.write(0, b"bb")
    assert out.read_bytes() == b"aaaa"


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_input_is_never_the_output(tmp_path, out, link):
    (tmp_path / "input").write_bytes(b"x")
    getattr(out, link)(tmp_path / "input")
    with pytest.raises(OutputError, match="is the input"):
        check_output(out, [tmp_path / "input"], force=True)


def test_outputs_that_cannot_work_are_refused(out):
    with pytest.raises(OutputError, match="does not exist"):
        check_output(out / "deeper", [], force=False)
    with pytest.raises(OutputError, match=r"needs .* free"):
        check_output(out, [], force=False, size=1 << 60)
    out.touch()
    with pytest.raises(OutputError, match="already exists"):
        check_output(out, [], force=False)


def test_several_files_appear_together_or_not_at_all(out):
    sizes = {out: 2, out.with_name("second"): 3}
    with pytest.raises(KeyboardInterrupt), atomic_outputs(sizes):
        raise KeyboardInterrupt
    assert not list(out.parent.iterdir())
    with atomic_outputs(sizes):
        assert not any(path.exists() for path in sizes)
    assert {path: path.stat().st_size for path in out.parent.iterdir()} == sizes
