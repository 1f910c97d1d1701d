"""The README and the manual: their examples run, their commands exist, and their links lead somewhere."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from docs.options_page import PAGE, options_page
from support.hub import serve
from support.running import run
from support.texts import PROSE

from ggufsmith.batch.job import read_job
from ggufsmith.batch.settings import FILE, LISTS, MODEL, TARGETS
from ggufsmith.cli.commands import commands

ROOT = Path(__file__).parents[2]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def examples(page):
    """The arguments of each of our commands in its shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ggufsmith ")]


def rows(table):
    return dict(re.findall(r"(?m)^(\S.*?)  +(.*)$", table))


def flags_of(command):
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}


@pytest.fixture
def as_a_newcomer(checkpoint, tmp_path):
    """Runs the README's command, with a tiny model on the Hub under the name that it asks for."""
    [arguments] = examples(README)
    with serve(checkpoint("odd"), arguments[1]) as (address, _):
        env = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf")}
        yield lambda *flags: run(*arguments, *flags, env=env, cwd=tmp_path)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--chunks", 1], id="shortened", marks=pytest.mark.subset),
        pytest.param([], id="as written", marks=pytest.mark.full),
    ],
)
def test_the_readmes_command_prints_what_the_readme_shows(as_a_newcomer, tmp_path, flags):
    done = as_a_newcomer(*flags)
    assert done.returncode == 0, done.stderr
    printed, shown = rows(done.stdout), rows(blocks(README, "text")[0])
    assert list(printed) == list(shown)
    for label in ("file", "effort", "calibration"):
        assert printed[label] == shown[label]
    assert (tmp_path / shown["file"]).is_file()


def test_the_flags_that_the_readme_adds_work(as_a_newcomer):
    [flags] = re.findall(r"Add `(--.*?)`", prose(README))
    done = as_a_newcomer(*shlex.split(flags), "--chunks", 1)
    assert done.returncode == 0, done.stderr
    assert rows(done.stdout)["effort"] == "best"


def test_make_has_the_targets_and_the_demo_that_the_docs_name():
    makefile = (ROOT / "Makefile").read_text()
    named = set(re.findall(r"`make ([a-z-]+)`", "".join(map(prose, PAGES))))
    assert {"demo", "test"} <= named <= set(re.findall(r"(?m)^([a-z-]+):", makefile))
    assert f"ggufsmith {shlex.join(examples(README)[0])}" in makefile


def test_the_python_examples_run(editable, tmp_path, monkeypatch, capsys):
    editable("odd").rename(tmp_path / "my-finetune")
    chat = [{"role": "user", "content": "Explain."}, {"role": "assistant", "content": PROSE[:4000]}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks(DOCS / "reference" / "python.md", "python"):
        exec(code, names)
    path, size, kld = capsys.readouterr().out.splitlines()[0].split()
    assert Path(path).stat().st_size == int(size)
    assert 0 < float(kld) < 0.1


@every_page
def test_shell_examples_parse(page):
    for name, *arguments in examples(page):
        with commands.commands[name].make_context(name, arguments) as context:
            assert not context.args


def test_each_flag_that_stands_for_one_of_llama_cpps_exists():
    """In a table's second column, a flag belongs to the command before it, or else to the section's."""
    checked = 0
    for section in prose(DOCS / "reference" / "llama-cpp.md").split("\n## ")[1:]:
        usual = re.search(r"`ggufsmith (\w+)", section)[1]
        for cell in re.findall(r"(?m)^\| .*? \| (.*?) \|", section):
            for span in re.findall(r"`(.*?)`", cell):
                words = span.split()
                command = commands.commands[words[1] if words[0] == "ggufsmith" else usual]
                flags = {word for word in words if word.startswith("-")}
                assert flags <= flags_of(command), f"{span}, of {command.name}"
                checked += len(flags)
    assert checked > 50


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_example_job_reads_and_every_key_is_listed(tmp_path):
    (tmp_path / "job.toml").write_text(*blocks(DOCS / "reference" / "batch.md", "toml"))
    assert len(read_job(tmp_path / "job.toml").models[0].variants) == 5
    listed = set(re.findall(r"`(\w+)`", prose(DOCS / "reference" / "batch.md")))
    assert {*MODEL, *FILE, *LISTS, *TARGETS} - listed == {"metadata"}  # which it lists as `set`


def test_the_reference_of_options_is_what_the_commands_generate():
    assert PAGE.read_text(encoding="utf-8") == options_page(), "run `make docs`"
