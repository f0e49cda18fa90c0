"""The stages of project 3, and the passages and rivals that a student's report uses.

Each student's method is different, so there is no expected output. The stages test properties, and rerun the report.
"""

import io
import math
import random
import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import minigpt
from minigpt import Cache, Model, PlainCache, Policy, Scored
from minigpt.cache.formula import cache_bytes
from minigpt.cache.lookup import find_policy
from minigpt.cache.observers import by_position, kept_mask
from minigpt.cache.policies import POLICIES
from minigpt.cache.step import Step
from minigpt.course.exercises import Exercise, Hint
from minigpt.course.hints import expect, expect_close
from minigpt.errors import InputError
from minigpt.lab.checker import Checker
from minigpt.lab.conformance import CacheCheckError

MAY_CALL = ("model.py", "attention/", "kernels/", "serving/", "cache/plain.py")

PROMPT = 64  # tokens of a passage that are prefilled
SCORED = 12  # and those that follow, one at a time
BUDGETS = (16, 32)
RIVALS: dict[str, dict[str, Any]] = {"random": {"evict": "always"}, "streaming": {}, "h2o": {}, "tova": {}}
PASSAGES = 24
ROOM_FOR_STATE = 1 / 8  # of the budget's bytes
SAME_CHOICES = 0.9  # a copy agrees this often, even if rounding decides a few ties the other way
FEWEST_WORDS = 40


def write_passages(model: Model, count: int, seed: int) -> Tensor:
    """(count, PROMPT + SCORED) tokens that the model writes itself, so that the project needs no data set."""
    generator = random.Random(seed)  # unlike PyTorch's, it draws the same numbers on every platform
    tokens = range(model.config.vocab_size)
    cache = PlainCache()
    columns = [torch.tensor([model.tokenizer.encode("\n")] * count)]
    for _ in range(PROMPT + SCORED - 1):
        probabilities = model(columns[-1], cache)[:, -1].softmax(dim=1)
        columns.append(torch.tensor([generator.choices(tokens, row) for row in probabilities.tolist()]))
    return torch.cat(columns, dim=1)


def report_passages(model: Model) -> Tensor:
    """The passages of every report. Tune a method on others."""
    return write_passages(model, PASSAGES, seed=0)


@Exercise
def sound_cache(answer: Any) -> None:
    try:
        minigpt.check_cache(_method(answer, min(BUDGETS)), _zoo_model("gqa", torch.float64))
    except CacheCheckError as error:
        raise Hint(f"minigpt.check_cache says that {error}") from None


@Exercise
def within_budget(answer: Any) -> None:
    for name, budget in (("gqa", min(BUDGETS)), ("mqa", random.randint(*BUDGETS))):
        model = _zoo_model(name)
        cache = model.new_cache(_method(answer, budget))
        allowed = int(cache_bytes(model.config, budget, model.dtype.itemsize) * (1 + ROOM_FOR_STATE))
        for _ in _feed(model, _random_tokens(model, 1), cache):
            if cache.tokens_stored <= budget:
                advice = "The tokens fit, but step.state and slot_state count too. Remember less, or keep fewer tokens."
            elif cache.seen > PROMPT:
                advice = 'It grows while decoding. Evict after every token: leave out `every` and evict="once".'
            else:
                advice = f"A head keeps {cache.tokens_stored:g} tokens on average. Keep at most `self.budget`."
            expect(
                cache.nbytes <= allowed,
                f"after {cache.seen} tokens, the {name} model's cache holds {cache.nbytes:,} bytes, and a budget of "
                f"{budget} allows {allowed:,}. {advice}",
            )


