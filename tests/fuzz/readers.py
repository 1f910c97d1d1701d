"""What must hold for any bytes given to a reader, and sound files to start from.

A reader refuses with a GgufsmithError, or gives a value that the rest of ggufsmith can use.
"""

from contextlib import suppress

import numpy as np

from ggufsmith import GgufsmithError
from ggufsmith.formats.blocks import F16, Q8_0, TYPES
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.imatrix import Entry, Imatrix, merge, read_imatrix, write_imatrix
from ggufsmith.formats.metadata import DTYPES, Kind, Metadata, Value
from ggufsmith.formats.recipe import read_recipe
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.codec import decode

RECIPE = b"""version = 1
preset = "Q4_K_M"  # a comment
[tensors]
"blk.0.attn_q.weight" = "Q4_K"
blk.1.ffn_up.weight = 'q8_0'
output = { weight = "F16" }
"""


def check_gguf(path):
    source = read_gguf(path)
    for tensor in source.tensors.values():
        assert decode(tensor.read_all(), tensor.type).size == tensor.weights
    assert len(GgufLayout(source.metadata, source.tensors).header) <= path.stat().st_size


def check_imatrix(path):
    imatrix = read_imatrix(path)
    for entry in imatrix.entries.values():
        assert np.all(np.isfinite(entry.means()) & (entry.means() >= 0))
    with np.errstate(over="ignore"):
        assert merge([imatrix, imatrix]).entries.keys() == imatrix.entries.keys()


def check_recipe(path):
    assert set(read_recipe(path).types.values()) <= set(TYPES.values())


CHECKS = {"gguf": check_gguf, "imatrix": check_imatrix, "recipe": check_recipe}


def check(reader, path, data):
    path.write_bytes(data)
    with suppress(GgufsmithError):
        CHECKS[reader](path)


def _model():
    metadata = Metadata({kind.name: Value(kind, dtype.type(1).item()) for kind, dtype in DTYPES.items()})
    metadata |= {"words": Value(Kind.STRING, ["é", "b c", "d"]), "numbers": Value(Kind.INT32, [1, -2])}
    metadata.put("general.type", "model")
    metadata.put("general.alignment", 16)
    metadata.put("split.count", 1)
    layout = GgufLayout(metadata, {"blk.0.a.weight": Layout((2, 32), Q8_0), "b": Layout((3,), F16)})
    return layout.header.ljust(layout.size, b"\1")


def _imatrix(path):
    entry = Entry(np.float32([[1, 2], [0, 0]]), np.float32([5, 0]))
    write_imatrix(Imatrix("", {"a.weight": entry, "b.weight": entry}, ("text",), 1, 512), path)
    return path.read_bytes()


def seeds(folder):
    return {
        "gguf": [_model()],
        "imatrix": [_imatrix(folder / "seed.gguf"), _imatrix(folder / "seed.dat")],
        "recipe": [RECIPE, RECIPE.decode().encode("utf-16")],
    }
