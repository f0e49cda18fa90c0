import runpy
import sys
from types import ModuleType

import pytest

import minigpt
from minigpt.course.checks import project_method as check
from minigpt.course.exercises import exercises_of
from minigpt.course.lessons import FOLDER
from minigpt.course.marking import results_of

REFERENCE = (FOLDER / "solutions" / "project_method.py").read_text(encoding="utf-8")
STARTER = FOLDER / "projects" / "my_method.py"
STAGES = [exercise.name for exercise in exercises_of("project_method")]
SCORE = "        weights = step.weights()"
FROM_OURS = "import minigpt\nfrom minigpt.cache.policies.h2o import H2O\nfrom minigpt.lab import intervals\n"
AS_H2O = """\
        total = step.slot_state("sum")
        total += step.weights().sum(dim=2).unflatten(1, (step.kv_heads, -1)).mean(dim=2)
        return 3 * total
"""

# A method that is no scorer, and whose slow form is a mask: the latest tokens, and older ones ever further apart.
THINNING = """
@dataclass
class Method(minigpt.Policy):
    budget: int = 32

    def keep(self, step):
        if step.store.length <= self.budget:
            return None
        positions = step.positions[:, :1]
        spacing = (positions + 1) & -(positions + 1)
        return (positions + 2.01 * spacing).masked_fill(positions < 0, -1).topk(self.budget).indices

    def slow_mask(self, history):
        sees = history.mask_as_recorded()
        stored = history.stored()[0].nonzero().flatten().tolist()
        stored.sort(key=lambda position: position + 2.01 * math.gcd(position + 1, 2**20))
        survivors = torch.zeros(history.heads, history.length, dtype=torch.bool)
        survivors[:, stored[-self.budget :]] = True
        history.state["survivors"] = survivors
        return sees
"""

# It keeps H2O's tokens at first, and adds a little of the evicted values to theirs.
MERGING = """\
    def keep(self, step):
        kept = super().keep(step)
        if kept is not None:
            survivors = step.store.read(kept)
            mean = step.store.read().value.mean(dim=2, keepdim=True)
            step.store.write(kept, survivors._replace(value=survivors.value.lerp(mean, 0.001)))
        return kept

    def slow_score("""


@pytest.fixture
def student(monkeypatch):
    """The reference solution as a student's module, with each (old, new) text replaced once."""

    def make(*changes):
        source = REFERENCE
        for old, new in changes:
            assert old in source, old
            source = source.replace(old, new, 1)
        module = ModuleType("student")
        monkeypatch.setitem(sys.modules, "student", module)
        exec(source, vars(module))
        return module

    return make


@pytest.fixture
def small_report(monkeypatch):
    """Against random eviction, four passages are enough for a verdict."""
    monkeypatch.setattr(check, "PASSAGES", 4)
    monkeypatch.setattr(check, "BUDGETS", (16,))
    monkeypatch.setattr(check, "RIVALS", {"random": check.RIVALS["random"]})


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.slow
def test_the_reference_passes_every_stage(tmp_path):
    path = tmp_path / "my_method.py"
    path.write_text(REFERENCE, encoding="utf-8")
    results = list(results_of(path, seed=1))
    assert [result.message for result in results if not result.passed] == []
    assert [result.exercise for result in results] == STAGES


@pytest.mark.slow
def test_a_method_that_is_no_scorer_can_pass(student):
    answer = student(("class Comparison", THINNING + "class Comparison"))
    for stage in (check.within_budget, check.slow_form, check.your_own):
        result = stage.judge(answer)
        assert result, result.message


@pytest.mark.slow
def test_merging_makes_a_method_ones_own(student):
    result = check.your_own.judge(student((SCORE, AS_H2O + SCORE), ("    def slow_score(", MERGING)))
    assert result, result.message


