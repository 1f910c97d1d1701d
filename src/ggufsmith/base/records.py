"""Keys of contents, and the small JSON files that receipts and the cache are kept in."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import read_json
from ggufsmith.base.outputs import write_atomically

_METHOD = 13  # raise it with any change to what is computed, so that older results are not used


def key_of(*parts: object) -> str:
    """The parts must be of JSON's types."""
    return hashlib.sha256(json.dumps([_METHOD, *parts], sort_keys=True).encode()).hexdigest()[:32]


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is absent, damaged or of another version, and so has to be made anew."""
    with suppress(InputError):
        record = read_json(path)
        if record.get("version") == 1:
            return record
    return {}


def write_record(path: Path, /, **fields: object) -> None:
    write_atomically(path, json.dumps({"version": 1, **fields}).encode())
