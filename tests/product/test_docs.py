"""The manual's commands and links are real."""

import re
import shlex

import pytest
import typer.main

from pilothouse.cli.main import build_app
from support import ROOT
from support.commands import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OFFLINE = ("recipes", "plan", "command", "render")


def commands(page):
    blocks = re.findall(r"(?ms)^```(?:sh|console|bash)\n(.*?)^```", page.read_text())
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    found = (re.search(r"(?:^|^\$ |\| )pilothouse (.*)", line) for line in lines)
    return [shlex.split(re.split(r" (?:[|>]|--) ", match[1])[0], comments=True) for match in found if match]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_every_documented_command_and_flag_exists():
    root = typer.main.get_command(build_app(None))
    documented = [words for page in PAGES for words in commands(page)]
    assert len(documented) > 30
    for words in documented:
        command = root.commands[words[0]]
        command = command.commands[words[1]] if hasattr(command, "commands") else command
        known = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.split("=")[0] for word in words if re.match(r"--?[a-z]", word)} <= known, words


@pytest.mark.parametrize("page", ["README.md", "docs/train/recipes.md"])
def test_the_commands_that_need_no_cluster_work(page):
    offline = [words for words in commands(ROOT / page) if words[0] in OFFLINE]
    assert offline
    for words in offline:
        result = cli(*words)
        assert result.code == 0, (words, result.err)
