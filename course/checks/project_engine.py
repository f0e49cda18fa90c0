"""The stages of project 2: a paged engine. They own the pool, count the forward passes, and choose every token."""

import math
import random
import time
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.course.exercises import Exercise, Hint
from minigpt.course.hints import expect, expect_close, is_close
from minigpt.course.solutions.rope import llama_attention
from minigpt.course.solutions.streaming import forward_at
from minigpt.course.weights import LayerCache, Weights, load_weights

MAY_CALL = tuple(f"course/solutions/{lesson}.py" for lesson in ("attention", "kv_cache", "gqa", "rope"))

TOLERANCE = 2e-3  # of a logit
KL_LIMIT = 0.02  # nats per token
BASELINE = 9.0  # tokens per forward pass

OUTSIDE_THE_POOL = (
    "the logits go wrong only when the check rescales the pool and the weights between passes. So some keys or "
    "values live outside the pool, or you copied the weights. Keep neither from one pass to the next."
)


@Exercise
def allocator(answer: Any) -> None:
    size = random.randint(12, 20)
    pool = answer.Allocator(size)
    tables: list[list[int]] = []
    free = set(range(size))
    for _ in range(200):
        wanted = random.randint(0, 5)
        if tables and random.random() < 0.4:
            table = tables.pop(random.randrange(len(tables)))
            pool.release(list(table))
            free.update(table)
        elif wanted > len(free):
            hint = f"with {len(free)} pages free, `allocate({wanted})` should raise MemoryError."
            expect(_raises(MemoryError, pool.allocate, wanted), hint)
            expect(pool.free_pages() == len(free), "an `allocate` that fails must take no pages. Count them first.")
        else:
            try:
                table = pool.allocate(wanted)
            except MemoryError:
                raise Hint(f"`allocate({wanted})` raised MemoryError, although {len(free)} pages are free.") from None
            tables.append(table)
            is_right_length = isinstance(table, list) and len(table) == wanted
            expect(is_right_length, f"`allocate({wanted})` should return a list of {wanted} pages, not {table}.")
            are_free = len(free.intersection(table)) == wanted
            expect(are_free, f"`allocate` gave {table}, but the free pages are {sorted(free)}. Give each out once.")
            free.difference_update(table)
        expect(pool.free_pages() == len(free), f"{len(free)} pages are free, and you count {pool.free_pages()}.")

    pool = answer.Allocator(size)
    table = pool.allocate(2)
    pool.release(list(table))
    hint = "releasing a page twice should raise ValueError. Otherwise two requests may later get the same page."
    expect(_raises(ValueError, pool.release, table), hint)


@Exercise
def attention_through_a_table(answer: Any) -> None:
    for page_size, stored, new in ((4, 0, 6), (4, 9, 1), (4, 8, 1), (3, 4, 7), (5, random.randint(1, 12), 3)):
        length = stored + new
        table = random.sample(range(12), math.ceil(length / page_size))
        if table == sorted(table):
            table.reverse()
        slots = [page * page_size + offset for page in table for offset in range(page_size)]
        query = torch.randn(6, new, 8)
        new_kv = torch.randn(2, 2, new, 8)  # keys and then values, as in the pool
        pool = torch.randn(2, 2, 12, page_size, 8)
        expected_pool = pool.flatten(2, 3).clone()
        expected_pool[:, :, slots[stored:length]] = new_kv

        before = pool.clone()
        result = answer.paged_attention(query.clone(), *new_kv.clone(), *pool, list(table), stored)
        case = f"With table={table}, stored={stored}, T={new} and P={page_size},"
        expect(not pool.equal(before), "the pool is unchanged. Write into it in place: `keys[:, table]` is a copy.")
        changed = (pool != before).flatten(2, 3).any(dim=(0, 1, 3)).nonzero().flatten().tolist()
        where = f"{case} they belong in slots {slots[stored:length]}, and you wrote to {changed}."
        expect(changed == sorted(slots[stored:length]), f"the new tokens are in the wrong slots. {where}")
        expect(is_close(pool.flatten(2, 3), expected_pool), "those slots should hold `key` and `value` as they are.")

        own = expected_pool[:, :, slots[:length]]
        mistakes = {
            "a new token sees the ones after it. A chunk needs a causal mask.": _attend(query, own, length),
            "the mask forgets the stored tokens. Every new token sees all of those.": _attend(query, own, 0),
            "you attend only to the new tokens, and not to the stored ones.": _attend(query, new_kv, 0),
            "you read the last page to its end. Its unwritten slots hold someone else's old keys.": (
                _attend(query, expected_pool[:, :, slots], len(slots) - new)
            ),
        }
        otherwise = f"the pool is right, and the output is not. {case} gather slots {slots[:length]} and attend."
        expect_close(result, _attend(query, own, stored), otherwise, mistakes)


