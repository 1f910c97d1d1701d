"""Which of one model's files are made already, and which are to be. It reads weights only to hash them."""

import glob
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from ggufsmith.base.errors import GgufsmithError, OutputError
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import without_notes
from ggufsmith.base.records import key_of
from ggufsmith.base.system import host
from ggufsmith.batch.applying import applicable
from ggufsmith.batch.inputs import MODEL, input_paths, model_key, path_key
from ggufsmith.batch.job import JobModel, Variant
from ggufsmith.batch.keeping import Earlier, earlier_files
from ggufsmith.batch.lineage import Lineage, find_donor
from ggufsmith.batch.products import Checksums, Product
from ggufsmith.batch.settings import FORM, GATE, VALIDATION, Options, without
from ggufsmith.batch.steps import Failure
from ggufsmith.cache.keys import source_key, weights_key
from ggufsmith.convert.hub import HubModel
from ggufsmith.data.files import is_table, text_files
from ggufsmith.evaluate.scorers import function_in_a_file
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.pipeline.hub_texts import with_local_texts
from ggufsmith.pipeline.opening import locate
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.preparation import prepare_stages
from ggufsmith.pipeline.projector import Projector
from ggufsmith.pipeline.stages import Stages
from ggufsmith.quant.rotation import NAME_SUFFIX
from ggufsmith.runtime.needs import Estimator

LARGEST_FILE = 50_000_000_000  # bytes that the Hub's client will download over plain HTTP


@dataclass(eq=False)
class Item:
    """One variant, the imatrix, the projector or the MTP layers, whose receipt has or will have that `key`.

    Unless it is `reused`, `filename` and `size` are what is planned. `last` is the step that finishes it. A
    file that the job only keeps has its `earlier` run. One whose tensors a `donor` has gets only new headers.
    """

    label: str
    product: Product
    arguments: Options
    variant: Variant | None = None
    earlier: Earlier | None = None
    lineage: Lineage | None = None
    donor: Product | None = None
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


def _gates(model: JobModel, earlier: list[Earlier]) -> Options:
    """A value for each kind of gate that any of a model's files has."""
    variants = [*model.variants, *(each.variant for each in earlier)]
    return {key: each.options[key] for each in variants for key in GATE if key in each.options}


def _with_local_texts(model: JobModel) -> JobModel:
    """The model with a sample in place of each dataset on the Hub, so that all steps read the same text."""
    gates = _gates(model, [])
    return replace(model, options=without(with_local_texts(model.options | gates), *gates))


def _kept(earlier: Earlier) -> Item:
    key = earlier.product.receipt()["key"]
    variant = earlier.variant
    return Item(variant.label, earlier.product, earlier.arguments, variant, earlier, key=key, reused=True)


