"""The `quantize` command."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec

from ggufsmith.base.inputs import as_path
from ggufsmith.base.outputs import claimed
from ggufsmith.base.progress import log
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.recipe import write_recipe
from ggufsmith.kernels.codec import Encoder
from ggufsmith.pipeline.options import dataset_names
from ggufsmith.pipeline.order import Order, make_order
from ggufsmith.pipeline.request import Request, open_source, open_trial
from ggufsmith.pipeline.writing import ModelFile, describe, file_layout, write_model
from ggufsmith.quant.importance import match_imatrix

if TYPE_CHECKING:
    from ggufsmith.pipeline.trial import Trial

P = ParamSpec("P")


def _allocated(order: Order, trial: "Trial | None") -> Order:
    if not (order.allocator and trial):
        return order
    plan = order.allocator.plan(trial.costs(feedback=order.effort != "fast"))
    if not order.request.dry_run:
        order.destination.check(file_layout(order.source, plan, order.imatrix))
    return replace(
        order, plan=plan, importance={} if order.calibrates else match_imatrix(plan, order.imatrix)
    )


def _report(order: Order) -> ModelFile:
    imatrix, layout = order.imatrix, file_layout(order.source, order.plan, order.imatrix)
    report = describe(order.destination, order.plan, layout, written=not order.request.dry_run)
    if imatrix is not None:
        origin = ", ".join(imatrix.datasets) if order.calibrates else Path(imatrix.label).name
        report = replace(report, calibration=origin)
    return replace(report, effort=order.effort)


def _write(order: Order, trial: "Trial | None") -> None:
    source, plan, imatrix, importance = order.source, order.plan, order.imatrix, order.importance
    encoder = trial.encoder if trial else Encoder(order.request.resources.threads)
    if trial and imatrix and order.effort != "fast":
        layout = file_layout(source, plan, replace(imatrix, chunks=trial.calibration_chunks))
        with trial.rounding(plan, correcting=order.effort == "best") as with_feedback:
            write_model(order.destination, source, plan, layout, {}, encoder, with_feedback)
        return
    if trial and imatrix and order.calibrates:
        imatrix = trial.cached_imatrix()
        importance = match_imatrix(plan, imatrix)
    write_model(order.destination, source, plan, file_layout(source, plan, imatrix), importance, encoder)


def _validated(report: ModelFile, request: Request, trial: "Trial") -> ModelFile:
    log.info(f"{report.path} is complete; validating it")
    score, similarity = trial.judge(read_gguf(report.path))
    if score and request.max_kld is not None:
        report = replace(report, passed=score.kld is not None and score.kld <= request.max_kld)
    text = dataset_names(request.paths("validation"))[0]
    return replace(report, validation=score, similarity=similarity, validation_text=text)


def carry_out(order: Order) -> ModelFile:
    request = order.request
    purposes = ["calibration"] * bool(order.allocator) if request.dry_run else order.purposes
    runs = purposes or not (request.dry_run or request.resources.device in ("auto", "cpu"))
    with (
        nullcontext() if request.dry_run else claimed(order.destination.path),
        open_trial(request, order.source, purposes, order.plan) if runs else nullcontext() as trial,
    ):
        order = _allocated(order, trial)
        if request.save_recipe is not None:
            write_recipe(order.plan, as_path(request.save_recipe), force=request.force)
        if not request.dry_run:
            _write(order, trial)
        report = replace(
            _report(order), coverage=trial.coverage if trial and "calibration" in purposes else None
        )
        return _validated(report, request, trial) if trial and "validation" in purposes else report


def _taking(
    fields: Callable[P, Request],
) -> Callable[[Callable[[Request], ModelFile]], Callable[P, ModelFile]]:
    """Gives a function of a Request its fields as parameters."""

    def decorate(function: Callable[[Request], ModelFile]) -> Callable[P, ModelFile]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> ModelFile:
            return function(fields(*args, **kwargs))

        vars(call)["__signature__"] = inspect.signature(fields).replace(return_annotation=ModelFile)
        return call

    return decorate


@_taking(Request)
def quantize_model(request: Request) -> ModelFile:
    """Calibrates a model, writes it as a quantized GGUF, and measures that file against the original.

    Its types come from one of `preset` (by default Q4_K_M), `recipe`, and the budgets `size`, `bpw` and
    `fit`. `effort` is "balanced", or "fast" where there is an `imatrix` or no calibration. A file that misses
    `max_kld` is kept, and the result's `passed` is False.

    `calibration` is one or more texts, or "none" to round without data. Where it or `text` is absent,
    the model writes its own. `chunks`, a number or "all", replaces both defaults, 32 to calibrate and 8 to
    validate, and `validation_chunks` the second. `tensor_types` holds REGEX=TYPE rules, and `metadata`
    KEY=VALUE ones.
    """
    request.check()
    order = make_order(request, open_source(request))
    log.info(f"{'a real run' if request.dry_run else 'this'} needs {order.needs()}")
    return carry_out(order)
