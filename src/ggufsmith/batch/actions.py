"""What each kind of step does. Those that write no product leave their results in the cache, where the
others find them, so a file has the same bytes as from `quantize` alone."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggufsmith.base.errors import GgufsmithError, InputError, OptionError, OutputError, UnsupportedError
from ggufsmith.base.locks import locked
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import options_of
from ggufsmith.base.progress import log, without_repeats
from ggufsmith.base.records import key_of
from ggufsmith.batch.fetching import local_copies
from ggufsmith.batch.gpu_groups import within_job
from ggufsmith.batch.inputs import require_unchanged
from ggufsmith.batch.products import Product
from ggufsmith.batch.relabelling import donor_of, relabel
from ggufsmith.batch.steps import Step
from ggufsmith.data.datasets import Datasets
from ggufsmith.data.text_names import BUILT_IN, public_name
from ggufsmith.evaluate.scorers import find_scorer
from ggufsmith.export.writer import Destination
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import read_imatrix, write_imatrix
from ggufsmith.kernels.device_names import listed_devices
from ggufsmith.pipeline import measurements
from ggufsmith.pipeline.acceptance import own_acceptance
from ggufsmith.pipeline.model_file import ModelFile
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.preparation import prepare_stages
from ggufsmith.pipeline.projector import Projector
from ggufsmith.pipeline.quantize import plan_only, quantize, quantize_file, write_models
from ggufsmith.pipeline.stages import Stages
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.importance import fit_entries, for_both_layouts

if TYPE_CHECKING:
    from ggufsmith.runtime.follower import Follower


@dataclass(frozen=True)
class _Work:
    step: Step
    options: QuantizeOptions
    space: Workspace
    product: Product

    def load(self, purpose: str) -> Datasets:
        return self.space.load(self.options.texts, [purpose])

    @property
    def projector(self) -> Projector | None:
        return Projector.of(self.space.source, self.options.opening.mmproj_type, self.product.folder.name)

    def stages(self, **changed: Any) -> Stages:
        return prepare_stages(
            self.space.source, QuantizeOptions(self.step.arguments | changed), self.projector
        )

    def finish(self, files: list[Path], facts: Mapping[str, Any], **more: object) -> None:
        try:
            require_unchanged(self.step.inputs, self.space.source)
        except InputError:
            self.product.abandon(self.step.key)
            raise
        self.product.finish(self.step.key, files, facts, **more)

    @contextmanager
    def member(self, step: Step) -> Iterator["_Work"]:
        """The work of one of the step's members, with the model that is open already."""
        product = _product_of(step)
        with locked(product.work / "lock", step.name):
            yield _Work(step, QuantizeOptions(step.arguments), self.space, product)


def _product_of(step: Step) -> Product:
    return Product(Path(step.folder), step.owner, step.on_hub)


def _download(work: _Work) -> None:
    work.space.source.download()


def _measure(work: _Work) -> None:
    measurements.MEASUREMENTS[work.step.key].run(work.space, work.options.texts)


def _imatrix(work: _Work) -> None:
    source = work.space.source
    path = work.product.begin(work.step.key) / work.step.arguments["output"]
    if given := work.options.calibration.imatrix:
        imatrix = read_imatrix(Path(given))
        fit_entries(imatrix, source.tensors)
        imatrix = replace(imatrix, datasets=(public_name(imatrix.datasets),))
    else:
        imatrix = measurements.imatrix(work.space, work.load("calibration"))
    write_imatrix(for_both_layouts(imatrix, source.metadata.architecture), path)
    work.finish([path], {})


def _mmproj(work: _Work) -> None:
    projector = work.projector
    space = work.space
    assert projector
    path = work.product.begin(work.step.key) / projector.name
    projector.write(Destination(path.with_name("model"), (), force=True), space.threads)
    file = projector.describe(
        path, projector.error(space, path) if work.options.validation.validate else None
    )
    work.finish([path], {key: value for key, value in asdict(file).items() if key != "path"})


def _mtp(work: _Work) -> None:
    step = work.step
    path = work.product.begin(step.key) / step.details["filename"]
    machine = {
        key: value for key, value in step.arguments.items() if key in (*options_of(Resources), "stream")
    }
    arguments = step.details["arguments"] | machine
    file = quantize_file(**arguments, output=path, mtp_only=True, force=True)
    facts = {name: getattr(file, name) for name in ("preset", "size", "bpw")}
    work.finish([path], facts | {"acceptance": file.acceptance and asdict(file.acceptance)})


def _place_to_write(work: _Work) -> dict[str, Any]:
    """The arguments that put a model file and its recipe in the product's work folder."""
    path = work.product.begin(work.step.key) / work.step.arguments["output"]
    return {"output": path, "save_recipe": path.with_suffix(".recipe.toml"), "force": True}


def _was_killed_at_its_end(work: _Work) -> bool:
    """A model is named once it is complete. Without a receipt, it is of a run that was killed just then."""
    key = work.step.key
    return any((work.product.work / key).glob("*.gguf")) and work.product.receipt().get("key") != key


def _finish_model(work: _Work, file: ModelFile, recipe: Path) -> None:
    facts = {name: getattr(file, name) for name in ("preset", "size", "bpw", "types", "effort")}
    facts["calibration"] = file.calibration and public_name([file.calibration])
    facts["plan"] = key_of([(x.name, x.type + " rotated" * x.rotated) for x in file.tensors])
    if file.requires:
        facts["requires"] = file.requires
    facts["coverage"] = file.coverage and asdict(file.coverage)
    work.finish([*file.files, recipe], facts, lineage=work.step.details["lineage"])


