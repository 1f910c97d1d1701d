"""The names under which a model's results are cached. They follow its content, and not its place."""

import hashlib
from pathlib import Path

from ggufsmith.base.digests import file_digest
from ggufsmith.base.store import key_of
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import LowRank, WeightSource

_NO_WEIGHTS = ".txt", ".md", ".jinja"  # what these say is in the metadata


def hub_commit(path: Path) -> tuple[str, str] | None:
    """The model's id and the commit, for a file that the Hub's client keeps. It never changes."""
    folder, snapshots, commit = ("", "", "", *path.parts)[-4:-1]
    kind, *names = folder.split("--")
    return ("/".join(names), commit) if (kind, snapshots) == ("models", "snapshots") else None


def _factors(low: LowRank) -> str:
    return hashlib.sha256(low.a.read_all().tobytes() + low.b.read_all().tobytes()).hexdigest()


def source_key(source: WeightSource, *, described: bool = False) -> str:
    """Unless `described`, it leaves out the metadata that only describes the model, such as its name."""
    metadata = {
        key: value
        for key, value in source.metadata.items()
        if described or key == "general.architecture" or not key.startswith("general.")
    }
    header = hashlib.sha256(GgufLayout(Metadata(metadata), source.tensors).header).hexdigest()
    files = {str(hub_commit(f) or file_digest(f)) for f in source.files if f.suffix not in _NO_WEIGHTS}
    adapters = [
        [(name, low.scale, _factors(low)) for name, lows in additions.items() for low in lows]
        for additions in (source.additions, source.merged)
    ]
    return key_of(header, sorted(files), adapters)
