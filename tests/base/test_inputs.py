import os

import pytest

from ggufsmith import InputError, OptionError
from ggufsmith.base.inputs import InputFile, read_text
from ggufsmith.base.sizes import parse_size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "t").write_text("café \\n\n中\n", encoding=encoding, newline=newline)
    assert read_text(tmp_path / "t") == "café \\n\n中\n"


@pytest.mark.parametrize(
    ("data", "message"), [(b"caf\xe9 au lait", "offset 3"), (b"ab\0cd", "zero byte at offset 2")]
)
def test_bytes_that_are_not_text_are_located(tmp_path, data, message):
    (tmp_path / "t").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "t")


def test_a_file_that_shrinks_is_an_error(tmp_path):
    (tmp_path / "f").write_bytes(bytes(range(100)))
    file = InputFile(tmp_path / "f")
    assert file.read(98, 2).tolist() == [98, 99]
    os.truncate(tmp_path / "f", 50)
    with pytest.raises(InputError, match="changed while"):
        file.read(0, 10)


@pytest.mark.parametrize(
    ("text", "size"),
    [("4.5GB", 4_500_000_000), ("4500M", 4_500_000_000), ("1.5 gib", 3 << 29), ("77", 77), (9, 9)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["4,5GB", "-1", "GB", "3 apples"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(OptionError, match="cannot read the size"):
        parse_size(text)
