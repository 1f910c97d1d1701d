"""Matches an imatrix to a model's tensors."""

from collections.abc import Mapping
from dataclasses import replace

from gguf import MODEL_ARCH_NAMES, MODEL_TENSOR, MODEL_TENSORS

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError, OptionError, listing
from ggufsmith.base.progress import log
from ggufsmith.formats.imatrix import Entry, Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import Layout

Importance = dict[str, Floats]

_OTHER_MODEL = "It was probably made for another model. Run the `imatrix` command on this one."


def _twins(name: str) -> list[str]:
    """Converters differ in whether they join the experts' gate and up, which have the same inputs."""
    names = [role.tensor(layer_of(name)) for role in (Role.EXPERT_GATE_UP, Role.EXPERT_GATE, Role.EXPERT_UP)]
    return [] if name not in names else names[1:] if name == names[0] else names[:1]


def _with_twins(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {twin: entry for name, entry in entries.items() for twin in _twins(name)} | dict(entries)


def for_both_layouts(imatrix: Imatrix, architecture: str) -> Imatrix:
    """llama-quantize goes by a tensor's name alone, so where llama.cpp takes either layout, both are
    listed."""
    known = {name: MODEL_TENSORS.get(member, ()) for member, name in MODEL_ARCH_NAMES.items()}
    if MODEL_TENSOR.FFN_GATE_UP_EXP not in known.get(architecture, ()):
        return imatrix
    return replace(imatrix, entries=_with_twins(imatrix.entries))


def fit_entries(imatrix: Imatrix, tensors: Mapping[str, Layout]) -> Importance:
    """Each covered tensor's importances, as [matrices, columns]. A tied embedding takes the head's."""
    importance, foreign = {}, []
    for name, entry in _with_twins(imatrix.entries).items():
        if name not in tensors and (name not in imatrix.entries or tensors.keys() & _twins(name)):
            continue
        if name == Role.OUTPUT.tensor() and name not in tensors:
            name = Role.EMBEDDING.tensor()
        if (tensor := tensors.get(name)) is None:
            if Role.MTP_PROJECTION.tensor(layer_of(name)) not in imatrix.entries:  # which may be left out
                foreign.append(name)
        elif entry.sums.size != tensor.matrices * tensor.columns:
            raise InputError(
                f"{imatrix.label} has {entry.sums.size} columns for {name}, "
                f"but the model has {tensor.matrices * tensor.columns}",
                _OTHER_MODEL,
            )
        else:
            importance[name] = entry.means().reshape(tensor.matrices, tensor.columns)
    if foreign or not importance:
        covered = f"{listing(foreign)}, which the model lacks" if foreign else "no tensor"
        raise InputError(f"{imatrix.label} covers {covered}", _OTHER_MODEL)
    return importance


def match_imatrix(plan: Plan, imatrix: Imatrix | None) -> Importance:
    """Refuses a plan whose types need an entry that is not there."""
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
