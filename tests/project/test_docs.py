import inspect
import json
import operator
import re
import shlex
import shutil
import subprocess
from importlib.util import find_spec

import pytest
import tyro

import minigpt
import minigpt.lab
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


# The public interface

# These have no underscore because other modules of ours call them. A new method goes here or into the reference.
NOT_PUBLIC = {
    "Model": "embed run_blocks head",
    "Cache": "begin commit open note_peak close fork_for_a_draft fits next_chunk_size attach build_layers "
    "split_into_rows line_up_rows count_up_to settle take_back state load",
    "Engine": "",
    "Tokenizer": "encode_conversations encode_continuations encode_pieces decode_continuation with_start "
    "without_start can_spell spellable",
}


def documented_signatures():
    """Such as {"Cache.rewind": "(n)"}. In the reference, a method's line follows its class's and begins with a dot."""
    listing = (ROOT / "docs/reference.md").read_text(encoding="utf-8").split("### The public interface")[1]
    signatures = {}
    for start, name, signature in re.findall(r"^(minigpt| +)\.([\w.]+)(\(.*\))", listing.split("```")[1], re.MULTILINE):
        if start == "minigpt":
            owner = name
        signatures[name if start == "minigpt" else f"{owner}.{name}"] = signature
    return signatures


def test_the_reference_lists_exactly_the_public_names():
    released = json.loads((ROOT / "tests/fixtures/public.json").read_text(encoding="utf-8"))["signatures"]
    public = {*minigpt.__all__, "lab.LM", *released}
    for owner, internal in NOT_PUBLIC.items():
        names = vars(getattr(minigpt, owner)).keys() - set(internal.split())
        methods = [name for name in names if name[0] != "_" and callable(getattr(getattr(minigpt, owner), name))]
        public |= {f"{owner}.{name}" for name in methods}
    assert documented_signatures().keys() == public


@pytest.mark.parametrize(("name", "documented"), documented_signatures().items(), ids=list(documented_signatures()))
def test_the_reference_gives_the_codes_signature(name, documented):
    if name == "lab.LM":
        pytest.importorskip("lm_eval")
    parameters = inspect.signature(operator.attrgetter(name)(minigpt)).parameters.values()
    parameters = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    if documented.endswith(", ...)"):  # it leaves out the optional parameters
        parameters = [each for each in parameters if each.default is each.empty]
    assert documented.replace(", ...)", ")") == str(inspect.Signature(parameters))


# The manual's commands

OTHER_PROGRAMS = r"(git|cd|pip|source|jupyter|python -m pdb) "  # the tour's test runs the debugger
OURS = r"(?:minigpt |(?:python|torchrun .*?) (?=(?:train|infer)\.py))(.*)"
# A command is only parsed for one of these reasons, or if it needs the output of such a command.
ONLY_PARSED = {
    "it downloads a model": r"--(model|init|draft|sizes) (?!runs/)[\w-]+/",
    "it needs several processes or a GPU": r"^torchrun|--device (cuda|mps)",
    "it compiles or times something": r"--fast|^minigpt (bench|export coreml)",
    "it needs a person or their work": r"--interactive|--step\b|^minigpt course grade",
}
# The first pattern that a command matches gives flags that make it quick. The sweep's own default model is a download.
SHRINK = {
    "train": "--steps 2 --batch-size 2 --seq-len 32",
    "compare (?!--sizes)": "--steps 2 --batch-size 2 --seeds 1",
    "infer .*--backend triton": "--max-new-tokens 2",
    "infer": "--max-new-tokens 30",
    "eval sweep": "--model gqa --tasks kl --length 64 --budgets 16 --samples 1",
    "eval passkey": "--keys 1",
    "eval perplexity": "--length 128",
}


class Parsed(Exception):
    """Stops a command once its flags have been accepted."""


def commands(page):
    """The lines of a page's sh blocks, without their comments."""
    text = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    return [re.sub(r" +# .*", "", line) for line in text.replace("\\\n", " ").splitlines() if line.strip()]


def arguments_of(line):
    """What follows `minigpt` in the same command, with no redirection."""
    first, *rest = shlex.split(re.fullmatch(OURS, line)[1].split(" > ")[0])
    return [first.removesuffix(".py"), *rest]


@pytest.fixture
def readers_folder(tmp_path, corpus, monkeypatch):
    """The working directory, with the files that the manual supposes its reader to have."""
    (tmp_path / "mine.py").write_text(manuals_classes(), encoding="utf-8")
    for book in ("my_book.txt", "moby_dick.txt"):
        shutil.copy(corpus, tmp_path / book)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def assert_parses(cli, monkeypatch):
    parse = tyro.cli

    def parse_and_stop(*args, **keywords):
        parse(*args, **keywords)
        raise Parsed

    def check(line):
        with monkeypatch.context() as patch, pytest.raises(Parsed):
            patch.setattr(tyro, "cli", parse_and_stop)
            outcome = cli(*arguments_of(line))
            pytest.fail(f"{line}\n{outcome.err}")

    return check


@pytest.mark.slow
@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_a_pages_quick_commands_run_and_the_others_parse(page, cli, assert_parses):
    never_made = set()  # the outputs of commands that were only parsed
    for line in commands(page):
        program, *words = shlex.split(line)
        if re.fullmatch(OURS, line):
            lacks_triton = "triton" in words and not find_spec("triton")
            if lacks_triton or never_made & set(words) or any(re.search(each, line) for each in ONLY_PARSED.values()):
                assert_parses(line)
                never_made.update(re.findall(r"--out (\S+)", line))
                continue
            arguments = arguments_of(line.replace("--data shakespeare", "--data my_book.txt"))  # that is a download
            shrink = next((flags for start, flags in SHRINK.items() if re.match(start, " ".join(arguments))), "")
            outcome = cli(*arguments, *shrink.split())
            assert outcome.status == 0, f"{line}\n{outcome.err}"
        elif program in ("printf", "tail"):  # these write a later command's input
            subprocess.run(["sh", "-c", line], check=True)
        elif program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE), line
        elif script := re.search(r"\b(benchmarks|tests|course)/\S+\.(py|sh)", line):
            assert (ROOT / script[0]).is_file(), line
        else:
            assert re.match(OTHER_PROGRAMS, line), f"No rule covers this command: {line}"


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_commands_with_flags_inside_sentences_parse(page, assert_parses):
    for line in re.findall(r"`((?:minigpt|python \w+\.py) [^`\n]*--[^`\n]*)`", page.read_text(encoding="utf-8")):
        if re.fullmatch(OURS, line) and "--help" not in line:
            assert_parses(line)
