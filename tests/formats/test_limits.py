"""The limits of docs/reference/limits.md."""

import struct
import tracemalloc

import pytest
from support.work import counting_calls

from ggufsmith import InputError
from ggufsmith.base.inputs import read_json
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import read_imatrix
from ggufsmith.formats.metadata import Kind
from ggufsmith.formats.recipe import read_recipe

ROOM = 1 << 32  # of a sparse file, so that nothing is refused merely for being cut short


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def gguf(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def key(name, kind, layout, *values):
    return string(name) + struct.pack(f"<I{layout}", kind, *values)


def array(kind, count):
    return key("a", Kind.ARRAY, "IQ", kind, count)


IMATRIX = key("general.type", Kind.STRING, "") + string("imatrix")
CASES = [
    (read_gguf, gguf(2**17 + 1, 0), "131,073 tensors"),
    (read_gguf, gguf(0, 2**64 - 1), "keys, and the limit"),
    (read_gguf, gguf(0, 1, struct.pack("<Q", 2**16)), "bytes in a name"),
    (read_gguf, gguf(0, 1, key("a", Kind.STRING, "Q", 2**26 + 1)), "bytes in a string"),
    (read_gguf, gguf(0, 1, array(Kind.STRING, 2**22 + 1)), "items in arrays"),
    (
        read_gguf,
        gguf(0, 2, key("b", Kind.ARRAY, "IQB", Kind.UINT8, 1, 0) + array(Kind.FLOAT64, 2**22)),
        "items in arrays",
    ),
    (
        read_gguf,
        gguf(0, 1, array(Kind.ARRAY, 1) + struct.pack("<IQ", Kind.ARRAY, 1) * 10_000),
        "nests arrays",
    ),
    (read_gguf, gguf(0, 1, key("general.alignment", Kind.UINT32, "I", 2**31)), "bytes of alignment"),
    (read_gguf, gguf(0, 1, key("split.count", Kind.UINT32, "I", 2**31)), "shards, and the limit"),
    (read_gguf, gguf(1, 0, string("t") + struct.pack("<I", 2**31)), "2147483648 dimensions"),
    (read_gguf, gguf(1, 0, string("t") + struct.pack("<I2QIQ", 2, 2**63, 2**63, 0, 0)), "cut short at t"),
    (
        read_imatrix,
        gguf(1, 1, IMATRIX + string("t") + struct.pack("<IQIQ", 1, 2**29, 0, 0)),
        "values, and the limit",
    ),
    (read_imatrix, struct.pack("<I", 2**17 + 1), "entries, and the limit"),
    (read_imatrix, struct.pack("<II", 1, 2**30), "bytes in a name"),
    (read_imatrix, struct.pack("<IIcII", 1, 1, b"t", 1, 2**29), "values, and the limit"),
    (read_recipe, b"#", "bytes, and the limit"),
    (read_json, b"{", "bytes, and the limit"),
    (read_recipe, "a = " + "[" * 500_000, "nested too deeply"),
    (read_recipe, "a = " + "{a=" * 40 + "1" + "}" * 40, "nested too deeply"),
    (read_recipe, "[tensors]\n" + "a." * 500_000 + "a = 1", "nested too deeply"),
    (read_recipe, "[" + "'a' . \"b\"." * 90_000 + "a]", "nested too deeply"),
    (read_recipe, "version = " + "9" * 500_000, "thousands of digits"),
    (read_recipe, "version = 0x" + "f" * 500_000, "thousands of digits"),
    (read_json, "[" * 5_000_000, "nested too deeply"),
    (read_json, '{"a":' * 33 + "1" + "}" * 33, "nested too deeply"),
    (read_json, '{"a":' + "9" * 5_000_000 + "}", "thousands of digits"),
]


@pytest.mark.parametrize(
    ("read", "content", "message"), CASES, ids=[f"{c[0].__name__}-{c[2]}" for c in CASES]
)
def test_a_file_past_a_limit_is_refused_within_a_million_calls_and_200_mb(out, read, content, message):
    with out.open("wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
        file.truncate(ROOM if isinstance(content, bytes) else None)
    tracemalloc.start()
    try:
        with counting_calls() as calls, pytest.raises(InputError, match=message):
            read(out)
        assert calls() < 1e6
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_the_deepest_nesting_that_is_allowed(out):
    out.write_text('{"a":' * 32 + "1" + "}" * 32)
    assert str(read_json(out)).count("{") == 32
