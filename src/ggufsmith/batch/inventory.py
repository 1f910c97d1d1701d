"""Which of one model's files are made already, and which are to be. It reads weights only to hash them."""

import glob
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path

from ggufsmith.base.errors import GgufsmithError, OutputError
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import without_notes
from ggufsmith.base.records import key_of
from ggufsmith.batch.inputs import MODEL, input_paths, model_key, path_key
from ggufsmith.batch.job import JobModel, Variant
from ggufsmith.batch.products import Product
from ggufsmith.batch.settings import JUDGING, Options, without
from ggufsmith.batch.steps import Failure
from ggufsmith.cache.keys import source_key
from ggufsmith.convert.hub import HubModel
from ggufsmith.formats.plan import MEASURED
from ggufsmith.pipeline.opening import locate
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.preparation import prepare_stages
from ggufsmith.pipeline.projector import Projector
from ggufsmith.pipeline.stages import Stages
from ggufsmith.quant.presets import find_preset
from ggufsmith.quant.target import OF_FIT


@dataclass(eq=False)
class Item:
    """One variant, the imatrix or the projector, whose receipt has or will have that `key`. Unless it is
    `reused`, `filename` and `size` are what is planned. `last` is the step that finishes it."""

    label: str
    product: Product
    arguments: Options
    key: str = ""
    reused: bool = False
    filename: str = ""
    size: int = 0
    last: str | None = None
    failure: Failure | None = None
    files: list[Path] = field(default_factory=list)  # once they are in their place
    same_as: str | None = None  # the label of another with these weights, which is published

    def recognise(self, *keys: str) -> bool:
        """Whether it was made under one of these, and is unchanged."""
        self.key = self.product.receipt().get("key", "")
        self.reused = self.key in keys and bool(self.product.current())
        return self.reused


def _asks_to_measure(arguments: Options) -> bool:
    by_name = "preset" in arguments and find_preset(arguments["preset"]).measured
    return bool(arguments.get("types", by_name and MEASURED) == MEASURED)


