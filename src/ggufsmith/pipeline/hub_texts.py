"""Puts a local sample in the place of each text that is a dataset on the Hub."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggufsmith.base.inputs import as_path
from ggufsmith.base.options import Count, Paths, one_or_many, take
from ggufsmith.data.hub_datasets import dataset_on_the_hub
from ggufsmith.data.hub_samples import local_sample
from ggufsmith.data.texts import CONTEXT, chunk_count
from ggufsmith.evaluate.gate import Gate

_LEAST_SAMPLE = 1 << 22  # bytes, which serve every usual count of chunks alike
_BYTES_FOR_A_TOKEN = 64  # some sixteen times its text, so that there is a choice of chunks


def local_texts(texts: Paths | None, purpose: str, chunks: Count, context: int = CONTEXT) -> list[Path]:
    """The paths of the texts for a purpose, of which a run takes that many chunks."""
    paths = []
    for text in () if texts is None else one_or_many(texts):
        dataset = dataset_on_the_hub(text)
        if dataset is None:
            paths.append(as_path(text))
            continue
        count = 0 if chunks is None else chunk_count(chunks)
        size = math.inf if count is None else max(_LEAST_SAMPLE, count * context * _BYTES_FOR_A_TOKEN)
        paths.append(local_sample(dataset, purpose, size))
    return paths


def with_local_texts(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `quantize_model`, with a path for each dataset among `calibration` and `text`."""
    local = dict(arguments)
    chunks = arguments.get("chunks")
    calibration = arguments.get("calibration")
    if calibration is not None and any(map(dataset_on_the_hub, one_or_many(calibration))):
        local["calibration"] = [str(path) for path in local_texts(calibration, "calibration", chunks)]
    text = arguments.get("text")
    if text is not None and dataset_on_the_hub(text):
        count = arguments.get("validation_chunks") or ("all" if take(Gate, arguments).flags else chunks)
        local["text"] = str(local_texts(text, "validation", count)[0])
    return local
