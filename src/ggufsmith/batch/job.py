"""Job files. A setting holds for all below the table that it is in: the job, a model, or a variant."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import GgufsmithError, InputError, UnsupportedError, nearest
from ggufsmith.base.free_memory import AUTO
from ggufsmith.base.inputs import as_path, read_toml
from ggufsmith.base.options import Option, choose
from ggufsmith.base.sizes import parse_size
from ggufsmith.batch.settings import FILE, LISTS, MODEL, TARGETS, Options, read_setting, read_tables
from ggufsmith.pipeline.opening import model_name
from ggufsmith.pipeline.options import OPTIONS
from ggufsmith.quant.presets import find_preset
from ggufsmith.quant.target import DEFAULT_PRESET

_VERSION = 1
_EXAMPLE = (
    "A job needs a [[models]] table with a source = \"…\". Write Windows paths with / or in 'single quotes'."
)
_NAME = re.compile(r"\w[\w.+-]{0,99}")
_ALIASES = {
    flag.strip("-").replace("-", "_"): name
    for name, option in OPTIONS.items()
    for flag in option.flags
    if flag[:2] == "--"
}

# The keys that each table may have. Those of None hold tables.
Keys = Mapping[str, Option | None]
_TEXT = Option("", str, None)
_INHERITED: Keys = {**MODEL, **FILE, **LISTS, "variants": None, "private": Option("", bool, False)}
_JOB: Keys = {"output": _TEXT, "models": None, **_INHERITED}
_MODEL: Keys = {"source": replace(MODEL["base"], help=""), "folder": _TEXT, "repo": _TEXT, **_INHERITED}
_VARIANT: Keys = {"name": _TEXT, **TARGETS, **FILE}


@dataclass(frozen=True)
class Variant:
    """One file to make. Unless it is `named`, a budget's label is followed by the nearest preset."""

    label: str
    options: Options
    named: bool = False


@dataclass(frozen=True)
class JobModel:
    """`options` are arguments of `quantize_model` for the model, and `shared` are those that each variant
    starts from."""

    name: str
    source: str
    repo: str
    options: Options
    shared: Options
    variants: tuple[Variant, ...]
    private: bool = False


@dataclass(frozen=True)
class Job:
    output: Path
    models: tuple[JobModel, ...]


def _settings(table: Mapping[str, Any], known: Keys, where: str, folder: Path) -> Options:
    settings: Options = {}
    for given, value in table.items():
        key = _ALIASES.get(spelled := given.lower().replace("-", "_"), spelled)
        if key not in known:
            tables = {
                "before the first [[models]]": _JOB,
                "under [[models]]": _MODEL,
                "in a variant": _VARIANT,
            }
            places = [f"It belongs {place}." for place, keys in tables.items() if key in keys]
            hint = f"Did you mean {key}s?" if f"{key}s" in known else [*places, nearest(key, known)][0]
            raise InputError(f"{where} has the unknown key {given!r}", hint)
        if key in settings:
            raise InputError(f"{where} gives {key} twice", "Keep one.")
        option, label = known[key], f"{given} in {where}"
        settings[key] = read_setting(option, value, label, folder) if option else read_tables(value, label)
    for key, option in FILE.items():
        if option.choices and key in settings:
            settings[key] = choose(key, settings[key], *option.choices)
    if "ram" in settings:
        _fixed_size(settings["ram"])
    return settings


def _fixed_size(size: int | str) -> None:
    if str(size).lower() == AUTO:
        raise InputError(
            "a job's files must not depend on the memory that is free", 'Give a size, as in "8GiB".'
        )
    parse_size(size)


def _target(key: str, value: Any) -> tuple[str, Any]:
    """Its label, and the value as `quantize_model` takes it."""
    if key == "preset":
        return (find_preset(value).name,) * 2
    if key == "bpw":
        return f"{value:g}bpw", value
    if key == "recipe":
        return Path(value).name.removesuffix(".toml").removesuffix(".gguf").removesuffix(".recipe"), value
    _fixed_size(value)
    size = "".join(str(value).split())
    return f"fit{size}" if key == "fit" else size, value


