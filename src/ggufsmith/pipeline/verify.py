"""The `verify` command."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

from ggufsmith.arch.parts.compressed import stacked_by_group
from ggufsmith.arch.projectors.registry import is_projector
from ggufsmith.base.errors import InputError, OptionError, listing
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import thread_count
from ggufsmith.base.progress import progress
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Table
from ggufsmith.convert.widening import widened_model
from ggufsmith.formats.blocks import F32, MINIFLOATS, NVFP4
from ggufsmith.formats.plan import TYPES_KEY
from ggufsmith.formats.source import LazyTensor, WeightSource, not_finite
from ggufsmith.pipeline.files import open_gguf
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.running import open_models
from ggufsmith.verify import agreement
from ggufsmith.verify.deviation import TileErrors, measure_tile, relative, rounded_type, with_rounded_types
from ggufsmith.verify.layouts import in_layout_of
from ggufsmith.verify.soundness import Faults, Finding, Status, examine, run_check

_MOST_MOVED = 0.4  # of its norm, for a tensor that makes up for others

Measured = Mapping[str, tuple[LazyTensor, LazyTensor | None, list[TileErrors]]]


@dataclass(frozen=True)
class TensorDeviation:
    """`error` is the norm of the difference from the reference over the reference's norm, and `expected`
    is what plain rounding to this type gives. `ok` is whether rounding explains it, in every part."""

    name: str
    type: str
    error: float
    expected: float
    ok: bool


_MOST_FINDINGS = 12  # of one check, in the printed table


@dataclass(frozen=True, repr=False)
class Verification(Result):
    """`ok` is whether no check failed. There are `tensors` only with a reference."""

    ok: bool
    checks: tuple[Finding, ...]
    tensors: tuple[TensorDeviation, ...]

    _main_fields = ("ok", "checks")

    def _check_rows(self) -> Iterator[tuple[str, str, str]]:
        """The first findings of each check."""
        for check, findings in groupby(self.checks, lambda finding: finding.check):
            rows = [(check, str(finding.status), finding.detail or "") for finding in findings]
            yield from rows[:_MOST_FINDINGS]
            if rest := rows[_MOST_FINDINGS:]:
                yield check, "", f"and {len(rest)} more, which --json lists"

    def _worst_tensor_rows(self) -> Iterator[tuple[str, ...]]:
        """The tensor of each type that has the largest error."""
        by_type: dict[str, list[TensorDeviation]] = defaultdict(list)
        for tensor in self.tensors:
            by_type[tensor.type].append(tensor)
        for type, tensors in by_type.items():
            worst = max(tensors, key=lambda tensor: tensor.error)
            yield type, f"{len(tensors):7}", f"{worst.error:13.2%}", f"{worst.expected:14.2%}", worst.name

    def _sections(self) -> Sections:
        yield Table(self._check_rows())
        if self.tensors:
            yield Table(
                self._worst_tensor_rows(), ("type", "tensors", "largest error", "plain rounding", "in")
            )


def _measure(source: WeightSource, reference: WeightSource | None, threads: int) -> Measured:
    pairs = agreement.pairs(source, reference)
    measured = {}
    pool = ThreadPoolExecutor(threads)
    try:
        with progress("Checking the weights", sum(tensor.weights for tensor, _ in pairs.values())) as advance:
            for name, (tensor, original) in pairs.items():
                tiles = [pool.submit(measure_tile, tensor, original, *rows) for rows in tensor.tiles()]
                measured[name] = tensor, original, [tile.result() for tile in tiles]
                if reference and not math.isfinite(sum(tile.original for tile in measured[name][2])):
                    raise not_finite(reference, name)
                advance(tensor.weights)
    finally:
        pool.shutdown(cancel_futures=True)
    return measured


def _weights(measured: Measured) -> Faults:
    if bad := [name for name, (*_, tiles) in measured.items() if not all(tile.finite for tile in tiles)]:
        yield "failed", f"these have values or scales that are NaN or infinite: {listing(bad)}"
    vectors = (name for name in measured if name.endswith(("_norm.weight", ".bias")))
    if narrow := [name for name in vectors if measured[name][0].type != F32]:
        yield "failed", f"llama.cpp's CPU code needs norms and biases in F32: {listing(narrow)}"
    matrices = (name for name, (tensor, *_) in measured.items() if tensor.rows > 1)
    if empty := [name for name in matrices if all(tile.zero for tile in measured[name][2])]:
        yield "warning", f"these matrices are all zero: {listing(empty)}"


def _errors(tiles: list[TileErrors]) -> tuple[float, float]:
    size = sum(tile.original for tile in tiles)
    errors = sum(tile.errors for tile in tiles)
    return relative(errors, size), relative(sum(tile.expected for tile in tiles), size)


def _unexplained_errors(measured: Measured) -> Iterator[tuple[str, Status, str]]:
    """A finding for each tensor whose error its own rounding does not explain.

    Rounding may move a finer tensor to make up for the errors of coarser ones, though not as far as theirs.
    """
    coarsest = max((_errors(tiles)[1] for *_, tiles in measured.values()), default=0)
    for name, (tensor, _, tiles) in measured.items():
        if bad := [tile for tile in tiles if not tile.explained]:
            place = f", in rows {bad[0].start} to {bad[-1].stop - 1}," if len(bad) < len(tiles) else ""
            error, expected = _errors(bad)
            type = rounded_type(tensor)
            detail = f"{name}{place} is off by {error:.1%}, where {type} gives {expected:.1%}"
            worst = max(relative(tile.errors, tile.original) for tile in bad)
            if type.quantized and worst <= min(coarsest, _MOST_MOVED):
                yield name, "warning", f"{detail}; it may be making up for coarser tensors"
            else:
                yield name, "failed", detail


def _deviations(measured: Measured) -> Iterator[TensorDeviation]:
    failed = {name for name, status, _ in _unexplained_errors(measured) if status == "failed"}
    for name, (tensor, original, tiles) in measured.items():
        if original and all(tile.finite for tile in tiles):
            yield TensorDeviation(name, rounded_type(tensor).name, *_errors(tiles), name not in failed)


def _tensor_errors(measured: Measured) -> Faults:
    """Failures first."""
    for _, status, detail in sorted(_unexplained_errors(measured), key=lambda finding: finding[1]):
        yield status, detail


@taking_objects()
def verify_model(
    model: StrPath,
    *,
    reference: StrPath | None = None,
    revision: str | None = None,
    base: StrPath | None = None,
    threads: int | None = None,
    llama_cpp: StrPath | None = None,
) -> Verification:
    """Checks a GGUF for what llama.cpp would refuse or misread and, given the model that it was made from,
    for what its conversion got wrong. With `llama_cpp`, the folder of a build, that runs the file, and its
    tokens and probabilities are compared with ours. A file that cannot be read raises an InputError."""
    threads = thread_count(threads)
    source = open_gguf(model)
    if source.metadata.find("general.type", str) == "adapter":
        raise InputError(f"{source.label} holds an adapter, and is not a model", "Give a model's file.")
    build = None
    if llama_cpp is not None:
        from ggufsmith.pipeline.llama_cpp import Build

        if is_projector(source):
            raise OptionError(f"{source.label} is a projector, which does not run alone", "Drop --llama-cpp.")
        build = Build.find(as_path(llama_cpp), threads)
    references = open_models([] if reference is None else [reference], revision, base, wide=True)
    original = references[0] if references else None
    if original and original.original and original.projector and is_projector(source):
        original = original.projector()
    if original and original.metadata.architecture != source.metadata.architecture:
        theirs = original.metadata.architecture
        raise OptionError(
            f"{source.label} has the architecture {source.metadata.architecture}, and the reference {theirs}",
            "Give the model that the file was made from.",
        )
    narrow = next((x.type for x in source.tensors.values() if x.type in MINIFLOATS), None)
    has_own_codes = original and narrow and original.repacked and original.repacked(narrow)
    if original and narrow not in (None, NVFP4) and not has_own_codes:
        raise OptionError(
            f"{source.label} has weights in {narrow}, and we cannot tell what rounding to that explains",
            "Drop --reference, or measure the loss with `perplexity --reference`.",
        )
    stored = stacked_by_group(source)
    source = widened_model(stored, wide=True)
    if TYPES_KEY in source.metadata or not has_own_codes:  # `convert` keeps a checkpoint's codes exactly
        source = with_rounded_types(source, stored)
    checks = examine(source)
    comparable = original and in_layout_of(source, original)
    measured = _measure(source, comparable, threads)
    checks += run_check("weights", _weights(measured))
    if original and comparable:
        checks += run_check("settings", agreement.settings(source, original))
        checks += (
            [] if is_projector(source) else run_check("token ids", agreement.token_ids(source, original))
        )
        checks += run_check("tensor list", agreement.tensor_list(source, comparable))
        checks += run_check("tensor errors", _tensor_errors(measured))
    checks += build.evaluate(source) if build else []
    ok = all(check.status != "failed" for check in checks)
    return Verification(ok, tuple(checks), tuple(_deviations(measured)))