class Inventory:
    """`machine` holds the threads, device and memory that were asked for. `shared` are the arguments for
    measuring the model, and `stages` are for the items that have to be written. If one file's gate
    `counts_replies`, all replies of all files are written."""

    def __init__(self, model: JobModel, folder: Path, machine: Options, *, force: bool) -> None:
        self.model, self.folder, self._force = model, folder, force
        self.place = locate(model.source, model.options.get("revision"))
        options = {"model": model.source} | model.options | machine
        if isinstance(self.place, HubModel):  # every step gets the same commit
            options["revision"] = self.place.folder.name
            self.place = HubModel(self.place.id, options["revision"])
        options = options if options.get("validate", True) else without(options, "text")
        self.shared = without(options, "imatrix")
        self.options = QuantizeOptions(self.shared)
        self.source = self.options.open_source()
        self._refuse_mixing()
        self._path_key = cache(partial(path_key, source=self.source))
        self.mmproj = Projector.of(self.source, self.options.opening.mmproj_type, model.name)
        self.counts_replies = any(
            each.options.keys() & {"min_expected", "max_changed"} for each in model.variants
        )
        self.validation_key = self._key_for("validation") if self.options.validation.validate else ""
        self.stages: dict[Item, Stages] = {}
        self.items = [self._variant(variant, options | variant.options) for variant in model.variants]
        self.imatrix = self._imatrix(options)
        self.projector = self._projector(self.mmproj) if self.mmproj else None

    def _refuse_mixing(self) -> None:
        folder = self.folder.resolve()
        homes = [file.parent for file in self.source.files if file.parent.resolve() == folder]
        for text in (*self.options.texts.calibration, *self.options.texts.validation):
            if folder.is_relative_to(text.resolve()):
                homes.append(text)
        if homes:
            raise OutputError(
                f"{self.folder} would mix outputs with the inputs in {homes[0]}", "Change `output`."
            )

    @cached_property
    def _source_key(self) -> str:
        return source_key(self.source)

    @cached_property
    def _model_key(self) -> str:
        return model_key(self.source)

    def inputs(self, arguments: Options) -> dict[str, str]:
        """The keys of what a step with those arguments reads."""
        paths = input_paths(arguments)
        return {MODEL: self._model_key} | {str(path): self._path_key(path) for path in paths}

    @cached_property
    def _calibration_key(self) -> str:
        return "none" if self.options.calibration.without_data else self._key_for("calibration")

    def _key_for(self, purpose: str) -> str:
        """Validation skips what calibration saw, and a text for both is divided between them."""
        texts = self.options.texts
        files = [*map(self._path_key, texts.paths(purpose))]
        settings = texts.count(purpose), texts.seed, texts.parse_special, self.options.resources.activations
        if purpose == "calibration":
            return key_of(self._source_key, files, settings, texts.overlap)
        return key_of(
            self._model_key,
            files,
            settings,
            self._calibration_key if files and texts.calibration else None,
            self.counts_replies,
        )

    def _variant(self, variant: Variant, arguments: Options) -> Item:
        """A given imatrix serves the effort `fast`, and the calibration text all else."""
        if "fit" not in arguments:
            arguments = without(arguments, *OF_FIT)
        is_budget = bool(arguments.keys() & {"size", "bpw", "fit"})
        if is_budget or "recipe" in arguments or arguments.get("pure"):
            arguments = without(arguments, "types")
        if arguments.get("effort", "fast") != "fast":
            arguments = without(arguments, "imatrix")
        elif "imatrix" in arguments and not is_budget and not _asks_to_measure(arguments):
            arguments = without(arguments, "calibration")
        item = Item(variant.label, Product(self.folder, f"files/{variant.label}"), arguments)
        try:
            self._prepare(item, variant)
        except GgufsmithError as error:
            item.failure = Failure(str(error), error.hint)
        return item

    def _prepare(self, item: Item, variant: Variant) -> None:
        """A file that took no calibration has a key without it. So a finished one is known unplanned."""
        options = QuantizeOptions(item.arguments | {"dry_run": True})
        options.check()
        own = {key: value for key, value in item.arguments.items() if key in variant.options}
        own |= {
            key: self._path_key(Path(item.arguments[key]))
            for key in {"recipe", "imatrix"} & {*item.arguments}
        }
        if self.mmproj and own.keys() & {"fit", "modelfile"}:
            own["projector"] = self.mmproj.name, self.mmproj.layout.size
        if system := options.system_prompt:
            own["system"] = system
        plain = key_of(
            self._model_key,
            without(own, "effort", *JUDGING),
            options.calibration.without_data,
            options.target.allow_requantize,
        )
        calibrated = key_of(plain, self._calibration_key, options.effort.name)
        if item.recognise(plain, calibrated):
            return
        with without_notes():  # its step will give them
            stages = prepare_stages(self.source, options, self.mmproj)
        planning, destination = stages.make_plan, stages.write_gguf.destination
        suffix = f"-{planning.draft.preset}" if options.target.is_budget and not variant.named else ""
        item.key = calibrated if "calibration" in stages.load_texts.purposes else plain
        item.filename, item.size = f"{self.model.name}-{item.label}{suffix}.gguf", stages.write_gguf.size
        if (path := self.folder / item.filename).exists():
            check_output(path, destination.inputs, force=True)
        if not self._force:
            pattern = f"{glob.escape(path.stem)}-?????-of-?????.gguf"
            shards = self.folder.glob(pattern) if destination.splitting else ()
            item.product.refuse_foreign([item.filename, *(shard.name for shard in shards)])
        self.stages[item] = stages

    def _projector(self, projector: Projector) -> Item:
        name, size = projector.name, projector.layout.size
        item = Item("mmproj", Product(self.folder, "mmproj"), self.shared, filename=name, size=size)
        key = key_of(model_key(projector.source), name, bool(self.validation_key))
        try:
            if not (item.recognise(key) or self._force):
                item.product.refuse_foreign([name])
        except GgufsmithError as error:
            item.failure = Failure(str(error), error.hint)
        item.key = key
        return item

    def _imatrix(self, options: Options) -> Item | None:
        given = Path(options["imatrix"]) if "imatrix" in options else None
        if self.options.calibration.without_data and not given:
            return None
        name = f"{self.model.name}.imatrix{'.dat' if given and given.suffix.lower() == '.dat' else '.gguf'}"
        arguments = (without(options, "calibration") if given else options) | {"output": name}
        item = Item("imatrix", Product(self.folder, "imatrix"), arguments, filename=name)
        try:
            key = key_of(self._source_key, self._path_key(given)) if given else self._calibration_key
            if not (item.recognise(key) or self._force):
                item.product.refuse_foreign([name])
            item.key = key
        except GgufsmithError as error:
            item.failure = Failure(str(error), error.hint)
        return item
