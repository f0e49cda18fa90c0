"""A sliding window, and StreamingLLM (Xiao et al., 2023), which also keeps the first tokens.

Trained models put their spare attention on the first tokens, called attention sinks, and break down when those are
evicted. StreamingLLM keeps the sinks and the latest tokens. It also counts positions inside the cache, so that no
distance grows longer than those that the model was trained on.

The paper rotates every key again at every step. But RoPE sees only distances, and renumbering changes only the
distance to the sinks. So we leave the keys alone, and read the sinks with a query whose position stops at `budget`.
We also apply the window to each query of a chunk, so that results don't depend on the chunk size.

The paper is "Efficient Streaming Language Models with Attention Sinks".
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.policy import Policy, Reading
from minigpt.cache.step import Call, Step
from minigpt.config import AUTO, Config
from minigpt.errors import require, require_integer
from minigpt.kernels import reference
from minigpt.kernels.inputs import CAUSAL, Visible

ABOVE_ALL_POSITIONS = torch.iinfo(torch.int32).max  # MPS's topk cuts int64 to 32 bits (pytorch/pytorch#184106)


@dataclass(frozen=True)
class Streaming(Policy):
    budget: int = 256  # tokens kept, sinks included; a query reads these and itself
    sinks: int = AUTO
    """How many of the first tokens are always kept. Default: 4, or half of a budget below 8."""
    shift: bool = True
    """Count positions inside the cache, as the paper does. Default: on."""

    chunk_invariant = True

    def keep(self, step: Step) -> Tensor | None:
        if step.store.length <= self.budget:
            return None
        key = (id(self), "survivors")  # all layers that have this policy keep the same slots, so choose them once
        if key not in step.call.shared:
            step.call.shared[key] = self.survivors(step.positions[:, :1])
        return step.call.shared[key]

    def survivors(self, positions: Tensor) -> Tensor:
        """The slots of the sinks and of the latest tokens: (B, 1, S) positions -> (B, 1, budget) slots."""
        rank = positions.masked_fill(positions < self.sinks, ABOVE_ALL_POSITIONS)
        return rank.topk(self.budget, sorted=False).indices

    def attend(self, step: Step) -> Tensor:
        if step.call.stop <= self.budget + 1:
            return step.attend()  # no token has left the window yet

        # When decoding, everything outside the window is already evicted, so no mask is needed.
        sees_every_slot = step.query.size(2) == 1 and step.visible() is CAUSAL
        window = self.budget - self.sinks + 1  # the query's own token included
        window = min(window, step.window or window)
        if self.sinks == 0:
            return step.attend(CAUSAL if sees_every_slot else Visible(step.rope.positions, step.positions, window))
        if sees_every_slot and step.rope.kernels.name != "triton":
            return self._attend_with_one_softmax(step)
        return self._attend_in_two_parts(step, window)

    def sink_query(self, step: Step) -> Tensor:
        """The queries as the sinks see them: rotated as if no token had been evicted in between."""
        if not self.shift:
            return step.query
        key = (id(self), id(step.rope.config))  # layers may differ in their RoPE
        if key not in step.call.shared:
            step.call.shared[key] = step.rope.at(step.rope.positions.clamp(max=self.budget))
        return step.call.shared[key].queries(step.unrotated_query)

    def _attend_with_one_softmax(self, step: Step) -> Tensor:
        """Ordinary attention, with the sinks' logits replaced. The sinks never leave the first slots."""
        kv = step.read()
        logits = reference.logits(step.query, kv, step.scale)  # (B, H, 1, S)
        logits[..., : self.sinks] = reference.logits(self.sink_query(step), kv.slots(0, self.sinks), step.scale)
        return reference.mix(logits.softmax(dim=3), kv)

    def _attend_in_two_parts(self, step: Step, window: int) -> Tensor:
        """A fused kernel takes one query, so the sinks and the window get a call each, and the results are merged."""
        queries = step.rope.positions
        keys = step.positions[:, :1]  # all heads keep the same tokens, so one mask serves them
        is_sink = keys < self.sinks
        is_recent = queries[:, None, -1:] - keys < window
        step.read_mask = (keys >= 0) & (is_sink | is_recent)

        kv = step.read()
        attend_with_lse = step.rope.kernels.attend_with_lse
        sinks_visible = Visible(queries, keys[:, :, : self.sinks], causal=False)
        recent_visible = Visible(queries, keys[:, :, self.sinks :], window)
        over_sinks = attend_with_lse(self.sink_query(step), kv.slots(0, self.sinks), step.scale, sinks_visible)
        over_recent = attend_with_lse(step.query, kv.slots(self.sinks, None), step.scale, recent_visible)
        return reference.merge(over_sinks, over_recent)

    def slow_weights(self, history: History) -> Tensor:
        """As in the paper: for each query, number the kept tokens 0, 1, 2, ... and rotate them all to match."""
        weights = torch.zeros(*history.queries.shape[:2], history.length, dtype=torch.float64)
        reach = min(self.budget - self.sinks, history.window - 1)
        for row, position in enumerate(range(history.first, history.length)):
            sinks = range(min(self.sinks, position + 1))
            recent = range(max(0, position - reach), position + 1)
            kept = sorted({*sinks, *recent})
            moves = [number - old if self.shift else 0 for number, old in enumerate(kept)]
            query = history.moved(history.queries[:, [row]], moves[-1:])
            keys = history.moved(history.keys[:, kept], moves)
            weights[:, row, kept] = (query @ keys.mT * history.scale)[:, 0].softmax(dim=1)
        return weights

    def context(self, config: Config) -> int | None:
        is_endless = config.position != "learned" and self.budget <= config.max_seq_len
        return None if is_endless else config.max_seq_len

    def most_stored(self, prompt_length: int, length: int, chunk: int) -> int:
        return min(length, self.budget + chunk)

    def plain_reading(self) -> Reading | None:
        if not self.inherits(Streaming, "rotate", "attend", "sink_query", "keep"):
            return None
        return Reading(self.sinks, self.budget) if self.shift else Reading()

    def may_evict(self, call: Call) -> bool:
        return call.stop > self.budget or not self.inherits(Streaming, "keep")

    @property
    def keeps_row_by_row(self) -> bool:
        return type(self) in (Streaming, Window)

    def last_weights(self, step: Step) -> Tensor:
        to_sinks = step.logits(self.sink_query(step)[:, :, -1:])
        to_recent = step.logits(step.query[:, :, -1:])
        return step.last_weights(to_sinks.where(step.positions[:, :1, None] < self.sinks, to_recent))

    def __post_init__(self) -> None:
        require_integer("budget", self.budget)
        require_integer("sinks", self.sinks, low=0)
        if self.sinks is None:
            object.__setattr__(self, "sinks", min(4, self.budget // 2))
        require(self.sinks < self.budget, f"budget {self.budget} leaves no window beside {self.sinks} sinks; raise it.")

    def check(self, config: Config) -> None:
        super().check(config)
        require(
            not (self.shift and config.position == "learned"),
            "Learned positions are part of the keys, and can't be renumbered; use --no-shift, or cache window.",
        )
        require(
            not self.sinks or self.budget < (config.window_under_policy or torch.inf),
            f"The model's sliding window of {config.sliding_window} would hide the sinks; give a smaller budget.",
        )


@dataclass(frozen=True)
class Window(Streaming):
    """Keep only the latest `budget` tokens."""

    sinks: int = field(default=0, init=False)
    shift: bool = field(default=False, init=False)
