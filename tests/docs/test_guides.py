"""Follows each guide as a reader would, on tiny models and a stand-in for the Hub.

A guide is followed section by section, in an empty folder:

- Each `ggufsmith` command of each `sh` block runs, and must exit with 0, or with N after a comment `# exits
  with N`. Other programs do not run, but a GGUF file that they are given must exist.
- A block whose first line is a comment with a file's name, such as `# job.toml`, is saved under that name.
- Each file or folder that the section's prose names in backticks must exist at the end of the section.

To add a guide, add its `Guide` to GUIDES.
"""

import json
import re
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from shutil import copytree

import pytest
from support.chats import chat, json_lines
from support.hub import Traffic, point_at, serve
from support.receiving_hub import TOKEN, receive
from support.running import run
from support.texts import PROSE
from support.tokenizers import TEMPLATE

FOLDER = Path(__file__).parents[2] / "docs" / "guides"
MOST_WORDS = 6000

BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
FILE_NAME = re.compile(r"[\w.*/-]*[\w*]\.(?:gguf|jinja|jsonl?|md|png|py|toml|txt)|[\w./-]+/|SHA256SUMS")


@dataclass
class Reader:
    """The folder in which a guide is followed, and what happened there."""

    folder: Path
    hub: object  # the state of support.receiving_hub
    downloads: Traffic = field(default_factory=Traffic)
    printed: list[str] = field(default_factory=list)  # by each command, to standard output


@dataclass
class Guide:
    """What a guide needs, besides its own text.

    hub_model: the id that it downloads, and the tiny model of support/models.py that stands in.
    local_models: the tiny model for each folder that the reader already has.
    inputs: writes the reader's other files into the folder that it is given.
    replacements: for the text of its blocks, such as a size that suits a tiny model.
    flags: added to each use of a command, to shorten it.
    check: asserts what else the guide promises, at its end.
    """

    name: str
    hub_model: tuple[str, str] | None = None
    local_models: dict[str, str] = field(default_factory=dict)
    inputs: Callable[[Path], object] = lambda folder: None
    replacements: dict[str, str] = field(default_factory=dict)
    flags: dict[str, list[str]] = field(default_factory=dict)
    check: Callable[[Reader], None] = lambda reader: None
    marks: tuple[pytest.MarkDecorator, ...] = (pytest.mark.full,)


def write_chats(folder):
    passages = [PROSE[start : start + 300] for start in range(0, 6000, 300)]
    json_lines(folder / "chats.jsonl", [chat(passage[:260], passage[260:]) for passage in passages])


FIXED_TEMPLATE = "{# fixed #}" + TEMPLATE


def write_template(folder):
    (folder / "fixed.jinja").write_text(FIXED_TEMPLATE)


def check_result_rows(reader):
    fitted, _, calibrated, _ = reader.printed
    assert re.search(r"(?m)^run it with +llama-server -m fitted.gguf -c 8192", fitted)
    for row in ("KL divergence", "same top token", "perplexity", "replies"):
        assert re.search(rf"(?m)^{row}  ", calibrated)


def write_task(folder):
    orders = [
        chat(f"Send {count} lamps.", json.dumps({"item": "lamp", "count": count})) for count in range(60)
    ]
    json_lines(folder / "chats.jsonl", orders[5:])
    json_lines(folder / "test.jsonl", orders[:5])
    (folder / "prompts.txt").write_text("Why is the sky blue?\nName a bakery.\n")


def check_judged(reader):
    quantized, exact, scored, open_ended, gated = reader.printed
    assert "tokens of the held-out part of chats.jsonl" in quantized
    assert re.search(r"(?m)^replies  ", quantized)
    for row in ("changes", "likelihood", "departure", "cut short"):
        assert re.search(rf"(?m)^{row}  ", open_ended)
    assert "chance" in exact.splitlines()[0]
    assert "0 worse, 0 better" in scored
    assert "of 5 replies" in gated


def check_published(reader):
    ladder = reader.folder / "quants/SmolLM2-1.7B-Instruct"
    assert [path.name for path in ladder.glob("*.gguf")] == ["SmolLM2-1.7B-Instruct.imatrix.gguf"]
    assert reader.hub.fetched, "deleted files are downloaded for a fix"
    for preset in ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M"):
        assert FIXED_TEMPLATE.encode() in reader.hub.files[f"SmolLM2-1.7B-Instruct-{preset}.gguf"]
    for path in (reader.folder / "release/SmolLM2-1.7B-Instruct").iterdir():
        assert reader.hub.files[path.name] == path.read_bytes()
    assert b"llama-server -hf you/SmolLM2-1.7B-Instruct-GGUF:" in reader.hub.files["README.md"]
    assert not reader.hub.private


def check_streamed(reader):
    assert reader.downloads.ranges
    assert not [name for name in reader.downloads if name.endswith(".safetensors")]