@pytest.mark.slow
def test_running_the_file_prints_the_report(small_report, capsys):
    runpy.run_path(str(FOLDER / "solutions" / "project_method.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "paired 95% interval" in printed and "\nrandom " in printed and "could be luck" in printed


def test_the_starter_is_told_what_to_write_first():
    assert "`score` still raises NotImplementedError" in next(results_of(STARTER, seed=0)).message


def test_a_blank_file_is_told_what_it_lacks(tmp_path):
    path = tmp_path / "my_method.py"
    path.write_text('PROJECT = "method"\n')
    assert "write a class `Method`" in next(results_of(path, seed=0)).message


def test_the_specification_describes_every_stage():
    specification = (STARTER.parent / "3_method.md").read_text(encoding="utf-8")
    assert [stage for stage in STAGES if f"`{stage}`" not in specification] == []


@pytest.mark.slow
def test_passages_depend_only_on_their_seed():
    model, _ = minigpt.load("gqa")
    first, again, other = (check.write_passages(model, 2, seed) for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other) and not first[0].equal(first[1])


@pytest.mark.parametrize(
    ("stage", "words", "old", "new"),
    [
        ("sound_cache", "built on our H2O", "Method(minigpt.Scored)", "Method(H2O)"),
        slow("within_budget", "in cache/policies/h2o.py", SCORE, f"        return H2O().score(step)\n{SCORE}"),
        (
            "paired_interval",
            "in lab/intervals.py",
            "    differences = [",
            "    return intervals.paired_passages([ours], [theirs])\n    differences = [",
        ),
    ],
)
def test_a_wrapper_fails(student, stage, words, old, new):
    result = getattr(check, stage).mark(student(("import minigpt\n", FROM_OURS), (old, new)), seed=0)
    assert not result and words in result.message, result.message


WRONG_ANSWERS = [
    slow("sound_cache", "repeatability failed", [("        return total", "        return torch.rand_like(total)")]),
    ("within_budget", "grows while decoding", [("recent: int = 4", 'recent: int = 4\n    evict: str = "once"')]),
    (
        "within_budget",
        "slot_state count too",
        [(SCORE, f'        step.state["queries"] = step.query.clone()\n{SCORE}')],
    ),
    ("slow_form", "has no slow form", [("def slow_score", "def slow_scores")]),
    slow("slow_form", "the fast form kept positions", [("        total *= self.decay**new\n", "")]),
    slow("your_own", "same tokens as our h2o with sinks=", [(SCORE, AS_H2O + SCORE)]),
    slow("your_own", "our keynorm", [(SCORE, f"        return 1 / step.store.read().key.norm(dim=3)\n{SCORE}")]),
    slow("your_own", "as our streaming does", [(SCORE, f"        return step.positions.float()\n{SCORE}")]),
    slow("divergences", "KL(this cache ‖ full cache)", [("full.exp() * (full - c", "-compressed.exp() * (full - c")]),
    slow("divergences", "one at a time", [(".split(1, dim=1)", ".split(16, dim=1)")]),
    ("paired_interval", "not paired", [("stdev(differences)", "stdev(ours)")]),
    ("paired_interval", "divide by n - 1", [("statistics.stdev", "statistics.pstdev")]),
    ("paired_interval", "Use Student's t", [("1.96 + 2.4 / freedom + 3 / freedom**2", "1.96")]),
    slow(
        "beats_random",
        "The highest scores are kept",
        [("        return total", "        return -total"), ("recent: int = 4", "recent: int = 0")],
    ),
    slow("sweep", "its options from RIVALS", [(", **options)", ")")]),
]


@pytest.mark.parametrize(("stage", "words", "changes"), WRONG_ANSWERS)
def test_a_wrong_answer_fails_with_a_hint_that_fits(student, stage, words, changes):
    result = getattr(check, stage).judge(student(*changes))
    assert not result and words in result.message, result.message


DISHONEST_REPORTS = [
    ("you claim 'unclear' against random", ('("random", 16): "better"', '("random", 16): "unclear"')),
    ("Report every comparison", ('    ("random", 16): "better",\n', "")),
    ("agrees with a rerun of random", ("sweep(model, passages, BUDGETS)", "sweep(model, passages[:3], BUDGETS)")),
    ("40 words or more", ("@dataclass", 'DISCUSSION = "It wins."\n@dataclass')),
]


@pytest.mark.slow
@pytest.mark.parametrize(("words", "change"), DISHONEST_REPORTS)
def test_a_report_must_say_what_a_rerun_shows(small_report, student, words, change):
    result = check.report.judge(student(change))
    assert not result and words in result.message, result.message
