"""A hash of a model's weights, by which a state file knows it. It must never change."""

import hashlib

from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.source import for_each_tile
from ggufsmith.runtime.model import Model


def fingerprint(model: Model, settings: object) -> str:
    """From the model's content and the text form of `settings`."""
    source, digest = model.source, hashlib.sha256(repr(settings).encode())
    if model.ops.name != "cpu":  # a GPU's results differ, and must not change what the CPU makes
        digest.update(model.ops.name.encode())
    digest.update(GgufLayout(source.metadata, source.tensors).header)
    for_each_tile(
        source, "Hashing weights", lambda name, *rows: digest.update(source.tensors[name].read(*rows).data)
    )
    for name, additions in source.additions.items():
        for low in additions:
            digest.update(
                f"{name} {low.scale}".encode() + low.a.read_all().tobytes() + low.b.read_all().tobytes()
            )
    return digest.hexdigest()[:32]
