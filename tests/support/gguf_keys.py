"""The keys that the newest llama.cpp knows, and which of them it reads in a file."""

import re
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gguf import Keys

from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.metadata import Kind, Metadata, Value
from support.models import MODELS
from support.newest import Refused
from support.older import OLDER

_KINDS = {"u32": Kind.UINT32, "f32": Kind.FLOAT32, "bool": Kind.BOOL, "str": Kind.STRING}
# The tiny models that llama.cpp loads.
LOADED_NAMES = [name for name in (*MODELS, *OLDER) if name not in ("gptj", "persimmon")]


@cache
def _library_strings(library="libllama"):
    folder = Path(find_spec("llama_cpp").origin).parent / "lib"
    data = min(folder.glob(f"{library}.*")).read_bytes()
    return sorted({match.decode() for match in re.findall(rb"(?<=\0)[\w%.]{2,}(?=\0)", data)})


def model_keys(architecture):
    """All keys under an architecture's prefix, whichever architecture they are for."""
    return [key % architecture for key in _library_strings() if re.fullmatch(r"%s\.[a-z][a-z\d_.]+", key)]


def other_keys():
    """Every other name with a dot, whatever its prefix. Some are of files or tensors, and are never read."""
    return [key for key in _library_strings() if re.fullmatch(r"[a-z]+(\.[a-z\d_]+)+", key)]


def projector_keys():
    """The compiler keeps no copy of some short names, which the gguf package has."""
    names = [name.replace("%s", "vision") for name in _library_strings("libmtmd")]
    for group in (Keys.Clip, Keys.ClipVision, Keys.ClipVision.Attention, Keys.ClipVision.Projector):
        names += [name for name in vars(group).values() if isinstance(name, str)]
    return sorted({name for name in names if re.fullmatch(r"clip(\.[a-z\d_]+)+", name)})


def _noticed(items, complaint_of):
    """The items that make a difference. `complaint_of` some is None if they make none together, and else a
    log, which may name one of them."""
    if not items or (complaint := complaint_of(items)) is None:
        return []
    if len(items) == 1:
        return items
    words = set(re.findall(r"[\w.-]+", complaint.rpartition("error loading model")[2]))
    if named := [item for item in items if item in words]:
        return named + _noticed([item for item in items if item not in named], complaint_of)
    half = len(items) // 2
    return _noticed(items[:half], complaint_of) + _noticed(items[half:], complaint_of)


def keys_read(keys, stated, complaint_of):
    """The keys that are `stated`, and those that llama.cpp looks for.

    No key takes float64, so llama.cpp refuses that kind wherever it looks. `complaint_of` is as in
    `_noticed`.
    """
    read = {key for key in keys if key in stated}
    for wrong in (Value(Kind.FLOAT64, 0.5), Value(Kind.FLOAT64, [0.5])):
        unread = [key for key in keys if key not in read]
        read.update(_noticed(unread, lambda some, wrong=wrong: complaint_of(dict.fromkeys(some, wrong))))
    return read


class ChangingFile:
    """A copy of a GGUF whose keys are changed again and again. A change to None removes a key."""

    _HEADER_BYTES = 1 << 18

    def __init__(self, file, copy):
        self.copy = copy
        self._single_kinds = {}
        self._never_arrays = set()
        self.source = read_gguf(file)
        first = min(GgufLayout(self.source.metadata, self.source.tensors).offsets.values())
        copy.write_bytes(bytes(self._HEADER_BYTES) + file.read_bytes()[first:])

    @contextmanager
    def learning_kinds(self):
        """Notes what a refusal by llama.cpp tells of the kind that a key takes."""
        try:
            yield
        except Refused as log:
            if told := re.search(r"key (\S+) has wrong type (\w+) but expected type (\w+)", str(log)):
                self._single_kinds[told[1]] = _KINDS.get(told[3])
                self._never_arrays |= {told[1]} if told[2] == "arr" else set()
            raise

    def may_have(self, key, value):
        """Whether llama.cpp may take a value of that kind."""
        if value and isinstance(value.data, list):
            return key not in self._never_arrays
        return not value or self._single_kinds.get(key) in (None, value.kind)

    def metadata(self, changes):
        return Metadata({key: value for key, value in (self.source.metadata | changes).items() if value})

    def write(self, changes):
        """Writes the file with some keys changed.

        Only the header is written: a filler key keeps the tensors' offsets.
        """
        metadata = self.metadata(changes)
        metadata.put("filler", "")
        unpadded = GgufLayout(metadata, self.source.tensors).offsets
        metadata.put("filler", " " * (self._HEADER_BYTES - min(unpadded.values())))
        with self.copy.open("r+b") as file:
            file.write(GgufLayout(metadata, self.source.tensors).header)
        return self.copy
