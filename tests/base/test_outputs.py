import hashlib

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


@pytest.mark.parametrize("link", [pytest.param("symlink_to", marks=pytest.mark.posix), "hardlink_to"])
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


@pytest.mark.parametrize(
    ("writes", "is_read_again"),
    [
        ([(0, b"head"), (32, b"rows"), (36, b"more")], False),
        ([(32, b"rows"), (0, b"head")], True),
        ([(0, b"head"), (32, b"rows"), (8, b"in the padding")], True),
        ([(0, b"head"), (2, b"over it")], True),
    ],
)
def test_a_shard_is_read_for_its_digest_only_if_written_out_of_order(out, monkeypatch, writes, is_read_again):
    reads = []
    file_digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(given) or file_digest(*given))
    with atomic_outputs({out: 64, out.with_stem("second"): 64}) as files:
        for offset, data in writes:
            files[out].write(offset, data)
        digest = files[out].digest()
    assert digest == hashlib.sha256(out.read_bytes()).digest()
    assert bool(reads) == is_read_again


def test_a_file_is_whole_after_its_pages_have_left_the_cache(out, monkeypatch):
    monkeypatch.setattr("ggufsmith.base.outputs._CACHED_BYTES", 5000)
    pieces = [bytes([number]) * 3000 for number in range(8)]
    with atomic_output(out, 24000) as file:
        for number, piece in enumerate(pieces):
            file.write(3000 * number, piece)
    assert out.read_bytes() == b"".join(pieces)
