"""What a policy's slow form is given: every token so far, in position order, for each query head, in float64.

A slow form states its method as the paper does, with loops and masks. It shares no code with the fast one, so
`--check` can compare the two. minigpt/lab/ runs them.

A policy with no slow form of its own has its choices replayed as a mask. If its `attend` hides tokens, that checks only
the last query of each chunk.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from minigpt.cache.access import Write
from minigpt.config import Config
from minigpt.kernels.inputs import KV


@dataclass
class Recording:
    """What the fast run did in one layer and call.

    Rounding alone can flip a near tie, in a method's choice or in a quantised number, and the two runs would then
    differ although neither has a bug. So a tie that is closer than `slack` is decided as the fast run decided it.
    """

    picks: dict[Any, Tensor] = field(default_factory=dict)  # the step's notes
    stored: KV | None = None  # the new tokens' keys and values, if the store quantises
    slack: float = 0.0
    writes: list[Write] = field(default_factory=list)  # by the policy, at the commit

    # Only in 16 bits, where each layer is checked on its own.
    inputs: Any = None  # the unrotated queries, and the new keys and values; or a DeltaNet's projections
    output: Tensor | None = None

    # Only for a policy with no slow form, whose choices are replayed.
    kept: Tensor | None = None  # (H, S): the positions that survived, if any were evicted
    read: Tensor | None = None  # (H, S): the positions that the last query read, if not all
    earlier_outputs: Tensor | None = None  # (1, H, T - 1, Dv): of queries whose reads are not known


@dataclass
class History:
    """One sequence, in one layer and call. Queries and keys are rotated to their true positions."""

    config: Config
    layer: int
    queries: Tensor  # (H, T, D), for the last T positions
    ids: list[int]  # of this call's tokens
    keys: Tensor  # (H, S, D)
    values: Tensor  # (H, S, Dv)
    stored_keys: Tensor  # the same as `keys`, except that MLA's are never expanded
    kv_heads: int
    stored_heads: int  # the same as `kv_heads`, except that MLA has 1
    sets: int  # how many different sets of tokens the heads can keep
    scale: float
    frequencies: Tensor  # RoPE's
    prompt_length: int
    decoding: bool
    state: dict[str, Any]  # kept for this layer from call to call
    shared: dict[Any, Any]  # passed from layer to layer within this call
    # Functions to run once every layer has. Each gets a function that feeds more ids to a copy of the slow cache.
    afterwards: dict[Any, Callable[[Callable[[list[int]], list["History"]]], None]]
    recording: Recording

    @property
    def heads(self) -> int:
        return self.keys.size(0)

    @property
    def length(self) -> int:
        return self.keys.size(1)

    @property
    def first(self) -> int:
        """The position of the first query."""
        return self.length - self.queries.size(1)

    @property
    def window(self) -> int:
        """How many of the latest tokens the model lets a query see."""
        return self.config.layers[self.layer].window or self.length

    @property
    def first_visible(self) -> int:
        """The earliest position that the next token's query can see."""
        window = self.config.layers[self.layer].window
        return 0 if window is None else max(0, self.length + 1 - window)

    @property
    def is_reader(self) -> bool:
        """True if this layer reads an earlier layer's keys and values. That layer then decides what is evicted."""
        return self.config.layers[self.layer].reads_from is not None

    def causal_mask(self, first: int | None = None) -> Tensor:
        """What the model lets the queries see, from position `first` on: (H, T, S)."""
        query_positions = torch.arange(self.first if first is None else first, self.length)
        distance = query_positions[:, None] - torch.arange(self.length)
        return ((distance >= 0) & (distance < self.window)).repeat(self.heads, 1, 1)

    def stored(self) -> Tensor:
        """Which tokens have not been evicted: (H, S)."""
        stored = torch.ones(self.heads, self.length, dtype=torch.bool)
        survivors = self.state.get("survivors")  # of the latest eviction
        if survivors is not None:
            stored[:, : survivors.size(1)] = survivors
        return stored

    def mask_as_recorded(self) -> Tensor:
        """The causal mask, without the tokens that the fast run had evicted or did not read."""
        sees = self.causal_mask() & self.stored()[:, None]
        if self.recording.read is not None:
            sees[:, -1] &= self.recording.read
        if self.recording.kept is not None:
            self.state["survivors"] = self.recording.kept
        return sees

    def softmax(self, queries: Tensor, sees: Tensor) -> Tensor:
        """The attention weights of (H, T, D) queries under an (H, T, S) mask."""
        logits = queries @ self.keys.mT * self.scale
        return logits.masked_fill(~sees, -math.inf).softmax(dim=2)

    def moved(self, x: Tensor, by: list[int]) -> Tensor:
        """(..., n, D) queries or keys, each rotated further by so many positions."""
        angles = torch.tensor(by)[:, None] * self.frequencies
        half = len(self.frequencies)
        unrotated, a, b = x.split([x.size(-1) - 2 * half, half, half], dim=-1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([unrotated, a * cos - b * sin, a * sin + b * cos], dim=-1)

    def top(self, scores: Tensor, count: int, note: object, head: int) -> list[int]:
        """The indices of the `count` highest scores. Near ties go to what the fast run left under `note`."""
        values = scores.tolist()
        fast_picks = self.recording.picks[note][head].tolist() if note in self.recording.picks else []
        for index in fast_picks:
            if index < len(values):
                values[index] += self.recording.slack
        ranking = sorted(range(len(values)), key=lambda index: -values[index])
        return sorted(ranking[:count])