class Inventory:
    """The items of one model, each with its key and whether it is made already.

    `machine` holds the threads, device and memory that were asked for. `shared` are the arguments for
    measuring the model, and `stages` are for the items that have to be written. If one file's gate
    `counts_replies`, all replies of all files are written. `on_hub` has the `checksums` of its repository.
    """

    def __init__(
        self, model: JobModel, folder: Path, machine: Options, checksums: Checksums, *, force: bool
    ) -> None:
        model = _with_local_texts(model)
        self.model = model
        self.folder = folder
        self._force = force
        self.place = locate(model.source, model.options.get("revision"))
        options = {"model": model.source} | model.options | machine
        if isinstance(self.place, HubModel):  # every step gets the same commit
            self.place = self.place.pinned()
            options["revision"] = self.place.revision
        optional = ["mmproj_type"] if model.shares_mmproj_type else []
        opening = QuantizeOptions(without(options, *optional) | _gates(model, []))
        self.source = opening.open_source()
        if self.source.projector is None:
            options = without(options, *optional)
            self.model = replace(model, options=without(model.options, *optional))
        earlier = earlier_files(self.model, folder, self.source_key, checksums) if model.adds else []
        if earlier and not model.names_repo:
            private = earlier[0].private if model.private is None else model.private
            self.model = replace(self.model, repo=earlier[0].repo, private=private)
        self.on_hub = checksums(self.model.repo)
        gated = QuantizeOptions(options | _gates(model, earlier))
        self.counts_replies = gated.gate.counts_replies
        if gated.texts.validation_chunks != gated.calibration.chunks:
            # A gate evaluates all of the text, and the figures of a model card's files must be comparable.
            options["validation_chunks"] = gated.texts.validation_chunks
        self.shared = without(options, "imatrix")
        self.options = QuantizeOptions(self.shared)
        self._refuse_mixing()
        self._path_key = cache(partial(path_key, source=self.source))
        self.mmproj = Projector.of(self.source, self.options.opening.mmproj_type, model.name)
        self.validation_key = self._key_for("validation") if self.options.validation.validate else ""
        self.stages: dict[Item, Stages] = {}
        self.items = [self._variant(variant, options | variant.options) for variant in model.variants]
        self.items += map(_kept, earlier)
        self.imatrix = self._imatrix(options) or (self._kept_product("imatrix") if earlier else None)
        self.projector = self._projector(self.mmproj) if self.mmproj else None
        self.mtp = self._mtp(options | model.mtp_file) if model.mtp_file else None
        if earlier and not self.mtp:
            self.mtp = self._kept_product("mtp")

    def _refuse_mixing(self) -> None:
        def resolved(path: Path) -> Path:
            return host.reachable(path.resolve(), is_deep=True)  # one form for all, so that they compare

        folder = resolved(self.folder)
        homes = [file.parent for file in self.source.files if resolved(file.parent) == folder]
        for text in (*self.options.texts.calibration, *self.options.texts.validation):
            if folder.is_relative_to(resolved(text)):
                homes.append(text)
        if homes:
            raise OutputError(
                f"{self.folder} would mix outputs with the inputs in {homes[0]}", "Change `output`."
            )

    @cached_property
    def estimator(self) -> Estimator:
        resources = self.options.resources
        return Estimator(self.source, resources.thread_count, resources.working_memory)

    @cached_property
    def source_key(self) -> str:
        return source_key(self.source)

    @cached_property
    def _weights_key(self) -> str:
        return weights_key(self.source)

    @cached_property
    def _header_bytes(self) -> int:
        return len(GgufLayout(self.source.metadata, {}).header)

    def _product(self, owner: str) -> Product:
        return Product(self.folder, owner, self.on_hub)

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

    @property
    def _scorer_key(self) -> object:
        """A function counts by its name and its file's content, wherever that file is."""
        scorer = self.options.validation.scorer
        if located := function_in_a_file(scorer):
            file, name = located
            return self._path_key(Path(file)), name
        return scorer

    def _key_for(self, purpose: str) -> str:
        """Validation skips what calibration saw, and a text for both is divided between them."""
        texts = self.options.texts
        files = [*map(self._path_key, texts.paths(purpose))]
        settings = texts.count(purpose), texts.seed, texts.parse_special, self.options.resources.activations
        if purpose == "calibration":
            return key_of(self._weights_key, files, settings, texts.overlap)
        may_have_chats = any(is_table(file) for path in texts.validation for file in text_files(path))
        return key_of(
            (self.source_key, self._scorer_key, texts.is_implied) if may_have_chats else self._weights_key,
            files,
            settings,
            self._calibration_key if files and texts.calibration else None,
            self.counts_replies,
        )

    def _variant(self, variant: Variant, arguments: Options) -> Item:
        item = Item(variant.label, self._product(f"files/{variant.label}"), applicable(arguments), variant)
        try:
            self._prepare(item, variant)
        except GgufsmithError as error:
            item.failure = Failure(error.message, error.hint)
        return item

    def _keys(
        self, variant: Variant, arguments: Options, options: QuantizeOptions, *, of_tensors: bool = False
    ) -> tuple[str, str]:
        """The key of a file that takes no calibration, and that of one that does.

        The keys `of_tensors` leave out all that changes only headers, shards or the Modelfile.
        """
        own = {key: value for key, value in arguments.items() if key in (*variant.options, "split_max_size")}
        own |= {name: self._path_key(Path(path)) for name, path in options.keyed_files.items()}
        counts_projector = options.target.fit is not None if of_tensors else options.depends_on_projector
        if self.mmproj and counts_projector:
            own["projector"] = self.mmproj.name, self.mmproj.layout.size
        plain = key_of(
            self._weights_key if of_tensors else self._model_key,
            without(own, "effort", *VALIDATION, *(FORM if of_tensors else ())),
            options.calibration.without_data,
            options.target.allow_requantize,
        )
        return plain, key_of(plain, self._calibration_key, options.effort.name)

    def _trace_lineage(self, item: Item, options: QuantizeOptions, weights: str, stages: Stages) -> None:
        """Finds a file whose tensors serve the item, unless its new headers would take it past its budget."""
        splitting = stages.write_gguf.destination.splitting
        item.lineage = Lineage(weights, self._header_bytes, repr(splitting))
        donor = find_donor(item.product, weights)
        old = Lineage.of(donor) if donor else None
        if not (donor and old):
            return
        growth = item.lineage.growth(old, splitting.overhead(len(self.source.tensors)))
        is_limited = options.target.size is not None or options.target.fit is not None
        if not (is_limited and growth and donor.receipt()["facts"]["size"] + growth > item.size):
            item.donor = donor

    def _stages(self, arguments: Options) -> Stages:
        with without_notes():  # its step will give them
            return prepare_stages(self.source, QuantizeOptions(arguments | {"dry_run": True}), self.mmproj)

    def _prepare(self, item: Item, variant: Variant) -> None:
        """Recognises a finished file by its key, without planning it, or else plans the file.

        Only a file that is too large for the Hub gets the default split, since splitting changes a budget.
        """
        options = QuantizeOptions(item.arguments)
        options.check()
        split = {"split_max_size": LARGEST_FILE} | item.arguments
        for arguments in (item.arguments, split):
            plain, calibrated = self._keys(variant, arguments, options)
            if item.recognise(plain, calibrated):
                item.arguments = applicable(arguments, calibrates=item.key == calibrated)
                return
        stages = self._stages(item.arguments)
        if stages.write_gguf.size > LARGEST_FILE and item.arguments != split:
            item.arguments = split
            stages = self._stages(split)
        calibrates = "calibration" in stages.load_texts.purposes
        plain, calibrated = self._keys(variant, item.arguments, options)
        item.key = calibrated if calibrates else plain
        plain, calibrated = self._keys(variant, item.arguments, options, of_tensors=True)
        item.arguments = applicable(item.arguments, calibrates=calibrates)
        suffix = NAME_SUFFIX if options.target.rotate else ""
        item.filename = f"{self.model.name}-{item.label}{suffix}.gguf"
        item.size = stages.write_gguf.size
        self._trace_lineage(item, options, calibrated if calibrates else plain, stages)
        destination = stages.write_gguf.destination
        path = self.folder / item.filename
        if path.exists():
            check_output(path, destination.inputs, force=True)
        if not self._force:
            pattern = f"{glob.escape(path.stem)}-?????-of-?????.gguf"
            shards = self.folder.glob(pattern) if destination.splitting else ()
            item.product.refuse_foreign([item.filename, *(shard.name for shard in shards)])
        self.stages[item] = stages

    def _projector(self, projector: Projector) -> Item:
        name = projector.name
        size = projector.layout.size
        item = Item("mmproj", self._product("mmproj"), self.shared, filename=name, size=size)
        key = key_of(model_key(projector.source), name, bool(self.validation_key))
        try:
            if not (item.recognise(key) or self._force):
                item.product.refuse_foreign([name])
        except GgufsmithError as error:
            item.failure = Failure(error.message, error.hint)
        item.key = key
        return item

    def _mtp(self, options: Options) -> Item:
        """The file of MTP layers. Its step opens the model with them, even if the other files have none."""
        name = f"mtp-{self.model.name}-{options['preset']}.gguf"
        item = Item("mtp", self._product("mtp"), self.shared, filename=name)
        arguments = applicable(without(options, "mtp", "mmproj_type"))
        try:
            own = QuantizeOptions(arguments | {"mtp_only": True, "dry_run": True})
            with without_notes():  # its step will give them
                source = own.open_source()
                stages = prepare_stages(source, own)
            with closing(source):
                given = [self._path_key(Path(path)) for path in own.keyed_files.values()]
                calibration = self._calibration_key if stages.round_layers.calibrates else given
                key = key_of(model_key(source), name, calibration, self.validation_key)
            if not (item.recognise(key) or self._force):
                item.product.refuse_foreign([name])
            item.key = key
            item.size = stages.write_gguf.size
            item.arguments = applicable(arguments, calibrates=stages.round_layers.calibrates)
        except GgufsmithError as error:
            item.failure = Failure(error.message, error.hint)
        return item

    def _kept_product(self, label: str) -> Item | None:
        """The imatrix or MTP file in the folder, for a run that keeps earlier files and makes none."""
        product = self._product(label)
        files = product.current()
        if not files:
            return None
        return Item(label, product, {}, key=product.receipt()["key"], reused=True, filename=files[0].name)

    def _imatrix(self, options: Options) -> Item | None:
        given = Path(options["imatrix"]) if "imatrix" in options else None
        if self.options.calibration.without_data and not given:
            return None
        name = f"{self.model.name}.imatrix{'.dat' if given and given.suffix.lower() == '.dat' else '.gguf'}"
        arguments = (without(options, "calibration") if given else options) | {"output": name}
        item = Item("imatrix", self._product("imatrix"), arguments, filename=name)
        try:
            key = key_of(self._weights_key, self._path_key(given)) if given else self._calibration_key
            if not (item.recognise(key) or self._force):
                item.product.refuse_foreign([name])
            item.key = key
        except GgufsmithError as error:
            item.failure = Failure(error.message, error.hint)
        return item
