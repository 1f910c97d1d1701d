"""The command and the job that make a folder's files again. Neither names a file of this machine."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggufsmith.base.options import one_or_many
from ggufsmith.batch.job import JobModel
from ggufsmith.batch.settings import FILE, MODEL, TARGETS, Options
from ggufsmith.data.files import container_suffix


def _stand_ins(arguments: Options, filename: str, imatrix: str) -> dict[str, str]:
    """For each local input, a name that says only what it is for."""
    names = {
        "recipe": filename.removesuffix(".gguf") + ".recipe.toml",
        "imatrix": imatrix,
        "base": "base-model",
        "chat_template": "chat_template.jinja",
    }
    found = {arguments[key]: name for key, name in names.items() if key in arguments}
    for key, stem in (("calibration", "calibration"), ("text", "held-out"), ("lora", "adapter")):
        for number, path in enumerate(one_or_many(arguments.get(key, ())), 1):
            scale = re.search(r"(:[-+.\de]+)?$", str(path))
            end = f".gguf{scale[0]}" if key == "lora" and scale else container_suffix(Path(path))
            found.setdefault(path, f"{stem}-{number}{end}" if number > 1 else stem + end)
    return {path: name for path, name in found.items() if Path(path).is_absolute()}


def command(arguments: Options, source: str, filename: str, imatrix: str) -> str:
    """The `quantize` command for a file. `imatrix` is the name of the one that is published."""
    words = ["ggufsmith", "quantize", source, "-o", filename]
    stand_ins = _stand_ins(arguments, filename, imatrix)
    for key, option in (TARGETS | FILE | MODEL).items():
        flag, value = option.flags[-1], arguments.get(key)
        if option.scalars == [bool]:
            if value not in (None, option.default):
                words.append(flag if value else f"--no-{flag[2:]}")
            continue
        for item in map(str, value if isinstance(value, list) else [] if value is None else [value]):
            words += [flag, stand_ins.get(item, item)]
    return shlex.join(words)


def job_text(model: JobModel, source: str, filenames: Mapping[str, str], imatrix: str) -> str:
    """For the variants whose labels have `filenames`."""
    import tomli_w

    def public(options: Options, filename: str = "") -> dict[str, Any]:
        names = _stand_ins(options, filename, imatrix)
        return {
            key: [names.get(item, item) for item in value]
            if isinstance(value, list)
            else names.get(value, value)
            for key, value in options.items()
        }

    table: Options = {"source": source} | (
        {} if Path(source).name in (model.name, f"{model.name}.gguf") else {"folder": model.name}
    )
    table |= public(model.options) | model.shared
    for variant in (variant for variant in model.variants if variant.label in filenames):
        own = {key: value for key, value in variant.options.items() if model.shared.get(key) != value}
        if variant.named or "recipe" in own:
            table.setdefault("variants", []).append(
                {"name": variant.label} | public(own, filenames[variant.label])
            )
        else:
            for key, value in own.items():
                table.setdefault(f"{key}s", []).append(value)
    return tomli_w.dumps({"models": [table]})
