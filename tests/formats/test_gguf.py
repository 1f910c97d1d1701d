import gguf
import numpy as np
import pytest

from ggufsmith import InputError
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout, gguf_writer

VALUES = np.arange(6 * 32, dtype=np.float32).reshape(2, 3, 32)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "theirs.gguf"
    writer = gguf.GGUFWriter(path, "toy")
    writer.add_uint16("small", 7)
    writer.add_int64("wide", -(2**40))
    writer.add_float64("real", 0.1)
    writer.add_bool("flag", True)
    writer.add_array("words", ["é", "", "b c"])
    writer.add_array("numbers", [1, -2])
    writer.add_tensor("odd", np.ones(3, np.float16))
    writer.add_tensor("stack", VALUES)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_reads_what_the_gguf_package_wrote(theirs):
    source = read_gguf(theirs)
    assert {key: value.data for key, value in source.metadata.items()} == {
        "general.architecture": "toy",
        "small": 7,
        "wide": -(2**40),
        "real": 0.1,
        "flag": True,
        "words": ["é", "", "b c"],
        "numbers": [1, -2],
    }
    assert source.tensors["stack"].shape == (2, 3, 32)
    np.testing.assert_array_equal(
        source.tensors["stack"].read(2, 5).view(np.float32), VALUES.reshape(6, 32)[2:5]
    )


def test_rows_in_any_order_give_the_gguf_packages_bytes(theirs, out):
    source = read_gguf(theirs)
    with gguf_writer(out, GgufLayout(source.metadata, source.tensors)) as write:
        for name, start, stop in [("stack", 4, 6), ("odd", 0, 1), ("stack", 0, 4)]:
            write(name, start, source.tensors[name].read(start, stop))
    assert out.read_bytes() == theirs.read_bytes()


def test_a_file_with_unwritten_rows_never_appears(theirs, out):
    source = read_gguf(theirs)
    with (
        pytest.raises(ValueError, match="odd"),
        gguf_writer(out, GgufLayout(source.metadata, source.tensors)),
    ):
        pass
    assert not list(out.parent.iterdir())


def test_every_cut_is_refused(theirs, out):
    data = theirs.read_bytes()
    for length in range(4, len(data), 7):
        out.write_bytes(data[:length])
        with pytest.raises(InputError, match="cut short"):
            read_gguf(out)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (b"", "not a GGUF"),
    ],
)
def test_foreign_files_are_named(out, content, message):
    out.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_gguf(out)
