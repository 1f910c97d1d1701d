"""The `imatrix` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import LIMITS, Resources
from ggufsmith.base.options import (
    Count,
    Paths,
    as_paths,
    changed_flags,
    flags_of,
    one_or_many,
    refuse_unused,
    take,
    taking,
)
from ggufsmith.base.outputs import check_output, claimed
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.system import host
from ggufsmith.base.tables import Table
from ggufsmith.data.files import text_files
from ggufsmith.data.text_names import display_name
from ggufsmith.data.texts import CONTEXT, Coverage, Texts, chunk_count
from ggufsmith.formats.imatrix import is_imatrix, merge, read_imatrix, write_imatrix
from ggufsmith.pipeline.hub_texts import local_texts
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.running import BUILT_IN_IS_PARSED, RUN_OPTIONS, open_to_run, require_images
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.importance import fit_entries, for_both_layouts


@dataclass(frozen=True, repr=False)
class ImatrixFile(Result):
    """`experts_seen` of the `experts` expert matrices saw at least one token. `coverage` is how much of a
    given text was used."""

    path: Path
    entries: int
    chunks: int
    chunk_size: int
    datasets: tuple[str, ...]
    experts: int
    experts_seen: int
    coverage: Coverage | None = None

    _main_fields = ("path", "entries", "chunks")

    def __fspath__(self) -> str:
        return str(self.path)

    def _sections(self) -> Sections:
        texts = display_name(", ".join(self.datasets))
        rows = [
            ("file", host.readable(str(self.path))),
            ("entries", str(self.entries)),
            ("text", f"{self.chunks} chunks of {self.chunk_size} tokens from {texts}"),
        ]
        if self.coverage:
            rows.append(("used", str(self.coverage)))
        if self.experts:
            rows.append(("expert coverage", f"{self.experts_seen} of {self.experts} matrices saw tokens"))
        yield Table(rows)


@taking_objects(lists=["texts"])
@taking(RUN_OPTIONS)
def compute_imatrix(
    inputs: Paths,
    output: StrPath,
    *,
    texts: Paths | None = None,
    chunks: Count = None,
    parse_special: bool | None = None,
    context: int = CONTEXT,
    process_output: bool = False,
    seed: int = 0,
    mmproj: StrPath | None = None,
    force: bool = False,
    **given: Any,
) -> ImatrixFile:
    """Writes the sum of `inputs`: imatrix files, and at most one model, which is measured on `texts`
    (all of them, unless `chunks` says) or on 32 chunks of the built-in text. A .dat name selects the older
    form.

    With "int8" `activations`, a CPU multiplies large matrices in 8 bits, which is three times as fast.
    """
    resources = take(Resources, given)
    require_at_least(1, context=context)
    path = as_path(output)
    paths = local_texts(texts, "calibration", chunks or "all", context)
    coverage = None
    wanted = Texts(paths, (), chunk_count(chunks) or "all", None, context, seed, parse_special)
    files = [file for file in as_paths(inputs) if is_imatrix(file)]
    models = [each for each in one_or_many(inputs) if as_path(each) not in files]
    if len(models) > 1 or (paths and not models) or not (models or files):
        raise OptionError(
            f"{len(models)} of the inputs are models, and {len(files)} are imatrix files",
            "Give one model to measure, imatrix files to merge, or both.",
        )
    if not models:
        unused = flags_of(
            chunks=chunks is not None,
            parse_special=parse_special is not None,
            context=context != CONTEXT,
            process_output=process_output,
            seed=seed != 0,
            mmproj=mmproj is not None,
        )
        unused += [flag for flag in changed_flags(RUN_OPTIONS, given) if flag not in LIMITS]
        refuse_unused(unused, "merging imatrix files runs no model", "Give a model")
    if not paths:
        refuse_unused(flags_of(parse_special=parse_special is not None), BUILT_IN_IS_PARSED, "Give a text")
    parts = [read_imatrix(file) for file in files]
    source = open_to_run(models[0], given, mmproj) if models else None
    read = [*files, *(file for text in paths for file in text_files(text)), *(source.files if source else ())]
    check_output(path, read, force=force)

    if source is not None:
        from ggufsmith.calibrate.imatrix import measure_imatrix

        for part in parts:
            fit_entries(part, source.tensors)
        with claimed(path), Workspace(source, resources) as space:
            found = space.load(wanted, ["calibration"])
            require_images(mmproj, any(min(chunk) < 0 for chunk in found.chunks))
            parts.append(measure_imatrix(space.model, found.chunks, found.name, head=process_output))
        coverage = found.coverage
        parts = [for_both_layouts(part, source.metadata.architecture) for part in parts]
    imatrix = merge(parts)
    write_imatrix(imatrix, path, force=force)
    seen, experts = imatrix.coverage()
    return ImatrixFile(
        path,
        len(imatrix.entries),
        imatrix.chunks,
        imatrix.chunk_size,
        imatrix.datasets,
        experts,
        seen,
        coverage,
    )
