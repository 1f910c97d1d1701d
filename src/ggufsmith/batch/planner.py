"""Makes one model's steps, each with what it waits for and what it needs."""

from collections.abc import Sequence
from dataclasses import replace

from ggufsmith.base.errors import OptionError
from ggufsmith.base.machine import Resources
from ggufsmith.batch.conditions import Conditions
from ggufsmith.batch.inventory import Inventory, Item
from ggufsmith.batch.passes import unwritten_bytes
from ggufsmith.batch.settings import GATE, Options, without
from ggufsmith.batch.steps import Failure, Step
from ggufsmith.convert.hub import hub_commit
from ggufsmith.pipeline.measurements import HESSIANS, IMATRIX, REFERENCE, Measurement
from ggufsmith.pipeline.stages import Stages, Validate
from ggufsmith.runtime.memory_limit import require_memory
from ggufsmith.runtime.needs import Needs


def _used(stages: Stages) -> list[Measurement]:
    """The measurements that writing a file needs."""
    return [*stages.make_plan.uses, *stages.round_layers.uses]


class Planner:
    """Collects one model's steps. A method that gives a step's name adds the step, unless it is there."""

    def __init__(self, inventory: Inventory, conditions: Conditions) -> None:
        self._inventory = inventory
        self._conditions = conditions
        self._source = inventory.source
        self._texts = inventory.options.texts
        self._resources = inventory.options.resources
        self._estimator = inventory.estimator
        self._stores_hessians = False
        self._positions: dict[Item, int] = {}
        self._followed: str | None = None  # the step that also runs the reference and the imatrix
        self.steps: dict[str, Step] = {}
        self.needs = Needs()
        self.hessian_bytes = 0
        self.passes = 0  # through the model's weights

    def _step(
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
    ) -> Step:
        """By default its `action` is the title's first word."""
        inventory = self._inventory
        arguments = arguments or inventory.shared
        if self._source.remote and not self._conditions.on_cluster:  # all steps keep to one choice
            arguments = arguments | {"stream": self._source.remote.is_streamed}
        return Step(
            name=f"{inventory.model.name}: {title}",
            action=action or title.split()[0],
            arguments=arguments,
            folder=str(inventory.folder),
            owner=item.product.owner if item else f"shared/{action or title}",
            key=key or (item.key if item else title),
            inputs=inventory.inputs(arguments),
            after=[step for step in after if step],
            memory=needs.memory,
            gpu=runs_model and self._resources.device != "cpu",
            position=self._position([item]) if item in self._positions else "",
            repo=inventory.model.repo,
            on_hub=dict(inventory.on_hub) if item else {},
        )

    def _add(self, step: Step, needs: Needs, item: Item | None = None, passes: int = 0) -> str:
        """Adds a step that takes that many `passes` through the model, and gives its name."""
        if step.name not in self.steps:
            self.needs += needs
            self.passes += passes
            self.steps[step.name] = step
        if item:
            item.last = step.name
        return step.name

    def begin(self, items: Sequence[Item], *, stores_hessians: bool) -> None:
        """Numbers the files that get any step, in the order in which they do."""
        self._stores_hessians = stores_hessians
        self._positions = {item: number for number, item in enumerate(items, 1)}

    def _position(self, items: Sequence[Item | None]) -> str:
        first, *others = (self._positions[item] for item in items if item)
        count = len(self._positions)
        return f"files {first} to {others[-1]} of {count}" if others else f"file {first} of {count}"

    def _download(self) -> str | None:
        if self._source.stream or not any(map(hub_commit, self._source.files)):
            return None
        needs = Needs(self._source.remote.disk_bytes if self._source.remote else 0)
        return self._add(self._step("download", [], needs, runs_model=False), needs)

    def _measure(self, measurement: Measurement, after: Sequence[str | None]) -> str:
        needs = measurement.needs(self._estimator, self._texts)
        if measurement is HESSIANS:
            self.hessian_bytes = self._estimator.hessian_bytes
            needs += Needs(disk=self.hessian_bytes)
        is_followed = measurement is REFERENCE and self._followed
        step = self._step(measurement.key, [*after, self._followed] if is_followed else after, needs)
        return self._add(
            replace(step, action="measure"), needs, passes=0 if is_followed else measurement.passes
        )

    def require_memory(self, item: Item, stages: Stages) -> None:
        """Fails a file that cannot be made within the memory that is allowed."""
        estimator = replace(self._estimator, device=self._resources.named_kind)

        def peak_memory(allowed: Resources) -> int:
            return stages.needs(replace(estimator, memory=allowed.working_memory)).memory

        try:
            require_memory(peak_memory, self._resources)
        except OptionError as error:
            item.failure = Failure(error.message, error.hint)

    def steps_at_once(self, most: int) -> int:
        """The largest number of steps, up to `most`, of which each keeps to its share of the memory."""
        files = [stages for item, stages in self._inventory.stages.items() if not item.failure]
        for count in range(most, 1, -1):
            share = replace(self._resources, memory=self._resources.memory_budget // count)
            estimator = replace(self._estimator, memory=share.working_memory, device="cuda")
            needs = [stages.needs(estimator) for stages in files]
            needs.append(REFERENCE.needs(estimator, self._texts))  # a finished file may be scored again
            if all(each.memory <= share.memory_budget for each in needs):
                return count
        return 1

    def imatrix(self, item: Item) -> str:
        if "imatrix" in item.arguments:
            step = self._step("imatrix", [], Needs(), arguments=item.arguments, item=item, runs_model=False)
            return self._add(step, Needs(), item)
        needs = IMATRIX.needs(self._estimator, self._texts)
        step = self._step(
            "imatrix", [self._download(), self._followed], needs, arguments=item.arguments, item=item
        )
        return self._add(step, needs, item, passes=0 if self._followed else 1)

    def projector(self, item: Item) -> str:
        needs = Needs(disk=item.size)
        return self._add(self._step("mmproj", [self._download()], needs, item=item), needs, item)

    def mtp(self, item: Item) -> str:
        needs = REFERENCE.needs(self._estimator, self._texts) + Needs(disk=item.size)
        step = self._step("mtp", [self._download()], needs, item=item)
        details = {"arguments": item.arguments, "filename": item.filename}
        return self._add(replace(step, details=details), needs, item, passes=2)

    def _file_step(self, action: str, item: Item, needs: Needs, *, runs_model: bool) -> Step:
        arguments = without(item.arguments, *GATE, "scorer") | {"output": item.filename, "validate": False}
        step = self._step(
            f"{action} {item.label}", [], needs, arguments=arguments, item=item, runs_model=runs_model
        )
        return replace(step, details={"lineage": item.lineage})

    def relabel(self, items: Sequence[Item]) -> dict[Item, Step]:
        """Adds the step that gives those files new headers, and gives each file's own step."""
        steps = {}
        for item in items:
            assert item.donor
            step = self._file_step("relabel", item, Needs(), runs_model=False)
            details = {"donor": item.donor.folder.name, "validation_key": self._inventory.validation_key}
            steps[item] = replace(step, details={**step.details, **details})
        size = sum(map(unwritten_bytes, items))
        needs = self._estimator.copying(size)
        together = self._step(
            _title("relabel", items), [], needs, action="relabel together", runs_model=False
        )
        name = self._add(replace(together, position=self._position(items), members=[*steps.values()]), needs)
        return {item: replace(step, after=[name]) for item, step in steps.items()}

    def _measure_ahead(self, stages: Stages) -> tuple[list[str | None], set[Measurement]]:
        """The steps that a file waits for, and the measurements that its own step makes."""
        imatrix = self._inventory.imatrix
        after: list[str | None] = [self._download()]
        own = set()
        for used in _used(stages):
            if used is IMATRIX and imatrix and not imatrix.failure:
                after.append(self.imatrix(imatrix))  # even a finished one, which the cache may have lost
            elif used is IMATRIX or (used is HESSIANS and not self._stores_hessians):
                own.add(used)
            else:
                after.append(self._measure(used, after))
        return after, own

    def write(self, items: Sequence[Item]) -> dict[Item, Step]:
        """Gives each file's own step. For files that share a pass, it first adds the step that makes them."""
        estimator = self._estimator
        all_stages = [self._inventory.stages[item] for item in items]
        after: list[str | None] = []
        own: set[Measurement] = set()
        needs = Needs()
        for stages in all_stages:
            its_after, its_own = self._measure_ahead(stages)
            after += its_after
            own |= its_own
            needs += stages.round_layers.needs(estimator, self._texts)
            needs += stages.write_gguf.needs(estimator, self._texts)
        needs = sum((each.needs(estimator, self._texts) for each in own), needs)
        self.needs += needs
        self.passes += max(stages.own_passes for stages in all_stages) + (IMATRIX in own)

        waits_for = list(dict.fromkeys(filter(None, after)))
        steps = {}
        for item, stages in zip(items, all_stages, strict=True):
            runs_model = "calibration" in stages.load_texts.purposes or bool(stages.make_plan.draft.rotation)
            steps[item] = replace(
                self._file_step("write", item, needs, runs_model=runs_model), after=waits_for
            )
        takes_followers = self._source.stream and all_stages[0].round_layers.can_share_a_pass
        if not (items[1:] or takes_followers):
            return steps
        name = self._round(steps, waits_for, needs)
        return {item: replace(step, after=[name]) for item, step in steps.items()}

    def _round(self, members: dict[Item, Step], after: Sequence[str], needs: Needs) -> str:
        """The first pass through a streamed model also serves the reference and the imatrix."""
        inventory = self._inventory
        leads = self._source.stream is not None and self._followed is None
        imatrix = inventory.imatrix
        with_imatrix = bool(leads and imatrix and not imatrix.reused and "imatrix" not in imatrix.arguments)
        with_reference = leads and inventory.options.validation.validate
        calibrates = any("calibration" in inventory.stages[item].load_texts.purposes for item in members)
        wanted = {"calibration": calibrates or with_imatrix, "validation": with_reference}
        details = {
            "purposes": [purpose for purpose in wanted if wanted[purpose]],
            "with_imatrix": with_imatrix,
            "with_reference": with_reference,
        }
        items = list(members)
        step = self._step(_title("round", items), after, needs, action="round")
        step = replace(step, position=self._position(items), details=details, members=[*members.values()])
        if leads:
            self._followed = step.name
        return self._add(step, Needs())

    def finish(self, item: Item, step: Step) -> None:
        """Adds a file's own step, whose needs are counted already."""
        self._add(step, Needs(), item)

    def score(self, item: Item) -> str:
        stage = Validate(self._inventory.options.validation, self._inventory.options.gate)
        after = [item.last, *(self._measure(used, [self._download()]) for used in stage.uses)]
        needs = stage.needs(self._estimator, self._texts)
        inventory = self._inventory
        arguments = inventory.shared | ({"min_expected": 0} if inventory.counts_replies else {})
        step = self._step(
            f"score {item.label}", after, needs, arguments=arguments, item=item, key=inventory.validation_key
        )
        return self._add(step, needs, item)


def _title(action: str, items: Sequence[Item]) -> str:
    others = f" and {len(items) - 1} more" if items[1:] else " in a shared step"
    return f"{action} {items[0].label}{others}"
