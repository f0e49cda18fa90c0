"""Project 2: a paged engine with continuous batching and an eviction policy. See project_2_engine.md.

Shapes: T new tokens, S stored tokens, H query heads, G KV heads, D head width, P slots in a page.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minigpt.course.answers import from_my_model
from minigpt.course.weights import Weights, load_weights

PROJECT = "engine"

# Your own answers from the lessons. Ours stand in for any that my_model.py lacks.
split_heads, join_heads, rms_norm, mlp = from_my_model("split_heads", "join_heads", "rms_norm", "mlp")
attend_grouped, rope = from_my_model("attend_grouped", "rope")

# It gets the (vocab_size,) logits of a request's next token. It returns that token, or None to end the request.
Choose = Callable[[Tensor], int | None]

# The eviction policy is StreamingLLM's, by whole pages.
SINK_PAGES = 1  # the first pages, which are never evicted
RECENT_PAGES = 5  # the latest full pages, which are kept too


@dataclass
class Chunk:
    """One request's part of a forward pass."""

    ids: list[int]  # its new tokens
    position: int  # the position of the first of them in the request's text
    table: list[int]  # its pages, in order, with room for the new tokens
    stored: int  # how many tokens those pages hold already. After an eviction this is less than `position`.


class Allocator:
    """Knows which of the pages 0 to `pages` - 1 are free."""

    def __init__(self, pages: int) -> None:
        self.free = list(range(pages))
        self.in_use: set[int] = set()

    def free_pages(self) -> int:
        """How many pages are free."""
        return len(self.free)

    def allocate(self, count: int) -> list[int]:
        """Take `count` free pages. If there are too few, take none and raise MemoryError."""
        if count > len(self.free):
            raise MemoryError(f"{count} pages were asked for, and only {len(self.free)} are free.")
        pages = [self.free.pop() for _ in range(count)]
        self.in_use.update(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        """Give pages back. Raise ValueError for a page that is not in use."""
        for page in pages:
            if page not in self.in_use:
                raise ValueError(f"Page {page} is not in use, so it can't be released.")
            self.in_use.remove(page)
            self.free.append(page)


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, table: list[int], stored: int
) -> Tensor:
    """Write one request's new keys and values into the pool, and attend to all its tokens -> (H, T, D).

    `query` is (H, T, D), and `key` and `value` are (G, T, D). RoPE has been applied already.
    `keys` and `values` are one layer's pool, (G, pages, P, D). `table` and `stored` are as in a Chunk.
    """
    page_size = keys.size(2)
    index = torch.arange(stored + query.size(1))  # (S,), with the new tokens last
    pages = torch.tensor(table)[index // page_size]
    offsets = index % page_size
    keys[:, pages[stored:], offsets[stored:]] = key
    values[:, pages[stored:], offsets[stored:]] = value
    return attend_grouped(query, keys[:, pages, offsets], values[:, pages, offsets])


class Decodes:
    """The B chunks of a pass that have one token each. One padded attention is faster than a loop over them."""

    def __init__(self, chunks: list[Chunk], page_size: int) -> None:
        width = max(len(chunk.table) for chunk in chunks)
        padded = [chunk.table + [0] * (width - len(chunk.table)) for chunk in chunks]
        self.tables = torch.tensor(padded)  # (B, width)
        stored = torch.tensor([chunk.stored for chunk in chunks])  # (B,)
        self.new_pages = self.tables[torch.arange(len(chunks)), stored // page_size]
        self.new_offsets = stored % page_size
        self.is_hidden = torch.arange(width * page_size) > stored[:, None]  # (B, S): padding and unwritten slots

    def attend(self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """As `paged_attention`, for one token of each request: (H, B, D) queries -> (H, B, D)."""
        keys[:, self.new_pages, self.new_offsets] = key
        values[:, self.new_pages, self.new_offsets] = value
        own_keys = keys[:, self.tables].flatten(2, 3)  # (G, B, S, D)
        own_values = values[:, self.tables].flatten(2, 3)
        groups = query.unflatten(0, (len(keys), -1)).transpose(1, 2)  # (G, B, H/G, D)
        scores = groups @ own_keys.mT / math.sqrt(query.size(-1))  # (G, B, H/G, S)
        weights = scores.masked_fill(self.is_hidden[:, None], -torch.inf).softmax(dim=-1)
        return (weights @ own_values).transpose(1, 2).flatten(0, 1)


class Batch:
    """The chunks of one pass, laid end to end as T rows. Only attention needs to know whose row is whose."""

    def __init__(self, chunks: list[Chunk], page_size: int) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.last_rows: list[int] = []
        self.prefills: list[tuple[Chunk, slice]] = []
        self.decode_rows: list[int] = []
        for chunk in chunks:
            start = len(self.ids)
            self.ids += chunk.ids
            self.positions += range(chunk.position, chunk.position + len(chunk.ids))
            self.last_rows.append(len(self.ids) - 1)
            if len(chunk.ids) == 1:
                self.decode_rows.append(start)
            else:
                self.prefills.append((chunk, slice(start, len(self.ids))))
        decodes = [chunk for chunk in chunks if len(chunk.ids) == 1]
        self.decodes = Decodes(decodes, page_size) if decodes else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each row attends to its own request: (H, T, D) queries -> (H, T, D)."""
        out = torch.empty_like(query)
        for chunk, rows in self.prefills:
            new = query[:, rows], key[:, rows], value[:, rows]
            out[:, rows] = paged_attention(*new, keys, values, chunk.table, chunk.stored)
        if self.decodes:
            index = torch.tensor(self.decode_rows)
            out[:, index] = self.decodes.attend(query[:, index], key[:, index], value[:, index], keys, values)
        return out


def forward(model: Weights, keys: Tensor, values: Tensor, chunks: list[Chunk]) -> Tensor:
    """One forward pass for all the chunks -> (len(chunks), vocab_size), the logits after each one's last token.

    `keys` and `values` are the whole pool, (layers, G, pages, P, D). The chunks are left as they are.
    """
    config = model.config
    batch = Batch(chunks, keys.size(3))
    positions = torch.tensor(batch.positions)
    x = model.embedding[torch.tensor(batch.ids)]  # (T, C)
    for index, layer in enumerate(model.layers):
        normed = rms_norm(x, layer["input_layernorm"], config.norm_eps)
        query = rope(split_heads(normed @ layer["q_proj"].T, config.n_heads), positions, config.rope_base)
        key = rope(split_heads(normed @ layer["k_proj"].T, config.n_kv_heads), positions, config.rope_base)
        value = split_heads(normed @ layer["v_proj"].T, config.n_kv_heads)
        out = batch.attend(query, key, value, keys[index], values[index])
        x = x + join_heads(out) @ layer["o_proj"].T
        x = x + mlp(rms_norm(x, layer["post_attention_layernorm"], config.norm_eps), layer)
    return rms_norm(x[batch.last_rows], model.norm, config.norm_eps) @ model.head.T


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    choose: Choose
    table: list[int] = field(default_factory=list)
    computed: int = 0  # how many of its tokens the model has read
    stored: int = 0  # how many of those are still in its pages

    def next_chunk(self, budget: int) -> Chunk:
        """As many of its unread tokens as the budget allows."""
        ids = self.tokens[self.computed : self.computed + budget]
        return Chunk(ids, self.computed, self.table, self.stored)


class Engine:
    """Serves many requests from one pool. With `evict`, it may forget some of a running request's tokens."""

    def __init__(self, model: Weights, keys: Tensor, values: Tensor, tokens_per_step: int, evict: bool) -> None:
        """`keys` and `values` are the pool, as in `forward`. Keep its Allocator in `self.allocator`."""
        self.model = model
        self.keys = keys
        self.values = values
        self.tokens_per_step = tokens_per_step
        self.evict = evict
        self.page_size = keys.size(3)
        self.allocator = Allocator(keys.size(2))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first

    def add(self, prompt: list[int], choose: Choose) -> None:
        """Queue a request. This may be called between any two steps."""
        self.waiting.append(Request(list(prompt), choose))

    def step(self) -> None:
        """Run one forward pass of at most `tokens_per_step` tokens, and call `choose` for whoever has caught up."""
        work = self._schedule()
        if not work:
            return
        logits = forward(self.model, self.keys, self.values, list(work.values()))
        for (request, chunk), own_logits in zip(work.items(), logits, strict=True):
            request.computed += len(chunk.ids)
            request.stored += len(chunk.ids)
            if self.evict:
                self._evict(request)
            if request.computed == len(request.tokens):
                self._extend(request, own_logits)

    def _schedule(self) -> dict[Request, Chunk]:
        """Spend the step's budget of tokens on the running requests, oldest first, and then on waiting ones."""
        work: dict[Request, Chunk] = {}
        budget = self.tokens_per_step
        while budget > 0:
            if len(work) == len(self.running):
                if not self.waiting or not self._has_room_for(self.waiting[0]):
                    break
                self.running.append(self.waiting.popleft())
            request = self.running[len(work)]
            chunk = request.next_chunk(budget)
            missing = self._pages_for(chunk.stored + len(chunk.ids)) - len(request.table)
            if missing <= self.allocator.free_pages():
                chunk.table.extend(self.allocator.allocate(missing))  # this list is the request's table too
                work[request] = chunk
                budget -= len(chunk.ids)
            else:
                self._preempt(self.running[-1])  # which may be this very request
        return work

    def _has_room_for(self, newcomer: Request) -> bool:
        """Whether it can catch up and leave a spare page for each running request, so that it isn't soon pre-empted."""
        needed = self._pages_for(len(newcomer.tokens))
        if self.evict:
            needed = min(needed, SINK_PAGES + RECENT_PAGES + 1 + self._pages_for(self.tokens_per_step))
        spare = len(self.running)
        return needed + spare <= self.allocator.free_pages()

    def _preempt(self, request: Request) -> None:
        """It keeps its tokens, and computes them again when its turn comes."""
        self._remove(request)
        self.waiting.appendleft(Request(request.tokens, request.choose))

    def _evict(self, request: Request) -> None:
        """Free the pages between the sinks and the latest ones. The keys that stay keep their rotation."""
        full_pages = request.stored // self.page_size
        excess = max(full_pages - SINK_PAGES - RECENT_PAGES, 0)
        evicted = slice(SINK_PAGES, SINK_PAGES + excess)
        self.allocator.release(request.table[evicted])
        del request.table[evicted]
        request.stored -= excess * self.page_size

    def _extend(self, request: Request, logits: Tensor) -> None:
        token = request.choose(logits)
        if token is None:
            self._remove(request)
        else:
            request.tokens.append(token)

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        self.allocator.release(request.table)

    def _pages_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.page_size)


def main() -> None:
    """Show your engine at work: four speeches at once, from a pool that is too small to hold them all."""
    model = load_weights("gqa")
    config = model.config
    keys, values = torch.zeros(2, config.n_layers, config.n_kv_heads, 32, 8, config.head_dim)
    engine = Engine(model, keys, values, tokens_per_step=32, evict=True)
    unfinished = {name: model.tokenizer.encode(f"{name}:\n") for name in ("ROMEO", "JULIET", "NURSE", "DUKE")}

    def chooser_for(name: str) -> Choose:
        def choose(logits: Tensor) -> int | None:
            if len(unfinished[name]) == 200:
                print(model.tokenizer.decode(unfinished.pop(name)), end="\n\n")
                return None
            token = int(logits.softmax(dim=-1).multinomial(1))
            unfinished[name].append(token)
            return token

        return choose

    for name, prompt in unfinished.items():
        engine.add(list(prompt), chooser_for(name))
    while unfinished:
        engine.step()


if __name__ == "__main__":
    with torch.no_grad():
        main()
