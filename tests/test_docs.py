import re
from pathlib import Path

import typer.main

import ptekit
from ptekit.cli import app

ROOT = Path(__file__).parent.parent


def code_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_block("README.md", "python"), {})
    assert ptekit.check("model.pte").evidence == "ran"


def test_the_testers_example_runs():
    exec(code_block("docs/tester.md", "python"), {})


def test_the_documented_plan_opens():
    assert ptekit.Plan.from_json(code_block("docs/reference.md", "json")).keep_float[0].module == "fc"


def test_every_option_is_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    commands = typer.main.get_command(app).commands.values()
    options = {name for command in commands for option in command.params for name in option.opts if name[:2] == "--"}
    assert {name for name in options if name not in manual} == set()
