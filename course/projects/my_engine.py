"""Project 2: a paged engine with continuous batching and an eviction policy. See project_2_engine.md.

Shapes: T new tokens, S stored tokens, H query heads, G KV heads, D head width, P slots in a page.
"""

from collections.abc import Callable
from dataclasses import dataclass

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
        raise NotImplementedError

    def free_pages(self) -> int:
        """How many pages are free."""
        raise NotImplementedError

    def allocate(self, count: int) -> list[int]:
        """Take `count` free pages. If there are too few, take none and raise MemoryError."""
        raise NotImplementedError

    def release(self, pages: list[int]) -> None:
        """Give pages back. Raise ValueError for a page that is not in use."""
        raise NotImplementedError


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, table: list[int], stored: int
) -> Tensor:
    """Write one request's new keys and values into the pool, and attend to all its tokens -> (H, T, D).

    `query` is (H, T, D), and `key` and `value` are (G, T, D). RoPE has been applied already.
    `keys` and `values` are one layer's pool, (G, pages, P, D). `table` and `stored` are as in a Chunk.
    """
    raise NotImplementedError


def forward(model: Weights, keys: Tensor, values: Tensor, chunks: list[Chunk]) -> Tensor:
    """One forward pass for all the chunks -> (len(chunks), vocab_size), the logits after each one's last token.

    `keys` and `values` are the whole pool, (layers, G, pages, P, D). The chunks are left as they are.
    """
    raise NotImplementedError


class Engine:
    """Serves many requests from one pool. With `evict`, it may forget some of a running request's tokens."""

    def __init__(self, model: Weights, keys: Tensor, values: Tensor, tokens_per_step: int, evict: bool) -> None:
        """`keys` and `values` are the pool, as in `forward`. Keep its Allocator in `self.allocator`."""
        raise NotImplementedError

    def add(self, prompt: list[int], choose: Choose) -> None:
        """Queue a request. This may be called between any two steps."""
        raise NotImplementedError

    def step(self) -> None:
        """Run one forward pass of at most `tokens_per_step` tokens, and call `choose` for whoever has caught up."""
        raise NotImplementedError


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
