"""The command and the job that make a folder's files again. Neither names a file of this machine."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ggufsmith.base.options import one_or_many
from ggufsmith.batch.applying import applicable_to_any
from ggufsmith.batch.job import JobModel, Variant, default_folder
from ggufsmith.batch.settings import FILE, MODEL, TARGETS, Options, without
from ggufsmith.batch.tags import target_label
from ggufsmith.data.files import container_suffix
from ggufsmith.evaluate.scorers import function_in_a_file


def _stand_ins(arguments: Options, filename: str, imatrix: str) -> dict[str, str]:
    """For each local input, a name that says only what it is for."""
    names = {
        "recipe": filename.removesuffix(".gguf") + ".recipe.toml",
        "imatrix": imatrix,
        "base": "base-model",
        "mtp_from": "model-with-mtp",
        "chat_template": "chat_template.jinja",
    }
    found = {arguments[key]: name for key, name in names.items() if key in arguments}
    if located := function_in_a_file(arguments.get("scorer")):
        found[arguments["scorer"]] = f"scorer.py:{located[1]}"
    for key, stem in (("calibration", "calibration"), ("text", "held-out"), ("lora", "adapter")):
        for number, path in enumerate(one_or_many(arguments.get(key, ())), 1):
            scale = re.search(r"(:[-+.\de]+)?$", str(path))
            end = f".gguf{scale[0]}" if key == "lora" and scale else container_suffix(Path(path))
            found.setdefault(path, f"{stem}-{number}{end}" if number > 1 else stem + end)
    return {path: name for path, name in found.items() if Path(path).is_absolute()}


def unpublished_inputs(arguments: Options) -> list[str]:
    """The stand-in names of the local inputs that a folder does not hold."""
    private = without(arguments, "recipe", "imatrix")
    return [name.partition(":")[0] for name in _stand_ins(private, "", "").values()]


def command(arguments: Options, source: str, filename: str, imatrix: str) -> str:
    """The `quantize` command for a file. `imatrix` is the name of the one that is published."""
    words = ["ggufsmith", "quantize", source, "-o", filename]
    stand_ins = _stand_ins(arguments, filename, imatrix)
    for key, option in (TARGETS | FILE | MODEL).items():
        flag = option.flags[-1]
        value = arguments.get(key)
        if option.scalars == [bool]:
            if value not in (None, option.default):
                words.append(flag if value else f"--no-{flag[2:]}")
            continue
        if value is None:
            continue
        for item in map(str, value if isinstance(value, list) else [value]):
            words += [flag, stand_ins.get(item, item)]
    return shlex.join(words)


def _public(options: Options, filename: str, imatrix: str) -> dict[str, Any]:
    """The options, with stand-ins for their local paths."""
    names = _stand_ins(options, filename, imatrix)
    public = {}
    for key, value in options.items():
        is_list = isinstance(value, list)
        public[key] = [names.get(item, item) for item in value] if is_list else names.get(value, value)
    return public


def _common(variants: Sequence[Variant]) -> Options:
    """The settings that all of the variants have alike."""
    first = without(variants[0].options, *TARGETS)
    return {key: first[key] for key in first if all(each.options.get(key) == first[key] for each in variants)}


def _is_listable(label: str, own: Options) -> bool:
    """Whether an item of a list, such as `presets`, gives a variant with that label and those settings."""
    if len(own) != 1 or "recipe" in own:
        return False
    [(key, value)] = own.items()
    return label == target_label(key, value)


def job_text(model: JobModel, source: str, filenames: Mapping[str, str], imatrix: str, *, local: bool) -> str:
    """A job for the model's variants, which have those `filenames` by label. `source` is its public name."""
    import tomli_w

    table: Options = {"source": source}
    if default_folder(source, model.options, local=local) not in (model.name, f"{model.name}.gguf"):
        table["folder"] = model.name
    options = applicable_to_any(model.source, model.options, (each.options for each in model.variants))
    common = _common(model.variants)
    table |= _public(options, "", imatrix) | common
    if model.mtp_file:
        table |= _public(without(model.mtp_file, "preset"), "", imatrix)
        table["mtp_file"] = model.mtp_file["preset"]
    for variant in model.variants:
        own = without(variant.options, *common)
        if _is_listable(variant.label, own):
            [(key, value)] = own.items()
            table.setdefault(f"{key}s", []).append(value)
        elif own:
            named = {"name": variant.label} | _public(own, filenames[variant.label], imatrix)
            table.setdefault("variants", []).append(named)
    return tomli_w.dumps({"models": [table]})
