"""The `inspect` command."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.formats.gguf_reader import is_gguf, read_gguf
from ggufsmith.formats.imatrix import Entry, holds_imatrix, is_imatrix, read_imatrix
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.plan import bits_per_weight
from ggufsmith.formats.roles import model_order
from ggufsmith.formats.source import LazyTensor, WeightSource
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.inspection import ImatrixEntry, ImatrixSummary, Inspection, RoleSummary, StoredTensor
from ggufsmith.quant.presets import PRESETS

_LONGEST_LIST = 256


def preset_name(metadata: Metadata) -> str | None:
    stated = metadata.get("general.file_type")
    return next((p.name for p in PRESETS.values() if stated and p.file_type == stated.data), None)


def _roles(tensors: Mapping[str, LazyTensor]) -> tuple[RoleSummary, ...]:
    groups: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        groups[re.sub(r"blk\.\d+\.|\.weight$", "", name)][name] = tensor
    roles = (
        RoleSummary(
            role,
            sum(tensor.weights for tensor in group.values()),
            sum(tensor.bytes for tensor in group.values()),
            bits_per_weight(group),
            dict(Counter(tensor.type.name for tensor in group.values()).most_common()),
        )
        for role, group in groups.items()
    )
    return tuple(sorted(roles, key=lambda role: -role.bytes))


def _entry(name: str, entry: Entry) -> ImatrixEntry:
    seen = entry.counts > 0
    means = np.sort(entry.means()[seen].astype(np.float64), axis=None)
    total = means.sum()
    top = means[-max(1, len(means) // 100) :].sum()
    return ImatrixEntry(
        name,
        matrices=len(entry.sums),
        columns=entry.sums.shape[1],
        tokens=round(entry.counts.sum(dtype=np.float64)),
        mean=float(total / max(1, len(means))),
        largest=float(means.max(initial=0)),
        top_share=float(top / total if total else 0),
        idle_columns=int((means == 0).sum()),
        idle_matrices=int((~seen).sum()),
    )


def _imatrix(path: Path) -> ImatrixSummary:
    imatrix = read_imatrix(path)
    entries = tuple(_entry(name, imatrix.entries[name]) for name in sorted(imatrix.entries, key=model_order))
    return ImatrixSummary(imatrix.datasets, imatrix.chunks, imatrix.chunk_size, entries)


def _inspect(source: WeightSource) -> Inspection:
    metadata = source.metadata
    tensors = source.tensors
    return Inspection(
        architecture=metadata.find("general.architecture", str),
        preset=preset_name(metadata),
        parameters=sum(tensor.weights for tensor in tensors.values()),
        size=sum(tensor.bytes for tensor in tensors.values()),
        bpw=bits_per_weight(tensors),
        metadata={
            key: {"items": len(value.data)}
            if isinstance(value.data, list) and len(value.data) > _LONGEST_LIST
            else value.data
            for key, value in metadata.items()
        },
        tensors=tuple(
            StoredTensor(name, tensor.shape, tensor.type.name, tensor.bytes)
            for name, tensor in tensors.items()
        ),
        roles=_roles(tensors),
    )


@taking_objects()
def inspect_model(model: StrPath, *, revision: str | None = None) -> Inspection:
    """What any GGUF or imatrix file holds, or what a checkpoint converts to. No weight is read."""
    place = as_path(model)
    if revision is not None or not os.path.isfile(place):  # noqa: PTH113 (Path's own raises for a long name)
        from ggufsmith.pipeline.running import open_models  # every family, which a file does without

        return _inspect(open_models([model], revision, None)[0])
    if not is_gguf(place) and is_imatrix(place):
        return Inspection(None, None, 0, 0, 0.0, {}, (), imatrix=_imatrix(place))
    source = read_gguf(place)
    found = _inspect(source)
    return replace(found, roles=(), imatrix=_imatrix(place)) if holds_imatrix(source) else found
