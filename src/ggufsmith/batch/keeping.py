"""The files that earlier runs made in a model's folder, which several `-t` add to and never make again."""

from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.errors import listing
from ggufsmith.base.progress import log
from ggufsmith.base.records import read_record, write_record
from ggufsmith.batch.job import JobModel, Variant
from ggufsmith.batch.products import Checksums, Product
from ggufsmith.batch.settings import GATE, TARGETS, Options, without
from ggufsmith.formats.plan import MEASURED
from ggufsmith.quant.target import DEFAULT_PRESET

_ORIGIN = "origin.json"


@dataclass(frozen=True)
class Earlier:
    """A file of an earlier run. `arguments` made it, and `repo` and `private` are those of that run's job.

    It has `other_settings` if that job's settings for the model were not this run's.
    """

    variant: Variant
    product: Product
    arguments: Options
    other_settings: bool
    repo: str
    private: bool | None


def record_origin(
    product: Product, model: JobModel, variant: Variant, arguments: Options, source_key: str
) -> None:
    """Notes beside a file's receipt what a later run needs to list the file."""
    write_record(
        product.work / _ORIGIN,
        key=product.receipt()["key"],
        source_key=source_key,
        settings=model.options,
        options=variant.options,
        arguments=arguments,
        repo=model.repo,
        private=model.private,
    )


def _with_target(options: Options, product: Product) -> Options:
    """A job's default file has no target, and needs one to be listed among others."""
    if options.keys() & TARGETS.keys():
        return options
    measured = product.receipt()["facts"]["types"] == MEASURED
    return options | {"preset": DEFAULT_PRESET} | ({"types": MEASURED} if measured else {})


def _earlier(label: str, product: Product, model: JobModel, source_key: str) -> Earlier | None:
    origin = read_record(product.work / _ORIGIN)
    if origin.get("source_key") != source_key or not product.find(origin["key"]):
        return None
    other_settings = origin["settings"] != model.options
    outdated = GATE if other_settings else ()  # a gate holds only for the text that it evaluated
    return Earlier(
        Variant(label, _with_target(without(origin["options"], *outdated), product)),
        product,
        without(origin["arguments"], *outdated),
        other_settings,
        origin["repo"],
        origin["private"],
    )


def earlier_files(model: JobModel, folder: Path, source_key: str, checksums: Checksums) -> list[Earlier]:
    """The files of this model in the folder that are not among its variants."""
    listed = {variant.label.casefold() for variant in model.variants}
    found = []
    foreign = []
    for work in sorted(Product(folder, "files").work.glob("*"), key=lambda path: path.name):
        repo = model.repo if model.names_repo else read_record(work / _ORIGIN).get("repo", model.repo)
        product = Product(folder, f"files/{work.name}", checksums(repo))
        if work.name.casefold() in listed or not product.own(folder):
            continue
        if earlier := _earlier(work.name, product, model, source_key):
            found.append(earlier)
        else:
            foreign.append(work.name)
    if foreign:
        log.warning(
            f"{folder} has {listing(foreign)} from another model or another version of ggufsmith; "
            "the card lists such a file only once it is made again"
        )
    return found
