"""Project 2: the reference passes every stage, and each wrong answer is stopped where it should be, and told why."""

import re
import runpy
from types import SimpleNamespace

import pytest

from minigpt.course.checks import project_engine as checks
from minigpt.course.exercises import exercises_of
from minigpt.course.lessons import FOLDER
from minigpt.course.marking import results_of

REFERENCE = FOLDER / "solutions" / "project_engine.py"
STARTER = FOLDER / "projects" / "my_engine.py"
SPECIFICATION = (FOLDER / "projects" / "2_engine.md").read_text(encoding="utf-8")

REQUEUE = "self.waiting.appendleft(Request(request.tokens, request.choose))"
PREEMPT = f"self._remove(request)\n        {REQUEUE}"
NO_EVICTION = {"self.evict = evict": "self.evict = False"}
STATIC_BATCHES = {
    "work: dict[Request, Chunk] = {}": "work = {}\n        is_open = not self.running",
    "if not self.waiting or": "if not is_open or not self.waiting or",
}
SWAP_OUT = {
    REQUEUE: "request.saved = self.keys[:, :, request.table], self.values[:, :, request.table]\n"
    "        request.table = []\n"
    "        self.waiting.appendleft(request)",
    "work[request] = chunk": "work[request] = chunk\n"
    "                for pool, saved in zip((self.keys, self.values), vars(request).pop('saved', ())):\n"
    "                    pool[:, :, request.table[: saved.size(2)]] = saved",
}

# A mistake's name -> the stage that stops it, the words of its hint, and the changes that make it from the reference.
QUICK_MISTAKES = {
    "frees a page twice": (
        checks.allocator,
        "releasing a page twice",
        {"if page not in self.in_use:": "if False:", "self.in_use.remove(page)": "pass"},
    ),
    "gives a page out twice": (
        checks.allocator,
        "pages are free, and you count",
        {"[self.free.pop() for _ in range(count)]": "self.free[:count]"},
    ),
    "ignores the table": (
        checks.attention_through_a_table,
        "in the wrong slots",
        {"torch.tensor(table)[index // page_size]": "index // page_size"},
    ),
    "reads unwritten slots": (
        checks.attention_through_a_table,
        "the last page to its end",
        {"keys[:, pages, offsets], values[:, pages, offsets]": "*(x[:, table].flatten(1, 2) for x in (keys, values))"},
    ),
}
SLOW_MISTAKES = {
    "counts positions along the batch": (
        checks.many_requests_in_one_pass,
        "several together are not",
        {"torch.tensor(batch.positions)": "chunks[0].position + torch.arange(len(batch.ids))"},
    ),
    "runs a pass for each chunk": (
        checks.many_requests_in_one_pass,
        "took 2 forward passes",
        {
            "    batch = Batch(": "    if len(chunks) > 1:\n"
            "        return torch.cat([forward(model, keys, values, [chunk]) for chunk in chunks])\n"
            "    batch = Batch("
        },
    ),
    "rotates by slot": (
        checks.many_requests_in_one_pass,
        "RoPE counts from `chunk.position`",
        {"range(chunk.position, chunk.position +": "range(chunk.stored, chunk.stored +"},
    ),
    "has a pool of its own": (
        checks.scheduler,
        "live outside the pool",
        {"self.keys = keys": "self.keys = keys.clone()", "self.values = values": "self.values = values.clone()"},
    ),
    "swaps pages out of the pool": (checks.scheduler, "live outside the pool", SWAP_OUT),
    "never splits a prompt": (checks.scheduler, "split long prompts", {" : self.computed + budget]": " :]"}),
    "samples in the middle of a prompt": (
        checks.scheduler,
        "only once the model has read all",
        {"if request.computed == len(request.tokens):": "if True:"},
    ),
    "static batches": (checks.scheduler, "Admit new requests at every step", STATIC_BATCHES),
    "loses a pre-empted request": (checks.scheduler, "it was lost", {REQUEUE: "pass"}),
    "leaks when it pre-empts": (
        checks.scheduler,
        "they have leaked",
        {PREEMPT: f"self.running.remove(request)\n        {REQUEUE}"},
    ),
    "leaks when a request ends": (checks.scheduler, "pages have leaked", {"self.allocator.release(request.table)": ""}),
    "resumes without its keys": (
        checks.scheduler,
        "must compute all its tokens again",
        {REQUEUE: "request.table = []\n        self.waiting.appendleft(request)"},
    ),
    "never pre-empts": (checks.scheduler, "pre-empt one", {"self._preempt(self.running[-1])": "break"}),
    "never evicts": (checks.eviction, "outgrown the whole pool", NO_EVICTION),
    "evicts without freeing": (
        checks.eviction,
        "An evicted page must go back",
        {"self.allocator.release(request.table[evicted])": ""},
    ),
    "evicts too much": (checks.eviction, "You evict too much", {"RECENT_PAGES = 5": "RECENT_PAGES = 1"}),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where there is no my_model.py


def changed_reference(folder, changes):
    source = REFERENCE.read_text(encoding="utf-8")
    for old, new in changes.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = folder / "my_engine.py"
    path.write_text(source, encoding="utf-8")
    return path


def first_failure(path):
    return next(result for result in results_of(path, seed=0) if not result.passed)


def score_of(path):
    """The last stage alone."""
    return checks.score.judge(SimpleNamespace(**runpy.run_path(str(path))))


def score_in(result):
    return re.search(r"([\d.]+) tokens per forward pass", result.message)[1]


@pytest.mark.slow
def test_the_reference_passes_with_the_score_that_the_specification_gives():
    results = list(results_of(REFERENCE, seed=0))
    assert [result.message for result in results if not result.passed] == []
    assert len(results) == 6
    assert f"| {score_in(results[-1])} |" in SPECIFICATION


@pytest.mark.slow
def test_without_eviction_the_reference_is_below_the_baseline(tmp_path):
    result = score_of(changed_reference(tmp_path, NO_EVICTION))
    assert "score is too low" in result.message and "evict more" in result.message
    assert f"| {score_in(result)} |" in SPECIFICATION


def test_the_specification_names_the_stages_and_the_limits():
    for stage in exercises_of("project_engine"):
        assert f"`{stage.name}`" in SPECIFICATION
    assert f"at most {checks.KL_LIMIT} nats" in SPECIFICATION
    assert f"baseline of {checks.BASELINE:g} tokens" in SPECIFICATION


@pytest.mark.slow
def test_the_blank_file_passes_no_stage():
    results = list(results_of(STARTER, seed=0))
    assert len(results) == 6
    assert all("still raises NotImplementedError" in result.message for result in results)


def test_the_starter_is_the_reference_with_parts_left_out():
    reference = set(REFERENCE.read_text(encoding="utf-8").splitlines())
    others = {line.strip() for line in STARTER.read_text(encoding="utf-8").splitlines() if line not in reference}
    assert others == {"raise NotImplementedError", "from dataclasses import dataclass"}


@pytest.mark.parametrize(
    "name", [*QUICK_MISTAKES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_MISTAKES)]
)
def test_a_wrong_answer_gets_a_hint_that_fits(name, tmp_path):
    stage, words, changes = (QUICK_MISTAKES | SLOW_MISTAKES)[name]
    result = first_failure(changed_reference(tmp_path, changes))
    assert result.exercise == stage.name
    assert words in result.message


