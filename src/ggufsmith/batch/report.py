"""What report.json and the card say of a model's files. It holds no path of this machine, and no time."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ggufsmith.batch.card import Report, command
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.convert.hub import HubModel
from ggufsmith.measure.keys import hub_commit
from ggufsmith.pipeline.opening import is_encoder

_TERMS = "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*"
_LICENSE_KEYS = {"license": "", "license_name": ".name", "license_link": ".link"}


@cache
def _version() -> str:
    from importlib.metadata import version

    return version("ggufsmith")


def license_files(plan: ModelPlan) -> dict[str, Path]:
    """The checkpoint's, and then those of an adapter's base. What lies beside a GGUF may be another's. A
    link could publish any file of this machine, and is followed only in the Hub's cache, which needs them."""
    folders = [plan.place.download(_TERMS) if isinstance(plan.place, HubModel) else plan.place]
    for config in (file for file in plan.source.files if file.name == "config.json"):
        if config.parent not in folders:
            folders.append(HubModel(*hub).download(_TERMS) if (hub := hub_commit(config)) else config.parent)
    found: dict[str, Path] = {}
    for path in (path for folder in folders for pattern in _TERMS for path in sorted(folder.glob(pattern))):
        if path.is_file() and (hub_commit(path) or not path.is_symlink()):
            found.setdefault(f"BASE-{path.name}" if path.name in found else path.name, path)
    return found


def _entry(plan: ModelPlan, item: Item, source: str) -> dict[str, Any]:
    receipt = item.product.receipt()
    filename = item.files[-1].name.removesuffix(".recipe.toml") + ".gguf"
    return {
        "name": item.label,
        **receipt["facts"],
        "sha256": receipt["files"],
        **item.product.verdict(plan.validation_key),
        "command": command(item.arguments, source, filename),
    }


def make_report(plan: ModelPlan, ready: list[Item], licenses: Mapping[str, Path]) -> Report:
    place, find = plan.place, plan.source.metadata.find
    source = place.id if isinstance(place, HubModel) else Path(os.path.normpath(place)).name
    files = [_entry(plan, item, source) for item in ready]
    return {
        "version": 1,
        "ggufsmith": _version(),
        "model": plan.model.name,
        "name": find("general.name", str) or plan.model.name,
        "source": source,
        "commit": place.revision if isinstance(place, HubModel) else None,
        "encoder": is_encoder(plan.source),
        "license": {
            key: value for key, end in _LICENSE_KEYS.items() if (value := find(f"general.license{end}", str))
        },
        "license_files": [*licenses],
        "imatrix": plan.imatrix.files[0].name if plan.imatrix and plan.imatrix.files else None,
        "validation_text": plan.validation_text,
        "files": sorted(files, key=lambda file: -file["size"]),
        "rejected": [item.label for item in plan.items if item.files and item not in ready],
        "failed": [item.label for item in plan.items if item.failure],
    }
