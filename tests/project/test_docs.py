import re
import shlex
import subprocess

import pytest

from helpers import ROOT, manuals_classes, start_script

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_python_runs_and_shows_something(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page)), {"__name__": "__main__"})
    assert capsys.readouterr().out or any(tmp_path.iterdir())


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("course/*.ipynb"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*[./][\w/-]+|)(#[\w-]+)?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor[1:] in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("heading", "stops"), [("One token on the plain", 6), ("The same token on the general", 5)])
@pytest.mark.slow
def test_the_tours_debugger_commands_show_what_the_tour_says(heading, stops):
    tour = (ROOT / "docs/tour.md").read_text(encoding="utf-8")
    section = tour.split(f"## {heading}")[1].split("\n## ")[0]
    arguments = shlex.split(re.search(r"^python (-m pdb .*)", section, re.MULTILINE)[1])
    commands = re.findall(r"^\(Pdb\) (.*\n)", section, re.MULTILINE)
    out, _ = start_script(*arguments, stdin=subprocess.PIPE, text=True).communicate("".join(commands))
    expected = re.findall(r"^\(Pdb\) p .*\n(.*)", section, re.MULTILINE)
    assert len(expected) == stops
    assert re.findall(r"^\(Pdb\) (\(?(?:\d|\[|torch).*)", out, re.MULTILINE) == expected


def test_the_manuals_own_classes_print_nothing_when_a_command_imports_them(cli, tmp_path):
    (tmp_path / "mine.py").write_text(manuals_classes())
    flags = ["--cache", f"{tmp_path}/mine.py:Fading", "--kv-codec", f"{tmp_path}/mine.py:Signs"]
    assert len(cli("infer", *flags, "--max-new-tokens", 2, "--json").json["token_ids"]) == 2
