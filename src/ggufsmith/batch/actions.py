"""What each kind of step does. Those that write no product leave their results in the cache, where the
others find them, so a file has the same bytes as from `quantize` alone."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ggufsmith.base.digests import move
from ggufsmith.base.errors import InputError
from ggufsmith.base.locks import locked
from ggufsmith.base.records import key_of
from ggufsmith.batch.gpu_groups import within_job
from ggufsmith.batch.inputs import require_unchanged
from ggufsmith.batch.products import Product
from ggufsmith.batch.steps import Step
from ggufsmith.data.datasets import Datasets
from ggufsmith.data.texts import public_name
from ggufsmith.export.writer import Destination
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import read_imatrix, write_imatrix
from ggufsmith.kernels.device_names import listed_devices
from ggufsmith.pipeline import measurements
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.preparation import prepare_stages
from ggufsmith.pipeline.projector import Projector
from ggufsmith.pipeline.quantize import plan_only, quantize
from ggufsmith.pipeline.stages import Stages
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.importance import fit_entries, for_both_layouts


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

    def finish(self, files: list[Path], facts: Mapping[str, Any]) -> None:
        try:
            require_unchanged(self.step.inputs, self.space.source)
        except InputError:
            self.product.abandon(self.step.key)
            raise
        self.product.finish(self.step.key, files, facts)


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


def _write(work: _Work) -> None:
    product = work.product
    key = work.step.key
    if product.find(key):
        return
    path = product.begin(key) / work.step.arguments["output"]
    recipe = path.with_suffix(".recipe.toml")
    place = {"output": path, "save_recipe": recipe, "force": True}
    # A model gets its name once it is complete. Without a receipt, it is of a run that was killed just then.
    killed = any(path.parent.glob("*.gguf")) and product.receipt().get("key") != key
    file = plan_only(work.space, work.stages(**place, dry_run=True)) if killed else None
    if not (file and all(path.exists() for path in file.files)):
        file = quantize(work.space, work.stages(**place))
    elif work.options.texts.calibration and file.calibration:
        file = replace(file, coverage=work.load("calibration").coverage)
    facts = {name: getattr(file, name) for name in ("preset", "size", "bpw", "types", "effort")}
    facts["calibration"] = file.calibration and public_name([file.calibration])
    facts["plan"] = key_of([(x.name, x.type + " rotated" * x.rotated) for x in file.tensors])
    if file.requires:
        facts["requires"] = file.requires
    work.finish([*file.files, recipe], facts | {"coverage": file.coverage and asdict(file.coverage)})


def _score(work: _Work) -> None:
    product = work.product
    key = work.step.key
    if product.metrics(key):
        return
    shards = [path for path in product.current() if path.suffix == ".gguf"]
    if not shards:
        raise InputError(f"a file of {product.work.name} was changed during the run", "Run the job again.")
    for path in shards:  # a run may have been killed between moving two
        if path.parent != shards[0].parent:
            move(path, shards[0].with_name(path.name))
    datasets = work.load("validation")
    reference = work.space.reference(datasets, thorough=work.options.gate.counts_replies)
    metrics = reference.evaluate(read_gguf(shards[0]))
    require_unchanged(work.step.inputs, work.space.source)
    sample = {"sample": asdict(datasets.sample)} if datasets.sample else {}
    product.save_metrics(key, metrics.figures | sample)


_ACTIONS = {
    "download": _download,
    "measure": _measure,
    "imatrix": _imatrix,
    "mmproj": _mmproj,
    "write": _write,
    "score": _score,
}


def _with_gpus_it_can_use(step: Step) -> Step:
    """Only rounding divides its work among GPUs, so any other step gets the first of its GPUs."""
    if step.action == "write":
        return step
    first = listed_devices(step.arguments["device"])[0]
    return replace(step, arguments=step.arguments | {"device": first})


def perform(step: Step) -> None:
    step = _with_gpus_it_can_use(step)
    product = Product(Path(step.folder), step.owner)
    if not product.folder.is_dir():
        raise InputError(
            f"this machine does not see {product.folder}",
            "Workers need the job's files, its output and the cache at the same paths.",
        )
    with locked(product.work / "lock", step.name):  # a worker can outlive the run that gave it this step
        options = QuantizeOptions(step.arguments)
        resources = options.resources
        if step.job_memory is not None:
            resources = within_job(resources, step.job_memory)
        with Workspace(options.open_source(), resources) as space:
            require_unchanged(step.inputs, space.source)
            _ACTIONS[step.action](_Work(step, options, space, product))
