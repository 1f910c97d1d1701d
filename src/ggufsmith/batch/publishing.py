"""Completes a model's folder: the licence, the report, the plot, the card and the checksums."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import listing
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.progress import log
from ggufsmith.base.store import key_of, read_record, write_record
from ggufsmith.batch.card import PLOT, model_card
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.batch.products import Product
from ggufsmith.batch.report import license_files, make_report
from ggufsmith.pipeline.plot import Point, plot

_CARD, _REPORT, _SUMS = "README.md", "report.json", "SHA256SUMS"


class _Papers:
    """The small files of a folder. Each is a product of its own."""

    def __init__(self, folder: Path, force: bool) -> None:
        self._folder, self._force = folder, force
        self.names: list[str] = []

    def put(self, name: str, inputs: object, content: Callable[[], bytes]) -> None:
        product, key = Product(self._folder, f"papers/{name}"), key_of(inputs)
        if not (files := product.find(key)):
            if not self._force:
                product.refuse_foreign([name])
            write_atomically(path := product.begin(key) / name, content())
            product.finish(key, files := [path], {})
        product.place(files, self._folder)
        self.names.append(name)

    def put_card(self, text: str) -> None:
        """People add to a card by hand."""
        product, path = Product(self._folder, f"papers/{_CARD}"), self._folder / _CARD
        ours = read_record(product.work / "written.json").get("sha256", [])
        if path.exists() and not self._force and file_digest(path) not in ours:
            log.warning(f"{path} was written or changed by hand, and is kept; --force replaces it")
            return
        if (digest := hashlib.sha256(text.encode()).hexdigest()) not in ours:
            product.work.mkdir(parents=True, exist_ok=True)
            write_record(product.work / "written.json", sha256=[*ours, digest])
        self.put(_CARD, text, text.encode)

    def withdraw(self, *names: str) -> None:
        """Those that are as they were written."""
        for product in (Product(self._folder, f"papers/{name}") for name in names):
            if product.current():
                product.place([], self._folder)


def publish(plan: ModelPlan, *, force: bool) -> bool:
    """Whether the folder has a file to publish."""
    folder, papers = plan.folder, _Papers(plan.folder, force)
    if not (ready := [item for item in plan.items if item.files and item.files[0].parent == folder]):
        if not any(item.failure for item in plan.items):  # they would describe files that are gone
            papers.withdraw(_CARD, _REPORT, _SUMS, PLOT)
        return False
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
    made = [*ready, *filter(None, [plan.imatrix])]
    names = sorted([*papers.names, *(path.name for item in made for path in item.files)])
    sums = "".join(f"{file_digest(folder / name)}  {name}\n" for name in names)
    papers.put(_SUMS, sums, partial(os.fsencode, sums))
    papers.put_card(model_card(report))
    if others := sorted({path.name for path in folder.glob("*.gguf")} - {*names}):
        log.warning(
            f"{folder} also holds {listing(others)}, which the card leaves out, and an upload would not"
        )
    return True
