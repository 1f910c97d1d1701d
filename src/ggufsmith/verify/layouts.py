"""A reference in the layout of the file that it is compared with. Converters differ in which matrices they
join, and a file may store some in a rotated basis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ggufsmith.arch.hadamard import hadamard_rotations
from ggufsmith.arch.views import join_each_matrix, reshape, select_rows
from ggufsmith.convert.rotated_rows import rotated_rows
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.joined import parts_of
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor, WeightSource
from ggufsmith.kernels.codec import decode

_HEAD = Role.OUTPUT.tensor()
_EMBEDDING = Role.EMBEDDING.tensor()


def in_layout_of(source: WeightSource, reference: WeightSource) -> WeightSource:
    """The reference, with its matrices joined, split and rotated as those of the source are."""
    tensors = dict(reference.tensors)
    wanted = hadamard_rotations(source)
    stored = hadamard_rotations(reference)
    if _HEAD in source.tensors and _HEAD not in tensors and _EMBEDDING in tensors:
        tensors[_HEAD] = tensors[_EMBEDDING]
        stored |= {_HEAD: stored[_EMBEDDING]} if _EMBEDDING in stored else {}
    elif _HEAD not in source.tensors and _EMBEDDING in wanted:
        wanted[_HEAD] = wanted[_EMBEDDING]
    alike = {name for name in stored if stored[name] == wanted.get(name)}

    for name in stored.keys() - alike:
        tensors[name] = rotated_rows(tensors[name], stored[name], inverse=True)
    _split(tensors, source.tensors)
    _join(tensors, source.tensors)
    for name in wanted.keys() - alike:
        if name in tensors and tensors[name].columns == len(wanted[name].signs):
            tensors[name] = rotated_rows(tensors[name], wanted[name])
    return replace(reference, tensors=tensors)


def _can_join(whole: LazyTensor, parts: Sequence[LazyTensor]) -> bool:
    if len(whole.shape) == 1:
        return all(len(part.shape) == 1 for part in parts) and whole.columns == sum(p.columns for p in parts)
    alike = all((part.matrices, part.columns) == (whole.matrices, whole.columns) for part in parts)
    return alike and whole.rows == sum(part.rows for part in parts)


def _as_floats(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.shape, F32, lambda *rows: decode(tensor.read(*rows), tensor.type).view(np.uint8))


def _as_column(bias: LazyTensor) -> LazyTensor:
    """A bias with a row for each value, so that it is joined and split as its matrix is."""
    return reshape(bias, (bias.columns, 1))


def _split(tensors: dict[str, LazyTensor], wanted: Mapping[str, LazyTensor]) -> None:
    """Replaces each joined tensor whose parts are wanted by those."""
    for name in [name for name in tensors if name not in wanted]:
        names = parts_of(name)
        parts = [wanted[part] for part in names if part in wanted]
        if not names or len(parts) < len(names) or not _can_join(tensors[name], parts):
            continue
        is_bias = len(tensors[name].shape) == 1
        whole = _as_column(tensors.pop(name)) if is_bias else tensors.pop(name)
        rows = np.arange(whole.rows).reshape(whole.matrices, -1)
        for part_name, part in zip(names, parts, strict=True):
            height = part.columns if is_bias else part.rows // part.matrices
            tensors[part_name] = reshape(select_rows(whole, rows[:, :height].ravel()), part.shape)
            rows = rows[:, height:]


def _join(tensors: dict[str, LazyTensor], wanted: Mapping[str, LazyTensor]) -> None:
    """Replaces the parts of each joined tensor that is wanted by that."""
    for name in [name for name in wanted if name not in tensors]:
        names = parts_of(name)
        parts = [tensors[part] for part in names if part in tensors]
        if not names or len(parts) < len(names) or not _can_join(wanted[name], parts):
            continue
        if len({part.type for part in parts}) > 1:
            parts = [_as_floats(part) for part in parts]
        if len(wanted[name].shape) == 1:
            parts = [_as_column(part) for part in parts]
        tensors[name] = reshape(join_each_matrix(parts), wanted[name].shape)
        for part_name in names:
            del tensors[part_name]
