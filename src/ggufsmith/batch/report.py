"""What report.json and the card say of a model's files. It holds no name from this machine, and no time."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ggufsmith.arch.registry import FAMILIES, is_encoder, is_reranker
from ggufsmith.base.progress import log
from ggufsmith.batch.card import Report, command
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.convert.hub import HubModel, hub_commit
from ggufsmith.formats.gguf_reader import SHARD_SUFFIX
from ggufsmith.formats.original import stated_differences

_TERMS = "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*"
# Of those, the names that cannot be of a licence key, or of someone's notes.
_DOCUMENT = re.compile(
    r"(licen[cs]e|notice|copying|use_policy)"
    r"([-_.](model|weights|code|data|agreement|apache|mit|bsd|cc|by|nc|sa|[al]?gpl|llama|gemma|qwen|v?\d\d?)\d?)*"
    r"(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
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
        if _DOCUMENT.fullmatch(path.name) and path.is_file() and (hub_commit(path) or not path.is_symlink()):
            found.setdefault(f"BASE-{path.name}" if path.name in found else path.name, path)
        else:
            log.warning(f"{path} is not taken for a licence, and is not published")
    return found


def _entry(plan: ModelPlan, item: Item, source: str) -> dict[str, Any]:
    receipt = item.product.receipt()
    filename = SHARD_SUFFIX.sub(".gguf", item.files[0].name)
    imatrix = plan.imatrix.filename if plan.imatrix else ""
    return {
        "name": item.label,
        **receipt["facts"],
        "sha256": {path.name: receipt["files"][path.name] for path in item.files},
        **item.product.verdict(plan.validation_key),
        "command": command(item.arguments, source, filename, imatrix),
    }


def _projector(item: Item) -> dict[str, Any]:
    receipt = item.product.receipt()
    return {"name": item.files[0].name, **receipt["facts"], "sha256": receipt["files"]}


def _task(plan: ModelPlan) -> str:
    """By the Hub's name for it."""
    if is_encoder(plan.source):
        return "text-ranking" if is_reranker(plan.source) else "feature-extraction"
    return "image-text-to-text" if plan.projector else "text-generation"


def make_report(plan: ModelPlan, ready: list[Item], licenses: Mapping[str, Path]) -> Report:
    place, find = plan.place, plan.source.metadata.find
    source = (
        place.id if isinstance(place, HubModel) else plan.model.name + (".gguf" if place.is_file() else "")
    )
    files = [_entry(plan, item, source) for item in ready]
    return {
        "version": 1,
        "ggufsmith": _version(),
        "model": plan.model.name,
        "name": find("general.name", str) or plan.model.name,
        "source": source,
        "commit": place.revision if isinstance(place, HubModel) else None,
        "encoder": is_encoder(plan.source),
        "task": _task(plan),
        "in_llama_cpp": all(f.in_llama_cpp for f in FAMILIES if f.name == plan.source.metadata.architecture),
        "differences": [*stated_differences(plan.source.metadata)],
        "license": {
            key: value for key, end in _LICENSE_KEYS.items() if (value := find(f"general.license{end}", str))
        },
        "license_files": [*licenses],
        "imatrix": plan.imatrix.files[0].name if plan.imatrix and plan.imatrix.files else None,
        "projector": _projector(plan.projector) if plan.projector and plan.projector.files else None,
        "validation_text": plan.validation_text,
        "files": sorted(files, key=lambda file: -file["size"]),
        "rejected": [item.label for item in plan.items if item.files and item not in ready],
        "failed": [item.label for item in (*plan.items, plan.projector) if item and item.failure],
    }
