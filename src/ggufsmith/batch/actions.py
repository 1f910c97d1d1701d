"""What each kind of step does. Those that write no product leave their results in the cache, where the
others find them, so a file has the same bytes as from `quantize` alone."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from ggufsmith.base.digests import move
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import reading
from ggufsmith.base.locks import locked
from ggufsmith.base.outputs import write_atomically
from ggufsmith.batch.products import Product
from ggufsmith.batch.steps import Step
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix_file import read_imatrix, write_imatrix
from ggufsmith.pipeline.options import dataset_names
from ggufsmith.pipeline.order import make_order
from ggufsmith.pipeline.quantize import carry_out
from ggufsmith.pipeline.request import Request, open_source, open_trial
from ggufsmith.quant.importance import fit_entries


def _download(request: Request, product: Product, key: str) -> None:
    next(iter(open_source(request).tensors.values())).read(0, 1)


def _text(request: Request, product: Product, key: str) -> None:
    """The key is the text's purpose."""
    with open_trial(request, open_source(request), [key]):
        pass


def _imatrix(request: Request, product: Product, key: str) -> None:
    source, path = open_source(request), product.begin(key) / str(request.output)
    if request.imatrix:
        fit_entries(read_imatrix(given := Path(request.imatrix)), source.tensors)
        with reading(given):
            write_atomically(path, given.read_bytes())
    else:
        with open_trial(request, source, ["calibration"]) as trial:
            write_imatrix(trial.cached_imatrix(dataset_names(request.paths("calibration"))), path)
    product.finish(key, [path], {})


def _hessians(request: Request, product: Product, key: str) -> None:
    with open_trial(request, open_source(request), ["calibration"]) as trial:
        trial.store_hessians()


def _costs(request: Request, product: Product, key: str) -> None:
    with open_trial(request, open_source(request), ["calibration"]) as trial:
        trial.costs(feedback=request.chosen_effort != "fast")


def _reference(request: Request, product: Product, key: str) -> None:
    with open_trial(request, open_source(request), ["validation"]) as trial:
        trial.run_reference()


def _write(request: Request, product: Product, key: str) -> None:
    if product.find(key):
        return
    path, source = product.begin(key) / str(request.output), open_source(request)
    recipe = path.with_suffix(".recipe.toml")
    request = replace(request, output=path, save_recipe=recipe, force=True)
    killed = recipe.exists() and product.receipt().get("key") != key  # perhaps between a file and its receipt
    file = carry_out(make_order(replace(request, dry_run=True), source)) if killed else None
    if not (file and all(path.exists() for path in file.files)):
        file = carry_out(make_order(request, source))
    facts = {name: getattr(file, name) for name in ("preset", "size", "bpw", "effort", "calibration")}
    product.finish(key, [*file.files, recipe], facts)


def _score(request: Request, product: Product, key: str) -> None:
    if product.verdict(key):
        return
    if not (files := product.current()):
        raise InputError(f"a file of {product.work.name} was changed during the run", "Run the job again.")
    for path in files:  # a run may have been killed between moving two shards
        if path.parent != files[0].parent:
            move(path, files[0].with_name(path.name))
    with open_trial(request, open_source(request), ["validation"]) as trial:
        score, similarity = trial.judge(read_gguf(files[0]))
    figures = {"validation": score, "similarity": similarity}
    product.judge(key, {name: asdict(found) for name, found in figures.items() if found})


_ACTIONS: dict[str, Callable[[Request, Product, str], None]] = {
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
        _ACTIONS[step.action](Request(**step.arguments), product, step.key)
