"""Completes a model's folder: the licence, the report, the plot, the card and the checksums."""

import glob
import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import listing
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of
from ggufsmith.batch.card import PLOT, model_card
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.batch.products import Product
from ggufsmith.batch.report import license_files, make_report
from ggufsmith.evaluate.plot import Point, plot

_CARD, _REPORT, _SUMS = "README.md", "report.json", "SHA256SUMS"


class _Papers:
    """The small files of a folder. Each is a product of its own. `names` are those that are as the job made
    them."""

    def __init__(self, folder: Path, force: bool) -> None:
        self._folder, self._force = folder, force
        self.names: list[str] = []

    def put(self, name: str, inputs: object, content: Callable[[], bytes]) -> None:
        product, key = Product(self._folder, f"papers/{name}"), key_of(inputs)
        if not (files := product.find(key)):
            write_atomically(path := product.begin(key) / name, content())
            product.finish(key, files := [path], {})
        self.names += [path.name for path in product.place(files, self._folder, force=self._force)]

    def withdraw(self, *names: str) -> None:
        for name in names:
            for path in Product(self._folder, f"papers/{name}").own(self._folder):
                path.unlink()


def publish(plan: ModelPlan, *, force: bool) -> list[str]:
    """Gives the names of the files to upload, if the folder has a model to publish."""
    folder, papers = plan.folder, _Papers(plan.folder, force)
    if not (ready := [item for item in plan.items if item.files and item.files[0].parent == folder]):
        if not any(item.failure or item.product.own(folder) for item in plan.items):
            papers.withdraw(_CARD, _REPORT, _SUMS, PLOT)  # they describe files that are gone
        return []
    licenses = license_files(plan)
    for name, path in licenses.items():
        papers.put(name, file_digest(path), path.read_bytes)
    report = make_report(plan, ready, licenses)
    if not (licenses or report["license"]):
        log.warning(f"{plan.source.label} states no licence; find out whether you may publish it")
    papers.put(_REPORT, report, lambda: f"{json.dumps(report, indent=2)}\n".encode())
    points = [
        Point(file["name"], file["size"], file["validation"]["kld"])
        for file in report["files"]
        if "validation" in file
    ]
    if points:
        papers.put(PLOT, [*map(asdict, points)], partial(plot, plan.model.name, points, "png"))
    else:
        papers.withdraw(PLOT)
    made = [path.name for item in (*ready, plan.imatrix, plan.projector) if item for path in item.files]
    sums = "".join(f"{file_digest(folder / name)}  {name}\n" for name in sorted(papers.names + made))
    papers.put(_SUMS, sums, partial(os.fsencode, sums))
    papers.put(_CARD, card := model_card(report), card.encode)
    names = sorted({*papers.names, *made, _CARD})  # people add to a card in order to publish it
    if others := sorted({path.name for path in folder.glob("[!.]*")} - {*names}):
        log.warning(f"{folder} also holds {listing(others)}, which the upload leaves out")
    return names


def upload_command(plan: ModelPlan, names: Sequence[str]) -> str:
    listed = (word for name in names for word in ("--include", glob.escape(name)))
    return shlex.join(["hf", "upload", plan.model.repo, str(plan.folder), ".", *listed])