def test_a_wrapper_around_our_solution_fails(tmp_path):
    wrapper = "self.ours = __import__('minigpt.course.solutions.project_engine', fromlist=['_']).Allocator(pages)"
    changes = {"self.free = list(range(pages))": f"{wrapper}\n        self.free = self.ours.free"}
    assert "calls our own version, Allocator" in first_failure(changed_reference(tmp_path, changes)).message

    (tmp_path / "all.py").write_text('from minigpt.course.solutions.project_engine import *\nPROJECT = "engine"\n')
    assert all("is our solution" in result.message for result in results_of(tmp_path / "all.py", seed=0))


@pytest.mark.slow
def test_a_wrapper_around_the_engine_of_the_package_fails(tmp_path):
    changes = {
        "import math": "import math\nimport minigpt",
        "self.model = model": "self.inner = minigpt.Engine(model.package, keys.size(2), keys.size(3))",
        "self.waiting.append(Request(list(prompt), choose))": "self.inner.add(prompt, 4)",
        "work = self._schedule()": "return self.inner.step()",
    }
    result = first_failure(changed_reference(tmp_path, changes))
    assert result.exercise == "scheduler"
    assert "calls our own version, Engine" in result.message


@pytest.mark.slow
def test_the_finished_file_is_a_program_that_prints_four_speeches(capsys):
    runpy.run_path(str(REFERENCE), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(f"{name}:\n" in printed for name in ("ROMEO", "JULIET", "NURSE", "DUKE"))
    assert len(printed) > 4 * 200
