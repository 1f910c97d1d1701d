"""The steps that one model of a job still needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggufsmith.base.errors import OptionError
from ggufsmith.base.machine import Resources
from ggufsmith.batch.inventory import Inventory, Item
from ggufsmith.batch.job import JobModel
from ggufsmith.batch.settings import GATE, Options, without
from ggufsmith.batch.steps import Failure, Step
from ggufsmith.batch.usage import Usage, usage_of
from ggufsmith.convert.hub import HubModel, hub_commit
from ggufsmith.data.texts import dataset_names, public_name
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.measurements import HESSIANS, IMATRIX, REFERENCE, Measurement
from ggufsmith.pipeline.stages import Stages, Validate
from ggufsmith.runtime.memory_limit import require_memory
from ggufsmith.runtime.needs import Estimator, Needs


@dataclass(frozen=True, eq=False)
class ModelPlan:
    """One model's files, and the steps that make them.

    `source` has only its files and its metadata but for the tokenizer, since a job of many models cannot
    hold all their vocabularies and open files. Without validation there is no `validation_text`.
    `hessian_bytes` are those that it would store in the cache. The machine's memory can be divided among
    `steps_at_once` of its steps.
    """

    model: JobModel
    folder: Path
    place: Path | HubModel
    source: WeightSource
    source_key: str
    items: list[Item]
    imatrix: Item | None
    projector: Item | None
    validation_key: str
    validation_text: str | None
    steps: list[Step]
    needs: Needs
    hessian_bytes: int
    usage: Usage
    steps_at_once: int


def _used(stages: Stages) -> list[Measurement]:
    """The measurements that writing a file needs."""
    return [*stages.make_plan.uses, *stages.round_layers.uses]


class _Planner:
    """Collects one model's steps. A method that gives a step's name adds the step, unless it is there."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._source = inventory.source
        self._texts = inventory.options.texts
        self._resources = resources = inventory.options.resources
        self._estimator = Estimator(self._source, resources.thread_count, resources.working_memory)
        # Hessians are large, so they are stored only if several files read them.
        self._stores_hessians = sum(HESSIANS in _used(stages) for stages in inventory.stages.values()) > 1
        self.steps: dict[str, Step] = {}
        self.needs = Needs()
        self.hessian_bytes = 0

    def _add(
        self,
        title: str,
        after: Sequence[str | None],
        needs: Needs,
        *,
        arguments: Options | None = None,
        item: Item | None = None,
        key: str = "",
        action: str = "",
        runs_model: bool = True,
    ) -> str:
        """Adds a step, and gives its name. By default its `action` is the title's first word."""
        inventory = self._inventory
        name = f"{inventory.model.name}: {title}"
        if name not in self.steps:
            self.needs += needs
            self.steps[name] = Step(
                name=name,
                action=action or title.split()[0],
                arguments=arguments or inventory.shared,
                folder=str(inventory.folder),
                owner=item.product.owner if item else f"shared/{title}",
                key=key or (item.key if item else title),
                inputs=inventory.inputs(arguments or inventory.shared),
                after=[step for step in after if step],
                memory=needs.memory,
                gpu=runs_model and self._resources.device != "cpu",
            )
        if item:
            item.last = name
        return name

    def _download(self) -> str | None:
        if not any(map(hub_commit, self._source.files)):
            return None
        return self._add("download", [], Needs(self._source.bytes_to_download()), runs_model=False)

    def _measure(self, measurement: Measurement, after: Sequence[str | None]) -> str:
        needs = measurement.needs(self._estimator, self._texts)
        if measurement is HESSIANS:
            self.hessian_bytes = self._estimator.hessian_bytes
            needs += Needs(disk=self.hessian_bytes)
        return self._add(measurement.key, after, needs, action="measure")

    def require_memory(self, item: Item, stages: Stages) -> None:
        """Fails a file that cannot be made within the memory that is allowed."""
        estimator = replace(self._estimator, on_gpu=self._resources.names_gpu)

        def peak_memory(allowed: Resources) -> int:
            return stages.needs(replace(estimator, memory=allowed.working_memory)).memory

        try:
            require_memory(peak_memory, self._resources)
        except OptionError as error:
            item.failure = Failure(str(error), error.hint)

    def steps_at_once(self, most: int) -> int:
        """The largest number of steps, up to `most`, of which each keeps to its share of the memory."""
        files = [stages for item, stages in self._inventory.stages.items() if not item.failure]
        for count in range(most, 1, -1):
            share = replace(self._resources, memory=self._resources.memory_budget // count)
            estimator = replace(self._estimator, memory=share.working_memory, on_gpu=True)
            needs = [stages.needs(estimator) for stages in files]
            needs.append(REFERENCE.needs(estimator, self._texts))  # a finished file may be scored again
            if all(each.memory <= share.memory_budget for each in needs):
                return count
        return 1

    def imatrix(self, item: Item) -> str:
        if "imatrix" in item.arguments:
            return self._add("imatrix", [], Needs(), arguments=item.arguments, item=item, runs_model=False)
        needs = IMATRIX.needs(self._estimator, self._texts)
        return self._add("imatrix", [self._download()], needs, arguments=item.arguments, item=item)

    def projector(self, item: Item) -> str:
        return self._add("mmproj", [self._download()], Needs(disk=item.size), item=item)

    def write(self, item: Item, stages: Stages) -> str:
        estimator = self._estimator
        texts = self._texts
        imatrix = self._inventory.imatrix
        runs_model = "calibration" in stages.load_texts.purposes or bool(stages.make_plan.draft.rotation)
        after: list[str | None] = [self._download()]
        needs = stages.round_layers.needs(estimator, texts) + stages.write_gguf.needs(estimator, texts)
        for used in _used(stages):
            if used is IMATRIX and imatrix and not imatrix.failure:
                after.append(self.imatrix(imatrix))  # even a finished one, which the cache may have lost
            elif used is IMATRIX or (used is HESSIANS and not self._stores_hessians):
                needs += used.needs(estimator, texts)
            else:
                after.append(self._measure(used, after))
        arguments = without(item.arguments, *GATE) | {"output": item.filename, "validate": False}
        return self._add(
            f"write {item.label}", after, needs, arguments=arguments, item=item, runs_model=runs_model
        )

    def score(self, item: Item) -> str:
        stage = Validate(self._inventory.options.validation, self._inventory.options.gate)
        after = [item.last, *(self._measure(used, [self._download()]) for used in stage.uses)]
        needs = stage.needs(self._estimator, self._texts)
        inventory = self._inventory
        arguments = inventory.shared | ({"min_expected": 0} if inventory.counts_replies else {})
        return self._add(
            f"score {item.label}", after, needs, arguments=arguments, item=item, key=inventory.validation_key
        )


def plan_model(
    model: JobModel, folder: Path, machine: Options, *, force: bool, limits_memory: bool, gpus: int = 1
) -> ModelPlan:
    """The plan of one model. If it `limits_memory`, files that `machine` cannot hold fail.

    `gpus` is the number of GPUs that could each take a step.
    """
    inventory = Inventory(model, folder, machine, force=force)
    planner = _Planner(inventory)
    if limits_memory:
        for item, stages in inventory.stages.items():
            planner.require_memory(item, stages)
    validates = inventory.options.validation.validate
    imatrix = inventory.imatrix
    if imatrix and not (imatrix.reused or imatrix.failure):
        planner.imatrix(imatrix)
    projector = inventory.projector
    if projector and not (projector.reused or projector.failure):
        planner.projector(projector)
    for item in (item for item in inventory.items if not item.failure):
        if not item.reused:
            planner.write(item, inventory.stages[item])
        if validates and not (item.reused and item.product.metrics(inventory.validation_key)):
            planner.score(item)
    general = {
        key: value for key, value in inventory.source.metadata.items() if not key.startswith("tokenizer.")
    }
    source = WeightSource(inventory.source.label, Metadata(general), {}, inventory.source.files, dict)
    to_download = inventory.source.bytes_to_download()
    return ModelPlan(
        inventory.model,
        folder,
        inventory.place,
        replace(source, bytes_to_download=lambda: to_download),
        inventory.source_key,
        inventory.items,
        imatrix,
        projector,
        inventory.validation_key,
        public_name(dataset_names(inventory.options.texts.validation)) if validates else None,
        [*planner.steps.values()],
        planner.needs,
        planner.hessian_bytes,
        usage_of(inventory.source, inventory.mmproj),
        planner.steps_at_once(gpus) if planner.steps else gpus,
    )
