"""Matches an imatrix to a model's tensors."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError, OptionError, listing
from ggufsmith.base.progress import log
from ggufsmith.formats.imatrix import Imatrix
from ggufsmith.formats.joined import JOINED, optional_joins, twins
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import Layout

Importance = dict[str, Floats]

_HEAD = Role.OUTPUT.tensor()
_EMBEDDING = Role.EMBEDDING.tensor()
_OTHER_MODEL = "It was probably made for another model. Run the `imatrix` command on this one."


def for_both_layouts(imatrix: Imatrix, architecture: str) -> Imatrix:
    """The imatrix with entries for joined tensors and for their parts, which all have one input.
    llama-quantize goes by a tensor's name alone."""
    entries = dict(imatrix.entries)
    layers = {layer_of(name) for name in entries}
    for role, layer in product(optional_joins(architecture), layers):
        names = [each.tensor(layer) for each in (role, *JOINED[role])]
        if measured := [entries[name] for name in names if name in entries]:
            entries = dict.fromkeys(names, measured[0]) | entries
    return replace(imatrix, entries=entries)


def _is_of_a_weight(name: str) -> bool:
    """Whether an entry is named for a weight.

    llama-imatrix also lists views of weights, such as `attn_k_b.weight (reshaped)`, and matrices that a fork
    makes as it loads.
    """
    return any(name == role.tensor(layer_of(name)) for role in Role)


def _is_of_another_file(name: str, imatrix: Imatrix, first_layer: int) -> bool:
    """Whether an entry is for the MTP layers that a model came without, or the other way round."""
    layer = layer_of(name)
    if Role.MTP_PROJECTION.tensor(layer) in imatrix.entries:
        return True
    return (layer or 0) < first_layer


def fit_entries(imatrix: Imatrix, tensors: Mapping[str, Layout]) -> Importance:
    """Each covered tensor's importances, as [matrices, columns].

    A tied embedding takes the head's, and a joined tensor and its parts take each other's.
    """
    importance = {}
    for name, tensor in tensors.items():
        is_tied = name == _EMBEDDING and _HEAD not in tensors
        stand_ins = [_HEAD] if is_tied else [twin for twin in twins(name) if twin not in tensors]
        entry = next((imatrix.entries[key] for key in (name, *stand_ins) if key in imatrix.entries), None)
        if entry is None:
            continue
        if entry.sums.size != tensor.matrices * tensor.columns:
            raise InputError(
                f"{imatrix.label} has {entry.sums.size} columns for {name}, "
                f"but the model has {tensor.matrices * tensor.columns}",
                _OTHER_MODEL,
            )
        importance[name] = entry.means().reshape(tensor.matrices, tensor.columns)

    # The first layer is 0, except in a file that holds only MTP layers.
    first_layer = min((layer for layer in map(layer_of, tensors) if layer is not None), default=0)
    unused = [name for name in imatrix.entries if tensors.keys().isdisjoint([name, *twins(name)])]
    foreign = [
        name
        for name in unused
        if name != _HEAD and _is_of_a_weight(name) and not _is_of_another_file(name, imatrix, first_layer)
    ]
    if foreign:
        raise InputError(f"{imatrix.label} covers {listing(foreign)}, which the model lacks", _OTHER_MODEL)
    if not importance and first_layer == 0:
        raise InputError(f"{imatrix.label} covers no tensor", _OTHER_MODEL)
    return importance


def match_imatrix(plan: Plan, imatrix: Imatrix | None) -> Importance:
    """The importances for a plan. A plan whose types need an entry that is not there is refused."""
    importance = fit_entries(imatrix, plan.tensors) if imatrix else {}
    lacking = [
        name for name, choice in plan.tensors.items() if choice.type.quantized and name not in importance
    ]
    if required := [name for name in lacking if plan.tensors[name].needs_imatrix]:
        need = f"{listing(required)}, whose type {plan.tensors[required[0]].type} needs"
        if imatrix is None:
            raise OptionError(
                f"there is no imatrix for {need} one", "Drop `--calibration none`, or give --imatrix."
            )
        raise InputError(f"{imatrix.label} lacks {need} an entry", _OTHER_MODEL)
    if imatrix is not None:
        if unweighted := [name for name in lacking if layer_of(name) is not None and plan.tensors[name].runs]:
            log.warning(f"{imatrix.label} lacks {listing(unweighted)}, so their columns all count alike")
        note_coverage(*imatrix.coverage())
    return importance


def note_coverage(seen: int, total: int) -> None:
    if total:
        rest = "; the rest get neutral weights" if seen < total else ""
        log.info(f"expert coverage: {seen} of {total} matrices saw tokens{rest}")
