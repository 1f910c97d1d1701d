"""Job files. A setting holds for all below the table that it is in: the job, a model, or a variant."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ggufsmith.base.errors import GgufsmithError, InputError, UnsupportedError, nearest
from ggufsmith.base.free_memory import AUTO, listed_sizes
from ggufsmith.base.inputs import as_path, read_toml
from ggufsmith.base.options import Option, choose
from ggufsmith.base.sizes import parse_size
from ggufsmith.base.system import host
from ggufsmith.batch.applying import SettingUse, applicable, applicable_to_any, is_local
from ggufsmith.batch.settings import (
    BUDGETS,
    FILE,
    LISTS,
    MODEL,
    TARGETS,
    Options,
    Table,
    read_setting,
    read_tables,
    without,
)
from ggufsmith.batch.tags import RECIPE_LABEL, distinct_label, target_label
from ggufsmith.convert.hub_gguf import matches
from ggufsmith.pipeline.opening import model_name
from ggufsmith.pipeline.options import OPTIONS
from ggufsmith.quant.presets import PRESETS, find_preset
from ggufsmith.quant.target import DEFAULT_PRESET

_VERSION = 1
_EXAMPLE = (
    "A job needs a [[models]] table with a source = \"…\". Write Windows paths with / or in 'single quotes'."
)
_NAME = re.compile(r"\w[\w.+-]{0,99}")
_NAME_RULE = re.compile(r"\s*general\.name\s*=(?:str:)?(.*)", re.DOTALL)
_LONGEST_FOLDER = 128
_ALIASES = {
    flag.strip("-").replace("-", "_"): name
    for name, option in OPTIONS.items()
    for flag in option.flags
    if flag[:2] == "--"
}

# The keys that each table may have. Those of None hold tables.
Keys = Mapping[str, Option | None]
_TEXT = Option("", str, None)
_INHERITED: Keys = {
    **MODEL,
    **FILE,
    **LISTS,
    "variants": None,
    "private": Option("", bool, None),
    "mtp_file": Option("", str, None, "It is the preset of mtp-<Model>-<PRESET>.gguf."),
}
_JOB: Keys = {"output": _TEXT, "models": None, **_INHERITED}
_MODEL: Keys = {"source": replace(MODEL["base"], help=""), "folder": _TEXT, "repo": _TEXT, **_INHERITED}
_VARIANT: Keys = {"name": _TEXT, **TARGETS, **FILE}


@dataclass(frozen=True)
class Variant:
    """One file to make, with the arguments of `quantize_model` that are its own. `label` ends its name."""

    label: str
    options: Options


@dataclass(frozen=True)
class JobModel:
    """One model of a job. `options` are the arguments of `quantize_model` that all of its files share.

    `name` is its public name, for its folder and files. `private` is None where the job does not say. If it
    `adds` its variants to the folder, the files of earlier runs stay listed with them. If it
    `shares_mmproj_type` with the job's other models, it need not have a projector. Unless it `names_repo`,
    `repo` is the default. `mtp_file` has the preset and any base of a file with only its MTP layers.
    """

    name: str
    source: str
    repo: str
    options: Options
    variants: tuple[Variant, ...]
    private: bool | None = None
    adds: bool = False
    shares_mmproj_type: bool = False
    names_repo: bool = False
    mtp_file: Options | None = None


@dataclass(frozen=True)
class Job:
    output: Path
    models: tuple[JobModel, ...]


def _settings(table: Mapping[str, Any], known: Keys, where: str, folder: Path) -> Options:
    settings: Options = {}
    for given, value in table.items():
        spelled = given.lower().replace("-", "_")
        key = _ALIASES.get(spelled, spelled)
        if key not in known:
            tables = {
                "before the first [[models]]": _JOB,
                "under [[models]]": _MODEL,
                "in a variant": _VARIANT,
            }
            hints = [f"It belongs {place}." for place, keys in tables.items() if key in keys]
            hint = f"Did you mean {key}s?" if f"{key}s" in known else [*hints, nearest(key, known)][0]
            raise InputError(f"{where} has the unknown key {given!r}", hint)
        if key in settings:
            raise InputError(f"{where} gives {key} twice", "Keep one.")
        option = known[key]
        label = f"{given} in {where}"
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


def _target(key: str, value: Any) -> Options:
    """A target, with the value as `quantize_model` takes it."""
    if key == "preset":
        return {key: find_preset(value).name}
    if key == "size":
        _fixed_size(value)
    if key == "fit":
        for size in listed_sizes(value):
            _fixed_size(size)
    return {key: value}


class _File(NamedTuple):
    """A variant as the job states it: its label, and its own settings. The user chose a `named` label."""

    label: str
    table: Table
    named: bool = False


def _listed_files(settings: Options, where: str) -> Iterator[_File]:
    for key in TARGETS:
        for number, given in enumerate(settings.get(f"{key}s", ()), 1):
            target = _target(key, given)
            label = target_label(key, target[key])
            if label == RECIPE_LABEL and number > 1:
                label += str(number)
            yield _File(label, Table(where, target))
    if not settings.keys() & {*LISTS, "variants"}:
        yield _File(DEFAULT_PRESET, Table(where, {}))


def _named_files(settings: Options, where: str, folder: Path) -> Iterator[_File]:
    for table in settings.get("variants", ()):
        own = _settings(table, _VARIANT, f"a variant of {where}", folder)
        name = own.pop("name", "")
        if not _NAME.fullmatch(name):
            raise InputError(
                f"a variant of {where} has " + (f"the name {name!r}" if name else "no name"),
                'Give it one of letters, digits and "_.+-", as in name = "Q4_K_L".',
            )
        targets = [key for key in TARGETS if key in own]
        if len(targets) != 1:
            raise InputError(
                f"the variant {name} of {where} has {' and '.join(targets) or 'nothing to be made to'}",
                f"Give it one of {', '.join(TARGETS)}.",
            )
        own |= _target(targets[0], own[targets[0]])
        yield _File(name, Table(f"the variant {name} of {where}", own), named=True)


def _with_distinct_tags(files: Sequence[_File], where: str) -> list[_File]:
    """Spells budgets so that each is a tag of one file, and refuses a chosen name that hides another file."""
    if label := _repeated([file.label for file in files]):
        raise InputError(f"{where} has two files named {label}", "Drop one, or make it a named variant.")
    distinct = list(files)
    for index, file in enumerate(files):
        if not file.named and file.table.settings.keys() & BUDGETS:
            others = [other.label for other in distinct if other is not file]
            distinct[index] = file._replace(label=distinct_label(file.label, others))
    filenames = [f"{file.label}.gguf" for file in distinct]
    for file in distinct:
        taken = matches(file.label, filenames)[0].removesuffix(".gguf")
        if taken != file.label and not {taken, file.label} <= PRESETS.keys():
            raise InputError(
                f"in {where}, llama.cpp's `-hf REPO:{file.label}` would take the file {taken}",
                "Name the variants so that no name ends with another's.",
            )
    return distinct


def _repeated(names: list[str]) -> str | None:
    """Some disks ignore case."""
    counts = Counter(name.casefold() for name in names)
    return next((name for name in names if counts[name.casefold()] > 1), None)


def _stated_name(settings: Options) -> str | None:
    """The model's name in its files, if the job gives one."""
    for rule in settings.get("metadata", ()):
        if stated := _NAME_RULE.fullmatch(rule):
            return stated[1]
    return settings.get("name")


