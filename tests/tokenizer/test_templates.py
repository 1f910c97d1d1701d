import pytest

from ggufsmith import InputError
from ggufsmith.tokenizer import renderer
from ggufsmith.tokenizer.renderer import check_template, render_template

LOOP = "{% for _ in range(99999) %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 2000000 }}", "writes 2,000,000 characters"),
        (f"{LOOP}{LOOP}{{% endfor %}}{{% endfor %}}", "runs for more than"),
        ("{{ 9 ** (9 ** 9) }}", "runs for more than"),
    ],
)
def test_a_template_is_confined_and_spoils_no_later_one(monkeypatch, template, cause):
    monkeypatch.setattr(renderer, "MOST_SECONDS", 0.3)
    with pytest.raises(InputError, match=cause):
        render_template(template, {"messages": [1]})
    assert render_template("{{ text }}!", {"text": "é\n中"}) == "é\n中!"


def test_a_template_is_stopped_when_it_takes_too_much_memory():
    with pytest.raises(InputError, match="more than 512 MiB"):
        render_template("{{ 'a'.ljust(3 * 10 ** 9) }}", {})
    assert render_template("fine", {}) == "fine"


def test_checking_compiles_a_template_and_does_not_run_it():
    check_template("{{ raise_exception('ran') }}")
    with pytest.raises(InputError, match="not valid Jinja: at line 2"):
        check_template("a\n{% if %}")


def test_a_long_chat_is_within_the_limits():
    text = "word " * 1_000_000
    assert render_template("{{ text }}", {"text": text}) == text