def _variants(settings: Options, shared: Options, where: str, folder: Path) -> Iterator[Variant]:
    for key in TARGETS:
        for label, value in (_target(key, given) for given in settings.get(f"{key}s", ())):
            yield Variant(label, shared | {key: value})
    for table in settings.get("variants", ()):
        own = _settings(table, _VARIANT, f"a variant of {where}", folder)
        if not _NAME.fullmatch(name := own.pop("name", "")):
            raise InputError(
                f"a variant of {where} has " + (f"the name {name!r}" if name else "no name"),
                'Give it one of letters, digits and "_.+-", as in name = "Q4_K_L".',
            )
        if len(targets := [key for key in TARGETS if key in own]) != 1:
            raise InputError(
                f"the variant {name} of {where} has {' and '.join(targets) or 'nothing to be made to'}",
                f"Give it one of {', '.join(TARGETS)}.",
            )
        yield Variant(name, shared | own | {targets[0]: _target(targets[0], own[targets[0]])[1]}, named=True)
    if not settings.keys() & {*LISTS, "variants"}:
        yield Variant(DEFAULT_PRESET, shared)


def _repeated(names: list[str]) -> str | None:
    """Some disks ignore case."""
    counts = Counter(name.casefold() for name in names)
    return next((name for name in names if counts[name.casefold()] > 1), None)


def _model(table: Mapping[str, Any], defaults: Options, where: str, folder: Path) -> JobModel:
    settings = defaults | _settings(table, _MODEL, where, folder)
    if "source" not in settings:
        raise InputError(f"{where} has no source", 'Name a folder, a GGUF or a Hub id: source = "…".')
    name = settings.get("folder", model_name(settings["source"]))
    if not name or name.startswith(".") or name.endswith(".rejected") or os.sep in name or len(name) > 128:
        raise InputError(f"{name!r} cannot name the folder of {where}", 'Give it another: folder = "…".')
    shared = {key: settings[key] for key in FILE if key in settings}
    if not (variants := tuple(_variants(settings, shared, where, folder))):
        raise InputError(f"{where} has no file to make", 'List some: presets = ["Q4_K_M"].')
    if label := _repeated([variant.label for variant in variants]):
        raise InputError(f"{where} has two files named {label}", "Drop one, or make it a named variant.")
    options = {key: settings[key] for key in MODEL if key in settings}
    if "folder" in settings and Path(settings["source"]).is_absolute() and Path(settings["source"]).is_dir():
        options.setdefault("name", name)  # the source's own may be private
    repo = settings.get("repo", re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-") + "-GGUF")
    return JobModel(name, settings["source"], repo, options, shared, variants, settings.get("private", False))


def job_of(content: Options, folder: Path) -> Job:
    """Its paths start at `folder`, and are made absolute."""
    settings = _settings(content, _JOB, "the job", folder)
    defaults = {key: settings[key] for key in _INHERITED if key in settings}
    tables = enumerate(settings.get("models", ()), 1)
    if not (models := tuple(_model(table, defaults, f"model {n}", folder) for n, table in tables)):
        raise InputError("the job has no models", _EXAMPLE)
    if name := _repeated([model.name for model in models]):
        raise InputError(f"two models would share the folder {name}", 'Give one another: folder = "…".')
    return Job(folder / as_path(settings.get("output", "quants")), models)


def read_job(path: Path) -> Job:
    content = read_toml(path, _EXAMPLE)
    if (version := str(content.pop("version", _VERSION))) != str(_VERSION):
        raise UnsupportedError(f"{path} is a job of version {version}, not {_VERSION}", "Upgrade ggufsmith.")
    try:
        return job_of(content, path.absolute().parent)
    except GgufsmithError as error:
        raise InputError(f"{path}: {error}", error.hint) from error
