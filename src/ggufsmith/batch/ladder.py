"""Several presets of one model, as a job that needs no file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import OptionError
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import one_or_many, refuse_unused, take, taking
from ggufsmith.batch.applying import unused_keys
from ggufsmith.batch.job import job_of
from ggufsmith.batch.results import Batch
from ggufsmith.batch.run import run_job
from ggufsmith.batch.settings import FILE, MODEL, Options
from ggufsmith.pipeline.options import OPTIONS, QuantizeOptions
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


@taking({name: OPTIONS[name] for name in (*MODEL, *FILE, "threads", "device", "memory")})
def quantize_ladder(
    model: StrPath,
    presets: str | Sequence[str],
    output: StrPath | None = None,
    *,
    dry_run: bool = False,
    force: bool = False,
    **given: Any,
) -> Batch:
    """Makes a file for each preset as a job does, with a card, in `output`/<Model> or quants/<Model>.

    Files of the same model that earlier runs made there stay listed, and come last in the result.
    """
    names = [*dict.fromkeys(find_preset(name).name for name in one_or_many(presets))]
    if not names:
        raise OptionError("no preset is given", "Give one or more, such as Q4_K_M.")
    for name in names:
        QuantizeOptions({"model": model, "preset": name, **given}).check()
    if os.fspath(output or "").lower().endswith(".gguf"):
        raise OptionError(f"{output} names one file, and there are {len(names)} presets", "Give a folder.")
    settings = {
        key: _plain(value)
        for key, value in given.items()
        if key in MODEL | FILE and value not in (OPTIONS[key].default, (), [])
    }
    _refuse_unused(_plain(model), names, settings)
    table = {"source": _plain(model), "presets": names, **settings}
    job = job_of({"output": os.fspath(output or "quants"), "models": [table]}, Path.cwd())
    job = replace(job, models=(replace(job.models[0], adds=True),))
    return run_job(job, take(Resources, given), dry_run=dry_run, force=force)
