"""The plan of one model of a job: its files, and the steps that they still need, in order."""

from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.disks import Claim
from ggufsmith.batch.conditions import Conditions
from ggufsmith.batch.grouping import Grouping
from ggufsmith.batch.inventory import Inventory, Item
from ggufsmith.batch.job import JobModel
from ggufsmith.batch.planner import Planner
from ggufsmith.batch.steps import Step
from ggufsmith.batch.usage import Usage, usage_of
from ggufsmith.convert.hub import HubModel
from ggufsmith.data.text_names import dataset_names, public_name
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.room import download_claims, note_streaming
from ggufsmith.runtime.needs import Needs


@dataclass(frozen=True, eq=False)
class ModelPlan:
    """One model's files, and the steps that make them.

    `source` has only its files and its metadata but for the tokenizer, since a job of many models cannot
    hold all their vocabularies and open files. Without validation there is no `validation_text`.
    `hessian_bytes` are those that it would store in the cache. The machine's memory can be divided among
    `steps_at_once` of its steps. The files of each of the `groups` are made together. `on_hub` is as in its
    products.
    """

    model: JobModel
    folder: Path
    place: Path | HubModel
    source: WeightSource
    source_key: str
    items: list[Item]
    imatrix: Item | None
    projector: Item | None
    mtp: Item | None
    validation_key: str
    validation_text: str | None
    steps: list[Step]
    needs: Needs
    hessian_bytes: int
    usage: Usage
    steps_at_once: int
    groups: list[list[Item]]
    download_claims: list[Claim]
    on_hub: dict[str, str]


def _add_steps(
    planner: Planner, inventory: Inventory, conditions: Conditions, taken: int
) -> list[list[Item]]:
    """Adds all steps in the order in which they should run, and gives the groups of the files to write."""

    def is_to_be_made(item: Item) -> bool:
        return not (item.reused or item.failure)

    def lacks_figures(item: Item) -> bool:
        measured = item.product if item.reused else item.donor
        return bool(inventory.validation_key) and not (
            measured and measured.metrics(inventory.validation_key)
        )

    unmade = [item for item in inventory.items if is_to_be_made(item)]
    unmeasured = [item for item in inventory.items if item.reused and lacks_figures(item)]
    grouping = Grouping(inventory, conditions, unmade, taken)
    groups = grouping.groups
    in_order = [*unmeasured, *(item for group in groups for item in group)]
    planner.begin(in_order, stores_hessians=grouping.stores_hessians)

    imatrix = inventory.imatrix if inventory.imatrix and is_to_be_made(inventory.imatrix) else None
    projector = inventory.projector if inventory.projector and is_to_be_made(inventory.projector) else None
    if imatrix and not inventory.source.stream:
        planner.imatrix(imatrix)
    if projector:
        planner.projector(projector)
    mtp = inventory.mtp if inventory.mtp and is_to_be_made(inventory.mtp) else None
    if mtp:
        planner.mtp(mtp)
    for item in unmeasured:
        planner.score(item)
    for group in groups:
        steps = planner.relabel(group) if group[0].donor else planner.write(group)
        for item, step in steps.items():
            planner.finish(item, step)
            if lacks_figures(item):
                planner.score(item)
    if imatrix:
        planner.imatrix(imatrix)
    return [*([item] for item in (projector, mtp) if item), *groups]


def plan_model(model: JobModel, folder: Path, conditions: Conditions, taken: int = 0) -> ModelPlan:
    """The plan of one model. The job's earlier models will have `taken` that many bytes of the disk."""
    inventory = Inventory(model, folder, conditions.machine, conditions.checksums, force=conditions.force)
    inventory.source.close()
    planner = Planner(inventory, conditions)
    if conditions.limits_memory:
        for item, stages in inventory.stages.items():
            if not item.donor:
                planner.require_memory(item, stages)
    groups = _add_steps(planner, inventory, conditions, taken)
    note_streaming(inventory.source, planner.passes)
    validates = inventory.options.validation.validate
    general = {
        key: value for key, value in inventory.source.metadata.items() if not key.startswith("tokenizer.")
    }
    source = WeightSource(inventory.source.label, Metadata(general), {}, inventory.source.files, dict)
    return ModelPlan(
        inventory.model,
        folder,
        inventory.place,
        source,
        inventory.source_key,
        inventory.items,
        inventory.imatrix,
        inventory.projector,
        inventory.mtp,
        inventory.validation_key,
        public_name(dataset_names(inventory.options.texts.validation)) if validates else None,
        [*planner.steps.values()],
        planner.needs,
        planner.hessian_bytes,
        usage_of(inventory.source, inventory.mmproj),
        planner.steps_at_once(conditions.gpus) if planner.steps else conditions.gpus,
        groups,
        download_claims(inventory.source) if planner.passes or inventory.projector else [],
        inventory.on_hub,
    )
