"""The `batch` command."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

from ggufsmith.base.disks import on_one_disk
from ggufsmith.base.errors import GgufsmithError, OutputError, explain, require_at_least, writing
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.locks import locked
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import refuse_unused
from ggufsmith.base.progress import log
from ggufsmith.batch.conditions import Conditions
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.job import Job, read_job
from ggufsmith.batch.keeping import record_origin
from ggufsmith.batch.local import Local
from ggufsmith.batch.passes import lasting_bytes
from ggufsmith.batch.planning import ModelPlan, plan_model
from ggufsmith.batch.products import WORK
from ggufsmith.batch.publishing import card_ahead, is_to_be_published, publish
from ggufsmith.batch.results import Batch, misses_gate, model_results
from ggufsmith.batch.room import check_room
from ggufsmith.batch.settings import Options
from ggufsmith.batch.steps import Executor, Failure, run_steps
from ggufsmith.batch.uploading import (
    Account,
    check_card,
    check_repository,
    create_repository,
    upload,
    upload_and_delete,
    upload_command,
)
from ggufsmith.cache.store import remove_windows
from ggufsmith.convert.hub import hub_commit
from ggufsmith.kernels.device_names import listed_devices
from ggufsmith.runtime.needs import Needs

_WAIT_SECONDS = 1800

_Failures = dict[str, dict[str, Failure]]  # by the model's name, and then by what failed


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a job is run. None of these changes a file."""

    dry_run: bool
    force: bool
    upload: bool
    delete_uploaded: bool
    stream: bool | None

    def __post_init__(self) -> None:
        if self.delete_uploaded and not self.upload:
            refuse_unused(["--delete-uploaded"], "nothing is uploaded", "Add --upload")


@contextmanager
def _failing(failures: dict[str, Failure], name: str) -> Iterator[None]:
    try:
        yield
    except (GgufsmithError, OSError) as error:
        failures[name] = Failure(*explain(error))


def _place(plan: ModelPlan, item: Item, force: bool) -> None:
    product = item.product
    try:
        files = product.find(item.key)
        if not files:
            raise GgufsmithError(
                f"{item.label} is not where its step left it", "Do the workers share this disk?"
            )
        if item.variant and not item.earlier:
            record_origin(product, plan.model, item.variant, item.arguments, plan.source_key)
        folder = product.rejected if misses_gate(plan, item) else plan.folder
        item.files = product.place(files, folder, force=force)
        product.discard_unfinished()
    except (GgufsmithError, OSError) as error:
        item.failure = Failure(*explain(error))


def _free(plan: ModelPlan, item: Item) -> None:
    """Uploads a placed file and deletes it. If that fails, the file stays, and goes with the card."""
    if is_to_be_published(plan, item):
        try:
            upload_and_delete(plan, item)
        except (GgufsmithError, OSError) as error:
            log.warning(f"{plan.model.name}: {explain(error)[0]}")


def _finished_models(
    plans: list[ModelPlan], executor: Executor, conditions: Conditions
) -> Iterator[ModelPlan]:
    """Puts each file in its place as soon as it is evaluated."""

    def complete(plan: ModelPlan, item: Item) -> None:
        _place(plan, item, conditions.force)
        if conditions.deletes_uploaded:
            _free(plan, item)

    items = [
        (plan, item)
        for plan in plans
        for item in (plan.imatrix, plan.projector, plan.mtp, *plan.items)
        if item and not item.failure
    ]
    for plan, item in items:
        if not item.last:
            complete(plan, item)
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
                complete(plan, ended)
        left[plan] -= 1
        if not left[plan]:
            yield plan


def _checked_for_upload(plan: ModelPlan, account: Account, force: bool) -> ModelPlan:
    """The plan with its repository's full id, once the Hub has accepted that and the card."""
    plan = replace(plan, model=replace(plan.model, repo=account.full_id(plan.model.repo)))
    check_repository(plan)
    check_card(plan, card_ahead(plan, force=force))
    return plan


def _plan_models(job: Job, conditions: Conditions, failures: _Failures) -> dict[str, ModelPlan]:
    plans = {}
    taken = 0
    for model in job.models:
        with _failing(failures[model.name], "plan"):
            plan = plan_model(model, job.output / model.name, conditions, taken)
            plans[model.name] = plan
            items = (item for group in plan.groups for item in group)
            taken += sum(lasting_bytes(item, deletes_uploaded=conditions.deletes_uploaded) for item in items)
            taken += sum(
                claim.size for claim in plan.download_claims if on_one_disk(claim.folder, job.output)
            )
    return plans


def _warn_of_unused_mmproj_type(job: Job, plans: Mapping[str, ModelPlan]) -> None:
    """Whether a model has a projector is known only once it is opened."""
    sharing = [plans.get(model.name) for model in job.models if model.shares_mmproj_type]
    if sharing and all(plan and not plan.projector for plan in sharing):
        log.warning("`mmproj_type` in the job has no effect, since no model has a projector")


def _steps_at_once(plans: list[ModelPlan], gpus: int) -> int:
    """How many steps run side by side on this machine's GPUs.

    A file's steps mostly wait for each other, so with fewer files than GPUs a step gets several GPUs.
    """
    files = sum(item.last is not None for plan in plans for item in plan.items)
    wanted = min(gpus, files)
    if wanted < 2:
        return 1
    if not find_spec("distributed"):
        log.warning("steps run one at a time. To run one on each GPU: pip install 'ggufsmith[cluster]'")
        return 1
    count = min(wanted, *(plan.steps_at_once for plan in plans))
    if count < wanted:
        log.info(f"the host's memory, or --memory, holds only {count} of the {wanted} steps that could run")
    return count


