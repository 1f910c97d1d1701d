"""Which of a job's settings apply to one file. Many files share a setting, and some have no use for it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ggufsmith.base.options import options_of, take
from ggufsmith.base.progress import log
from ggufsmith.batch.settings import TARGETS, VALIDATION, Options, Table, without
from ggufsmith.convert.hub_gguf import gguf_on_the_hub
from ggufsmith.pipeline.opening import CHECKPOINT_OPTIONS
from ggufsmith.pipeline.options import TEXT_OPTIONS, CalibrationOptions, QuantizeOptions, ValidationOptions
from ggufsmith.quant.target import TargetOptions

_ABOUT_TEXTS = {"model", *options_of(CalibrationOptions), *VALIDATION, *TEXT_OPTIONS}


def is_local(source: str) -> bool:
    """Whether a job's source is on this machine. A job makes such a path absolute."""
    return Path(source).is_absolute()


def _unused_for_the_source(arguments: Options) -> dict[str, str]:
    source = arguments["model"]
    causes = {}
    if not arguments.get("mmproj", True):
        causes["mmproj_type"] = "`mmproj` is false"
    if is_local(source):
        causes["revision"] = "the source is not on the Hub"
    is_file = is_local(source) and os.path.isfile(source)  # noqa: PTH113 (Path's own raises for a long name)
    if is_file or gguf_on_the_hub(source):
        causes |= dict.fromkeys(CHECKPOINT_OPTIONS, "the source is a GGUF, and so is converted already")
    return {key: cause for key, cause in causes.items() if key in arguments}


def _unused_for_the_target(arguments: Options) -> dict[str, str]:
    target = take(TargetOptions, arguments)
    causes = dict.fromkeys(target.unused_without_fit, "it counts only for `fit`")
    if "types" in arguments and not target.takes_types:
        causes["types"] = "it counts only for presets that are not `pure`"
    if target.rotate and not target.takes_rotation:
        causes["rotate"] = "types of 8 bits and more gain nothing by it"
    if "system" in arguments and not arguments.get("modelfile"):
        causes["system"] = "it needs `modelfile = true`"
    return causes | dict.fromkeys(take(ValidationOptions, arguments).unused, "`validate` is false")


def _unused_for_the_calibration(arguments: Options) -> dict[str, str]:
    calibration = take(CalibrationOptions, arguments)
    if calibration.imatrix is not None and not calibration.takes_imatrix:
        return {"imatrix": "an imatrix serves only the effort `fast`"}
    if "calibration" in arguments and calibration.imatrix_replaces_text(take(TargetOptions, arguments)):
        return {"calibration": "the given `imatrix` takes its place"}
    return {}


def _unused_for_the_texts(arguments: Options, *, calibrates: bool) -> dict[str, str]:
    """The keys about texts that `quantize` would refuse for this file."""
    if not arguments.keys() & TEXT_OPTIONS:
        return {}
    options = QuantizeOptions({key: arguments[key] for key in _ABOUT_TEXTS if key in arguments})
    _ = options.texts  # a value that is invalid is an error, and not an unused key
    calibration = options.calibration
    if calibration.without_data or calibration.imatrix_replaces_text(take(TargetOptions, arguments)):
        calibrates = False
    wanted = {"calibration": calibrates, "validation": options.validation.validate}
    causes: dict[str, str] = {}
    for unused in options.unused_for([purpose for purpose in wanted if wanted[purpose]]):
        causes.setdefault(unused.name, unused.cause)
    return causes


def unused_keys(arguments: Options, *, calibrates: bool = True) -> dict[str, str]:
    """The arguments of `quantize_model` that would have no effect on its file, each with the cause.

    `calibrates` is False where the file's types are known to need no calibration.
    """
    causes = _unused_for_the_source(arguments) | _unused_for_the_target(arguments)
    causes |= _unused_for_the_calibration(without(arguments, *causes))
    return causes | _unused_for_the_texts(without(arguments, *causes), calibrates=calibrates)


def applicable(arguments: Options, *, calibrates: bool = True) -> Options:
    """The arguments that have an effect on the file."""
    return without(arguments, *unused_keys(arguments, calibrates=calibrates))


def applicable_to_any(source: str, options: Options, files: Iterable[Options]) -> Options:
    """A model's `options`, without those that none of its files uses."""
    used = {key for own in files for key in applicable({"model": source} | options | own)}
    return {key: value for key, value in options.items() if key in used}


class SettingUse:
    """Finds the settings of a job that none of its files uses."""

    def __init__(self) -> None:
        self._used: set[tuple[str, str]] = set()
        self._causes: dict[tuple[str, str], str] = {}

    def note(self, source: str, tables: Sequence[Table]) -> None:
        """Takes the tables above one file, from the top down.

        A lower table may turn off what a higher one set, as `validate = false` does to the job's `text`.
        That is no mistake, so a key also counts as used if it has an effect at its own level.
        """
        levels = []
        arguments: Options = {"model": source}
        for table in tables:
            arguments = arguments | table.settings
            levels.append(arguments)
        target = {key: value for key, value in arguments.items() if key in TARGETS}
        unused = unused_keys(arguments)
        for table, level in zip(tables, levels, strict=True):
            unused_there = unused_keys(level | target) if unused else {}
            for key in table.settings:
                if key in unused and key in unused_there:
                    self._causes.setdefault((table.where, key), unused[key])
                else:
                    self._used.add((table.where, key))

    def warn_of_unused(self) -> None:
        """Names each such setting. It is not refused, since a stored job file must still open."""
        for (where, key), cause in self._causes.items():
            if (where, key) not in self._used:
                log.warning(f"`{key}` in {where} has no effect, since {cause}")