def _write(work: _Work) -> None:
    place = _place_to_write(work)
    file = plan_only(work.space, work.stages(**place, dry_run=True)) if _was_killed_at_its_end(work) else None
    if not (file and all(path.exists() for path in file.files)):
        file = quantize(work.space, work.stages(**place))
    elif work.options.texts.calibration and file.calibration:
        file = replace(file, coverage=work.load("calibration").coverage)
    _finish_model(work, file, place["save_recipe"])


@contextmanager
def _leaving_refusals(*kinds: type[GgufsmithError]) -> Iterator[None]:
    """A refusal may concern only one of several files. Each file's own step then tries that file alone.

    A fault of the model or of the Hub concerns all, and is left only where it is among the further `kinds`.
    """
    refusals: tuple[type[GgufsmithError], ...] = OptionError, OutputError, UnsupportedError, *kinds
    try:
        yield
    except refusals as error:
        log.debug(f"left to each file's own step: {error}")


def _followers(work: _Work, datasets: Datasets) -> "list[Follower | None]":
    from ggufsmith.calibrate.imatrix import imatrix_follower

    followers = []
    if work.step.details["with_reference"]:
        followers.append(work.space.reference(datasets).follower)
    if work.step.details["with_imatrix"]:
        followers.append(imatrix_follower(work.space.model, datasets.chunks))
    return followers


def _round(work: _Work) -> None:
    """Writes the members' files in one pass through the model."""
    space = work.space
    with ExitStack() as stack, _leaving_refusals(), without_repeats():
        datasets = space.load(work.options.texts, work.step.details["purposes"])
        members = []
        planned = []
        for member in [stack.enter_context(work.member(step)) for step in work.step.members]:
            if member.product.find(member.step.key) or _was_killed_at_its_end(member):
                continue
            with _leaving_refusals():
                stages = member.stages(**_place_to_write(member))
                planned.append((stages, stages.make_plan.run(space, datasets)))
                members.append(member)
        files = write_models(space, planned, datasets, _followers(work, datasets))
        for member, (stages, _), file in zip(members, planned, files, strict=True):
            assert stages.write_gguf.recipe
            coverage = datasets.coverage if "calibration" in stages.load_texts.purposes else None
            _finish_model(member, replace(file, coverage=coverage), stages.write_gguf.recipe)


def _relabel(work: _Work) -> None:
    step = work.step
    product = work.product
    output = work.options.output
    projector = work.projector.name if work.projector else None
    path = product.work / step.key / step.arguments["output"]
    destination = Destination(path, (), True, output.splitting, output.modelfile, projector, output.system)
    donor = donor_of(step, product)
    files, size = relabel(step, work.space.source, product, destination)
    facts = donor.receipt()["facts"]
    figures = donor.metrics(step.details["validation_key"])
    product.note_placed()
    work.finish(files, facts | {"size": size}, lineage=step.details["lineage"], rounded=donor.rounded())
    if figures:
        product.save_metrics(step.details["validation_key"], figures)
    product.begin(step.key)  # which removes what the earlier key has left


def _relabel_members(work: _Work) -> None:
    """Copying and hashing leave Python's lock, so several files go side by side."""

    def relabel_one(step: Step) -> None:
        with work.member(step) as member, _leaving_refusals(InputError):
            if not member.product.find(step.key):
                _relabel(member)

    with ThreadPoolExecutor(work.space.threads) as pool:
        list(pool.map(relabel_one, work.step.members))


def _score(work: _Work) -> None:
    product = work.product
    key = work.step.key
    if product.metrics(key):
        return
    shards = local_copies(product, work.step.repo)
    datasets = work.load("validation")
    scorer = find_scorer(work.options.validation.scorer)
    reference = work.space.reference(datasets, thorough=work.options.gate.counts_replies, scorer=scorer)
    metrics = reference.evaluate(read_gguf(shards[0]))
    more = {"sample": datasets.sample, "acceptance": own_acceptance(work.space, shards[0], datasets)}
    require_unchanged(work.step.inputs, work.space.source)
    figures = metrics.figures | {name: asdict(each) for name, each in more.items() if each}
    if work.options.texts.validation and datasets.validation_names == (BUILT_IN,):
        figures["validation_text"] = BUILT_IN  # the given text had no replies to score
    product.save_metrics(key, figures)


_ACTIONS = {
    "download": _download,
    "measure": _measure,
    "imatrix": _imatrix,
    "mmproj": _mmproj,
    "mtp": _mtp,
    "write": _write,
    "round": _round,
    "relabel": _relabel,
    "relabel together": _relabel_members,
    "score": _score,
}


def _with_gpus_it_can_use(step: Step) -> Step:
    """Only rounding divides its work among GPUs, so any other step gets the first of its GPUs."""
    if step.action in ("write", "round"):
        return step
    first = listed_devices(step.arguments["device"])[0]
    return replace(step, arguments=step.arguments | {"device": first})


def perform(step: Step) -> None:
    step = _with_gpus_it_can_use(step)
    product = _product_of(step)
    if not product.folder.is_dir():
        raise InputError(
            f"this machine does not see {product.folder}",
            "Workers need the job's files, its output and the cache at the same paths.",
        )
    with locked(product.work / "lock", step.name):  # a worker can outlive the run that gave it this step
        if step.action in ("write", "relabel") and product.find(step.key):
            return
        options = QuantizeOptions(step.arguments)
        resources = options.resources
        if step.job_memory is not None:
            resources = within_job(resources, step.job_memory)
        with Workspace(options.open_source(), resources) as space:
            require_unchanged(step.inputs, space.source)
            _ACTIONS[step.action](_Work(step, options, space, product))
