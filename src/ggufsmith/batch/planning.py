"""Finds what is left to do for one model of a job. It reads no weights but to hash them, and runs nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import GgufsmithError, OutputError
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import without_notes
from ggufsmith.base.store import key_of
from ggufsmith.batch.job import JobModel, Variant
from ggufsmith.batch.products import Product
from ggufsmith.batch.settings import Options
from ggufsmith.batch.steps import Failure, Step
from ggufsmith.convert.hub import HubModel
from ggufsmith.formats.metadata import Metadata
from ggufsmith.measure.corpus import text_files
from ggufsmith.measure.keys import hub_commit, source_key
from ggufsmith.measure.needs import Needs, hessian_bytes
from ggufsmith.pipeline.opening import is_encoder, locate
from ggufsmith.pipeline.order import Order, make_order
from ggufsmith.pipeline.request import Request, open_source

_JUDGING = "text", "validate", "validation_chunks", "max_kld"


@dataclass
class Item:
    """One variant, or the imatrix. It is made if its product has a receipt under one of the `keys`. For one
    that is not, `size` and `filename` are what is planned. `last` is the step after which it is finished."""

    label: str
    product: Product
    arguments: Options
    keys: Sequence[str] = ()
    reused: bool = False
    filename: str = ""
    size: int = 0
    last: str | None = None
    failure: Failure | None = None
    files: list[Path] = field(default_factory=list)  # once they are in their place


def _contents(paths: Sequence[Path]) -> list[object]:
    """A file records the names of its texts, and a text is read by its suffix."""
    return [[(file.name, file_digest(file)) for file in text_files(path)] for path in paths]


def _without(arguments: Options, *keys: str) -> Options:
    return {key: value for key, value in arguments.items() if key not in keys}


class ModelPlan:
    """`machine` holds the threads, device and memory that were asked for."""

    def __init__(self, model: JobModel, folder: Path, machine: Options, *, force: bool) -> None:
        self.model, self.folder, self._force = model, folder, force
        self.place = locate(model.source, model.options.get("revision"))
        if isinstance(self.place, HubModel):  # every step gets the same commit
            self.place = HubModel(self.place.id, self.place.folder.name)
        pinned = {"revision": self.place.revision} if isinstance(self.place, HubModel) else {}
        self._shared = {"model": model.source} | model.options | pinned | machine
        self._shared = self._shared if self._shared.get("validate", True) else _without(self._shared, "text")
        self.request = Request(**_without(self._shared, "imatrix"))
        self.source = open_source(self.request)
        texts = (*self.request.paths("calibration"), *self.request.paths("validation"))
        for home in {*(file.parent for file in self.source.files), *filter(Path.is_dir, texts)}:
            if folder.resolve() == home.resolve() or (
                home in texts and home.resolve() in folder.resolve().parents
            ):
                raise OutputError(
                    f"{folder} would mix outputs with the inputs in {home}", "Choose another `output`."
                )
        self._estimator = self.request.estimator(self.source)
        self.steps: dict[str, Step] = {}
        self.needs = Needs()

        self.validation_key = self._key_for("validation") if self.request.validate else ""
        self.items = [self._item(variant) for variant in model.variants]
        orders = {
            item.label: self._order(item, variant)
            for item, variant in zip(self.items, model.variants, strict=True)
        }
        self._sharing_hessians = sum(order.reads_hessians for order in orders.values() if order) > 1
        self.imatrix = self._imatrix_item()
        for item in self.items:
            if order := orders[item.label]:
                self._add_writing(item, order)
            if self.request.validate and not item.failure:
                self._add_judging(item)
        # A job of many models cannot hold all their vocabularies and open files.
        described = Metadata(
            {key: value for key, value in self.source.metadata.items() if key.startswith("general.")}
        )
        self.source = replace(self.source, metadata=described, tensors={}, merged={})
        del self._estimator

    @cached_property
    def _source_key(self) -> str:
        return source_key(self.source)

    def _key_for(self, purpose: str) -> str:
        request = self.request
        texts = _contents(request.paths(purpose)) or request.seed
        return key_of(self._source_key, texts, request.count(purpose), request.resources.activations)

    @cached_property
    def _calibration_key(self) -> str:
        return self._key_for("calibration")

    @cached_property
    def _described_key(self) -> str:
        return key_of(source_key(self.source, described=True), self.request.allow_requantize)

    def _item(self, variant: Variant) -> Item:
        """A given imatrix serves the effort `fast`, and the calibration text all else."""
        arguments = self._shared | variant.options
        if "fit" not in arguments and not variant.named:
            arguments = _without(arguments, "context")
        if arguments.get("effort", "fast") != "fast":
            arguments = _without(arguments, "imatrix")
        elif "imatrix" in arguments and arguments.keys() & {"preset", "recipe"}:
            arguments = _without(arguments, "calibration")
        return Item(variant.label, Product(self.folder, f"files/{variant.label}"), arguments)

    def _order(self, item: Item, variant: Variant) -> Order | None:
        """None if it is made already, or cannot be."""
        try:
            request = Request(**item.arguments, dry_run=True)
            request.check()
            given = {
                key: _contents([Path(item.arguments[key])])
                for key in {"recipe", "imatrix"} & {*item.arguments}
            }
            options = _without(variant.options, "effort", *_JUDGING) | given
            plain = key_of(self._described_key, options, variant.named, request.without_data)
            calibrated = key_of(plain, request.without_data or self._calibration_key, request.chosen_effort)
            item.keys = plain, calibrated
            item.reused = bool(item.product.find(item.keys))
            if item.reused:
                return None
            with without_notes():  # its step will give them
                order = make_order(request, self.source)
            item.keys = [calibrated if "calibration" in order.purposes else plain]
            suffix = f"-{order.plan.preset}" if order.allocator and not variant.named else ""
            item.filename, item.size = f"{self.model.name}-{item.label}{suffix}.gguf", order.size
            if (path := self.folder / item.filename).exists():
                check_output(path, order.destination.inputs, force=True)
            if not self._force:
                item.product.refuse_foreign([item.filename])
        except GgufsmithError as error:
            item.failure = Failure(str(error), error.hint)
            return None
        return order

    def _add(
        self,
        title: str,
        arguments: Options,
        after: Sequence[str | None],
        needs: Needs,
        product: Product | None = None,
        key: str = "",
        *,
        runs_model: bool = True,
    ) -> str:
        """Adds a step, whose action is its title's first word, unless it is there. Gives its name."""
        if (name := f"{self.model.name}: {title}") not in self.steps:
            self.needs += needs
            self.steps[name] = Step(
                name,
                title.split()[0],
                arguments,
                str(self.folder),
                product.owner if product else f"shared/{title}",
                key,
                [step for step in after if step],
                needs.memory,
                runs_model and self.request.resources.device != "cpu",
            )
        return name

    def _measuring(self, **arguments: object) -> Options:
        return _without(self._shared, "imatrix") | arguments

    def _download(self) -> str | None:
        if not any(map(hub_commit, self.source.files)):
            return None
        present = sum(file.stat().st_size for file in self.source.files)
        needs = Needs(max(0, sum(tensor.bytes for tensor in self.source.tensors.values()) - present))
        return self._add("download", self._measuring(), [], needs, runs_model=False)

    def _text(self, purpose: str) -> str | None:
        """The step after which there is a text for that purpose."""
        if self.request.paths(purpose) or is_encoder(self.source):
            return self._download()
        needs = self._estimator.own_text(self.request.tokens(purpose))
        return self._add(f"text for {purpose}", self._measuring(), [self._download()], needs, key=purpose)

    def _imatrix_item(self) -> Item | None:
        given = self._shared.get("imatrix")
        if self.request.without_data and not given:
            return None
        filename = f"{self.model.name}.imatrix{'.dat' if str(given).lower().endswith('.dat') else '.gguf'}"
        arguments = _without(self._shared, "calibration") if given else self._shared
        item = Item(
            "imatrix", Product(self.folder, "imatrix"), arguments | {"output": filename}, filename=filename
        )
        try:
            item.keys = [
                key_of(self._source_key, _contents([Path(given)])) if given else self._calibration_key
            ]
            item.reused = bool(item.product.find(item.keys))
            if not (item.reused or self._force):
                item.product.refuse_foreign([filename])
        except GgufsmithError as error:
            item.failure = Failure(str(error), error.hint)
        return item if item.reused or item.failure else self._add_imatrix(item)

    def _add_imatrix(self, item: Item) -> Item:
        given, tokens = "imatrix" in item.arguments, self.request.tokens("calibration")
        after, needs = (
            (None, Needs()) if given else (self._text("calibration"), self._estimator.in_eight_bits(tokens))
        )
        item.last = self._add(
            "imatrix", item.arguments, [after], needs, item.product, item.keys[0], runs_model=not given
        )
        return item

    def _add_writing(self, item: Item, order: Order) -> None:
        estimator, tokens = self._estimator, self.request.tokens("calibration")
        after = [self._text("calibration") if "calibration" in order.purposes else self._download()]
        measuring = estimator.hessians(tokens)
        if order.reads_hessians and self._sharing_hessians:
            needs = measuring + Needs(hessian_bytes(self.source))
            after, measuring = [self._add("hessians", self._measuring(), after, needs)], Needs()
        if order.allocator:
            effort = "fast" if order.effort == "fast" else "balanced"
            needs = estimator.costs(tokens) + measuring
            after = [self._add(f"costs for {effort}", self._measuring(effort=effort), after, needs)]
        if order.calibrates and order.effort == "fast" and self.imatrix and not self.imatrix.failure:
            after.append(self._add_imatrix(self.imatrix).last)
        needs = order.writing_needs(estimator, measuring)
        arguments = _without(item.arguments, *_JUDGING) | {"output": item.filename, "validate": False}
        title, runs_model = f"write {item.label}", "calibration" in order.purposes
        item.last = self._add(
            title, arguments, after, needs, item.product, item.keys[0], runs_model=runs_model
        )

    def _add_judging(self, item: Item) -> None:
        if item.reused and item.product.verdict(self.validation_key):
            return
        tokens = self.request.tokens("validation")
        needs = self._estimator.reference(tokens)
        after = [item.last, self._add("reference", self._measuring(), [self._text("validation")], needs)]
        needs = self._estimator.in_eight_bits(tokens)
        item.last = self._add(
            f"score {item.label}", self._measuring(), after, needs, item.product, self.validation_key
        )