def _local_executor(resources: Resources, steps_at_once: int) -> AbstractContextManager[Executor]:
    if steps_at_once == 1:
        return closing(Local())
    from ggufsmith.batch.gpu_workers import GpuWorkers

    return GpuWorkers(resources, steps_at_once)


def _check_room(
    job: Job, plans: list[ModelPlan], conditions: Conditions, steps_at_once: int, *, dry_run: bool
) -> None:
    """A dry run only warns, since it may be planning for another machine."""
    try:
        check_room(job.output, plans, conditions, steps_at_once)
    except OutputError as error:
        if not dry_run:
            raise
        log.warning(f"a real run would be refused: {error.message}. {error.hint}")


def _conditions(
    resources: Resources, account: Account | None, run: RunOptions, *, on_cluster: bool
) -> Conditions:
    memory = resources.memory and resources.memory_budget
    given = {"threads": resources.threads, "memory": memory, "device": resources.device}
    machine: Options = {key: value for key, value in given.items() if value}
    if run.stream is not None:
        machine["stream"] = run.stream
    return Conditions(
        machine,
        checksums=account.checksums if account else lambda repo: {},
        force=run.force,
        limits_memory=not run.dry_run and (resources.memory is not None or not on_cluster),
        on_cluster=on_cluster,
        gpus=1 if on_cluster else len(listed_devices(resources.device)),
        deletes_uploaded=run.delete_uploaded,
    )


def run_job(job: Job, resources: Resources, run: RunOptions, executor: Executor | None = None) -> Batch:
    """Plans a job, makes its files, and completes each model's folder.

    Without an `executor`, its steps run here.
    """
    dry_run = run.dry_run
    force = run.force
    account = Account(job.models[0].repo) if run.upload else None
    if account:
        job = replace(job, models=tuple(replace(m, repo=account.full_id(m.repo)) for m in job.models))
    conditions = _conditions(resources, account, run, on_cluster=executor is not None)
    failures: _Failures = {model.name: {} for model in job.models}
    commands = []
    uploaded = []
    with ExitStack() as stack:
        if not dry_run:
            stack.enter_context(locked(job.output / WORK / ".lock", job.output))
        plans = _plan_models(job, conditions, failures)
        _warn_of_unused_mmproj_type(job, plans)
        if run.stream and plans and not any(any(map(hub_commit, x.source.files)) for x in plans.values()):
            refuse_unused(["--stream"], "no model is a checkpoint on the Hub")
        steps_at_once = _steps_at_once([*plans.values()], conditions.gpus)
        _check_room(job, [*plans.values()], conditions, steps_at_once, dry_run=dry_run)
        if executor is None:
            executor = stack.enter_context(_local_executor(resources, 1 if dry_run else steps_at_once))
        if account:
            plans = {name: _checked_for_upload(plan, account, force) for name, plan in plans.items()}
        for name, plan in () if dry_run else [*plans.items()]:
            if account:
                create_repository(plan)
            with _failing(failures[name], "plan"), writing(plan.folder):
                plan.folder.mkdir(exist_ok=True)
            if failures[name]:
                del plans[name]
        needs = sum((plan.needs for plan in plans.values()), Needs())
        if needs.seconds and not dry_run:
            log.info(f"this needs {needs}")
        for plan in () if dry_run else _finished_models([*plans.values()], executor, conditions):
            names: list[str] = []
            with _failing(failures[plan.model.name], "card"):
                names = publish(plan, force=force)
            if names and account:
                with _failing(failures[plan.model.name], "upload"):
                    upload(plan, names)
                    uploaded.append(plan.model.repo)
            elif names:
                commands.append(upload_command(plan, names))
        files = [file for m in job.models for file in model_results(m, plans.get(m.name), failures[m.name])]
    if not (dry_run or any(file.status == "failed" for file in files)):
        remove_windows()
    for file in files:
        if file.warning:
            log.warning(f"{file.model} {file.name}: {file.warning}")
    return Batch(tuple(files), tuple(commands), needs.peak_disk, needs.memory, needs.seconds, tuple(uploaded))


def run_batch(
    job: StrPath,
    *,
    scheduler: str | None = None,
    wait: int | None = None,
    dry_run: bool = False,
    upload: bool = False,
    delete_uploaded: bool = False,
    stream: bool | None = None,
    threads: int | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    force: bool = False,
) -> Batch:
    """Makes whatever of a job file's outputs is missing or out of date.

    Its steps run here, or on the Dask cluster at the address `scheduler`, where a step waits up to `wait`
    seconds (1800 by default) for a worker. A file that fails raises nothing: see its `status`. `force`
    replaces files that no job made, or that were changed since. `upload` sends each folder to its repository
    on the Hub, and `delete_uploaded` frees each model file as soon as it is there. `stream` is as in
    `quantize_model`. A `dry_run` checks the scheduler and the Hub too, and changes nothing. If `device` lists
    several GPUs, steps run on them side by side.
    """
    resources = Resources(threads, device, memory)
    require_at_least(0, wait=wait)
    if wait is not None and scheduler is None:
        refuse_unused(["--wait"], "only a cluster's steps wait for a worker", "Add --scheduler")
    options = RunOptions(
        dry_run=dry_run, force=force, upload=upload, delete_uploaded=delete_uploaded, stream=stream
    )
    run = partial(run_job, read_job(as_path(job)), resources, options)
    if scheduler is None:
        return run()
    from ggufsmith.batch.cluster import Cluster

    with closing(Cluster(scheduler, _WAIT_SECONDS if wait is None else wait)) as cluster:
        return run(cluster)
