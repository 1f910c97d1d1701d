"""The names under which a model's results are cached. They follow its content, and not its place."""

import hashlib

from ggufsmith.base.digests import hashing
from ggufsmith.base.machine import thread_count
from ggufsmith.base.records import key_of
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import LowRank, WeightSource
from ggufsmith.tokenizer.vocabulary import names_phi3


def _factors(low: LowRank) -> str:
    return hashlib.sha256(low.a.read_all().tobytes() + low.b.read_all().tobytes()).hexdigest()


def source_key(source: WeightSource, *, described: bool = False) -> str:
    """The key of a model's content.

    Unless `described`, it leaves out the metadata that only describes the model, such as its name.
    """
    metadata = {
        key: value
        for key, value in source.metadata.items()
        if described or key == "general.architecture" or not key.startswith("general.")
    }
    header = hashlib.sha256(GgufLayout(Metadata(metadata), source.tensors).header).hexdigest()
    adapters = [
        [(name, low.scale, _factors(low)) for name, lows in by_name.items() for low in lows]
        for by_name in (source.adapters, source.merged)
    ]
    name = source.metadata.read("general.name", str, "")
    with hashing(source.files, thread_count(None)):
        contents = source.contents()
    return key_of(header, names_phi3(name), contents, adapters, source.exact)
