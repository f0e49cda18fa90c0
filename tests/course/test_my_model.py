"""The student's file: what goes into it, what later lessons take from it, and how it is graded."""

import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient

from minigpt.course import answers
from minigpt.course.answers import from_my_model
from minigpt.course.exercises import passes
from minigpt.course.marking import results_of

FILE = Path("my_model.py")
IMPORTS = "import math\nimport torch\nfrom torch import Tensor, nn\nmodel = load()"
SCORES = "def attention_scores(query: Tensor, key: Tensor):\n    return query @ key.mT / root(query.size(-1))"
ROOT = "POWER = 0.5\n\ndef root(x):\n    return math.pow(x, POWER)  # my own comment"
MASK = "def causal_mask(length):\n    return torch.ones(length, length, dtype=torch.bool).tril()"
ATTEND = """def attend(query, key, value):
    scores = attention_scores(query, key).masked_fill(~causal_mask(query.size(-2)), -torch.inf)
    return scores.softmax(dim=-1) @ value"""
CELLS = [IMPORTS, ROOT, SCORES, "def broken(:", MASK, ATTEND, "attend = check.attend(attend).or_solution()"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keep(name, cells):
    answers.keep(name, cells, passes)


def verdicts():
    return {result.exercise: result for result in results_of(FILE.resolve(), seed=1)}


def test_an_answer_is_kept_with_what_it_uses_and_ours_stands_in_until_the_rest_passes():
    keep("attend", CELLS)
    assert "import attention_scores  # ours" in FILE.read_text()  # the notebook's has not passed its check
    assert [name for name, result in verdicts().items() if result] == ["attend"]

    FILE.write_text(FILE.read_text() + "\n\n# A note of my own.\n")
    for name in ("attention_scores", "causal_mask", "attend"):
        keep(name, CELLS)
    text = FILE.read_text()
    assert "solutions" not in text and "nn" not in text.replace("annotations", "") and text.count("def attend") == 1
    assert "# my own comment" in text and "# A note of my own." in text
    assert [name for name, result in verdicts().items() if result] == ["attention_scores", "causal_mask", "attend"]


def test_an_import_of_an_extra_stays_optional():
    keep("causal_mask", [IMPORTS, "if has_it:\n    import absent", MASK + " if length else absent.mask"])
    exec(FILE.read_text(), names := {})
    assert "causal_mask" in names


def test_a_later_lesson_runs_the_students_parts_even_inside_ours(capsys):
    FILE.write_text("import torch\nimport absent\ndef causal_mask(length):\n    return torch.eye(length).bool()")
    value = torch.randn(3, 4)
    assert from_my_model("attend")(value, value, value).equal(value)  # each token saw only itself
    yours, ours = capsys.readouterr().out.splitlines()
    assert yours.endswith(": causal_mask.") and ours.endswith(": attention_scores, attend.")


def mask_through(helper):
    return f"{MASK.replace('causal_mask', helper)}\ndef causal_mask(length):\n    return {helper}(length)"


def test_a_helper_may_be_improved_and_a_constant_may_use_an_import():
    keep("attention_scores", CELLS)
    keep("causal_mask", CELLS)
    better = "LOW = -torch.inf\ndef root(x):\n    return x**0.5"
    keep("attend", [*CELLS, better, ATTEND.replace("-torch.inf", "LOW * root(4)")])
    assert "x**0.5" in FILE.read_text() and "LOW = " in FILE.read_text()
    assert [name for name, result in verdicts().items() if result] == ["attention_scores", "causal_mask", "attend"]


def test_a_new_helper_comes_before_its_user_and_an_edit_outlives_other_answers():
    keep("causal_mask", CELLS)
    cells = [*CELLS, mask_through("triangle").replace("def causal_mask(length", "def causal_mask(length, _=triangle")]
    keep("causal_mask", cells)
    FILE.write_text(FILE.read_text().replace(".tril()", ".tril(0)"))
    keep("attend", cells)
    assert ".tril(0)" in FILE.read_text()
    assert [name for name, result in verdicts().items() if result] == ["causal_mask", "attend"]


def test_a_misspelt_name_is_named():
    with pytest.raises(ValueError, match="atend"):
        from_my_model("atend")


@pytest.mark.parametrize(
    ("name", "cell", "words"),
    [
        ("causal_mask", "def causal_mask(length):\n    return model.mask", "variable `model`"),
        ("causal_mask", MASK.replace("tril", "triu"), "would fail"),  # the check was given another function
        ("causal_mask", f"UP = 1\nUP -= 1\n{MASK.replace('tril()', 'tril(UP)')}", "would fail"),
        ("causal_mask", mask_through("root"), "`attention_scores` needs its own `root`"),
        ("causal_mask", mask_through("rope"), "its own `rope`"),
        ("causal_mask", mask_through("tokens_in"), "its own `tokens_in`"),  # which lesson 3 gives
        ("causal_mask", f"import torch as math\n{MASK.replace('torch', 'math')}", "its own `math`"),
        ("append", "append = lambda cache: 1 + model", "def append"),
    ],
)
def test_an_answer_that_would_spoil_the_file_is_left_out(name, cell, words, capsys):
    keep("attention_scores", CELLS)
    before = FILE.read_text()
    keep(name, [IMPORTS, cell])
    assert words in capsys.readouterr().out and FILE.read_text() == before


def test_a_file_that_is_not_python_is_named_and_left_alone(cli, capsys):
    FILE.write_text("def mine(:")
    keep("causal_mask", CELLS)
    assert from_my_model("causal_mask")(2).tolist() == [[True, False], [True, True]]
    assert capsys.readouterr().out.count("not valid Python") == 2 and FILE.read_text() == "def mine(:"
    assert "not valid Python" in cli("course", "grade", FILE).out


OURS = "minigpt.course.solutions"


@pytest.mark.parametrize(
    "source",
    [
        f"from {OURS} import attention\ndef attend(*inputs):\n    return attention.attend(*inputs)",
        f"def attend(*inputs):\n    from {OURS}.attention import attend\n    return attend(*inputs)",
        f"import importlib\ndef attend(*x):\n    return importlib.import_module('{OURS}.attention').attend(*x)",
        f"from {OURS}.kv_cache import attend_chunk\ndef attend(*inputs):\n    return attend_chunk(*inputs)",
        f"from {OURS} import attention\nattend = attention.attend",
        f"import functools\nfrom {OURS} import attention\nattend = functools.partial(attention.attend)",
        f"import functools\nfrom {OURS} import attention as a\nattend = functools.partial(lambda *x: a.attend(*x))",
        "from minigpt.kernels import reference as r\ndef attend(q, k, v):\n    return r.grouped_matmul(q, k) @ v",
    ],
)
def test_a_wrapper_fails(source):
    FILE.write_text(source)
    result = verdicts()["attend"]
    assert not result and ("our own version" in result.message or "is our solution" in result.message)


@pytest.mark.slow
def test_grade_runs_a_file_in_a_process_of_its_own(cli):
    FILE.write_text("\n".join(["import absent", IMPORTS, ROOT, SCORES, MASK.replace("tril", "triu")]))
    Path("my_loop.py").write_text(f"{MASK}\nwhile True: pass")
    (mine,) = cli("course", "grade", FILE, "--json").json["notebooks"]
    assert (mine["lesson"], mine["passed"], len(mine["errors"])) == ("attention", 1, 2)
    assert "causal_mask: Not yet" in cli("course", "grade", FILE).out
    assert "stopped after 1 s" in cli("course", "grade", "my_loop.py", "--time-limit", 1).out


@pytest.mark.slow
def test_grade_finds_a_renamed_file_and_its_neighbours(cli):
    Path("ada/.venv/folder.py").mkdir(parents=True)
    Path("ada/.venv/library.py").write_text(MASK)
    Path("ada/helper.py").write_text(f"import torch\n{MASK}".replace("causal_mask", "triangle"))
    Path("ada/week_1.py").write_text("import helper\nexit()\ndef causal_mask(n):\n    return helper.triangle(n)")
    helper, week = cli("course", "grade", "ada", "--json").json["notebooks"]
    assert "no answer" in helper["problem"]
    assert (week["passed"], week["problem"], len(week["errors"])) == (1, None, 1)


@pytest.mark.slow
def test_after_lesson_5_the_students_file_alone_chats(cli, monkeypatch):
    monkeypatch.setenv("MINIGPT_QUICK", "1")
    assert cli("course", "copy", ".", "--solved").status == 0
    for path in sorted(Path().glob("0[1345]_*.ipynb")):
        notebook = NotebookClient(nbformat.read(path, as_version=4)).execute()
        assert "fill in" not in json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "solutions" not in FILE.read_text()
    assert "Paris" in subprocess.run([sys.executable, FILE], capture_output=True, text=True).stdout
    grades = cli("course", "grade", FILE, "--json").json["notebooks"]
    assert len(grades) == 4 and all(each["passed"] == each["total"] for each in grades)
