"""`minigpt.sweep`: every method, at every budget, on the same samples of every task."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from minigpt.cache.cache import Cache
from minigpt.cache.formula import cache_bytes
from minigpt.cache.identity import fingerprint
from minigpt.cache.scored import Scored
from minigpt.data.sources import python_reference
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require, require_choice, require_integer, require_seed
from minigpt.lab.entrants import FULL, Entrant, Method, entrants_of
from minigpt.lab.journal import Journal, key_of
from minigpt.lab.ranking import rows_of
from minigpt.lab.tasks import ANSWER_TOKENS, NEEDLE_TASKS, TEXT_TASKS, Sample, SampleMaker
from minigpt.lab.trials import Trial, run_trials
from minigpt.model import Model
from minigpt.report.sweep import SweepResult
from minigpt.report.terminal import with_progress
from minigpt.user_code import source_hash

log = logging.getLogger(__name__)

DEFAULT_LENGTH = 384
DEFAULT_NEEDLES = 20
DEFAULT_PASSAGES = 6  # each gives many scored tokens, where a needle gives one answer
BYTES_AT_ONCE = 1 << 30  # the caches that run side by side hold about this much at most


def sweep(
    model: Model,
    tokenizer: Tokenizer,
    text: str | None = None,
    caches: Sequence[Method] | None = None,
    budgets: Sequence[float] = (0.125, 0.25),
    tasks: Sequence[str | Path] = ("needle", "perplexity", "kl"),
    *,
    length: int | None = None,
    samples: int | None = None,
    question: Literal["after", "before"] = "after",
    seed: int = 0,
    out: str | Path | None = None,
    progress: bool = False,
    baseline: str = "full",
    metric: Literal["contains", "f1"] = "contains",
    max_new_tokens: int = ANSWER_TOKENS,
) -> SweepResult:
    """Compare `caches` with the full cache and with random eviction. docs/extending.md describes the tasks.

    A cache is a name, such as "snapkv,allocation=adaptive", or an instance of a policy or a codec. A budget below 1
    is a share of the context. `question` says whether it comes after the context is compressed, or before.
    Each row has its paired difference from the method that the table calls `baseline`, which is run if it is missing.
    `metric` and `max_new_tokens` are for the records of a task file that don't have those fields themselves.
    With `out`, the results are written to that folder, and trials that it already holds are not run again.
    """
    length = min(DEFAULT_LENGTH, model.config.max_seq_len) if length is None else length
    _check_settings(model, caches, budgets, tasks, length, samples, question, seed)
    require(text is None or isinstance(text, str), "text must be the text itself; read your file first.")
    maker = SampleMaker(tokenizer, tokenizer.spellable(python_reference()) if text is None else text, length, seed)
    of_records = {"metric": metric, "max_new_tokens": max_new_tokens}
    samples_of = {str(task): _samples(maker, str(task), samples, model, of_records) for task in tasks}
    contexts = [_compressed_tokens(sample) for each in samples_of.values() for sample in each]
    in_tokens = _in_tokens(budgets, contexts)
    entrants = entrants_of(model, caches, in_tokens)
    if baseline not in [entrant.name for entrant in entrants]:
        require(isinstance(baseline, str), "baseline is not a name; give a method's name, as the table shows it.")
        entrants += [entrant for entrant in entrants_of(model, [baseline], in_tokens) if entrant.name == baseline]

    runner = _Runner(model, tokenizer, entrants, Journal(None if out is None else Path(out).expanduser()), question)
    # perplexity and kl have the same samples, which run once.
    distinct: dict[str, tuple[str, int, Sample]] = {}
    for task, of_task in samples_of.items():
        distinct |= {repr(sample): (task, number, sample) for number, sample in enumerate(of_task)}
    trials = {name: runner.run(*distinct[name]) for name in with_progress(list(distinct), "Samples", progress, 20)}
    if runner.reused:
        log.info("Took %d finished trials from %s.", runner.reused, runner.journal.path)

    rows = []
    for task, of_task in samples_of.items():
        rows += rows_of(task, entrants, baseline, of_task, [trials[repr(sample)] for sample in of_task])
    result = SweepResult(model.name or "model", length, question, seed, rows, baseline)
    if out is not None:
        result.save(Path(out).expanduser())
    return result


class _Runner:
    def __init__(
        self, model: Model, tokenizer: Tokenizer, entrants: list[Entrant], journal: Journal, question: str
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.entrants = entrants
        self.journal = journal
        self.question = question
        self.reused = 0
        self.identities = [entrant.identity(model) for entrant in entrants]
        config = model.config
        self.model_identity = journal.path and [
            fingerprint(model),
            str(model.dtype),
            config.rope_base,
            config.mla_decode,
            *([config.attention, source_hash(config.attention_class)] if config.has_own_attention else []),
        ]

    def run(self, task: str, number: int, sample: Sample) -> list[Trial]:
        """One trial for each entrant."""
        question = self.question if sample.references else None
        fields = asdict(sample)
        if sample.metric == "contains":  # trials from before there were other metrics keep their keys
            del fields["metric"]
        keys = [each and key_of(self.model_identity, fields, question, each) for each in self.identities]
        trials = {index: self.journal.trials[key] for index, key in enumerate(keys) if key in self.journal.trials}
        self.reused += len(trials)
        about_sample = {"task": task, "sample": number, "sample_hash": key_of(fields), "question": question}

        missing = [index for index in range(len(keys)) if index not in trials]
        full_bytes = int(cache_bytes(self.model.config, _compressed_tokens(sample), self.model.dtype.itemsize))
        at_once = max(1, BYTES_AT_ONCE // full_bytes)
        for start in range(0, len(missing), at_once):
            group = sorted({self.entrants.index(FULL), *missing[start : start + at_once]})
            caches = [self._new_cache(self.entrants[index], sample) for index in group]
            results = run_trials(self.model, self.tokenizer, sample, caches, sees_question=question == "before")
            for index, trial in zip(group, results, strict=True):
                key = keys[index]
                if index not in trials and key:
                    entrant = self.entrants[index]
                    self.journal.add(key, trial, **about_sample, cache=entrant.name, budget=entrant.budget)
                trials.setdefault(index, trial)
        return [trials[index] for index in range(len(keys))]

    def _new_cache(self, entrant: Entrant, sample: Sample) -> Cache:
        """While a long text is decoded, all scorers evict equally often, so that they hold equally many tokens."""
        cache = entrant.new_cache(self.model)
        policy: Any = cache.policy.unwrapped
        if not (sample.is_mostly_decoded and isinstance(policy, Scored)) or entrant.options.keys() & {"evict", "every"}:
            return cache
        every = max(1, policy.budget // 8)
        if isinstance(entrant.policy, str):
            return self.model.new_cache(entrant.policy, **entrant.options | {"every": every})
        return self.model.new_cache(replace(policy, evict="always", every=policy.every or every))


def _samples(
    maker: SampleMaker, task: str, count: int | None, model: Model, of_records: dict[str, Any]
) -> list[Sample]:
    if task in TEXT_TASKS:
        return [maker.of_text(number, task == "decode") for number in range(count or DEFAULT_PASSAGES)]
    if task in NEEDLE_TASKS:
        return [maker.with_needles(task, number) for number in range(count or DEFAULT_NEEDLES)]
    path = Path(task).expanduser()
    known = ", ".join([*NEEDLE_TASKS, *TEXT_TASKS])
    require(path.is_file(), f"{task} is neither a task nor a file; choose from {known}, or name a JSON Lines file.")
    return maker.from_file(path, count, model.config.max_seq_len, of_records)


def _compressed_tokens(sample: Sample) -> int:
    """How many tokens a method must fit into its budget."""
    return len(sample.context + sample.following) if sample.is_mostly_decoded else len(sample.context)


def _in_tokens(budgets: Sequence[float], contexts: list[int]) -> list[int]:
    """A share is taken of the shortest context, so that no method keeps more than that share of any."""
    in_tokens = sorted({int(budget) if budget >= 1 else max(1, int(budget * min(contexts))) for budget in budgets})
    for budget in in_tokens:
        if budget >= max(contexts):
            log.warning("A budget of %d holds every context, so nothing was dropped from them; lower it.", budget)
    return in_tokens


def _check_settings(
    model: Model,
    caches: Sequence[Method] | None,
    budgets: Sequence[float],
    tasks: Sequence[str | Path],
    length: int,
    samples: int | None,
    question: str,
    seed: int,
) -> None:
    for name, given in (("caches", ["full"] if caches is None else caches), ("budgets", budgets), ("tasks", tasks)):
        is_list = isinstance(given, list | tuple | range) and len(given) > 0
        require(is_list, f"{name} is {given!r}; give a list of one or more.")
    for budget in budgets:
        is_valid = isinstance(budget, int | float) and 0 < budget < 2**40 and (budget < 1 or budget == int(budget) > 1)
        require(
            is_valid, f"A budget is {budget!r}; give a number of tokens above 1, or a share of the context below 1."
        )
    require_integer("length", length, low=8)
    context = model.config.max_seq_len
    require(length <= context, f"length is {length}, and the full cache holds only {context} tokens; lower --length.")
    require_integer("samples", samples, high=100_000)
    require_choice("question", question, ("after", "before"))
    require_seed(seed)
