"""What each kind of step does. Those that write no product leave their results in the cache, where the
others find them, so a file has the same bytes as from `quantize` alone."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggufsmith.base.digests import move
from ggufsmith.base.errors import InputError
from ggufsmith.base.locks import locked
from ggufsmith.batch.inputs import require_unchanged
from ggufsmith.batch.products import Product
from ggufsmith.batch.steps import Step
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix_file import read_imatrix, write_imatrix
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.options import public_name
from ggufsmith.pipeline.order import make_order
from ggufsmith.pipeline.quantize import carry_out
from ggufsmith.pipeline.request import Request, open_source, open_trial
from ggufsmith.quant.importance import fit_entries, for_both_layouts

if TYPE_CHECKING:
    from ggufsmith.pipeline.trial import Trial


@dataclass(frozen=True)
class _Work:
    step: Step
    request: Request
    source: WeightSource
    product: Product

    def trial(self, *purposes: str) -> AbstractContextManager["Trial"]:
        return open_trial(self.request, self.source, purposes)

    def finish(self, files: list[Path], facts: Mapping[str, Any]) -> None:
        try:
            require_unchanged(self.step.inputs, self.source)
        except InputError:
            self.product.abandon(self.step.key)
            raise
        self.product.finish(self.step.key, files, facts)


def _download(work: _Work) -> None:
    next(iter(work.source.tensors.values())).read(0, 1)


def _text(work: _Work) -> None:
    """The key is the text's purpose."""
    with work.trial(work.step.key):
        pass


def _imatrix(work: _Work) -> None:
    request, path = work.request, work.product.begin(work.step.key) / str(work.request.output)
    if request.imatrix:
        fit_entries(imatrix := read_imatrix(Path(request.imatrix)), work.source.tensors)
        imatrix = replace(imatrix, datasets=(public_name(imatrix.datasets),))
    else:
        with work.trial("calibration") as trial:
            imatrix = trial.cached_imatrix()
    write_imatrix(for_both_layouts(imatrix, work.source.metadata.architecture), path)
    work.finish([path], {})


def _hessians(work: _Work) -> None:
    with work.trial("calibration") as trial:
        trial.store_hessians()


def _costs(work: _Work) -> None:
    with work.trial("calibration") as trial:
        trial.costs(feedback=work.request.chosen_effort != "fast")


def _reference(work: _Work) -> None:
    with work.trial("validation") as trial:
        trial.run_reference()


def _write(work: _Work) -> None:
    product, key = work.product, work.step.key
    if product.find(key):
        return
    path = product.begin(key) / str(work.request.output)
    recipe = path.with_suffix(".recipe.toml")
    request = replace(work.request, output=path, save_recipe=recipe, force=True)
    killed = recipe.exists() and product.receipt().get("key") != key  # perhaps between a file and its receipt
    file = carry_out(make_order(replace(request, dry_run=True), work.source)) if killed else None
    if not (file and all(path.exists() for path in file.files)):
        file = carry_out(make_order(request, work.source))
    elif request.texts.calibration and file.calibration:
        with work.trial("calibration") as trial:
            file = replace(file, coverage=trial.coverage)
    facts = {name: getattr(file, name) for name in ("preset", "size", "bpw", "effort")}
    facts["calibration"] = file.calibration and public_name([file.calibration])
    work.finish([*file.files, recipe], facts | {"coverage": file.coverage and asdict(file.coverage)})


def _score(work: _Work) -> None:
    product, key = work.product, work.step.key
    if product.verdict(key):
        return
    if not (shards := [path for path in product.current() if path.suffix == ".gguf"]):
        raise InputError(f"a file of {product.work.name} was changed during the run", "Run the job again.")
    for path in shards:  # a run may have been killed between moving two
        if path.parent != shards[0].parent:
            move(path, shards[0].with_name(path.name))
    with work.trial("validation") as trial:
        score, similarity = trial.judge(read_gguf(shards[0]))
    require_unchanged(work.step.inputs, work.source)
    figures = {"validation": score, "similarity": similarity}
    product.judge(key, {name: asdict(found) for name, found in figures.items() if found})


_ACTIONS: dict[str, Callable[[_Work], None]] = {
    action.__name__[1:]: action
    for action in (_download, _text, _imatrix, _hessians, _costs, _reference, _write, _score)
}


def perform(step: Step) -> None:
    product = Product(Path(step.folder), step.owner)
    if not product.folder.is_dir():
        raise InputError(
            f"this machine does not see {product.folder}",
            "Workers need the job's files, its output and the cache at the same paths.",
        )
    with locked(product.work / "lock", step.name):  # a worker can outlive the run that gave it this step
        source = open_source(request := Request(**step.arguments))
        require_unchanged(step.inputs, source)
        _ACTIONS[step.action](_Work(step, request, source, product))
