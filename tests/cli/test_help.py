"""--help, `list`, and progress."""

import io
import re
import shlex

import pytest
from click.testing import CliRunner

import ggufsmith
from ggufsmith.arch.registry import FAMILIES
from ggufsmith.base.progress import progress
from ggufsmith.cli.commands import commands
from ggufsmith.quant.presets import NAMES


def printed(*words):
    result = CliRunner().invoke(commands, words, prog_name="ggufsmith")
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize("words", [[], *([name] for name in commands.commands)], ids=str)
def test_help_starts_with_three_examples_that_parse(words):
    text = printed(*words, "--help")
    assert re.findall(r"(?m)^(\S.*):$", text)[0] == "Examples"
    examples = re.findall(r"(?m)^  # .+\n  ggufsmith (.+)$", text)
    assert len(examples) == 3
    for name, *arguments in map(shlex.split, examples):
        assert words in ([], [name])
        with commands.commands[name].make_context(name, arguments) as context:
            assert not context.args


def test_help_lists_every_command_and_every_option_in_groups():
    overview = printed("--help")
    for name, command in commands.commands.items():
        assert re.search(rf"(?m)^  {name}  +\w", overview)
        listed = (
            " ".join(re.findall(r"(?m)^  (-.*?)(?:  |$)", printed(name, "--help"))).replace(",", "").split()
        )
        flags = {flag for option in command.params for flag in option.opts if flag.startswith("-")}
        assert flags <= set(listed)
    assert {"Calibration", "Gates", "Output", "Machine"} < set(
        re.findall(r"(?m)^(\S.*):$", printed("quantize", "--help"))
    )


def test_list_has_every_preset_and_family():
    presets, families = (
        set(printed("list", kind).replace(",", "").split()) for kind in ("presets", "families")
    )
    model_types = {family.model_type for family in FAMILIES}
    assert NAMES.keys() <= presets - families
    assert model_types <= families - presets


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_ends_at_100_percent_though_its_total_was_an_upper_bound(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    with ggufsmith.show_progress(), progress("Working", 10) as advance:
        advance(7)
    assert re.findall(r"\d+%", stream.getvalue())[-1] == "100%"
