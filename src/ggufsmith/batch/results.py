"""What became of each file of a job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.options import take
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.job import JobModel
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.batch.steps import Failure
from ggufsmith.data.texts import Sample
from ggufsmith.evaluate.gate import Gate, lost_model
from ggufsmith.evaluate.score import Metrics, Ordering, Replies, Score, Similarity


@dataclass(frozen=True)
class BatchFile:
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


@dataclass(frozen=True)
class Batch:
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
