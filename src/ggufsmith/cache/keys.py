"""The names under which a model's results are cached. They follow its content, and not its place."""

import hashlib
import re
from collections.abc import Callable

from ggufsmith.arch.registry import is_encoder
from ggufsmith.base.digests import hashing
from ggufsmith.base.machine import thread_count
from ggufsmith.base.records import key_of
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.keys import HADAMARD
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import LowRank, WeightSource
from ggufsmith.tokenizer.vocabulary import names_phi3

_ARCHITECTURE = "general.architecture"
_FOR_CHATS = re.compile(r"tokenizer\.(chat_template.*|ggml\.(eos|eot|eom|padding|fim_\w+)_token_id)")


def _factors(low: LowRank) -> str:
    return hashlib.sha256(low.a.read_all().tobytes() + low.b.read_all().tobytes()).hexdigest()


def _key(source: WeightSource, counts: Callable[[str], bool]) -> str:
    """The key of a model's tensors, and of the metadata that `counts`."""
    metadata = {key: value for key, value in source.metadata.items() if counts(key)}
    header = hashlib.sha256(GgufLayout(Metadata(metadata), source.tensors).header).hexdigest()
    adapters = [
        [(name, low.scale, _factors(low)) for name, lows in by_name.items() for low in lows]
        for by_name in (source.adapters, source.merged)
    ]
    name = source.metadata.read("general.name", str, "")
    with hashing(source.files, thread_count(None)):
        contents = source.contents()
    return key_of(header, names_phi3(name), contents, adapters, source.exact)


def source_key(source: WeightSource, *, described: bool = False) -> str:
    """The key of a model's content.

    Unless `described`, it leaves out the metadata that only describes the model, such as its name.
    """
    return _key(source, lambda key: described or key == _ARCHITECTURE or not key.startswith("general."))


def weights_key(source: WeightSource) -> str:
    """The key of what a model computes from a text. Rounded weights serve every model with the same key.

    It leaves out the chat template and the tokens that end a reply, though those shape the chats that
    calibration reads. An encoder's texts end in such tokens, so there they count.
    """
    prefixes = f"{source.metadata.architecture}.", "tokenizer.", HADAMARD
    writes = not is_encoder(source)

    def counts(key: str) -> bool:
        if writes and _FOR_CHATS.fullmatch(key):
            return False
        return key == _ARCHITECTURE or key.startswith(prefixes)

    return _key(source, counts)