@Exercise
@torch.no_grad()
def many_requests_in_one_pass(answer: Any) -> None:
    alone = [{0: 7}, {0: 1}, {0: 6}, {0: 1}]  # for each pass, the number of new tokens of each request
    together = [{0: 5, 1: 9}, {1: 1, 2: 6, 0: 1}, {2: 1, 0: 1, 1: 1}, {0: 4, 2: 1, 1: random.randint(2, 6)}]
    problem = _wrong_pass(answer, alone)
    expect(not problem, f"even one request alone is wrong. {problem} Compare with your `cached_forward`.")
    problem = _wrong_pass(answer, together)
    advice = "Each chunk has its own positions, attends only through its own table, and has its own last row."
    expect(not problem, f"one request alone is right, and several together are not. {problem} {advice}")
    expect(not _wrong_pass(answer, together, rescale=True), OUTSIDE_THE_POOL)
    problem = _wrong_pass(answer, [{0: 13}, {0: 1}, {0: 3}], evict=True)
    advice = "RoPE counts from `chunk.position`, and the slots count from `chunk.stored`."
    expect(not problem, f"the logits are wrong once a page has been evicted. {problem} {advice}")


@Exercise
@torch.no_grad()
def scheduler(answer: Any) -> str:
    roomy = _Setting(pages=64, page_size=4, tokens_per_step=16, evict=False)
    lengths = [(5, 24), (3, 4), (random.randint(35, 45), 5), (4, 1), (6, 5)]
    jobs = _jobs(lengths)
    jobs[-1].arrives_at = 8
    _serve_exactly(answer, jobs, roomy, "No request had to be pre-empted. Check each chunk's ids and position.")
    expect(_most_at_once(jobs) > 1, "no step gave a token to two requests. Put all the running ones in each pass.")
    hint = "a request that came late had to wait for an earlier one to end. Admit new requests at every step."
    expect(jobs[-1].steps[0] < jobs[0].steps[-1], hint)

    # Each of these fits in the pool alone, and no two do once they have grown.
    tight = replace(roomy, pages=12)
    jobs = _jobs([(random.randint(2, 4), length) for length in (40, 34, 44, 30, 36)])
    advice = "That happens only when the pool runs out. A pre-empted request must compute all its tokens again."
    run = _serve_exactly(answer, jobs, tight, advice)
    hint = "in a small pool you run one request at a time. Admit more while there is room, and pre-empt if it runs out."
    expect(_most_at_once(jobs) > 1, hint)
    again = sum(run.passes) - sum(len(job.tokens) for job in jobs)
    return f"In the small pool, pre-emption made you compute {again} tokens again."


@Exercise
@torch.no_grad()
def eviction(answer: Any) -> str:
    # Every request outgrows the pool's 160 slots, so none can end unless its pages are really freed.
    jobs = _jobs([(random.randint(8, 40), 190) for _ in range(6)])
    _serve(answer, jobs, _Setting(pages=20, page_size=8, tokens_per_step=32, evict=True))
    return f"The KL divergence is {_expect_quality(jobs):.4f}, and the limit is {KL_LIMIT}."


@Exercise
@torch.no_grad()
def score(answer: Any) -> str:
    # The texts are fresh, but the lengths are always the same, so that scores can be compared.
    lengths = random.Random(0)
    answers = [lengths.randint(160, 210) if index % 2 else lengths.randint(10, 40) for index in range(48)]
    jobs = _jobs([(lengths.randint(8, 40), length) for length in answers])
    run = _serve(answer, jobs, _Setting(pages=96, page_size=8, tokens_per_step=64, evict=True))
    divergence = _expect_quality(jobs)
    per_pass = sum(answers) / len(run.passes)
    again = sum(run.passes) - sum(len(job.tokens) for job in jobs)
    report = (
        f"{per_pass:.2f} tokens per forward pass, against a baseline of {BASELINE:g}, "
        f"with a KL divergence of {divergence:.4f}. On this machine: {sum(answers) / run.seconds:,.0f} tokens a second."
    )
    advice = (
        f"On average {run.share_in_use:.0%} of the pool was in use, and {again:,} tokens were computed again. "
        "If the pool is idle, admit requests sooner. If it is full, evict more, so that more requests fit."
    )
    expect(per_pass > BASELINE, f"your score is too low: {report} {advice}")
    return f"Your score is {report}"