def default_folder(source: str, settings: Options, *, local: bool) -> str:
    """The name of a model's folder and files. A name that the job states replaces a local source's own."""
    name = _stated_name(settings)
    if name is None or not local:
        return model_name(source)
    return re.sub(r"[^\w.+-]+", "-", name).strip("-.")[:_LONGEST_FOLDER]


def _naming(settings: Options, name: str) -> Options:
    """Names a local model for its folder. A checkpoint's own name comes from a trainer's paths, and a GGUF's
    often does."""
    source = settings["source"]
    if (
        is_local(source)
        and _stated_name(settings) is None
        and ("folder" in settings or Path(source).is_dir())
    ):
        return {"name": name}
    return {}


def _model(top: Table, own: Table, folder: Path, use: SettingUse) -> JobModel:
    where = own.where
    settings = top.settings | own.settings
    if "source" not in settings:
        raise InputError(f"{where} has no source", 'Name a folder, a GGUF or a Hub id: source = "…".')
    source = settings["source"]
    name = (
        settings["folder"]
        if "folder" in settings
        else default_folder(source, settings, local=is_local(source))
    )
    if (
        not name
        or name.startswith(".")
        or name.endswith(".rejected")
        or "/" in name
        or host.name_fault(name)
        or len(name) > _LONGEST_FOLDER
    ):
        raise InputError(f"{name!r} cannot name the folder of {where}", 'Give it another: folder = "…".')
    files = [*_listed_files(settings, where), *_named_files(settings, where, folder)]
    if not files:
        raise InputError(f"{where} has no file to make", 'List some: presets = ["Q4_K_M"].')
    options = {key: settings[key] for key in MODEL if key in settings} | _naming(settings, name)
    mtp_file = _target("preset", settings["mtp_file"]) if "mtp_file" in settings else None
    if mtp_file and "mtp_from" in options and not options.get("mtp", True):  # only that file has the layers
        mtp_file["mtp_from"] = options.pop("mtp_from")
    shared = {key: settings[key] for key in FILE if key in settings}
    variants = []
    for file in _with_distinct_tags(files, where):
        use.note(source, [top, own, file.table])
        arguments = applicable({"model": source} | options | shared | file.table.settings)
        variants.append(Variant(file.label, without(arguments, "model", *MODEL)))
    options = applicable_to_any(source, options, (variant.options for variant in variants))
    repo = settings.get("repo", re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-") + "-GGUF")
    shares_mmproj_type = "mmproj_type" in options and "mmproj_type" not in own.settings
    private = settings.get("private")
    return JobModel(
        name,
        source,
        repo,
        options,
        tuple(variants),
        private,
        shares_mmproj_type=shares_mmproj_type,
        names_repo="repo" in settings,
        mtp_file=mtp_file,
    )


def job_of(content: Options, folder: Path) -> Job:
    """The job that a file's `content` states. Its paths start at `folder`, and are made absolute."""
    settings = _settings(content, _JOB, "the job", folder)
    top = Table("the job", {key: settings[key] for key in _INHERITED if key in settings})
    use = SettingUse()
    models = []
    for number, table in enumerate(settings.get("models", ()), 1):
        where = f"model {number}"
        models.append(_model(top, Table(where, _settings(table, _MODEL, where, folder)), folder, use))
    if not models:
        raise InputError("the job has no models", _EXAMPLE)
    if name := _repeated([model.name for model in models]):
        raise InputError(f"two models would share the folder {name}", 'Give one another: folder = "…".')
    use.warn_of_unused()
    output = as_path(settings.get("output", "quants"), folder)
    return Job(host.reachable(output, is_deep=True), tuple(models))


def read_job(path: Path) -> Job:
    content = read_toml(path, _EXAMPLE)
    version = str(content.pop("version", _VERSION))
    if version != str(_VERSION):
        raise UnsupportedError(f"{path} is a job of version {version}, not {_VERSION}", "Upgrade ggufsmith.")
    try:
        return job_of(content, path.absolute().parent)
    except GgufsmithError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from error
