"""Completes a model's folder: the licence, the report, the plot, the card and the checksums."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import listing
from ggufsmith.base.inputs import read_text
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of
from ggufsmith.batch.card import PLOT, model_card
from ggufsmith.batch.front_matter import front_matter
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.merging import merged
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.batch.products import Product
from ggufsmith.batch.report import description, license_files, make_report, public_job
from ggufsmith.batch.settings import FORM
from ggufsmith.evaluate.plot import Point, plot
from ggufsmith.quant.presets import PRESETS

_CARD = "README.md"
_REPORT = "report.json"
_SUMS = "SHA256SUMS"


class _Sidecars:
    """The sidecar files of a model's folder, each a product of its own.

    `names` are those of the files that are as the job made them.
    """

    def __init__(self, folder: Path, force: bool) -> None:
        self._folder = folder
        self._force = force
        self.names: list[str] = []

    def _product(self, name: str) -> Product:
        return Product(self._folder, f"papers/{name}")

    def put(self, name: str, inputs: object, content: Callable[[], bytes], *, quiet: bool = False) -> None:
        product = self._product(name)
        key = key_of(inputs)
        files = product.find(key)
        if not files:
            path = product.begin(key) / name
            write_atomically(path, content())
            files = [path]
            product.finish(key, files, {})
        self.names += [
            path.name for path in product.place(files, self._folder, force=self._force, quiet=quiet)
        ]

    def _card_before_edits(self) -> str | None:
        """The job's copy of its last card, if the user has written in the folder's since."""
        product = self._product(_CARD)
        if self._force or not product.was_changed(self._folder / _CARD):
            return None
        return next(map(read_text, product.current()), None)

    def card_after(self, card: str) -> str:
        """The text that the folder's card will have, once the job's is `card`."""
        path = self._folder / _CARD
        old = self._card_before_edits()
        if old is not None:
            return merged(read_text(path), old, card)[0]
        is_ours = path in self._product(_CARD).own(self._folder)
        return read_text(path) if path.is_file() and not (is_ours or self._force) else card

    def put_card(self, card: str) -> None:
        """People add to a card before they publish it. The job's copy of the last tells what they added."""
        path = self._folder / _CARD
        old = self._card_before_edits()
        if old is not None and old != card:
            text, kept = merged(read_text(path), old, card)
            write_atomically(path, text.encode())
            for paragraph in kept:
                log.warning(f"{path} keeps your version of {paragraph[:40]!r}…, which is now out of date")
        self.put(_CARD, card, card.encode, quiet=old is not None)

    def withdraw(self, *names: str) -> None:
        for name in names:
            for path in self._product(name).own(self._folder):
                path.unlink()


def _identity(item: Item) -> str:
    """Files of one model have the same weights if they have the same types, rounded in the same way."""
    facts = item.product.receipt()["facts"]
    form = [item.arguments.get(key) for key in (*FORM, "imatrix")]
    return key_of(facts["plan"], facts["effort"], facts["calibration"], form)


def _is_uploaded(item: Item) -> bool:
    return item.files[0].name in item.product.on_hub


def _ready(plan: ModelPlan) -> list[Item]:
    return [item for item in plan.items if item.files and item.files[0].parent == plan.folder]


def is_to_be_published(plan: ModelPlan, item: Item) -> bool:
    """Whether a file that was just placed is a model's, passed its gate, and repeats no uploaded one."""
    ready = _ready(plan)
    if item not in ready:
        return False
    twins = [other for other in ready if other is not item and _identity(other) == _identity(item)]
    return _is_uploaded(item) or not any(map(_is_uploaded, twins))


def _distinct(ready: list[Item]) -> list[Item]:
    """Of equal files, one that is on the Hub stays, or else one whose name other programs know."""
    first: dict[str, Item] = {}
    for item in sorted(ready, key=lambda item: (not _is_uploaded(item), item.label not in PRESETS)):
        earlier = first.setdefault(_identity(item), item)
        if earlier is not item:
            item.same_as = earlier.label
            log.info(f"{item.label} has the same weights as {earlier.label}, and is not published")
    return [item for item in ready if not item.same_as]


def _withdraw_modelfiles(ready: list[Item]) -> None:
    """Removes the Modelfiles of a model whose projector failed. The job keeps its own copies."""
    for item in ready:
        for path in [path for path in item.files if path.suffix == ".Modelfile"]:
            path.unlink()
            item.files.remove(path)


def card_ahead(plan: ModelPlan, *, force: bool) -> str:
    """A card with the front matter that the folder's will have, before any file is made."""
    return _Sidecars(plan.folder, force).card_after(f"{front_matter(description(plan))}\n")


def publish(plan: ModelPlan, *, force: bool) -> list[str]:
    """Gives the names of the files to upload, if the folder has a model to publish."""
    folder = plan.folder
    sidecars = _Sidecars(plan.folder, force)
    ready = _ready(plan)
    if not ready:
        if not any(item.failure or item.product.own(folder) for item in plan.items):
            # The files that these describe are gone.
            sidecars.withdraw(_CARD, _REPORT, _SUMS, PLOT, f"{plan.model.name}.job.toml")
        return []
    if plan.projector and plan.projector.failure:
        _withdraw_modelfiles(ready)
    licenses = license_files(plan)
    ready = _distinct(ready)
    for name, path in licenses.items():
        sidecars.put(name, file_digest(path), path.read_bytes)
    report = make_report(plan, ready, licenses)
    if not (licenses or report["license"]):
        log.warning(f"{plan.source.label} states no licence; find out whether you may publish it")
    sidecars.put(_REPORT, report, lambda: f"{json.dumps(report, indent=2)}\n".encode())
    job = public_job(plan, ready)
    sidecars.put(report["job"], job, job.encode)
    points = [
        Point(file["name"], file["size"], file["validation"]["kld"], file["bpw"])
        for file in report["files"]
        if "validation" in file
    ]
    if points:
        sidecars.put(PLOT, [*map(asdict, points)], partial(plot, plan.model.name, points, "png"))
    else:
        sidecars.withdraw(PLOT)
    made = {}
    for item in filter(None, (*ready, plan.imatrix, plan.projector, plan.mtp)):
        made.update({path.name: item.product.receipt()["files"][path.name] for path in item.files})
    digests = {name: file_digest(folder / name) for name in sidecars.names} | made
    sums = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    sidecars.put(_SUMS, sums, partial(os.fsencode, sums))
    sidecars.put_card(model_card(report))
    names = sorted({*sidecars.names, *made, _CARD})
    duplicates = {path.name for item in plan.items if item.same_as for path in item.files}
    if others := sorted({path.name for path in folder.glob("[!.]*")} - {*names} - duplicates):
        log.warning(f"{folder} also holds {listing(others)}, which the upload leaves out")
    return names
