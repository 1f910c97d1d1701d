"""What report.json and the card say of a model's files. It holds no name from this machine, and no time."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ggufsmith.arch.registry import FAMILIES, is_encoder, is_reranker
from ggufsmith.base.progress import log
from ggufsmith.batch.card import Report
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.batch.reproducing import command, job_text, unpublished_inputs
from ggufsmith.batch.tags import tag_of
from ggufsmith.convert.hub import HubModel, hub_commit
from ggufsmith.evaluate.gate import lost_model
from ggufsmith.evaluate.plot import UNROUNDED
from ggufsmith.evaluate.score import Metrics
from ggufsmith.formats.gguf_reader import unsharded_name
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import stated_differences
from ggufsmith.quant.fitting import least_memory

_TERMS = "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*"
# Of those, the names that cannot be of a licence key, or of someone's notes.
_DOCUMENT = re.compile(
    r"(licen[cs]e|notice|copying|use_policy)"
    r"([-_.](model|weights|code|data|agreement|apache|mit|bsd|cc|by|nc|sa|[al]?gpl|llama|gemma|qwen|v?\d\d?)\d?)*"
    r"(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_HUB = "https://huggingface.co/"
_LICENSE_KEYS = {"license": "", "license_name": ".name", "license_link": ".link"}


@cache
def _version() -> str:
    from importlib.metadata import version

    return version("ggufsmith")


def license_files(plan: ModelPlan) -> dict[str, Path]:
    """The checkpoint's, and then those of an adapter's base. What lies beside a GGUF may be another's. A
    link could publish any file of this machine, and is followed only in the Hub's cache, which needs them."""
    folders = [plan.place.repository.download(_TERMS) if isinstance(plan.place, HubModel) else plan.place]
    for config in (file for file in plan.source.files if file.name == "config.json"):
        if config.parent not in folders:
            hub = hub_commit(config)
            folders.append(HubModel(*hub).download(_TERMS) if hub else config.parent)
    found: dict[str, Path] = {}
    for path in (
        path for folder in folders for pattern in _TERMS for path in sorted(folder.glob(pattern), key=str)
    ):
        if _DOCUMENT.fullmatch(path.name) and path.is_file() and (hub_commit(path) or not path.is_symlink()):
            found.setdefault(f"BASE-{path.name}" if path.name in found else path.name, path)
        else:
            log.warning(f"{path} is not taken for a licence, and is not published")
    return found


def _filename(item: Item) -> str:
    return unsharded_name(item.files[0].name)


def _entry(plan: ModelPlan, item: Item, source: str, ready: list[Item]) -> dict[str, Any]:
    receipt = item.product.receipt()
    figures = item.product.metrics(plan.validation_key)
    imatrix = plan.imatrix.filename if plan.imatrix else ""
    return {
        "name": item.label,
        "tag": tag_of(item.label, item.files[0].name, (each.files[0].name for each in ready)),
        **receipt["facts"],
        "sha256": {path.name: receipt["files"][path.name] for path in item.files},
        **figures,
        "warning": lost_model(Metrics.of(figures)),
        "command": command(item.arguments, source, _filename(item), imatrix),
    }


def _side_file(item: Item) -> dict[str, Any]:
    receipt = item.product.receipt()
    return {"name": item.files[0].name, **receipt["facts"], "sha256": receipt["files"]}


def _task(plan: ModelPlan) -> str:
    """The model's task, by the Hub's name for it."""
    if is_encoder(plan.source):
        return "text-ranking" if is_reranker(plan.source) else "feature-extraction"
    return "image-text-to-text" if plan.projector and not plan.projector.failure else "text-generation"


def _source(plan: ModelPlan) -> str:
    place = plan.place
    return (
        place.label if isinstance(place, HubModel) else plan.model.name + (".gguf" if place.is_file() else "")
    )


