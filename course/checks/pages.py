"""The checks of lesson 15: pages and continuous batching. The scheduler's two records are here too."""

import heapq
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from minigpt import Config
from minigpt.course.exercises import Exercise
from minigpt.course.hints import expect, expect_close, is_close
from minigpt.course.solutions.rope import llama_attention
from minigpt.course.weights import LayerCache


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    ends_at: int  # it ends when it has so many tokens. A real server can't know that, so don't plan with it.
    table: list[int] = field(default_factory=list)  # its pages, in order
    computed: int = 0  # how many of its tokens have their keys and values in those pages


@dataclass
class Server:
    page_size: int
    free: list[int]  # the pages that no request holds
    waiting: list[Request]  # the first in line comes first
    running: list[Request] = field(default_factory=list)  # the oldest comes first
    spare: int = 0  # the pages that admission leaves free, for the running requests to grow into


@Exercise
def slots_of(answer: Callable[..., Any]) -> None:
    for page_size, unused in ((random.randint(3, 6), random.randint(1, 2)), (8, 0)):
        table = _scattered_pages(3)
        length = 3 * page_size - unused
        positions = torch.arange(length)
        slots = _all_slots(table, page_size)
        mistakes = {
            "the last page is only partly filled. Stop at `length`.": slots,
            "page p begins at slot p × page_size.": torch.tensor(table)[positions // page_size] + positions % page_size,
            "the pages must stay in the table's order.": _all_slots(sorted(table), page_size)[:length],
        }
        result = answer(list(table), length, page_size)
        otherwise = f"slots_of({table}, {length}, {page_size}) should be {slots[:length].tolist()}."
        expect_close(result, slots[:length], otherwise, mistakes)
        expect(result.dtype == torch.int64, f"slots are int64 indices, and yours are {result.dtype}.")


@Exercise
def paged_attention(answer: Callable[..., Any]) -> None:
    config = Config(vocab_size=8, d_model=24, n_heads=6, n_kv_heads=2, head_dim=4, attention="gqa", rope_base=100.0)
    outputs = {"q_proj": 24, "k_proj": 8, "v_proj": 8, "o_proj": 24}
    layer = {name: torch.randn(width, 24) / 5 for name, width in outputs.items()}
    page_size = random.randint(4, 5)
    table = _scattered_pages(4)
    slots = _all_slots(table, page_size)
    pool = {name: torch.randn(2, 10, page_size, 4) for name in ("key", "value")}  # as other requests left it
    ordinary: LayerCache = {}
    for positions in torch.arange(13).split([6, 1, 1, 1, 4]):
        x = torch.randn(len(positions), 24)
        expected = llama_attention(x, layer, config, positions, ordinary)
        length = int(positions[-1]) + 1
        before = pool["key"].clone()
        result = answer(x, layer, config, positions, pool, table[: math.ceil(length / page_size)])

        expect(pool["key"].shape == before.shape, "the pool must keep its shape. Write into it, and append nothing.")
        changed = (pool["key"] != before).flatten(1, 2).any(dim=(0, 2)).nonzero().flatten().tolist()
        expect(changed, "the pool's keys are unchanged. Write into the pool itself: indexing with a list makes a copy.")
        wanted = slots[positions].tolist()
        where = f"positions {positions.tolist()} belong in slots {wanted} of the table {table}"
        expect(changed == sorted(wanted), f"with pages of {page_size}, {where}, and you wrote to {changed}.")
        stored = {name: each.flatten(1, 2)[:, slots[:length]] for name, each in pool.items()}
        expect(is_close(stored["key"], ordinary["key"]), "the slots are right. Store the keys there after RoPE.")
        expect(is_close(stored["value"], ordinary["value"]), "store the values too, in the same slots and unrotated.")
        only_new = llama_attention(x, layer, config, positions, {})
        mistakes = {"you attend only to the new tokens. Gather the earlier ones from the pool.": only_new}
        otherwise = (
            "the pool is right, and the output is not. Gather the slots of positions 0 to `positions[-1]`, in order. "
            "The rest of the last page holds someone else's old keys."
        )
        expect_close(result, expected, otherwise, mistakes)


@Exercise
def steps_needed(answer: Callable[..., Any]) -> None:
    for rows in (2, 3, 4):
        lengths, mistakes = _lengths_that_tell_mistakes_apart(rows)
        result = answer(list(lengths), rows)
        expect(isinstance(result, int), f"return a whole number of steps, not {result!r}.")
        expect(result not in mistakes, mistakes.get(result, ""))
        expected = _in_order(lengths, rows)
        hint = "Give each request in turn to the row that is free first, and return when the last one ends."
        expect(result == expected, f"steps_needed({lengths}, {rows}) should be {expected}, not {result}. {hint}")
    longest = random.randint(4, 9)
    expect(answer([2, longest], 3) == longest, "with more rows than requests, the longest request decides.")


@Exercise
def admit(answer: Callable[[Server], None]) -> None:
    size = random.randint(3, 6)
    pages = random.randint(2, 4)

    def admitted(lengths: list[int], free: int, running: int = 1, spare: int = 0) -> int:
        """How many of the waiting requests, which have these lengths, the answer starts."""
        server = _server(size, free, waiting=lengths, running=[size] * running)
        server.spare = spare
        everyone = server.running + server.waiting
        answer(server)
        expect(set(server.running).isdisjoint(server.waiting), "a request that starts must leave `waiting`.")
        hint = "requests start in their order, and join the end of `running`. If the first in line doesn't fit, stop."
        expect(server.running + server.waiting == everyone, hint)
        for request in server.running[running:]:
            held = len(request.table)
            hint = "a server can't know `ends_at` in advance. Give pages only for the tokens that it has now."
            expect(held != math.ceil(request.ends_at / size), hint)
            needed = math.ceil(len(request.tokens) / size)
            hint = f"{len(request.tokens)} tokens need {needed} pages of {size}, and you gave {held}. Round up."
            expect(held == needed, hint)
        _expect_pages_add_up(server, free + running)
        return len(server.running) - running

    count = admitted([pages * size + 1, pages * size, 1], free=40)
    expect(count == 3, f"there was room for all 3 waiting requests, and you started {count}. Go on while they fit.")
    count = admitted([pages * size, 1], free=pages - 1)
    expect(count == 0, "you started a request that doesn't fit.")
    count = admitted([pages * size], free=pages + 1, spare=2)
    expect(count == 0, "that leaves fewer than `server.spare` pages free, for the running requests to grow into.")
    count = admitted([pages * size], free=pages + 2, spare=2)
    expect(count == 1, "a request that leaves exactly `server.spare` pages free may start.")
    count = admitted([pages * size, 1], free=pages + 1, running=0, spare=2)
    expect(count > 0, "when nothing runs, no spare pages are needed. Otherwise a long request would wait for ever.")
    expect(count == 1, "once you have started one request, something is running, and the next must leave spare pages.")


@Exercise
def make_room(answer: Callable[[Server], None]) -> None:
    size = random.randint(3, 6)
    full = random.randint(2, 4) * size  # a request with one token more than this needs a new page

    def expect_preempted(count: int, lengths: list[int], free: int, hint: str) -> None:
        server = _server(size, free, waiting=[1], running=lengths)
        running = list(server.running)
        queue = list(server.waiting)
        tables = [list(request.table) for request in running]
        answer(server)

        staying = len(running) - count
        expect(set(server.running + server.waiting) == {*running, *queue}, "a pre-empted request must wait again.")
        expect(len(server.running) == staying, hint)
        expect(server.running == running[:staying], "pre-empt the newest request, which is the last in `running`.")
        expect(server.waiting == running[staying:] + queue, "a pre-empted request goes to the front of the queue.")
        expect([len(each.tokens) for each in running] == lengths, "every request keeps its tokens, even if pre-empted.")
        for request in running[staying:]:
            expect(not request.table, "a pre-empted request holds no pages. Its table must end up empty.")
            expect(request.computed == 0, "a pre-empted request has lost its keys and values, so `computed` is 0.")
        for request, table in zip(server.running, tables, strict=False):
            expect(request.table[: len(table)] == table, "a new page goes at the end of the table.")
            needed = math.ceil(len(request.tokens) / size)
            sizes = f"{len(request.tokens)} tokens need {needed} pages of {size}"
            expect(len(request.table) == needed, f"{sizes}, and you left that request with {len(request.table)}.")
        _expect_pages_add_up(server, free + sum(map(len, tables)))

    expect_preempted(0, [full + 1, full, 2, size + 1], 4, "there were enough free pages, so nobody is pre-empted.")
    expect_preempted(0, [full, 2], 0, "nobody needed a new page, so nobody is pre-empted, even though none is free.")
    expect_preempted(1, [full + 1, size, full], 0, "one request needed a page, and none was free. Pre-empt just one.")
    expect_preempted(1, [full, full + 1], 0, "if the newest request needs the page, it is pre-empted itself.")
    hint = "two requests needed a page, and the newest held only one. Pre-empt again whenever none is free."
    expect_preempted(2, [full + 1, full + 1, size + 1, 2], 0, hint)


@Exercise
def serve_step(answer: Callable[..., Any]) -> None:
    size = random.randint(3, 5)
    chosen: dict[Request, int] = {}

    def next_token(request: Request) -> int:
        expect(request not in chosen, "call `next_token` once for each running request.")
        has_room = len(request.tokens) <= len(request.table) * size
        expect(has_room, "a request ran without a slot for its latest token. Call `make_room` first.")
        is_ahead = request.computed == len(request.tokens)
        expect(not is_ahead, "`computed` counts a token that the model has not read. The newest token never has keys.")
        chosen[request] = random.randrange(1000)
        return chosen[request]

    # The running request needs one of the two free pages. After that, a newcomer would leave none spare.
    server = _server(size, free=2, waiting=[1], running=[size + 1])
    server.spare = 1
    answer(server, next_token)
    expect(server.waiting, "a newcomer was given room that a running request needed. Make room before you admit.")

    server = _server(size, free=6, waiting=[2, size], running=[size + 1, 2, size])
    everyone = server.running + server.waiting
    finishing = everyone[:2]
    for request in finishing:
        request.ends_at = len(request.tokens) + 1
    texts = [list(request.tokens) for request in everyone]
    chosen.clear()
    answer(server, next_token)
    expect(not server.waiting, "there was room for the waiting requests. Call `admit` in every step.")
    hint = "a running request got no token. Admit before the loop, and don't remove from a list while you loop over it."
    expect(len(chosen) == len(everyone), hint)
    for request, text in zip(everyone, texts, strict=True):
        expect(request.tokens == [*text, chosen[request]], "append the token that `next_token` gives to `tokens`.")
    expect(server.running == everyone[2:], "a request leaves `running` as soon as it has `ends_at` tokens.")
    hint = "after a step, `computed` counts all of a request's tokens except the new one, which the model has not read."
    expect(all(request.computed == len(request.tokens) - 1 for request in server.running), hint)
    _expect_pages_add_up(server, 9)


@Exercise
def page_names(answer: Callable[..., Any]) -> None:
    size = random.randint(3, 5)
    tokens = random.sample(range(1000), 4 * size)  # they all differ
    first, second, third, other = (tokens[start : start + size] for start in range(0, 4 * size, size))
    names = answer([*first, *second, *third, other[0]], size)
    expect(isinstance(names, list), "return a list of names.")
    expect(len(names) != 4, "the last page is not full, and so gets no name.")
    expect(len(names) == len(answer(first + second + third, size)) == 3, "give one name for each full page.")

    same_start = answer(first + second + other, size)
    expect(same_start[:2] == names[:2], "pages with the same tokens and the same beginning must get the same name.")
    for index in range(size):
        changed = [*third[:index], other[0], *third[index + 1 :]]
        expect(answer(first + second + changed, size)[2] != names[2], "a name must depend on every token of its page.")
    hint = "the same tokens in another order have other keys, and a sum or a set forgets the order. Hash a tuple."
    expect(answer(first + second + third[::-1], size)[2] != names[2], hint)

    other_start = answer(other + second + third, size)
    hint = "the same tokens after another beginning have other keys. Hash the last name too."
    expect(other_start[1] != names[1], hint)
    expect(other_start[2] != names[2], "a name must depend on every earlier page, and not only on the one before.")
    hint = "earlier pages in another order give other keys. Put the last name inside the hash, and don't add it on."
    expect(answer(second + first + third, size)[2] != names[2], hint)


@Exercise
def make_writable(answer: Callable[..., Any]) -> None:
    pool = torch.randn(6, 2, 3)
    before = pool.clone()
    first, shared = random.sample(range(6), 2)
    holders = random.randint(3, 5)
    table = [first, shared]
    references = [holders if page in table else 0 for page in range(6)]
    answer(table, pool, references)
    own = table[-1]
    is_copied = own not in (first, shared) and pool[own].equal(before[shared]) and references[own] == 1
    expect(table[0] == first and is_copied, "the table should end in a free page that holds a copy, as it did.")
    expect(references[shared] != holders, "the old page still counts this table, so it will never be free.")
    hint = "other tables still hold the old page. Take away only this one's reference."
    expect((references[first], references[shared]) == (holders, holders - 1), hint)
    answer(table, pool, references)
    expect(table[-1] == own and references[own] == 1, "a page that no other table holds needs no change.")


def _scattered_pages(count: int) -> list[int]:
    """Some of the pages 0 to 9, not in rising order."""
    table = random.sample(range(10), count)
    return table[::-1] if table == sorted(table) else table


def _all_slots(table: list[int], page_size: int) -> Tensor:
    return torch.tensor([page * page_size + offset for page in table for offset in range(page_size)])


def _in_order(lengths: list[int], rows: int) -> int:
    ends = [0] * rows
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)


