"""What became of each file of a job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.errors import OptionError, listing
from ggufsmith.base.options import take
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Table, printable
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.job import JobModel
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.batch.steps import Failure
from ggufsmith.data.texts import Sample
from ggufsmith.evaluate.gate import Gate, lost_model
from ggufsmith.evaluate.reply_results import Replies
from ggufsmith.evaluate.score import Metrics, Ordering, Score, Similarity, figure_cells
from ggufsmith.runtime.needs import Needs


@dataclass(frozen=True, repr=False)
class BatchFile(Result):
    """The outcome of one file of a job.

    `status` is "ready", "rejected" (it missed a gate), "failed" or, in a dry run, "planned". It is `reused`
    if an earlier run made it. `path` is its first shard, which may be only on the Hub by now. A planned
    budget's `size` is an upper bound. A projector is named "mmproj", and a file of MTP layers "mtp". The
    names "imatrix", "card" and "upload" appear only for failures. A file with the weights of another is the
    `same_as` that, and is not published. The figures are from a `sample` where they leave out some of a given
    text. A file that has lost its model has a `warning`.
    """

    model: str
    name: str
    status: str
    reused: bool = False
    path: Path | None = None
    size: int | None = None
    bpw: float | None = None
    validation: Score | None = None
    similarity: Similarity | None = None
    error: str | None = None
    hint: str | None = None
    ordering: Ordering | None = None
    replies: Replies | None = None
    same_as: str | None = None
    sample: Sample | None = None
    warning: str | None = None

    _main_fields = ("model", "name", "status", "path", "validation")

    def cells(self) -> dict[str, str]:
        """The file's row in a table of many, by heading."""
        remark = ""
        if self.same_as:
            remark = f" (same as {self.same_as})"
        elif self.reused:
            remark = " (made before)"
        name = self.path.name if self.path else self.name
        figures = figure_cells(self.size, self.bpw, Metrics.within(self)) if self.size else {}
        return {"model": self.model, "file": name, "status": self.status + remark} | figures

    def __fspath__(self) -> str:
        if self.path is None or self.status == "planned":
            raise OptionError(f"{self.model} {self.name} was not made: it is {self.status}", "Make it first.")
        return str(self.path)

    def _sections(self) -> Sections:
        yield Table(self.cells().items())
        yield from (printable(text) for text in (self.error, self.hint, self.warning) if text)


@dataclass(frozen=True, repr=False)
class Batch(Result):
    """The outcome of a job.

    `uploads` has a command for each folder with files to publish. `disk`, `memory` and `seconds` are rough
    figures for the work that was left when the run began, on this machine's CPU. `uploaded` are the
    repositories that were sent to.
    """

    files: tuple[BatchFile, ...]
    uploads: tuple[str, ...]
    disk: int
    memory: int
    seconds: float
    uploaded: tuple[str, ...] = ()

    _main_fields = ("files", "uploaded")

    def __iter__(self) -> Iterator[BatchFile]:
        """The models that are ready, without projectors and drafters."""
        return (file for file in self.files if file.status == "ready" and file.name not in ("mmproj", "mtp"))

    def _failures(self) -> Iterator[str]:
        """A paragraph for each error, with the files that it stopped."""
        names_by_error: dict[tuple[str, str, str | None], list[str]] = {}
        for file in self.files:
            if file.error:
                names_by_error.setdefault((file.model, file.error, file.hint), []).append(file.name)
        for (model, error, hint), names in names_by_error.items():
            line = printable(f"{model} {listing(names)} failed: {error}")
            yield f"{line}\n  {printable(hint)}" if hint else line

    def _sections(self) -> Sections:
        yield Table.of_records([file.cells() for file in self.files])
        yield from self._failures()
        samples = {file.model: file.sample for file in self.files if file.sample}
        for model, sample in samples.items():
            yield printable(f"The figures of {model} are from a sample of the text: {sample}.")
        if any(file.status == "planned" for file in self.files):
            yield f"This needs {Needs(self.disk, self.memory, self.seconds)}."
        if self.uploaded:
            yield printable(f"Uploaded to {', '.join(self.uploaded)}.")
        if self.uploads:
            yield "\n".join(["To publish:", *map(printable, self.uploads)])


def _failed(model: JobModel, name: str, failure: Failure) -> BatchFile:
    return BatchFile(model.name, name, "failed", error=failure.message, hint=failure.hint)


def _result(plan: ModelPlan, item: Item) -> BatchFile:
    """The result of one item, whether or not its files are in their place yet."""
    name = plan.model.name
    product = item.product
    if item.failure:
        return _failed(plan.model, item.label, item.failure)
    if not (item.reused or item.files):
        return BatchFile(name, item.label, "planned", path=plan.folder / item.filename, size=item.size)
    receipt = product.receipt()
    missed = misses_gate(plan, item)
    figures = product.metrics(plan.validation_key)
    metrics = Metrics.of(figures)
    status = "rejected" if missed else "ready"
    if item.last and not item.files:
        status = "planned"
    return BatchFile(
        name,
        item.label,
        status,
        item.reused,
        (product.rejected if missed else plan.folder) / next(iter(receipt["files"])),
        receipt["facts"]["size"],
        receipt["facts"].get("bpw"),
        **metrics._asdict(),
        same_as=item.same_as,
        sample=Sample(**figures["sample"]) if "sample" in figures else None,
        warning=lost_model(metrics),
    )


def misses_gate(plan: ModelPlan, item: Item) -> bool:
    gate = take(Gate, item.arguments)
    return bool(gate.flags and gate.miss(Metrics.of(item.product.metrics(plan.validation_key))))


def model_results(
    model: JobModel, plan: ModelPlan | None, failures: Mapping[str, Failure]
) -> Iterator[BatchFile]:
    if plan is None:
        yield from (_failed(model, variant.label, failures["plan"]) for variant in model.variants)
        return
    yield from (_result(plan, item) for item in plan.items)
    yield from (_result(plan, item) for item in (plan.projector, plan.mtp) if item)
    if plan.imatrix and plan.imatrix.failure:
        yield _failed(model, "imatrix", plan.imatrix.failure)
    yield from (_failed(model, name, failure) for name, failure in failures.items())
