"""The steps that one model of a job still needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.batch.inventory import Inventory, Item
from ggufsmith.batch.job import JobModel
from ggufsmith.batch.settings import Options, without
from ggufsmith.batch.steps import Step
from ggufsmith.convert.hub import HubModel, hub_commit
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.needs import Needs, hessian_bytes
from ggufsmith.pipeline.opening import is_encoder
from ggufsmith.pipeline.options import dataset_names, public_name
from ggufsmith.pipeline.order import Order


@dataclass(frozen=True, eq=False)
class ModelPlan:
    """`source` has only its files and its metadata but for the tokenizer, since a job of many models cannot
    hold all their vocabularies and open files. Without validation there is no `validation_text`."""

    model: JobModel
    folder: Path
    place: Path | HubModel
    source: WeightSource
    items: list[Item]
    imatrix: Item | None
    validation_key: str
    validation_text: str | None
    steps: list[Step]
    needs: Needs


class _Planner:
    """Each method that gives a name adds that step, unless it is there."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._request, self._source = inventory, inventory.request, inventory.source
        self._estimator = self._request.estimator(self._source)
        self._shares_hessians = sum(order.reads_hessians for order in inventory.orders.values()) > 1
        self.steps: dict[str, Step] = {}
        self.needs = Needs()

    def _add(
        self,
        title: str,
        after: Sequence[str | None],
        needs: Needs,
        *,
        arguments: Options | None = None,
        item: Item | None = None,
        key: str = "",
        runs_model: bool = True,
    ) -> str:
        """The title's first word is the action."""
        inventory = self._inventory
        if (name := f"{inventory.model.name}: {title}") not in self.steps:
            self.needs += needs
            self.steps[name] = Step(
                name=name,
                action=title.split()[0],
                arguments=arguments or inventory.shared,
                folder=str(inventory.folder),
                owner=item.product.owner if item else f"shared/{title}",
                key=key or (item.key if item else ""),
                inputs=inventory.inputs(arguments or inventory.shared),
                after=[step for step in after if step],
                memory=needs.memory,
                gpu=runs_model and self._request.resources.device != "cpu",
            )
        if item:
            item.last = name
        return name

    def _download(self) -> str | None:
        files, tensors = self._source.files, self._source.tensors.values()
        if not any(map(hub_commit, files)):
            return None
        missing = sum(tensor.bytes for tensor in tensors) - sum(file.stat().st_size for file in files)
        return self._add("download", [], Needs(max(0, missing)), runs_model=False)

    def _text(self, purpose: str) -> str | None:
        """The step after which the model can run on a text for that purpose."""
        if self._request.paths(purpose) or is_encoder(self._source):
            return self._download()
        needs = self._estimator.own_text(self._request.texts.tokens(purpose))
        return self._add(f"text for {purpose}", [self._download()], needs, key=purpose)

    def imatrix(self, item: Item) -> str:
        if "imatrix" in item.arguments:
            return self._add("imatrix", [], Needs(), arguments=item.arguments, item=item, runs_model=False)
        needs = self._estimator.in_eight_bits(self._request.texts.tokens("calibration"))
        return self._add("imatrix", [self._text("calibration")], needs, arguments=item.arguments, item=item)

    def write(self, item: Item, order: Order) -> str:
        estimator, tokens, imatrix = (
            self._estimator,
            self._request.texts.tokens("calibration"),
            self._inventory.imatrix,
        )
        runs_model, measuring = "calibration" in order.purposes, estimator.hessians(tokens)
        after = [self._text("calibration") if runs_model else self._download()]
        if order.reads_hessians and self._shares_hessians:
            after = [self._add("hessians", after, measuring + Needs(hessian_bytes(self._source)))]
            measuring = Needs()
        if order.allocator:
            effort = "fast" if order.effort == "fast" else "balanced"
            needs, arguments = (
                estimator.costs(tokens) + measuring,
                self._inventory.shared | {"effort": effort},
            )
            after = [self._add(f"costs for {effort}", after, needs, arguments=arguments)]
        if order.calibrates and order.effort == "fast" and imatrix and not imatrix.failure:
            after.append(self.imatrix(imatrix))  # even a finished one, which the cache may have lost
        needs = order.writing_needs(estimator, measuring)
        arguments = without(item.arguments, "max_kld") | {"output": item.filename, "validate": False}
        return self._add(
            f"write {item.label}", after, needs, arguments=arguments, item=item, runs_model=runs_model
        )

    def score(self, item: Item) -> str:
        tokens, key = self._request.texts.tokens("validation"), self._inventory.validation_key
        after = [
            item.last,
            self._add("reference", [self._text("validation")], self._estimator.reference(tokens)),
        ]
        return self._add(
            f"score {item.label}", after, self._estimator.in_eight_bits(tokens), item=item, key=key
        )


def plan_model(model: JobModel, folder: Path, machine: Options, *, force: bool) -> ModelPlan:
    inventory = Inventory(model, folder, machine, force=force)
    planner, request, imatrix = _Planner(inventory), inventory.request, inventory.imatrix
    if imatrix and not (imatrix.reused or imatrix.failure):
        planner.imatrix(imatrix)
    for item in (item for item in inventory.items if not item.failure):
        if not item.reused:
            planner.write(item, inventory.orders[item])
        if request.validate and not (item.reused and item.product.verdict(inventory.validation_key)):
            planner.score(item)
    general = {
        key: value for key, value in inventory.source.metadata.items() if not key.startswith("tokenizer.")
    }
    return ModelPlan(
        model,
        folder,
        inventory.place,
        WeightSource(inventory.source.label, Metadata(general), {}, inventory.source.files, dict),
        inventory.items,
        imatrix,
        inventory.validation_key,
        public_name(dataset_names(request.paths("validation"))) if request.validate else None,
        [*planner.steps.values()],
        planner.needs,
    )
