"""The model card. Whatever comes from a model or a job stays plain text in it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from ggufsmith.base.sizes import format_size
from ggufsmith.batch.front_matter import front_matter, one_line
from ggufsmith.data.text_names import display_name
from ggufsmith.data.texts import Sample
from ggufsmith.evaluate.score import Metrics, figure_cells
from ggufsmith.formats.plan import MEASURED
from ggufsmith.quant.presets import PRESETS

PLOT = "quality.png"

Report = Mapping[str, Any]

_MARKUP = re.compile(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)


def _plain(text: str) -> str:
    """Character references are never markup: not to Markdown, to HTML, to a table or to a formula."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", one_line(text))


def _text_name(name: str) -> str:
    return display_name(_plain(name))


def _link(text: str, filename: str) -> str:
    return f"[{_plain(text)}]({quote(filename)})"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    shown = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    return f"{fence}{language}\n{shown}\n{fence}"


def _table(rows: Sequence[Mapping[str, str]], words: int) -> str:
    """The first columns hold `words`, and the others figures."""
    headings = [*dict.fromkeys(heading for row in rows for heading in row)]
    rule = ["---"] * words + ["---:"] * (len(headings) - words)
    lines = [headings, rule, *([row.get(heading, "") for heading in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _named(file: Report, suffix: str) -> list[str]:
    return [name for name in file["sha256"] if name.endswith(suffix)]


def _row(file: Report) -> dict[str, str]:
    links = [
        _link(file["name"], _named(file, ".gguf")[0]),
        *(f"({_link('Modelfile', name)})" for name in _named(file, ".Modelfile")),
    ]
    cells = figure_cells(file["size"], file["bpw"], Metrics.of(file))
    return {"file": " ".join(links), "types": _plain(file["types"]), "effort": file["effort"]} | cells


def _choosing(report: Report) -> Iterator[str]:
    by_memory = report["by_memory"]
    if not by_memory:
        return
    files = {file["name"]: _link(file["name"], _named(file, ".gguf")[0]) for file in report["files"]}
    yield "## Which file"
    yield f"Take the last that fits in your free memory, with {report['context']:,} tokens of context."
    yield _table([{"memory": memory, "file": files[name]} for memory, name in by_memory.items()], 2)


def _requirements(report: Report) -> Iterator[str]:
    """Which files need a recent llama.cpp. This comes before a reader chooses one."""
    files = [file for file in report["files"] if file.get("requires")]
    if files:
        names = ", ".join(_plain(file["name"]) for file in files)
        yield f"**These files have rotated weights, and need {_plain(files[0]['requires'])}:** {names}."


def _recommended(report: Report) -> Report | None:
    """The file that most people take from "Which file": Q4_K_M, or else the nearest to five bits."""
    files = [file for file in report["files"] if not file["warning"]]
    if report["by_memory"]:
        files = [file for file in files if file["name"] in report["by_memory"].values()]
    return min(files, key=lambda file: (file["name"] != "Q4_K_M", abs(file["bpw"] - 5)), default=None)


def _commands(report: Report, file: Report) -> Iterator[list[str]]:
    """The lines that download a file and run it. Ollama cannot run shards."""
    shards = _named(file, ".gguf")
    projectors = [report["projector"]["name"]] if report["projector"] else []
    modelfiles = _named(file, ".Modelfile") if report["in_llama_cpp"] and len(shards) == 1 else []
    if "/" in report["repo"]:
        yield ["hf", "download", report["repo"], *shards, *projectors, *modelfiles, "--local-dir", "."]
    if report["in_llama_cpp"]:
        mmproj = ["--mmproj", *projectors] if projectors else []
        yield ["llama-server", "-m", shards[0], *mmproj, *report["server_options"]]
    for name in modelfiles:
        yield ["ollama", "create", "my-model", "-f", name]


def _commands_from_the_hub(report: Report, file: Report) -> Iterator[list[str]]:
    """The lines that fetch a file themselves. Ollama takes no shards, and is not known to rotate."""
    if "/" not in report["repo"] or not report["in_llama_cpp"]:
        return
    yield ["llama-server", "-hf", f"{report['repo']}:{file['tag']}", *report["server_options"]]
    first, *others = _named(file, ".gguf")
    if not (others or file.get("requires")):
        tag = file["tag"] if file["tag"] in PRESETS else first
        yield ["ollama", "pull" if report["encoder"] else "run", f"hf.co/{report['repo']}:{tag}"]


def _running(report: Report) -> Iterator[str]:
    file = _recommended(report)
    projector = report["projector"]
    direct = [*_commands_from_the_hub(report, file)] if file else []
    lines = [*_commands(report, file)] if file else []
    if lines:
        yield "## Running it"
    if direct:
        yield "A line here downloads the file and runs it. For another file, put its name after the colon."
        yield _fenced("\n".join(map(shlex.join, direct)), "sh")
        yield "Or download it yourself:"
    if lines:
        yield _fenced("\n".join(map(shlex.join, lines)), "sh")
    for each in report["files"]:
        if each["tag"] != each["name"]:
            yield (
                f"For {_plain(each['name'])}, give llama.cpp's `-hf` the tag {_plain(each['tag'])}, "
                "since the shorter one takes another file."
            )
    if projector:
        yield " ".join(_about_the_projector(projector))
    if "mtp" in report:
        yield " ".join(_about_the_mtp_file(report["mtp"]))
    if report["prompt_format"] and not report["encoder"]:
        yield "The chat template is in each file. It gives this prompt:"
        yield _fenced(report["prompt_format"], "text")


def _about_the_projector(projector: Report) -> Iterator[str]:
    link = _link(projector["name"], projector["name"])
    yield f"For images, each file needs the projector {link} ({format_size(projector['size'])}):"
    yield "give it to llama.cpp with `--mmproj`."
    error = projector["error"]
    if error is not None:
        yield f"Its embeddings of generated images are within {error:.3%} of the original's."


def _about_the_mtp_file(mtp: Report) -> Iterator[str]:
    yield f"{_link(mtp['name'], mtp['name'])} ({format_size(mtp['size'])}) drafts for any of the files:"
    yield "give it to llama.cpp with `--spec-type draft-mtp --model-draft`."
    if found := mtp["acceptance"]:
        yield f"The original model accepts {found['rate']:.1%} of its first tokens,"
        yield f"and {found['reference_rate']:.1%} of the unquantized drafter's."


def _figures(report: Report) -> Iterator[str]:
    files = report["files"]
    projector = report["projector"]
    yield "## All files"
    yield _table([*map(_row, files)], 3)
    for file in files:
        if file["warning"]:
            yield f"Warning for {_plain(file['name'])}: {_plain(file['warning'])}"
    if duplicates := report["duplicates"]:
        yield " ".join(
            f"{_plain(one)} would have the same weights as {_plain(other)}."
            for one, other in duplicates.items()
        )
    if any(file["types"] == MEASURED for file in files):
        yield (
            "A file with measured types has each tensor's type chosen for this model. The preset in its name "
            "tells only its size."
        )
    if score := files[0].get("validation"):
        yield (
            f"The figures are against the original, whose perplexity is {score['reference_ppl']:.4f}, on "
            f"{score['tokens']:,} tokens of {_text_name(report['validation_text'])}, "
            f"with {score['activations']} activations. "
            "KL divergence says how far a file's predictions are from the original's, so lower "
            "is closer. One token in a hundred diverges by more than the 99th percentile."
        )
    if sample := files[0].get("sample"):
        yield f"The figures are from a sample of the text: {Sample(**sample)}."
    replies = files[0].get("replies", {})
    if replies and not replies.get("prompts_alone"):
        yield f"Of the original's greedy completions, {replies['reference_expected']} are as expected."
    if any(file.get("replies", {}).get("worse") is not None for file in files):
        yield (
            'The column "worse / better" counts the replies that are worse and better than the original\'s. '
            "Rounding changes some replies in both directions, so a difference matters only beyond chance."
        )
    if score:
        yield f"![KL divergence against size]({PLOT})"
    if texts := dict.fromkeys(filter(None, (file["calibration"] for file in files))):
        yield f"Calibrated on {'; '.join(map(_text_name, texts))}."
    if differences := [*report["differences"], *(projector["differences"] if projector else ())]:
        yield "Apart from rounding, these files differ from the original:"
        yield "\n".join(f"- {_plain(text)}" for text in differences)


def _reproducing(report: Report) -> Iterator[str]:
    yield "## Reproducing"
    yield f"With ggufsmith {report['ggufsmith']} and {_link('the job file', report['job'])}:"
    yield _fenced(shlex.join(["ggufsmith", "batch", report["job"]]), "sh")
    if not report["commit"]:
        yield f"The job expects the source beside it, as {_plain(report['source'])}."
    if names := report.get("job_inputs"):
        yield f"The job also needs these inputs, which are not published: {_plain(', '.join(names))}."
    if imatrix := report["imatrix"]:
        yield f"{_link('The imatrix', imatrix)} serves llama-quantize too."
    yield (
        "Each file's recipe has the type of every tensor, for `--recipe`. `report.json` has all figures, and "
        "`sha256sum -c --ignore-missing SHA256SUMS` checks a download."
    )


def _paragraphs(report: Report) -> Iterator[str]:
    source = _plain(report["source"])
    yield front_matter(report)
    yield f"# {_plain(report['model'])} GGUF"
    origin = f"[{source}](https://huggingface.co/{quote(report['source'])})" if report["commit"] else source
    runtime = " for llama.cpp" if report["in_llama_cpp"] else ""
    yield f"Quantized files of {_plain(report['name'])}{runtime}, made with ggufsmith from {origin}."
    if report["in_llama_cpp"]:
        yield (
            "GGUF is the format of llama.cpp, and of programs such as Ollama and LM Studio. Each file is the "
            "whole model with its weights rounded to fewer bits, so you need only one. A smaller "
            "file takes less memory, and is further from the original."
        )
    if names := report["license_files"]:
        yield f"The source's terms apply: {', '.join(_link(name, name) for name in names)}."
    for section in (_requirements, _choosing, _running, _figures, _reproducing):
        yield from section(report)


def model_card(report: Report) -> str:
    return "\n\n".join(_paragraphs(report)) + "\n"