def public_job(plan: ModelPlan, ready: list[Item]) -> str:
    """The job file that is published, for the files that are."""
    model = replace(plan.model, variants=tuple(item.variant for item in ready if item.variant))
    if isinstance(plan.place, HubModel):
        model = replace(model, options=model.options | {"revision": plan.place.revision})
    filenames = {item.label: _filename(item) for item in ready}
    imatrix = plan.imatrix.filename if plan.imatrix else ""
    notes = [
        f"# {item.label} was made with other settings for its model. Its command is in report.json.\n"
        for item in ready
        if item.earlier and item.earlier.other_settings
    ]
    local = isinstance(plan.place, Path)
    return "".join(notes) + job_text(model, _source(plan), filenames, imatrix, local=local)


def _texts(metadata: Metadata, key: str) -> list[str]:
    data = metadata[key].data if key in metadata else []
    return [text for text in (data if isinstance(data, list) else [data]) if isinstance(text, str)]


def _base_models(metadata: Metadata) -> list[str]:
    keys = (key for key in metadata if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key))
    return [url.removeprefix(_HUB) for key in keys for url in _texts(metadata, key) if url.startswith(_HUB)]


def _by_memory(plan: ModelPlan, files: list[dict[str, Any]]) -> dict[str, str]:
    """Each quantized file that is closer than all smaller ones, under the memory that it needs. A file that
    has lost its model is not among them."""
    chosen = dict[str, str]()
    closest = math.inf
    for file in sorted(files, key=lambda file: file["size"]) if plan.usage.context else ():
        kld = file.get("validation", {}).get("kld", -file["size"])
        if kld < closest and not file["warning"] and (file["bpw"] < UNROUNDED or not chosen):
            gib = least_memory(file["size"], plan.usage.overhead) / 2**30
            steps = 100 if gib < 1 else 10
            chosen[f"{math.ceil(gib * steps) / steps:g} GiB"] = file["name"]
            closest = kld
    return chosen


def description(plan: ModelPlan) -> dict[str, Any]:
    """The part of the report that is known before any file is made."""
    find = plan.source.metadata.find
    on_hub = plan.place if isinstance(plan.place, HubModel) else None
    return {
        "version": 1,
        "ggufsmith": _version(),
        "model": plan.model.name,
        "name": find("general.name", str) or plan.model.name,
        "source": _source(plan),
        "source_repo": on_hub.id if on_hub else None,
        "commit": on_hub.revision if on_hub else None,
        "repo": plan.model.repo,
        "base_models": _base_models(plan.source.metadata),
        "languages": _texts(plan.source.metadata, "general.languages"),
        "tags": _texts(plan.source.metadata, "general.tags"),
        "prompt_format": plan.usage.prompt_format,
        "context": plan.usage.context,
        "server_options": [*plan.usage.server_options],
        "job": f"{plan.model.name}.job.toml",
        "encoder": is_encoder(plan.source),
        "task": _task(plan),
        "in_llama_cpp": all(f.in_llama_cpp for f in FAMILIES if f.name == plan.source.metadata.architecture),
        "differences": [*stated_differences(plan.source.metadata)],
        "license": {
            key: value for key, end in _LICENSE_KEYS.items() if (value := find(f"general.license{end}", str))
        },
        "imatrix": plan.imatrix.filename if plan.imatrix and not plan.imatrix.failure else None,
    }


def make_report(plan: ModelPlan, ready: list[Item], licenses: Mapping[str, Path]) -> Report:
    files = [_entry(plan, item, _source(plan), ready) for item in ready]
    return description(plan) | {
        "by_memory": _by_memory(plan, files),
        "job_inputs": sorted({name for item in ready for name in unpublished_inputs(item.arguments)}),
        "license_files": [*licenses],
        "projector": _side_file(plan.projector) if plan.projector and plan.projector.files else None,
        **({"mtp": _side_file(plan.mtp)} if plan.mtp and plan.mtp.files else {}),
        "validation_text": (files[0].get("validation_text") if files else None) or plan.validation_text,
        "files": sorted(files, key=lambda file: -file["size"]),
        "rejected": [
            item.label for item in plan.items if item.files and item not in ready and not item.same_as
        ],
        "duplicates": {item.label: item.same_as for item in plan.items if item.same_as},
        "failed": [item.label for item in (*plan.items, plan.projector, plan.mtp) if item and item.failure],
    }