GUIDES = [
    Guide(
        "install.md",
        hub_model=("HuggingFaceTB/SmolLM2-135M-Instruct", "odd"),
        flags={"doctor": ["--device", "cpu"], "quantize": ["--chunks", "1"]},
        marks=(),
    ),
    Guide(
        "choosing-a-quant.md",
        hub_model=("HuggingFaceTB/SmolLM2-1.7B-Instruct", "llama"),
        inputs=write_chats,
        replacements={"680MB": "750kB"},
        check=check_result_rows,
    ),
    Guide("fine-tunes.md", local_models={"my-finetune": "llama"}, inputs=write_task, check=check_judged),
    Guide(
        "publishing.md",
        hub_model=("HuggingFaceTB/SmolLM2-1.7B-Instruct", "llama"),
        inputs=write_template,
        check=check_published,
    ),
    Guide(
        "large-models.md",
        hub_model=("Qwen/Qwen3-235B-A22B", "qwen3moe"),
        replacements={"48GB": "400kB"},
        flags={"doctor": ["--device", "cpu"]},
        check=check_streamed,
    ),
]


def sections(text):
    """The text, cut before each heading. A `##` in a block is no heading."""
    starts = [match.start() for match in re.finditer(rf"{BLOCK.pattern}|^## ", text) if match[0] == "## "]
    return [text[start:stop] for start, stop in zip([0, *starts], [*starts, None], strict=True)]


def expand(word, folder):
    """What a shell makes of a word with a `*`."""
    matches = sorted(folder.glob(word)) if "*" in word else []
    return [str(path.relative_to(folder)) for path in matches] or [word]


def run_line(line, guide, reader):
    words = [found for word in shlex.split(line, comments=True) for found in expand(word, reader.folder)]
    if words[:1] != ["ggufsmith"]:
        assert "ggufsmith" not in words, f"this command would not be tested: {line}"
        for name in (word for word in words if word.endswith(".gguf")):
            assert (reader.folder / name).is_file(), line
        return
    done = run(*words[1:], *guide.flags.get(words[1], []), cwd=reader.folder)
    stated = re.search(r"# exits with (\d+)", line)
    assert done.returncode == (int(stated[1]) if stated else 0), f"{line}\n{done.stdout}\n{done.stderr}"
    reader.printed.append(done.stdout)


def follow_block(language, text, guide, reader):
    for old, new in guide.replacements.items():
        text = text.replace(old, new)
    if guide.hub_model:
        text = text.replace(guide.hub_model[0], stand_in_id(guide))
    if language == "sh":
        for line in text.replace("\\\n", "").splitlines():
            run_line(line, guide, reader)
    elif named := re.match(rf"# ({FILE_NAME.pattern})\n", text):
        (reader.folder / named[1]).write_text(text, encoding="utf-8")


def missing_files(section, folder):
    """The names in the section's prose that are not in the folder, at any depth."""
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", section))
    return [span for span in spans if FILE_NAME.fullmatch(span) and not any(folder.rglob(span.rstrip("/")))]


def stand_in_id(guide):
    """The stand-in that takes uploads serves only models of `org`."""
    return "org/" + guide.hub_model[0].partition("/")[2]


@pytest.fixture
def reader(guide, checkpoint, tmp_path, monkeypatch):
    """A reader who is logged in, and has the guide's inputs."""
    folder = tmp_path / "reader"
    folder.mkdir()
    for name, model in guide.local_models.items():
        copytree(checkpoint(model), folder / name)
    guide.inputs(folder)
    with ExitStack() as stack:
        hub = stack.enter_context(receive())
        reader = Reader(folder, hub)
        if guide.hub_model:
            source = serve(checkpoint(guide.hub_model[1]), stand_in_id(guide))
            hub.source, reader.downloads = stack.enter_context(source)
        point_at(monkeypatch, hub.address, tmp_path / "hf", TOKEN)
        yield reader


@pytest.mark.parametrize("guide", [pytest.param(guide, id=guide.name, marks=guide.marks) for guide in GUIDES])
def test_a_guides_commands_run_and_make_the_files_that_it_names(guide, reader):
    for section in sections((FOLDER / guide.name).read_text(encoding="utf-8")):
        for language, text in BLOCK.findall(section):
            follow_block(language, text, guide, reader)
        assert not missing_files(section, reader.folder), section.partition("\n")[0]
    assert reader.printed
    guide.check(reader)


@pytest.mark.full
def test_the_notebook_runs_in_a_kernel_and_shows_tables(checkpoint, tmp_path):
    import nbclient
    import nbformat

    text = (FOLDER / "notebook.ipynb").read_text(encoding="utf-8")
    text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", checkpoint("llama").as_posix())
    notebook = nbformat.reads(text, as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    assert [result["text/plain"].partition("(")[0] for result in results] == [
        "ModelFile",
        "Replies",
        "Generation",
    ]
    assert all("<table" in result["text/html"] and len(result["text/plain"]) < 300 for result in results)
    assert (tmp_path / "orders.gguf").is_file()


def test_every_guide_is_followed():
    assert {guide.name for guide in GUIDES} == {path.name for path in FOLDER.glob("*.md")}


def words_in(path):
    """A notebook counts by the source of its cells, without the JSON around them."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        text = "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    return len(text.split())


def test_the_guides_are_short():
    assert sum(words_in(path) for path in FOLDER.iterdir() if path.is_file()) < MOST_WORDS
