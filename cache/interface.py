"""What a model and a cache know about each other. The cache's code imports neither the model nor an attention."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self

import torch
from torch import Tensor

from minigpt.config import Config
from minigpt.errors import InputError
from minigpt.kernels.backends import Kernels
from minigpt.kernels.inputs import KV

Expand = Callable[[KV], KV]  # from what is stored to keys and values: MLA's up-projection
State = dict[str, Tensor]  # what a recurrent layer remembers; it is empty before the first token
Update = Callable[[Tensor, State], tuple[Tensor, State]]  # (B, T, ...) inputs and a state -> outputs and a new state


class Rope(Protocol):
    """The `Rotary` of attention/rope.py. The cache applies it, because some policies renumber positions first."""

    @property
    def config(self) -> object: ...
    @property
    def positions(self) -> Tensor: ...
    @property
    def frequencies(self) -> Tensor: ...
    @property
    def kernels(self) -> Kernels: ...
    def queries(self, query: Tensor) -> Tensor: ...
    def keys(self, kv: KV) -> KV: ...
    def at(self, positions: Tensor) -> Self: ...
    def averaged(self) -> Self: ...
    def part(self, rows: slice, tokens: slice) -> Self: ...


class AttentionCache(Protocol):
    """What an attention module is given. plain.py has the simplest."""

    @property
    def decoding(self) -> bool:
        """True once the prompt is over."""

    def attend(self, query: Tensor, new: KV | None, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        """Unrotated (B, H, T, D) queries and the new tokens' keys and values -> the (B, H, T, Dv) output.

        The cache gets the queries too, because methods such as SnapKV and Radar choose tokens by them. `new` is None
        in a layer that reads an earlier layer's keys and values.
        """


class Recurrence(Protocol):
    """What a recurrent layer, such as DeltaNet, is given instead."""

    def recur(self, update: Update, inputs: Tensor) -> Tensor:
        """Run `update` on the new tokens' inputs and the stored state. Keep the new state, and give the outputs."""


class ModelCache(Protocol):
    """What a model's forward pass is given."""

    def begin(self, model: "CachedModel", ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        """Start a forward pass on (B, T) new tokens. Gives their positions, and a cache for each layer."""

    def commit(self) -> None:
        """The forward pass has finished, so its tokens now count."""


class CachedModel(Protocol):
    """The `Model` of minigpt/model.py, as far as a cache needs it."""

    config: Config

    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    def __call__(self, ids: Tensor, cache: ModelCache, *, last_only: bool = False) -> Tensor: ...
    def named_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]: ...


def check_call(ids: Tensor, cache: ModelCache | None, vocab_size: int) -> None:
    if cache is not None and not hasattr(type(cache), "begin"):
        way_out = "Make one with model.new_cache() or minigpt.PlainCache()."
        raise InputError(f"cache must be a cache; got a {type(cache).__name__}. {way_out}")
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.long, torch.int):
        got = f"a {ids.dtype} tensor" if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
        raise InputError(f"ids must be an integer tensor of shape (batch, tokens); got {got}. Try torch.tensor([ids]).")
    if ids.ndim != 2 or ids.numel() == 0:
        raise InputError(f"ids must have shape (batch, tokens), with at least one token; got {tuple(ids.shape)}.")
    # On a GPU, looking would make the CPU wait. Under torch.compile, it would break the graph.
    if ids.is_cpu and not torch.compiler.is_compiling():
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= vocab_size:
            raise InputError(f"A token id is outside 0 to {vocab_size - 1}; use the model's own tokenizer.")


def check_context(tokens: int, context: int | None) -> None:
    if context is not None and tokens > context:
        raise InputError(f"{tokens} tokens don't fit the model's context of {context}; use fewer.")
