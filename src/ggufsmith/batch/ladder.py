"""Several presets of one model, as a job that needs no file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import OptionError
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import one_or_many, refuse_unused, take, taking
from ggufsmith.base.progress import without_notes
from ggufsmith.batch.applying import unused_keys
from ggufsmith.batch.job import job_of
from ggufsmith.batch.results import Batch
from ggufsmith.batch.run import RunOptions, run_job
from ggufsmith.batch.settings import FILE, MODEL, Options
from ggufsmith.batch.usual_sizes import usual_presets
from ggufsmith.formats.plan import MEASURED
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.options import OPTIONS, CalibrationOptions, QuantizeOptions
from ggufsmith.quant.presets import find_preset


def _plain(value: Any) -> Any:
    """A value as TOML would have it."""
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _refuse_unused(model: str, presets: Sequence[str], settings: Options) -> None:
    """Refuses an option that none of the presets uses, by its flag and not as a key of a job."""
    source = str(Path(model).absolute()) if os.path.exists(model) else model  # noqa: PTH110 (Path's can raise)
    causes = [unused_keys({"model": source, "preset": preset} | settings) for preset in presets]
    for key, cause in causes[0].items():
        if all(key in others for others in causes):
            refuse_unused([OPTIONS[key].flags[0]], cause)


def _usual_presets(model: str, given: Mapping[str, Any]) -> list[str]:
    """Opens the model to choose its sizes. Its notes are left to the job, which opens it again."""
    arguments = {"model": model, **given}
    options = QuantizeOptions(arguments)
    options.check()
    with without_notes():
        source = options.open_source()
    with closing(source):
        return usual_presets(source, arguments)


def with_measured_types(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options with measured types, unless they name others, or leave no text to measure by."""
    calibration = take(CalibrationOptions, given)
    if given.get("types") or given.get("pure") or calibration.without_data or calibration.imatrix is not None:
        return dict(given)
    return {**given, "types": MEASURED}


@taking_objects(data=["text"], lists=["calibration"])
@taking({name: OPTIONS[name] for name in (*MODEL, *FILE, "stream", "threads", "device", "memory")})
def quantize_ladder(
    model: StrPath,
    presets: str | Sequence[str] | None = None,
    output: StrPath | None = None,
    *,
    upload: bool = False,
    delete_uploaded: bool = False,
    repo: str | None = None,
    private: bool | None = None,
    dry_run: bool = False,
    force: bool = False,
    **given: Any,
) -> Batch:
    """Makes a file for each preset as a job does, with a card, in `output`/<Model> or quants/<Model>.

    Without `presets`, it makes the usual sizes with measured types. Files of the same model that earlier runs
    made there stay listed, and come last in the result. `repo` and `private` are as in a job file, and
    `upload` and `delete_uploaded` as in `run_batch`.
    """
    run = RunOptions(
        dry_run=dry_run,
        force=force,
        upload=upload,
        delete_uploaded=delete_uploaded,
        stream=given.get("stream"),
    )
    if os.fspath(output or "").lower().endswith(".gguf"):
        raise OptionError(f"{output} names one file, and this makes a folder to publish", "Give a folder.")
    if callable(given.get("scorer")):
        raise OptionError(
            "a ladder validates its files in other processes, which cannot call a function of this one",
            'Save the function in a file, and give scorer="FILE.py:FUNCTION".',
        )
    given = {
        key: _plain(value) for key, value in given.items() if value not in (OPTIONS[key].default, (), [])
    }
    if presets is None:
        given = with_measured_types(given)
        presets = _usual_presets(_plain(model), given)
    names = [*dict.fromkeys(find_preset(name).name for name in one_or_many(presets))]
    if not names:
        raise OptionError("no preset is given", "Give one or more, such as Q4_K_M.")
    for name in names:
        QuantizeOptions({"model": model, "preset": name, **given}).check()
    settings = {key: value for key, value in given.items() if key in MODEL | FILE}
    _refuse_unused(_plain(model), names, settings)
    of_repository = {key: value for key, value in (("repo", repo), ("private", private)) if value is not None}
    table = {"source": _plain(model), "presets": names, **settings, **of_repository}
    job = job_of({"output": os.fspath(output or "quants"), "models": [table]}, Path.cwd())
    job = replace(job, models=(replace(job.models[0], adds=True),))
    return run_job(job, take(Resources, given), run)
