"""Results as JSON, and output to streams that lack some characters."""

import codecs
import io
import json
import math
import sys
from dataclasses import asdict
from typing import Any

import numpy as np

_SPELLINGS = {"Δ": "delta ", "±": "+/-", "…": "..."}


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_SPELLINGS.get(char, ascii(char)[1:-1]) for char in lacking), error.end


def spell_out_what_streams_lack() -> None:
    """Where output is not UTF-8, as in a pipe on Windows, a character that it lacks is spelled in ASCII."""
    codecs.register_error("spell out", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(errors="spell out")


def as_json(result: Any) -> str:
    """Fields without a value are left out, and JSON has no word for a number that is not finite."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if item is not None}
        if isinstance(value, np.ndarray):
            return value.tolist()
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(result if isinstance(result, dict) else plain(asdict(result)), default=str)
