import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz.readers import CHECKS, check, seeds
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.metadata import Kind, Metadata, Value

EDGES = [number.to_bytes(size, "little") for size in (4, 8) for number in (0, 1, 2**31, 256**size - 1)]
# Each replaces some bytes at an offset.
EDITS = st.tuples(
    st.integers(0, 600), st.sampled_from([0, 1, 4, 8]), st.sampled_from(EDGES) | st.binary(max_size=4)
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def sound(folder):
    return seeds(folder)


@pytest.mark.parametrize("reader", CHECKS)
def test_the_seeds_are_sound(folder, sound, reader):
    for seed in sound[reader]:
        (folder / "input").write_bytes(seed)
        CHECKS[reader](folder / "input")


@pytest.mark.parametrize("reader", CHECKS)
@settings(max_examples=150)
@given(edits=st.lists(EDITS, min_size=1, max_size=3))
def test_a_damaged_file_is_refused_or_usable(folder, sound, reader, edits):
    for data in map(bytearray, sound[reader]):
        for offset, length, new in edits:
            start = offset % len(data)
            data[start : start + length] = new
        check(reader, folder / "input", data)


@given(
    st.lists(st.binary(max_size=9) | st.sampled_from([b"\1" + bytes(7), b"a" * 255, b"a" * 257]), max_size=6),
    st.sampled_from([0, 1, 5500]),
)
def test_any_strings_read_back_among_plain_ones(folder, odd, plain):
    words = [f"é{number}" for number in range(plain)]
    words = [*words, *(data.decode(errors="surrogateescape") for data in odd), *words[:50]]
    metadata = Metadata(first=Value(Kind.STRING, words), second=Value(Kind.STRING, words[:3]))
    (folder / "input").write_bytes(GgufLayout(metadata, {}).header)
    assert read_gguf(folder / "input").metadata == metadata
