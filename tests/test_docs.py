"""Every snippet in the README and the manual runs, and every link has a target."""

import pkgutil
import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxacts
from jaxacts.experiments import cli

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def extract_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def extract_commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    matches = (re.search(r"(?:^|[ /])jaxacts ([a-z].*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in extract_blocks(page, "python"):
        exec(compile(block, f"<{page.name}>", "exec"), namespace)
    plt.close("all")


def test_commands_parse():
    texts = [block for page in PAGES for block in extract_blocks(page, "sh")]
    commands = extract_commands("\n".join([*texts, (ROOT / "Makefile").read_text()]))
    assert len(commands) > 10
    for arguments in commands:
        assert callable(cli.parse_command(arguments))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    text = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.S)
    links = [link for link in re.findall(r"\]\(([^)#]+)", text) if "://" not in link]
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_api_reference_includes_every_public_module():
    names = {module.name for module in pkgutil.iter_modules(jaxacts.__path__)} - {"experiments"}
    expected = {"jaxacts", *(f"jaxacts.{name}" for name in names if not name.startswith("_"))}
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert expected <= set(re.findall(r"^::: (\S+)$", reference, re.M))