@cache
def _trained() -> Weights:
    return load_weights("gqa")


class _Machine:
    """What the student's code is given: a pool, and weights that notice every forward pass."""

    def __init__(self, pages: int, page_size: int) -> None:
        config = _trained().config
        # Noise, as in a pool that others have used, so that reading an unwritten slot shows.
        self.keys, self.values = torch.randn(2, config.n_layers, config.n_kv_heads, pages, page_size, config.head_dim)
        self.passes: list[int] = []  # the number of tokens in each
        self.scale = 1.0
        layers = [{name: weight.detach().clone() for name, weight in each.items()} for each in _trained().layers]
        layers[0]["down_proj"] = _counting(layers[0]["down_proj"], self.passes)
        self.model = replace(_trained(), layers=layers)

    def rescale(self) -> None:
        """Scale the pool, and the weights to match. No logit changes, unless a key or value was kept elsewhere."""
        scale = random.choice((-1, 1)) * random.uniform(0.5, 2)
        ratio = scale / self.scale
        self.scale = scale
        self.keys *= ratio
        self.values *= ratio
        for layer in self.model.layers:
            layer["k_proj"] *= ratio
            layer["v_proj"] *= ratio
            layer["q_proj"] /= ratio
            layer["o_proj"] /= ratio


def _counting(weight: Tensor, passes: list[int]) -> Tensor:
    """The same (outputs, inputs) matrix. Whenever it, or a view of it, multiplies some rows, their number is noted."""
    products = ("matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "linear", "einsum", "inner", "tensordot")

    class Counting(Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = super().__torch_function__(function, types, args, kwargs)
            if function.__name__.strip("_") not in products:
                return result
            result = result.as_subclass(Tensor)
            passes.append(result.numel() // len(weight))
            return result

    return weight.as_subclass(Counting)


def _wrong_pass(answer: Any, plan: list[dict[int, int]], rescale: bool = False, evict: bool = False) -> str:
    """Run the student's `forward` as planned, beside ordinary caches. Describes the first wrong logits, if any."""
    page_size = 4
    machine = _Machine(24, page_size)
    model = _trained()
    free = random.sample(range(24), 24)
    states = [answer.Chunk([], 0, [], 0) for _ in range(3)]  # where each request's next chunk begins
    caches: list[list[LayerCache]] = [[{} for _ in model.layers] for _ in states]
    for number, lengths in enumerate(plan, start=1):
        chunks = []
        for request, length in lengths.items():
            state = states[request]
            state.ids = torch.randint(model.config.vocab_size, (length,)).tolist()
            while len(state.table) * page_size < state.stored + length:
                state.table.append(free.pop())
            chunks.append(answer.Chunk(list(state.ids), state.position, list(state.table), state.stored))

        machine.passes.clear()
        logits = answer.forward(machine.model, machine.keys, machine.values, chunks)
        shape = (len(chunks), model.config.vocab_size)
        is_right_shape = isinstance(logits, Tensor) and logits.shape == shape
        expect(is_right_shape, f"`forward` should return one row of logits for each chunk: a tensor of shape {shape}.")
        _expect_one_pass(machine.passes, sum(lengths.values()))

        for row, (request, length) in enumerate(lengths.items()):
            state = states[request]
            positions = state.position + torch.arange(length)
            expected = forward_at(model, torch.tensor(state.ids), positions, caches[request], llama_attention)[-1]
            if not is_close(logits[row], expected, TOLERANCE):
                chunk = f"chunk {row} (T={length}, position={state.position}, stored={state.stored})"
                return f"In pass {number}, the logits of {chunk} are off by {(logits[row] - expected).abs().max():.2g}."
            state.position += length
            state.stored += length
            if evict:  # its first page
                del state.table[0]
                state.stored -= page_size
                caches[request] = [{name: kv[:, page_size:] for name, kv in each.items()} for each in caches[request]]
        if rescale:
            machine.rescale()
    return ""


def _expect_one_pass(passes: list[int], most_tokens: int) -> None:
    expect(passes, "no forward pass was seen. Multiply by the matrices in the `model.layers` that you are given.")
    hint = f"that took {len(passes)} forward passes. Lay all the chunks end to end, so that each weight is read once."
    expect(len(passes) == 1, hint)
    hint = f"a pass had {passes[0]} tokens, and may have {most_tokens}. Pad nothing, and split long prompts in chunks."
    expect(passes[0] <= most_tokens, hint)


@dataclass(frozen=True)
class _Setting:
    pages: int
    page_size: int
    tokens_per_step: int
    evict: bool
    rescale: bool = True


@dataclass
class _Job:
    """A request, as its sender sees it. It samples from the logits that the engine hands it, and keeps them."""

    number: int
    prompt: list[int]
    length: int  # `choose` is called so many times, and returns None the last time
    seed: int
    arrives_at: int = 0
    answer: list[int] = field(init=False, default_factory=list)
    logits: list[Tensor] = field(init=False, default_factory=list)
    steps: list[int] = field(init=False, default_factory=list)  # in which each of those came

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(self.seed)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def is_done(self) -> bool:
        return len(self.logits) == self.length

    def choose(self, logits: Tensor) -> int | None:
        expect(not self.is_done, f"`choose` of request {self.number} was called again after it had returned None.")
        shape = (_trained().config.vocab_size,)
        is_valid = isinstance(logits, Tensor) and logits.shape == shape and logits.isfinite().all()
        expect(is_valid, f"`choose` takes the finite logits of one token, a tensor of shape {shape}.")
        self.logits.append(logits.clone())
        if self.is_done:
            return None
        self.answer.append(int(logits.softmax(dim=-1).multinomial(1, generator=self.generator)))
        return self.answer[-1]

    def exact_logits(self) -> Tensor:
        """(length, vocab_size): what `choose` would have been given without any cache."""
        return _trained().package(torch.tensor([self.tokens]))[0, len(self.prompt) - 1 :]


def _jobs(lengths: list[tuple[int, int]]) -> list[_Job]:
    """A job for each (prompt's length, answer's length). The model writes the prompts, so that they are fresh text."""
    model = _trained()
    kv_cache = model.package.new_cache()
    ids = torch.tensor([model.tokenizer.encode("\n")] * len(lengths))  # (B, 1)
    while ids.size(1) < max(prompt for prompt, _ in lengths):
        logits = model.package(ids[:, -1:], cache=kv_cache)[:, -1]
        ids = torch.cat([ids, logits.softmax(dim=-1).multinomial(1)], dim=1)
    return [
        _Job(number, ids[number, :prompt].tolist(), length, random.getrandbits(32))
        for number, (prompt, length) in enumerate(lengths)
    ]


@dataclass(frozen=True)
class _Run:
    passes: list[int]
    seconds: float
    share_in_use: float


def _serve(answer: Any, jobs: list[_Job], setting: _Setting) -> _Run:
    """Step the student's engine until every job is done. It may neither get stuck nor leak a page."""
    machine = _Machine(setting.pages, setting.page_size)
    engine = answer.Engine(machine.model, machine.keys, machine.values, setting.tokens_per_step, setting.evict)
    expect(hasattr(engine, "allocator"), "keep the engine's Allocator in `self.allocator`, where the checks look.")
    seconds = 0.0
    pages_in_use = []
    last_progress = 0
    for step in count():
        for job in jobs:
            if job.arrives_at == step:
                engine.add(list(job.prompt), job.choose)
        passes_before = len(machine.passes)
        started = time.perf_counter()
        ran_out = _raises(MemoryError, engine.step)
        seconds += time.perf_counter() - started
        expect(not ran_out, "`step` raised MemoryError. When too few pages are free, pre-empt a request to get some.")

        served = [job for job in jobs if len(job.logits) > len(job.steps)]
        if served or len(machine.passes) > passes_before:
            _expect_one_pass(machine.passes[passes_before:], setting.tokens_per_step)
        for job in served:
            job.steps.append(step)
            expect(len(job.steps) == len(job.logits), "one step called a request's `choose` more than once.")
            last_progress = step
        pages_in_use.append(setting.pages - engine.allocator.free_pages())
        if all(job.is_done for job in jobs):
            break
        if step - last_progress > _trained().config.max_seq_len:  # enough to catch up, even a token at a time
            raise Hint(_why_stuck(jobs, setting, min(pages_in_use[-10:]), len(machine.passes) > passes_before))
        if setting.rescale:
            machine.rescale()

    engine.step()  # an engine with nothing to do must not fail, and may tidy up
    leaked = setting.pages - engine.allocator.free_pages()
    expect(not leaked, f"all requests have ended, and {leaked} pages have leaked. {_when_to_release(setting)}")
    return _Run(machine.passes, seconds, sum(pages_in_use) / len(pages_in_use) / setting.pages)


def _why_stuck(jobs: list[_Job], setting: _Setting, pages_in_use: int, is_computing: bool) -> str:
    job = max((job for job in jobs if not job.is_done), key=lambda job: len(job.tokens))
    stuck = f"request {job.number} is stuck at {len(job.tokens)} tokens"
    if setting.evict and len(job.tokens) == setting.pages * setting.page_size + 1:
        return f"{stuck}, because it has outgrown the whole pool. It can go on only if you evict some of its pages."
    if is_computing:
        return f"{stuck}, although passes still run. Do you pre-empt requests before they catch up? Spare the oldest."
    if pages_in_use:
        return (
            f"{stuck}, and nothing runs, although {pages_in_use} pages are in use. If running requests hold them, "
            f"pre-empt one. If not, they have leaked. {_when_to_release(setting)}"
        )
    return (
        f"{stuck}, although the whole pool is free. Either it was lost, or it is never admitted. "
        "A pre-empted request goes back into the queue, and an empty pool must admit the first in line."
    )


def _when_to_release(setting: _Setting) -> str:
    if setting.evict:
        return "An evicted page must go back to the allocator, as well as leave its table."
    return "Release a request's pages when it ends, and when it is pre-empted."


def _serve_exactly(answer: Any, jobs: list[_Job], setting: _Setting, advice: str) -> _Run:
    """As `_serve`, and every request must get the logits that it would get alone."""
    run = _serve(answer, jobs, setting)
    problem = _wrong_logits(jobs, advice)
    if problem:
        again = [replace(job) for job in jobs]
        _serve(answer, again, replace(setting, rescale=False))
        raise Hint(_wrong_logits(again, advice) or OUTSIDE_THE_POOL)
    return run


def _wrong_logits(jobs: list[_Job], advice: str) -> str:
    for job in jobs:
        exact = _trained().package(torch.tensor([job.tokens]))[0]  # (T, vocab_size)
        for position, logits in enumerate(job.logits, start=len(job.prompt) - 1):
            errors = (exact - logits).abs().amax(dim=-1)  # (T,)
            if errors[position] <= TOLERANCE:
                continue
            if errors.min() <= TOLERANCE:
                return (
                    f"request {job.number} needed the logits after position {position}, and got those after position "
                    f"{int(errors.argmin())}. Call `choose` only once the model has read all of a request's tokens."
                )
            error = f"{errors[position]:.2g}"
            return f"the logits of request {job.number} after position {position} are off by {error}. {advice}"
    return ""


def _expect_quality(jobs: list[_Job]) -> float:
    """The mean KL divergence from the exact distributions to the engine's, which must be within the limit."""
    exact = torch.cat([job.exact_logits() for job in jobs]).log_softmax(dim=-1)
    actual = torch.stack([logits for job in jobs for logits in job.logits]).log_softmax(dim=-1)
    divergence = float(F.kl_div(actual, exact, reduction="batchmean", log_target=True))
    too_high = f"the KL divergence is {divergence:.4f}, and the limit is {KL_LIMIT}."
    hint = (
        f"{too_high} That is more than forgetting old tokens explains. Keep the latest pages. After an eviction, "
        "`stored` shrinks by whole pages, and `position` does not shrink at all."
    )
    expect(divergence <= 10 * KL_LIMIT, hint)
    expect(divergence <= KL_LIMIT, f"{too_high} You evict too much, or pages that matter. Keep more recent ones.")
    return max(divergence, 0.0)


def _most_at_once(jobs: list[_Job]) -> int:
    """The most requests that got a token in one step."""
    steps = [step for job in jobs for step in job.steps]
    return max(map(steps.count, steps))


def _attend(query: Tensor, kv: Tensor, stored: int) -> Tensor:
    """(H, T, D) queries over (2, G, S, D) keys and values. Query t sees the keys up to number `stored` + t."""
    mask = torch.arange(kv.size(2)) <= stored + torch.arange(query.size(1))[:, None]
    keys, values = kv.repeat_interleave(len(query) // kv.size(1), dim=1)
    return F.scaled_dot_product_attention(query, keys, values, mask)


def _raises(error: type[Exception], function: Any, *args: Any) -> bool:
    try:
        function(*args)
    except error:
        return True
    return False