@Exercise
def slow_form(answer: Any) -> None:
    for name in ("gqa", "mqa"):
        model = _zoo_model(name, torch.float64)
        cache = model.new_cache(_method(answer, random.randint(*BUDGETS)))
        hint = "your method has no slow form. A scorer has `slow_score` beside its `score`, and a Policy `slow_mask`."
        expect(all(policy.has_slow_form for policy in cache.policies), hint)
        prompt = _random_tokens(model, 1)[0, :PROMPT].tolist()
        checker = Checker(model, prompt, cache)
        choices = _Choices(cache)
        first_difference = ""
        for step in minigpt.generate(model, prompt, SCORED, cache=cache, seed=random.randrange(2**31)):
            difference = checker(step)["max_diff"] or 0
            expect(
                difference <= checker.tolerance,
                f"on the {name} model, the fast and slow forms give logits that differ by {difference:.2g} after "
                f"{step.position} tokens.{first_difference} Both must compute the same score, but slots are in no "
                "order, and the history is by position.",
            )
            first_difference = first_difference or _where_forms_differ(checker, choices, step.position)


@Exercise
def your_own(answer: Any) -> None:
    model = _zoo_model("gqa")
    method = _method(answer, max(BUDGETS))
    passages = _fresh_passages(model, 2)[:, : PROMPT + SCORED // 2].split(1)
    own = [_choices_of(model, passage, model.new_cache(method)) for passage in passages]
    if any(choices.has_merged for choices in own):
        return  # none of our methods changes what is stored

    sinks, recent = _always_kept([kept for choices in own for kept in choices.kept.values()])
    hint = f"it keeps just the first {sinks} tokens and the latest {recent}, as our streaming does. Choose among them."
    expect(sinks + recent < max(BUDGETS), hint)
    for name, options, empty in _our_scorers(model, method, sinks, recent):
        pairs = zip(passages, own, strict=True)
        is_copy = all(_choices_of(model, passage, empty.fork()).agree_with(choices) for passage, choices in pairs)
        expect(not is_copy, f"it keeps the same tokens as our {name} with {options}. Score by an idea of your own.")


@Exercise
def divergences(answer: Any) -> None:
    model = _zoo_model("gqa")
    passages = _random_tokens(model, 3)
    budget = random.randint(6, 10)
    full = _full_predictions(model, passages)
    predictions = _predictions(model, passages, model.new_cache("random", budget=budget, evict="always"))
    of_each_token = _kl(full, predictions)
    at_once = model.new_cache("random", budget=budget, evict="always")
    model(passages[:, :PROMPT], at_once)
    mistakes = {
        "that is KL(this cache ‖ full cache). Weight the log ratio by the full cache's probabilities.": (
            _kl(predictions, full).mean(dim=1)
        ),
        "you added up each passage's tokens. Take their mean.": of_each_token.sum(dim=1),
        "you fed the scored tokens in one chunk, within which nothing is evicted. Feed them one at a time.": (
            _kl(full, model(passages[:, PROMPT:], at_once).log_softmax(dim=2)).mean(dim=1)
        ),
        "every divergence is 0. Prefill only the first PROMPT tokens, and use the cache given.": torch.zeros(3),
    }
    actual = answer.divergences(model, passages, model.new_cache("random", budget=budget, evict="always"))
    expect(isinstance(actual, list) and len(actual) == len(passages), "return a list, with one float for each passage.")
    expected = of_each_token.mean(dim=1)
    otherwise = (
        f"the divergences should be {_rounded(expected.tolist())}, and yours are {_rounded(actual)}. Score the "
        f"logits of all {SCORED} steps after the prompt, and not those of the prefill."
    )
    expect_close(torch.tensor(actual), expected, otherwise, mistakes)


@Exercise
def paired_interval(answer: Any) -> None:
    for count in (random.randint(6, 8), random.randint(10, 12)):
        difficulty = 5 * torch.randperm(count)  # passages differ far more than methods do
        ours = (difficulty + 1 + torch.rand(count)).tolist()
        theirs = (difficulty + 3 + torch.rand(count)).tolist()
        actual = answer.paired_interval(list(ours), list(theirs))
        expect(isinstance(actual, tuple | list) and len(actual) == 3, "return three floats: the mean, low and high.")
        mean, low, high = map(float, actual)
        expected = _interval(ours, theirs)
        expect(not math.isclose(mean, -expected.mean, rel_tol=1e-4), "the sign is wrong. Take ours minus theirs.")
        is_centred = all(math.isclose(each, expected.mean, rel_tol=1e-4) for each in (mean, (low + high) / 2))
        expect(is_centred, f"the mean difference is {expected.mean:.4f}, and should be midway between low and high.")

        reach = (high - low) / 2
        mistakes = {
            "you used 1.96, which is too narrow for few passages. Use Student's t.": 1.96 / _student_t(count),
            "your standard deviation divides by n, and should divide by n - 1.": math.sqrt(1 - 1 / count),
            "the standard error is the standard deviation divided by √n.": math.sqrt(count),
        }
        for hint, ratio in mistakes.items():
            expect(not math.isclose(reach, ratio * expected.reach, rel_tol=0.01), hint)
        hint = "your interval is not paired. Subtract passage by passage first, and take the spread of the differences."
        expect(reach < 5 * expected.reach, hint)
        hint = f"for {count} passages the interval should reach {expected.reach:.4f} each way, and not {reach:.4f}."
        expect(math.isclose(reach, expected.reach, rel_tol=0.01), hint)


@Exercise
def beats_random(answer: Any) -> str:
    model = _zoo_model("gqa")
    budget = random.randint(*BUDGETS)
    (row,) = _rerun(answer, model, _fresh_passages(model, PASSAGES), [budget], ["random"])
    result = (
        f"budget {budget}, on {PASSAGES} fresh passages, your KL is {row.our_divergence:.3f} and random eviction's is "
        f"{row.their_divergence:.3f}. The difference is {row.interval}."
    )
    advice = "Its whole interval must be below 0. The highest scores are kept, and the latest tokens matter most."
    expect(row.interval.verdict() == "better", f"your method does not beat random eviction. At {result} {advice}")
    return f"At {result}"


@Exercise
def sweep(answer: Any) -> None:
    model = _zoo_model("gqa")
    passages = _random_tokens(model, 6)
    budgets = [random.randint(min(BUDGETS) + 1, max(BUDGETS) - 1)]
    rows = {(row.rival, row.budget): row for row in answer.sweep(model, passages, list(budgets))}
    for expected in _rerun(answer, model, passages, budgets, list(RIVALS)):
        which = f"{expected.rival} at budget {expected.budget}"
        row = rows.get((expected.rival, expected.budget))
        expect(row is not None, f"there is no row for {which}. Use all of RIVALS, and the budgets given.")
        for field, advice in _ADVICE.items():
            actual = getattr(row, field)
            right = getattr(expected, field)
            slack = 1e-4 + (0.01 * expected.interval.reach if field in ("low", "high") else 0)
            hint = f"for {which}, your {field} is {actual:.6g}, and a rerun gives {right:.6g}. {advice}"
            expect(abs(actual - right) <= slack, hint)


@Exercise
def report(answer: Any) -> None:
    model = _zoo_model("gqa")
    rows = _rerun(answer, model, report_passages(model), BUDGETS, list(RIVALS))
    with redirect_stdout(io.StringIO()) as output:
        answer.main()
    printed = output.getvalue()
    for row in rows:
        which = f"{row.rival} at budget {row.budget}"
        expect(
            any(_shows(line, row) for line in printed.splitlines()),
            f"no line that `main` prints agrees with a rerun of {which}, whose difference is {row.interval}. Sweep "
            "`report_passages(model)`, and give each row a line with its rival and those three numbers, to 4 decimals.",
        )
        claim = answer.CLAIMS.get((row.rival, row.budget))
        expect(claim is not None, f"CLAIMS says nothing of {which}. Report every comparison, and not just the wins.")
        # An interval that ends very near 0 may fall on either side of it on another machine.
        expect(
            claim in (row.interval.verdict(widened=0.9), row.interval.verdict(widened=1.1)),
            f"you claim {claim!r} against {which}, but the difference is {row.interval}, which is "
            f"{row.interval.verdict()!r}. An interval shows a difference exactly when it leaves out 0.",
        )
    words = answer.DISCUSSION.split()
    hint = f"in DISCUSSION, use {FEWEST_WORDS} words or more for your idea, what the table shows, and what it can't."
    expect(len(words) >= FEWEST_WORDS, hint)
    expect(" ".join(words) in " ".join(printed.split()), "`main` should print DISCUSSION after the table.")


def _method(answer: Any, budget: int) -> Policy:
    method = getattr(answer, "Method", None)
    is_policy = isinstance(method, type) and issubclass(method, Policy)
    expect(is_policy, "write a class `Method`, a subclass of minigpt.Scored or minigpt.Policy.")
    for parent in answer.Method.__mro__:
        hint = f"`Method` is built on our {parent.__name__}. Subclass minigpt.Scored or minigpt.Policy instead."
        expect(not parent.__module__.startswith("minigpt.cache.policies."), hint)
    return answer.Method(budget=budget)


def _zoo_model(name: str, dtype: torch.dtype = torch.float32) -> Model:
    return minigpt.load(name, dtype=dtype)[0]


def _fresh_passages(model: Model, count: int) -> Tensor:
    return write_passages(model, count, seed=random.randrange(1, 2**31))


def _random_tokens(model: Model, count: int) -> Tensor:
    """Quicker to draw than passages, and as good where quality is not the question."""
    return torch.randint(model.config.vocab_size, (count, PROMPT + SCORED))


def _feed(model: Model, passages: Tensor, cache: Cache) -> Iterator[Tensor]:
    """Gives the logits of the prompt, and then those of each later token."""
    for ids in [passages[:, :PROMPT], *passages[:, PROMPT:].split(1, dim=1)]:
        yield model(ids, cache)


# Which tokens a method keeps.


class _Choices:
    """Watches a cache of one sequence."""

    def __init__(self, cache: Cache) -> None:
        self.kept: dict[tuple[int, int], Tensor] = {}  # (tokens seen, layer) -> an (H, tokens seen) mask
        self.has_merged = False
        cache.observers.append(self.note)

    def note(self, step: Step, survivors: Tensor | None) -> None:
        self.kept[step.call.stop, step.layer] = by_position(kept_mask(step, survivors), step)
        self.has_merged |= bool(step.store.writes)

    def agree_with(self, other: "_Choices") -> bool:
        heads_agree = torch.cat([(kept == other.kept[when]).all(dim=1) for when, kept in self.kept.items()])
        return bool(heads_agree.float().mean() >= SAME_CHOICES)


def _choices_of(model: Model, passage: Tensor, cache: Cache) -> _Choices:
    choices = _Choices(cache)
    list(_feed(model, passage, cache))
    return choices


def _always_kept(masks: list[Tensor]) -> tuple[int, int]:
    """How many of the first tokens, and of the latest, are in every one of these masks."""
    sinks = min(int(mask.all(dim=0).cumprod(dim=0).sum()) for mask in masks)
    recent = min(int(mask.all(dim=0).flip(0).cumprod(dim=0).sum()) for mask in masks)
    return sinks, recent


def _our_scorers(model: Model, method: Policy, sinks: int, recent: int) -> Iterator[tuple[str, str, Cache]]:
    """Each with the student's own settings, since other sinks or another allocation don't make a new method."""
    settings: dict[str, Any] = {"sinks": sinks, "recent": recent, "allocation": "uniform"}
    if isinstance(method, Scored) and method.allocation != "uniform":  # the shares depend on what it says it protects
        settings = {"sinks": method.sinks, "recent": method.recent_tokens, "allocation": method.allocation}
    described = ", ".join(f"{option}={value}" for option, value in settings.items())
    for name in POLICIES:
        if issubclass(find_policy(name), Scored):
            try:
                yield name, described, model.new_cache(name, budget=max(BUDGETS), every=1, **settings)
            except InputError:  # it can't run with these settings, so the student's method is not this one
                continue


def _where_forms_differ(checker: Checker, choices: _Choices, seen: int) -> str:
    """A scorer's slow form notes its survivors. They show a difference one step before the logits do."""
    assert checker.slow is not None
    for layer in checker.slow.layers:
        fast = choices.kept.get((seen, layer.index))
        slow = layer.state.get("survivors")
        if fast is not None and isinstance(slow, Tensor) and slow.shape == fast.shape and not slow.equal(fast):
            head = int((slow != fast).nonzero()[0, 0])
            only_fast = (fast & ~slow)[head].nonzero().flatten().tolist()
            only_slow = (slow & ~fast)[head].nonzero().flatten().tolist()
            return (
                f" They first chose differently after {seen} tokens, in layer {layer.index} and query head {head}: "
                f"the fast form kept positions {only_fast}, and the slow form {only_slow}."
            )
    return ""


# The report, computed a second time.


class _Interval(NamedTuple):
    mean: float
    reach: float  # to each side

    def verdict(self, widened: float = 1) -> str:
        if abs(self.mean) <= widened * self.reach:
            return "unclear"
        return "better" if self.mean < 0 else "worse"

    def __str__(self) -> str:
        return f"{self.mean:+.4f} (from {self.mean - self.reach:+.4f} to {self.mean + self.reach:+.4f})"


class _Row(NamedTuple):
    rival: str
    budget: int
    our_bytes: int
    their_bytes: int
    our_divergence: float
    their_divergence: float
    interval: _Interval

    @property
    def difference(self) -> float:
        return self.interval.mean

    @property
    def low(self) -> float:
        return self.interval.mean - self.interval.reach

    @property
    def high(self) -> float:
        return self.interval.mean + self.interval.reach


_ADVICE = {
    "our_divergence": "Run Method(budget=budget) in a new cache, on the passages given.",
    "their_divergence": "Give each rival a new cache with its options from RIVALS, and the same passages and budget.",
    "our_bytes": "Read the cache's `nbytes` after the last token, and divide by the number of passages.",
    "their_bytes": "Measure the rival's own cache.",
    "difference": "It is ours minus theirs.",
    "low": "Take it from your `paired_interval`.",
    "high": "Take it from your `paired_interval`.",
}


def _rerun(answer: Any, model: Model, passages: Tensor, budgets: Sequence[int], rivals: list[str]) -> list[_Row]:
    full = _full_predictions(model, passages)

    def measure(cache: Cache) -> tuple[list[float], int]:
        of_each_passage = _kl(full, _predictions(model, passages, cache)).mean(dim=1)
        return of_each_passage.tolist(), cache.nbytes // len(passages)

    rows = []
    for budget in budgets:
        ours, our_bytes = measure(model.new_cache(_method(answer, budget)))
        for rival in rivals:
            theirs, their_bytes = measure(model.new_cache(rival, budget=budget, **RIVALS[rival]))
            means = statistics.fmean(ours), statistics.fmean(theirs)
            rows.append(_Row(rival, budget, our_bytes, their_bytes, *means, _interval(ours, theirs)))
    return rows


@torch.no_grad()
def _full_predictions(model: Model, passages: Tensor) -> Tensor:
    return model(passages)[:, PROMPT:].log_softmax(dim=2)


def _predictions(model: Model, passages: Tensor, cache: Cache) -> Tensor:
    _, *steps = _feed(model, passages, cache)
    return torch.cat(steps, dim=1).log_softmax(dim=2)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(dim=2)


def _interval(ours: list[float], theirs: list[float]) -> _Interval:
    differences = torch.tensor(ours, dtype=torch.float64) - torch.tensor(theirs, dtype=torch.float64)
    standard_error = float(differences.std()) / math.sqrt(len(ours))
    return _Interval(float(differences.mean()), _student_t(len(ours)) * standard_error)


def _student_t(count: int) -> float:
    """From 6 passages on, this is within 0.5% of the true quantile, so a student may use either."""
    return 1.96 + 2.4 / (count - 1) + 3 / (count - 1) ** 2


def _shows(line: str, row: _Row) -> bool:
    numbers = [float(each) for each in re.findall(r"-?\d*\.\d+", line.replace("−", "-"))]
    slack = 1e-4 + 0.01 * row.interval.reach
    has_numbers = all(
        any(abs(each - right) <= slack for each in numbers) for right in (row.difference, row.low, row.high)
    )
    return row.rival in line.lower() and has_numbers


def _rounded(numbers: list[float]) -> list[float]:
    return [round(float(each), 4) for each in numbers]
