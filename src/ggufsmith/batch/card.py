"""The model card. Whatever comes from a model or a job stays plain text in it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ggufsmith.base.options import one_or_many
from ggufsmith.base.sizes import format_size
from ggufsmith.batch.settings import FILE, MODEL, TARGETS, Options
from ggufsmith.data.files import container_suffix
from ggufsmith.evaluate.score import Verdict, figure_cells
from ggufsmith.formats.plan import MEASURED

PLOT = "quality.png"

Report = Mapping[str, Any]

_MARKUP = re.compile(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)


def _one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _plain(text: str) -> str:
    """Character references are never markup: not to Markdown, to HTML, to a table or to a formula."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", _one_line(text))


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


def _front_matter(report: Report) -> str:
    import yaml

    fields: dict[str, object] = {key: _one_line(value) for key, value in report["license"].items()}
    if report["commit"]:
        fields |= {"base_model": report["source"], "base_model_relation": "quantized"}
    fields["pipeline_tag"] = report["task"]
    fields["tags"] = ["gguf", "ggufsmith", "imatrix"] if report["imatrix"] else ["gguf", "ggufsmith"]
    return f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=1 << 30)}---"


def _row(file: Report) -> dict[str, str]:
    first = next(iter(file["sha256"]))
    cells = figure_cells(file["size"], file["bpw"], Verdict.of(file))
    link = f"[{_plain(file['name'])}]({quote(first)})"
    return {"file": link, "types": _plain(file["types"]), "effort": file["effort"]} | cells


def _table(files: Sequence[Report]) -> str:
    rows = [_row(file) for file in files]
    lines = [[*rows[0]], ["---"] * 3 + ["---:"] * (len(rows[0]) - 3), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _about_the_projector(projector: Report) -> Iterator[str]:
    link = f"[{_plain(projector['name'])}]({quote(projector['name'])})"
    yield f"For pictures, each file needs the projector {link} ({format_size(projector['size'])}):"
    yield "give it to llama.cpp with `--mmproj`."
    if (error := projector["error"]) is not None:
        yield f"Its embeddings of generated pictures are within {error:.3%} of the original's."


def _paragraphs(report: Report) -> Iterator[str]:
    files, source = report["files"], _plain(report["source"])
    yield _front_matter(report)
    yield f"# {_plain(report['model'])} GGUF"
    origin = f"[{source}](https://huggingface.co/{quote(report['source'])})" if report["commit"] else source
    runtime = " for llama.cpp" if report["in_llama_cpp"] else ""
    yield f"Quantized files of {_plain(report['name'])}{runtime}, made with ggufsmith from {origin}."
    yield _table(files)
    if any(file["types"] == MEASURED for file in files):
        yield (
            "A file with measured types has each tensor's type chosen for this model. The preset in its name "
            "tells only its size."
        )
    if score := files[0].get("validation"):
        yield (
            f"The figures are against the original, whose perplexity is {score['reference_ppl']:.4f}, on "
            f"{score['tokens']:,} tokens of {_plain(report['validation_text'])}, with {score['activations']} "
            "activations. A lower KL divergence is closer to it."
        )
        yield f"![KL divergence against size]({PLOT})"
    if texts := dict.fromkeys(filter(None, (file["calibration"] for file in files))):
        yield f"Calibrated on {_plain('; '.join(texts))}."
    if projector := report["projector"]:
        yield " ".join(_about_the_projector(projector))
    if differences := [*report["differences"], *(projector["differences"] if projector else ())]:
        yield "Apart from rounding, these files differ from the original:"
        yield "\n".join(f"- {_plain(text)}" for text in differences)
    if names := report["license_files"]:
        yield f"The source's terms apply: {', '.join(f'[{_plain(name)}]({quote(name)})' for name in names)}."
    yield "## Reproducing"
    commands = "\n".join(file["command"] for file in files)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", commands)))
    yield f"With ggufsmith {report['ggufsmith']}:\n\n{fence}sh\n{commands}\n{fence}"
    yield (
        "Each file's recipe has the type of every tensor, for `--recipe`. `report.json` has all figures, and "
        "`sha256sum -c SHA256SUMS` checks a download."
    )


def model_card(report: Report) -> str:
    return "\n\n".join(_paragraphs(report)) + "\n"
