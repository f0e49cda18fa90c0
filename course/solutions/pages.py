"""Lesson 15: pages and continuous batching."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from minigpt import Config
from minigpt.course.checks.pages import Request, Server
from minigpt.course.solutions.attention import join_heads, split_heads
from minigpt.course.solutions.gqa import attend_grouped
from minigpt.course.solutions.rope import rope
from minigpt.course.weights import Layer, LayerCache


def slots_of(table: list[int], length: int, page_size: int) -> Tensor:
    """The (length,) slots in the pool that hold a sequence's tokens, in order."""
    positions = torch.arange(length)
    pages = torch.tensor(table)[positions // page_size]
    return pages * page_size + positions % page_size


def paged_attention(
    x: Tensor, layer: Layer, config: Config, positions: Tensor, pool: LayerCache, table: list[int]
) -> Tensor:
    """Attention for a request's (T, C) new tokens -> (T, C). The pool's "key" and "value" are (G, pages, P, D)."""
    query = rope(split_heads(x @ layer["q_proj"].T, config.n_heads), positions, config.rope_base)
    key = rope(split_heads(x @ layer["k_proj"].T, config.n_kv_heads), positions, config.rope_base)
    value = split_heads(x @ layer["v_proj"].T, config.n_kv_heads)

    page_size = pool["key"].size(2)
    slots = slots_of(table, int(positions[-1]) + 1, page_size)  # (S,)
    keys = pool["key"].flatten(1, 2)  # (G, pages × P, D). It is a view, so writing to it writes to the pool.
    values = pool["value"].flatten(1, 2)
    keys[:, slots[positions]] = key
    values[:, slots[positions]] = value
    out = attend_grouped(query, keys[:, slots], values[:, slots])
    return join_heads(out) @ layer["o_proj"].T


def steps_needed(lengths: list[int], rows: int) -> int:
    """How many steps continuous batching takes to finish all the requests."""
    free_at = [0] * rows  # the step at which each row is free again
    for length in lengths:
        first_free = free_at.index(min(free_at))
        free_at[first_free] += length
    return max(free_at)


def admit(server: Server) -> None:
    """Start waiting requests, in their order, for as long as the pool has room for the next one."""
    while server.waiting:
        request = server.waiting[0]
        needed = math.ceil(len(request.tokens) / server.page_size)
        spare = server.spare if server.running else 0
        if needed + spare > len(server.free):
            break
        request.table = [server.free.pop() for _ in range(needed)]
        server.waiting.remove(request)
        server.running.append(request)


def make_room(server: Server) -> None:
    """Give each running request a slot for its latest token. If no page is free, pre-empt the newest request."""
    index = 0
    while index < len(server.running):
        request = server.running[index]
        if len(request.tokens) <= len(request.table) * server.page_size:
            index += 1
        elif server.free:
            request.table.append(server.free.pop())
        else:
            newest = server.running.pop()  # which may be this very request
            server.free += newest.table
            newest.table = []
            newest.computed = 0
            server.waiting.insert(0, newest)


def serve_step(server: Server, next_token: Callable[[Request], int]) -> None:
    """Choose the batch, give each of its requests one more token, and let the finished ones go."""
    make_room(server)
    admit(server)
    for request in list(server.running):
        token = next_token(request)
        request.computed = len(request.tokens)
        request.tokens.append(token)
        if len(request.tokens) == request.ends_at:
            server.running.remove(request)
            server.free += request.table
            request.table = []


def page_names(tokens: list[int], page_size: int) -> list[int]:
    """A name for each full page. Two names are equal only if all the tokens up to the pages' ends are."""
    names = []
    name = 0
    for stop in range(page_size, len(tokens) + 1, page_size):
        name = hash((name, *tokens[stop - page_size : stop]))
        names.append(name)
    return names


def make_writable(table: list[int], pool: Tensor, references: list[int]) -> None:
    """Make sure that no other table holds this table's last page. `pool` is (pages, page_size, D)."""
    shared = table[-1]
    if references[shared] > 1:
        own = references.index(0)
        pool[own] = pool[shared]
        references[own] = 1
        references[shared] -= 1
        table[-1] = own
