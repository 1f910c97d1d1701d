"""The `batch` command."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from ggufsmith.base.errors import GgufsmithError, explain, require_at_least, writing
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.locks import locked
from ggufsmith.base.machine import Resources
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.job import Job, read_job
from ggufsmith.batch.local import Local
from ggufsmith.batch.planning import ModelPlan, plan_model
from ggufsmith.batch.products import WORK
from ggufsmith.batch.publishing import publish, upload_command
from ggufsmith.batch.results import Batch, misses_gate, model_results
from ggufsmith.batch.steps import Executor, Failure, run_steps
from ggufsmith.batch.uploading import upload, with_repository
from ggufsmith.runtime.needs import Needs


@contextmanager
def _failing(failures: dict[str, Failure], name: str) -> Iterator[None]:
    try:
        yield
    except (GgufsmithError, OSError) as error:
        failures[name] = Failure(*explain(error))


def _place(plan: ModelPlan, item: Item, force: bool) -> None:
    product = item.product
    try:
        if not (files := product.find(item.key)):
            raise GgufsmithError(
                f"{item.label} is not where its step left it", "Do the workers share this disk?"
            )
        folder = product.rejected if misses_gate(plan, item) else plan.folder
        item.files = product.place(files, folder, force=force)
    except (GgufsmithError, OSError) as error:
        item.failure = Failure(*explain(error))


def _finished_models(plans: list[ModelPlan], executor: Executor, force: bool) -> Iterator[ModelPlan]:
    """Puts each file in its place as soon as it is judged."""
    items = [
        (plan, item)
        for plan in plans
        for item in (plan.imatrix, plan.projector, *plan.items)
        if item and not item.failure
    ]
    for plan, item in items:
        if not item.last:
            _place(plan, item, force)
    yield from (plan for plan in plans if not plan.steps)
    ending = {item.last: item for _, item in items}
    plan_of = {step.name: plan for plan in plans for step in plan.steps}
    left = Counter(plan_of.values())
    for step, failure in run_steps([step for plan in plans for step in plan.steps], executor):
        plan = plan_of[step.name]
        if ended := ending.get(step.name):
            ended.failure = failure
            if failure:
                log.warning(f"{plan.model.name}: {ended.label} failed: {failure.message}")
            else:
                _place(plan, ended, force)
        left[plan] -= 1
        if not left[plan]:
            yield plan


def run_job(
    job: Job,
    resources: Resources,
    executor: Executor | None = None,
    *,
    dry_run: bool,
    force: bool,
    uploads: bool = False,
) -> Batch:
    """Without an `executor`, its steps run here."""
    memory = resources.memory and resources.memory_budget
    given = {"threads": resources.threads, "memory": memory, "device": resources.device}
    machine = {key: value for key, value in given.items() if value}
    plans: dict[str, ModelPlan] = {}
    failures: dict[str, dict[str, Failure]] = {model.name: {} for model in job.models}
    commands, uploaded = [], []
    with ExitStack() as stack:
        executor = executor or stack.enter_context(closing(Local()))
        if not dry_run:
            stack.enter_context(locked(job.output / WORK / ".lock", job.output))
        for model in job.models:
            with _failing(failures[model.name], "plan"):
                plan = plan_model(model, job.output / model.name, machine, force=force)
                if not dry_run:
                    with writing(plan.folder):
                        plan.folder.mkdir(exist_ok=True)
                plans[model.name] = plan
        if uploads and not dry_run:
            plans = {name: replace(plan, model=with_repository(plan.model)) for name, plan in plans.items()}
        needs = sum((plan.needs for plan in plans.values()), Needs())
        if needs.seconds and not dry_run:
            log.info(f"this needs {needs}")
            if needs.disk > (free := shutil.disk_usage(job.output).free):
                log.warning(f"the disk of {job.output} has only {format_size(free)} free")
        for plan in () if dry_run else _finished_models([*plans.values()], executor, force):
            names: list[str] = []
            with _failing(failures[plan.model.name], "card"):
                names = publish(plan, force=force)
            if names and uploads:
                with _failing(failures[plan.model.name], "upload"):
                    upload(plan.folder, names, plan.model.repo)
                    uploaded.append(plan.model.repo)
            elif names:
                commands.append(upload_command(plan, names))
        files = [file for m in job.models for file in model_results(m, plans.get(m.name), failures[m.name])]
    return Batch(tuple(files), tuple(commands), needs.disk, needs.memory, needs.seconds, tuple(uploaded))


def run_batch(
    job: StrPath,
    *,
    scheduler: str | None = None,
    wait: int = 1800,
    dry_run: bool = False,
    upload: bool = False,
    threads: int | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    force: bool = False,
) -> Batch:
    """Makes whatever of a job file's outputs is missing or out of date, here or on the Dask cluster at the
    address `scheduler`, where a step waits up to `wait` seconds for a worker. A file that fails raises
    nothing: see its `status`. `force` replaces files that no job made, or that were changed since. `upload`
    sends each folder to its repository on the Hub."""
    resources = Resources(threads, device, memory)
    require_at_least(0, wait=wait)
    run = partial(run_job, read_job(as_path(job)), resources, dry_run=dry_run, force=force, uploads=upload)
    if scheduler is None or dry_run:
        return run()
    from ggufsmith.batch.cluster import Cluster

    with closing(Cluster(scheduler, wait)) as cluster:
        return run(cluster)