def _lengths_that_tell_mistakes_apart(rows: int) -> tuple[list[int], dict[int, str]]:
    """Random lengths, and the hint for each wrong count. No two mistakes give the same count, and none is right."""
    sorting = "you sorted the requests. A server doesn't know their lengths, so they start in the list's order."
    while True:
        lengths = [random.randint(1, 60) for _ in range(3 * rows)]
        static = sum(max(lengths[start : start + rows]) for start in range(0, len(lengths), rows))
        in_turn = max(sum(lengths[row::rows]) for row in range(rows))
        mistakes = {
            static: "those are static batches. A row takes the next request as soon as it is free.",
            in_turn: "you dealt the requests to the rows in turn. Each goes to the row that is free first.",
            sum(lengths) // rows: "the requests start in their order, and one can't be split between rows.",
            _in_order(sorted(lengths), rows): sorting,
            _in_order(sorted(lengths, reverse=True), rows): sorting,
        }
        if len(mistakes) == 5 and _in_order(lengths, rows) not in mistakes and sum(lengths) % rows == 0:
            return lengths, mistakes


def _server(page_size: int, free: int, waiting: list[int], running: list[int]) -> Server:
    """Between two steps, with requests of these lengths. A running one has pages for all but its latest token."""
    held = [math.ceil((length - 1) / page_size) for length in running]
    pages = random.sample(range(free + sum(held)), free + sum(held))
    requests = [Request(random.choices(range(1000), k=length), length + 5 * page_size) for length in running + waiting]
    for request, count in zip(requests, held, strict=False):
        request.table = [pages.pop() for _ in range(count)]
        request.computed = len(request.tokens) - 1
    return Server(page_size, pages, requests[len(running) :], requests[: len(running)])


def _expect_pages_add_up(server: Server, total: int) -> None:
    pages = server.free + [page for request in server.running for page in request.table]
    expect(len(pages) == len(set(pages)), "a page is in two places. One that goes into a table must leave `free`.")
    lost = sorted(set(range(total)) - set(pages))
    expect(not lost, f"pages {lost} have leaked: they are not free, and no running request holds them.")
